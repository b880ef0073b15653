"""`nms-onnx triton`."""

from pathlib import Path
from typing import Annotated

import typer

import nms_onnx
from nms_onnx.cli import terminal
from nms_onnx.cli.terminal import JsonFlag


def triton(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model written by append or build.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="REPOSITORY", help="The folder to add it to.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The name to serve it under. [default: the file's]")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(metavar="N", help="The largest batch; 0 for none. [default: 8 where possible]")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model repository for Triton Inference Server."""
    written = nms_onnx.write_triton_repository(model, output, name=name, max_batch=max_batch)
    if as_json:
        terminal.print_json(written)
        return
    off = "off: " + written.why_unbatched if written.why_unbatched else "off"
    batching = f"dynamic, up to {written.max_batch}" if written.max_batch else off
    terminal.print_facts([("Model", written.name), ("Batching", batching), ("Wrote", written.folder)])
