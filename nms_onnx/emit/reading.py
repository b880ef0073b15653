"""How later stages get at a head's raw values: a little for every box, and the rest only for boxes that pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.ir.builder import FLOAT, Builder, Dim, Tensor
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Field, Head, Layout


class Extent(NamedTuple):
    """The sizes that a graph works with."""

    batch: Dim
    boxes: Dim  # in each image; -1 where only the outputs tell
    width: Dim  # of the input, in pixels
    height: Dim


@dataclass(frozen=True)
class Rows:
    """Some boxes, as a float [B,N] of ones among zeros, in order of image and then box."""

    mask: Tensor

    @cached_property
    def index(self) -> Tensor:
        """[n]: image x N + box."""
        return self.mask.reshape(-1).nonzero()


def as_rows(values: Any, layout: Layout, batch: Any, per_cell: int, width: Any, rank: int) -> Any:
    """An output as [B,N,width]. It serves tensors and pushdown's views of them alike."""
    if layout == "columns":
        return (values if rank == 3 else values.reshape(batch, width, -1)).transpose(0, 2, 1)
    if layout == "map":
        values = values.reshape(batch, per_cell, width, -1).transpose(0, 1, 3, 2)
    return values if (layout, rank) == ("rows", 3) else values.reshape(batch, -1, width)


def largest(values: Tensor, axis: int) -> Tensor:
    """The maximum along `axis`, or NaN where there is one: ReduceMax alone can lose other values to a NaN."""
    total = values.sum(axis, keep=False)
    return values.max(axis, keep=False) + (total - total)


class Reader:
    """Reads the outputs as the model computes them. Pushdown's reader computes less."""

    def __init__(self, g: Builder, traced: TracedModel, head: Head, extent: Extent) -> None:
        self.g, self.traced, self.head, self.extent = g, traced, head, extent

    def as_float(self, name: str) -> Tensor:
        return self.g.tensor(name) if self.traced.types.get(name) == FLOAT else self.g.tensor(name).cast(FLOAT)

    def columns(self, field: Field) -> tuple[int, int]:
        """A field's columns in its output. A background column is left out, unless a softmax still needs it."""
        _, start, stop, _ = self.head.place(field)
        if field == "classes" and self.head.scores.activation != "softmax":
            return start + (self.head.scores.background == "first"), stop - (self.head.scores.background == "last")
        return start, stop

    def read(self, field: Field, rows: Rows | None) -> Tensor:
        """[n,width] for `rows`, or [B x N,width] for every box."""
        output, offset, _, width = self.head.place(field)
        start, stop = self.columns(field)
        levels = [self.as_float(name) for name in output.names]
        if output.shared_classes:
            levels = [self._for_each_anchor(values, field, level) for level, values in enumerate(levels)]
            start, stop, width = start - offset, stop - offset, self.head.width(field)
        for level, name in enumerate(output.names):
            per_cell, rank = self.head.grid.boxes_per_cell(level), len(self.traced.shape(name))
            levels[level] = as_rows(levels[level], output.layout, self.extent.batch, per_cell, width, rank)
        table = self.g.concat(levels, 1).reshape(-1, width)
        table = table.take(rows.index) if rows else table
        return table if (start, stop) == (0, width) else table.slice(start, stop, 1)

    def _for_each_anchor(self, values: Tensor, field: Field, level: int) -> Tensor:
        """From a map with shared classes, an ordinary map of one field."""
        output = self.head.place(field).output
        axis = 1 if output.layout == "map" else len(self.traced.shape(output.names[level])) - 1
        start, stop, repeats = self.head.channels(field, level)
        return self.g.concat([values.slice(start, stop, axis) for _ in range(repeats)], axis)

    def screen(self, gate: Callable[[Tensor], Tensor]) -> None:
        """Called before anything is read, with the test of scores [B,N]. Only a cascade has a use for it."""

    def best(self, field: Field) -> Tensor:
        """[B,N]: at least the largest of a field's columns, or NaN."""
        (start, stop), output = self.columns(field), self.head.place(field).output
        if output.layout == "columns" and [len(self.traced.shape(name)) for name in output.names] == [3]:
            values = self.as_float(output.names[0]).slice(start, stop, 1)  # far cheaper than transposed
        else:
            values = self.read(field, None)
        return (values if stop - start == 1 else largest(values, 1)).reshape(self.extent.batch, self.extent.boxes)

    def select(self, passes: Tensor) -> Rows:
        return select_rows(passes, [0])


def select_rows(passes: Tensor, always: list[Dim]) -> Rows:
    """The boxes where `passes` [B,N] is 1, and the first image's boxes `always`: empty tensors crash some runtimes."""
    ones = np.ones((1, len(always)), np.float32)
    return Rows(passes.apply("ScatterElements", passes.g.vector(*always).reshape(1, -1), ones, axis=1))
