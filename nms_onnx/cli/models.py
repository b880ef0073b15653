"""The commands that make and check models: append, inspect, build and verify."""

from pathlib import Path
from typing import Annotated, Any

import typer

import nms_onnx
from nms_onnx.cli import terminal
from nms_onnx.cli.options import HOST, SELECTION, as_keywords, with_options
from nms_onnx.cli.summary import print_result, verification_facts
from nms_onnx.cli.terminal import JsonFlag

_DEFAULT_OUTPUT = "Where to save the model. [default: MODEL_nms.onnx]"

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="The exported detector.")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="Photos to verify on. [default: generated input]")]
NoPushdown = Annotated[bool, typer.Option("--no-pushdown", help="Leave the model's own nodes as they are.")]
NoVerify = Annotated[bool, typer.Option("--no-verify", help="Skip verification.")]


@with_options(SELECTION | HOST)
def append(
    model: Model,
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="OUT", help=_DEFAULT_OUTPUT)] = None,
    images: Images = None,
    int8: Annotated[Path | None, typer.Option(metavar="DIR", help="Quantise, calibrating on these photos.")] = None,
    no_pushdown: NoPushdown = False,
    no_verify: NoVerify = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Add decoding and NMS to a detector, verify it and save it."""
    output = output or str(model.parent / f"{model.stem}_nms.onnx")
    keywords: dict[str, Any] = as_keywords(options) | {"pushdown": not no_pushdown, "verify": not no_verify}
    print_result(nms_onnx.append(model, output, images=images, int8=int8, **keywords), as_json)


@with_options(SELECTION | HOST)
def inspect(
    model: Model,
    write_head: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Write a head file to start from.")
    ] = None,
    no_pushdown: NoPushdown = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Show a detector's head, why, and what append would do."""
    if write_head:
        summary = nms_onnx.write_head(model, write_head, **as_keywords(options))
        terminal.print_json({"path": write_head, "summary": summary}) if as_json else terminal.say(summary)
    else:
        print_result(nms_onnx.inspect(model, pushdown=not no_pushdown, **as_keywords(options)), as_json, detail=True)


@with_options(SELECTION)
def build(
    output: Annotated[str, typer.Option("-o", "--output", metavar="OUT", help="Where to save the model.")],
    shape: Annotated[str | None, typer.Option(metavar="B,N,C", help="Fix batch, boxes and classes.")] = None,
    no_verify: NoVerify = False,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Write NMS alone, from boxes [B,N,4] and scores [B,N,C]."""
    print_result(nms_onnx.build(output, shape=shape, verify=not no_verify, **as_keywords(options)), as_json)


def verify(
    original: Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The detector as exported.")],
    appended: Annotated[Path, typer.Argument(metavar="APPENDED", help="What append made of it.")],
    images: Images = None,
    runtime: Annotated[str, typer.Option(metavar="onnxruntime|openvino", help="What to run on.")] = "onnxruntime",
    provider: Annotated[list[str] | None, typer.Option(metavar="NAME", help="An ONNX Runtime provider.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check an appended model against the NumPy reference."""
    report = nms_onnx.verify(original, appended, images=images, runtime=runtime, providers=provider or ())
    terminal.print_json(report) if as_json else terminal.print_facts(verification_facts(report))
