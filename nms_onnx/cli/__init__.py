"""The command line: it parses, calls the API and prints. Commands import the API late, so that --help is quick."""

import io
import sys

import typer

from nms_onnx import __version__
from nms_onnx.cli import bench, demo, detect, evaluate, models, terminal, triton
from nms_onnx.errors import InputError, VerificationError

_INTERRUPTED = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(demo.demo)
app.command("inspect")(models.inspect)
app.command("append")(models.append)
app.command("build")(models.build)
app.command("verify")(models.verify)
app.command("detect")(detect.detect)
app.command("eval")(evaluate.evaluate)
app.command("bench")(bench.bench)
app.command("triton")(triton.triton)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version and exit.")) -> None:
    """Turn an ONNX detector into one file that returns final detections."""
    if version:
        terminal.say(f"nms-onnx {__version__}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit: 0 done, 1 a difference was found, 2 bad input, 130 interrupted."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names that the terminal's encoding lacks
    try:
        app(arguments, prog_name="nms-onnx")
    except (InputError, VerificationError) as error:
        terminal.complain(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except MemoryError:
        terminal.complain("error: out of memory. Use a smaller input size or batch.")
        sys.exit(2)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            terminal.complain("error: interrupted. A file that was being written is left as it was before.")
        raise
