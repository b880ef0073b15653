"""What the commands that run a model on photos share."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nms_onnx.cli import terminal

Providers = Annotated[
    list[str] | None,
    typer.Option("--provider", metavar="NAME", help="An ONNX Runtime provider, such as cuda. Repeat it for several."),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Threads for the model. [default: one for each core]")]


def allow_large_photos() -> None:
    """Leave photo sizes to our own limits. Pillow's is lower and process-wide, so only a command may lift it."""
    from PIL import Image

    from nms_onnx.core import limits

    Image.MAX_IMAGE_PIXELS = limits.MAX_PHOTO_PIXELS
    warnings.filterwarnings("ignore", module="PIL")  # about mistyped tags, which do the pixels no harm


def note_passed_over(*folders: Path | None) -> None:
    """Count the files in these that were not taken as photos."""
    from nms_onnx.runtime.media.listing import list_media

    for folder in dict.fromkeys(filter(None, folders)):
        if note := list_media(folder, expects_labels=True).passed_over:
            terminal.complain(f"note: {terminal.visible(note)}")


def report_skipped(reasons: Sequence[str]) -> None:
    """Say why each photo was passed over, and then exit as for any bad input."""
    for reason in reasons:
        terminal.complain(f"error: {terminal.visible(reason)}")
    if reasons:
        raise typer.Exit(2)
