"""`nms-onnx demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import terminal
from nms_onnx.cli.detect import print_boxes
from nms_onnx.cli.models import Force
from nms_onnx.cli.summary import print_result, result_as_data

if TYPE_CHECKING:
    from nms_onnx.cli.demo.run import Demo

_FOLDER = Path("nms-onnx-demo")


def demo(
    folder: Annotated[
        Path, typer.Option("-o", "--output", metavar="FOLDER", help="Where to save the results.")
    ] = _FOLDER,
    force: Force = False,
    as_json: terminal.JsonFlag = False,
) -> None:
    """Try it all on a bundled detector, offline."""
    from nms_onnx.cli.demo.run import run_demo

    made = run_demo(folder, force)
    if as_json:
        terminal.print_json(_as_data(made))
        return
    terminal.print_facts([("Original", f"{made.original}, a small detector of shapes that has no NMS")])
    print_result(made.result)
    terminal.say(f"\nIn {terminal.visible(made.scene)}, {made.raw_boxes} raw boxes become {len(made.detections)}:")
    print_boxes(made.detections)
    terminal.say()
    terminal.print_facts(
        ("One thread", f"{each.median_ms:.2f} ms  {each.ratio:.2f}x  {each.name}") for each in made.timings
    )
    terminal.print_facts([("Picture", made.picture), ("Next", "nms-onnx append YOUR_DETECTOR.onnx --input image")])


def _as_data(made: "Demo") -> dict[str, Any]:
    found = made.detections
    rows = zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    return {
        **result_as_data(made.result),
        **{key: getattr(made, key) for key in ("original", "scene", "picture", "raw_boxes", "timings")},
        "detections": [{"class": name, "score": score, "box": box} for name, score, box in rows],
    }
