"""The options and the printing that `eval` and `tune` share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nms_onnx.cli import terminal

if TYPE_CHECKING:
    from nms_onnx.evaluation.counting import Quality

Data = Annotated[Path | None, typer.Option(metavar="data.yaml", help="A YOLO data set.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Which photos of --data. [default: val]")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="Instead of --data: a folder of photos.")]
Labels = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Their labels: COCO JSON, or a folder of YOLO files.")
]

QUALITY_COLUMNS = ("precision", "recall", "F1", "counting error")


def format_points(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_quality(quality: "Quality") -> list[str]:
    return [*map(format_points, (quality.precision, quality.recall, quality.f1)), f"{quality.counting_error:.2f}"]


def print_notes(folder: str, notes: Mapping[str, Sequence[str]]) -> None:
    """Print where the photos are, and then each note once, under the names of its models unless it holds for all."""
    terminal.say(f"\nScored the photos in {terminal.visible(folder)}")
    for note in dict.fromkeys(note for own in notes.values() for note in own):
        names = [name for name, own in notes.items() if note in own]
        terminal.say(terminal.visible(f"{'Note' if len(names) == len(notes) else ', '.join(names)}: " + note))
