"""Reading an output's shape under a layout, and saying where a head contradicts a model."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from math import prod

import numpy as np

from nms_onnx.ir.tracing import Run, TracedModel
from nms_onnx.reference.decode import field_values
from nms_onnx.spec.head import Field, Head, Output

_RANKS = {"rows": (2, 3, 4, 5), "columns": (2, 3), "map": (4,), "map-last": (4,), "flat": (1, 2)}
_MOST_SHOWN = 6
_FEW_ROWS = 500


class Stage(IntEnum):
    """The checks that a head goes through, in order."""

    OUTPUTS, COLUMNS, ROWS, BOXES, FORM, SCORES, EXTRAS, SOURCES, VALUES, EXPECTED, UNDECIDED = range(11)


class Mismatch(Exception):
    """The head's `key` contradicts the model. Of several, the one with the highest `stage` came closest."""

    def __init__(self, key: str, problem: str, stage: Stage = Stage.OUTPUTS) -> None:
        super().__init__(f"{key}: " + problem)
        self.key, self.stage = key, stage


def describe_outputs(traced: TracedModel, names: Sequence[str]) -> str:
    shown = [f"{name!r} {str(list(traced.shape(name))).replace(' ', '')}" for name in names[:_MOST_SHOWN]]
    return ", ".join(shown) + (f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else "")


def describe_field(head: Head, traced: TracedModel, field: Field) -> str:
    return describe_outputs(traced, [head.place(part).output.names[0] for part in head.parts(field)])


def check_rank(output: Output, name: str, traced: TracedModel) -> None:
    shape = traced.shape(name)
    by_point = (output.layout, output.fields, len(shape)) == ("columns", ("keypoints",), 4)  # [B,P,3,N]
    by_cell = output.shared_classes and output.layout == "map-last" and len(shape) in (2, 3)  # [B,cells,F]
    if len(shape) in _RANKS[output.layout] or by_point or by_cell:
        batch = shape[0] if output.is_batched(len(shape)) else 1
        if 0 not in shape and batch == traced.runs[0].batch:
            return
    raise Mismatch("outputs.layout", f"{describe_outputs(traced, [name])} is not laid out as {output.layout!r}")


def extent(output: Output, shape: tuple[int, ...]) -> tuple[int, int]:
    """(positions, values at each) for one image. A map's position is a cell; another layout's is a box."""
    image = shape[1:] if output.is_batched(len(shape)) else shape
    values = {"flat": 1, "columns": prod(image[:-1]), "map": image[0]}.get(output.layout, image[-1])
    return prod(image) // values, values


def map_stride(traced: TracedModel, rows: int, columns: int) -> int:
    """The power of two at which the input gives a map of so many cells, or 0."""
    (width, height), strides = traced.runs[0].size, (2**power for power in range(10))
    return next((x for x in strides if abs(width / x - columns) < 1 and abs(height / x - rows) < 1), 0)


def level_boxes(head: Head, output: Output, run: Run) -> list[int]:
    """The number of boxes in each of `output`'s tensors."""
    return [
        extent(output, run.shapes[name])[0] * (head.grid.boxes_per_cell(level) if output.is_map else 1)
        for level, name in enumerate(output.names)
    ]


def within_unit(values: np.ndarray) -> np.ndarray:
    """For each column of [N,width], whether it could hold probabilities. NaN does not count against it."""
    return (np.fmin.reduce(values, axis=0, initial=0) >= -1e-3) & (np.fmax.reduce(values, axis=0, initial=0) <= 1.01)


class Sample:
    def __init__(self, tensors: Mapping[str, np.ndarray], is_response: bool = False) -> None:
        self.tensors = tensors
        self.is_response = is_response  # each convolution gave its own constant, so equal values have one source
        self._values: dict[object, np.ndarray] = {}
        self._bounded: dict[object, np.ndarray] = {}
        self._whole: dict[str, bool] = {}

    def values(self, head: Head, field: Field) -> np.ndarray:
        """[N,width] of the first image."""
        key = _key(head, field)
        if key not in self._values:
            self._values[key] = field_values(head, self.tensors, field)
        return self._values[key]

    def few(self, head: Head, field: Field) -> np.ndarray:
        """Rows from every level, for questions about columns."""
        values = self.values(head, field)
        return values[:: len(values) // _FEW_ROWS | 1]

    def bounded(self, head: Head, field: Field) -> np.ndarray:
        """For each of a field's columns, whether it could hold probabilities."""
        key = _key(head, field)
        if key not in self._bounded:
            self._bounded[key] = within_unit(self.few(head, field) if self.is_response else self.values(head, field))
        return self._bounded[key]

    def all_bounded(self, name: str) -> bool:
        if name not in self._whole:
            self._whole[name] = bool(within_unit(self.tensors[name].ravel()))
        return self._whole[name]


def _key(head: Head, field: Field) -> object:
    places = map(head.place, head.parts(field))
    return tuple((output.names, output.layout, output.shared_classes, *columns) for output, *columns in places)
