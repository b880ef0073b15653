"""The command line: it parses, calls the API and prints. Commands import the API late, so that --help is quick."""

import io
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer

from nms_onnx import __version__
from nms_onnx.cli import bench, detect, evaluate, models, terminal, tune
from nms_onnx.cli.demo.command import demo
from nms_onnx.cli.options import TopicCommand
from nms_onnx.core.addresses import is_address, redact_address, refuse_address
from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.core.process import handle_ctrl_c, unwind_on_signals

_INTERRUPTED, _CLOSED_PIPE = 130, 141

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "append": models.append,
    "detect": detect.detect,
    "eval": evaluate.evaluate,
    "tune": tune.tune,
    "bench": bench.bench,
    "inspect": models.inspect,
    "verify": models.verify,
    "build": models.build,
    "split": models.split,
    "mobile": models.mobile,
    "triton": models.triton,
}
for _name, _command in _COMMANDS.items():
    app.command(_name, cls=TopicCommand)(_command)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version and exit.")) -> None:
    """Turn an ONNX detector into one file that returns final detections.

    Start with: nms-onnx append MODEL.onnx --input image
    """
    if version:
        terminal.say(f"nms-onnx {__version__}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 done, 1 a difference was found, 2 bad input, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class names may lie outside the terminal's encoding. A failed write should show at once, not at exit.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    if arguments is None:  # the process is ours
        handle_ctrl_c()
    with unwind_on_signals():
        _run(arguments)


def _run(arguments: list[str] | None) -> None:
    try:
        _call(sys.argv[1:] if arguments is None else arguments)
    except VerificationError as error:
        _fail(error, 1)
    except InputError as error:
        _fail(error, 2)
    except OSError as error:
        if error.filename is None:
            sys.stdout = io.StringIO()  # or what it still holds would fail again at exit
        _fail(f"cannot use {error.filename or 'the output'}: {error.strerror}. Choose another place.", 2)
    except MemoryError:
        _fail("out of memory. Use a smaller size or batch, or a machine with more memory.", 2)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            _fail("interrupted. No file is left half written.", _INTERRUPTED)
        if isinstance(stop.__context__, BrokenPipeError):
            sys.exit(_CLOSED_PIPE)
        raise


def _call(arguments: list[str]) -> None:
    arguments, addresses = _hide_addresses(arguments)
    try:
        app(list(map(_with_home, arguments)), prog_name="nms-onnx", obj=addresses)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


def _hide_addresses(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the arguments with a numbered label in place of each address, and the addresses by their labels.

    So no parser or error can quote a password. Only `detect` reads addresses.
    """
    shown, addresses = [], dict[str, str]()
    for argument in arguments:
        if arguments[0] == "detect" and is_address(argument):
            shown.append(f"{redact_address(argument)}#{len(addresses) + 1}")
            addresses[shown[-1]] = argument
        else:
            refuse_address(argument)
            shown.append(argument)
    return shown, addresses


def _with_home(argument: str) -> str:
    """Shells leave the ~ in --output=~/out.onnx as it is."""
    return re.sub(r"^(--[a-z-]+=)?~(?=[/\\])", lambda match: f"{match[1] or ''}{Path.home()}", argument)


def _fail(problem: object, status: int) -> NoReturn:
    terminal.complain(Message("error: {}", problem))
    sys.exit(status)
