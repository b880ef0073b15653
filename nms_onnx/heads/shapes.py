"""Reading an output's shape under a layout, and saying where a head contradicts a model."""

from collections.abc import Sequence
from enum import IntEnum
from math import prod

from nms_onnx.host.probe import Probe, Run
from nms_onnx.spec.head import Field, Head, Output

_RANKS = {"rows": (2, 3, 4, 5), "columns": (2, 3), "map": (4,), "map-last": (4,), "flat": (1, 2)}
_MOST_SHOWN = 6


class Stage(IntEnum):
    """The checks that a head goes through, in order."""

    OUTPUTS, COLUMNS, ROWS, BOXES, FORM, SCORES, EXTRAS, SOURCES, VALUES, EXPECTED, UNDECIDED = range(11)


class Mismatch(Exception):
    """The head's `key` contradicts the model. Of several, the one with the highest `stage` came closest."""

    def __init__(self, key: str, problem: str, stage: Stage = Stage.OUTPUTS) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.stage = key, stage


def describe_outputs(probe: Probe, names: Sequence[str]) -> str:
    shown = [f"{name!r} {str(list(probe.shape(name))).replace(' ', '')}" for name in names[:_MOST_SHOWN]]
    return ", ".join(shown) + (f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else "")


def describe_field(head: Head, probe: Probe, field: Field) -> str:
    return describe_outputs(probe, [head.place(part).output.names[0] for part in head.parts(field)])


def check_rank(output: Output, name: str, probe: Probe) -> None:
    shape = probe.shape(name)
    by_point = (output.layout, output.fields, len(shape)) == ("columns", ("keypoints",), 4)  # [B,P,3,N]
    if len(shape) in _RANKS[output.layout] or by_point:
        batch = shape[0] if output.is_batched(len(shape)) else 1
        if 0 not in shape and batch == probe.runs[0].batch:
            return
    raise Mismatch("outputs.layout", f"{describe_outputs(probe, [name])} is not laid out as {output.layout!r}")


def extent(output: Output, shape: tuple[int, ...]) -> tuple[int, int]:
    """(positions, values at each) for one image. A map's position is a cell; another layout's is a box."""
    image = shape[1:] if output.is_batched(len(shape)) else shape
    values = {"flat": 1, "columns": prod(image[:-1]), "map": image[0]}.get(output.layout, image[-1])
    return prod(image) // values, values


def level_boxes(head: Head, output: Output, run: Run) -> list[int]:
    """The number of boxes in each of `output`'s tensors."""
    return [
        extent(output, run.shapes[name])[0] * (head.grid.boxes_per_cell(level) if output.is_map else 1)
        for level, name in enumerate(output.names)
    ]
