"""What the commands that take labelled photos share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nms_onnx.cli import terminal

if TYPE_CHECKING:
    from nms_onnx.measure.counting import Quality

Data = Annotated[Path | None, typer.Option(metavar="data.yaml", help="A YOLO data set.")]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Which photos of --data. [default: val]")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="Instead of --data: a folder of photos.")]
Labels = Annotated[
    Path | None, typer.Option(metavar="PATH", help="Their labels: COCO JSON, or a folder of YOLO files.")
]
HeadName = Annotated[
    str | None, typer.Option("--head", metavar="NAME|FILE", help="The model's family, if its file does not show it.")
]
Anchors = Annotated[
    str | None, typer.Option(metavar="'10x13 ... / ...'", help="Its anchor sizes, if they are its own.")
]
Names = Annotated[Path | None, typer.Option(metavar="FILE", help="Its class names, if it holds none.")]

QUALITY_COLUMNS = ("precision", "recall", "F1", "counting error")


def points(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def quality_cells(quality: "Quality") -> list[str]:
    return [points(quality.precision), points(quality.recall), points(quality.f1), f"{quality.counting_error:.2f}"]


def print_notes(folder: str, notes: Mapping[str, Sequence[str]]) -> None:
    """Print where the photos are, and then each note once, under the names of its models unless it holds for all."""
    terminal.say(f"\nScored the photos in {terminal.visible(folder)}")
    for note in dict.fromkeys(note for own in notes.values() for note in own):
        names = [name for name, own in notes.items() if note in own]
        terminal.say(terminal.visible(f"{'Note' if len(names) == len(notes) else ', '.join(names)}: {note}"))
