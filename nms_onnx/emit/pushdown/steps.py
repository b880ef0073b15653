"""A network restated as steps, each of which computes some columns of a cell from other columns."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from onnx import NodeProto

from nms_onnx.emit.pushdown.views import Domain, Length, Map, NoRule, View
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.quantisation import Rounding, real_constant
from nms_onnx.ir.tracing import TracedModel

if TYPE_CHECKING:
    from nms_onnx.emit.pushdown.cells import Cells
    from nms_onnx.emit.pushdown.lowering import Lowering

# Emits [n, len(wanted)] for the step's own columns `wanted`, counted from 0; for every cell if `cells` is None.
Emit = Callable[["Lowering", np.ndarray, "Cells | None"], Tensor]


class Kernel(NamedTuple):
    """What the cost model needs to know of a convolution."""

    taps: int  # cells that one output reads
    inputs: int
    outputs: int
    groups: int
    int8: bool  # the network computes it in integers


@dataclass(eq=False)
class Step:
    tensor: str | None  # the network's tensor that holds the same columns
    view: View
    first: int  # its columns are numbered from here
    inputs: Sequence[np.ndarray] = ()  # the columns that it reads
    emit: Emit | None = None  # None: it can only be read from the network
    kernel: Kernel | None = None  # of a convolution
    levels: int = 0  # that it joins
    rounding: Rounding | None = None  # of a step that rounds to int8
    fused_with: "Step | None" = None  # the step before it, where one int8 kernel computes both
    # Emits [cells,1], at least the largest of some columns, where that is cheaper to find further up; or declines.
    largest: Callable[["Lowering", np.ndarray], Tensor | None] = lambda lowering, wanted: None


@dataclass
class Steps:
    traced: TracedModel
    views: dict[str, View] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # by tensor: why there is no view of it
    fed: frozenset[str] = frozenset()  # tensors that will come from another model, in no runtime's own layout
    _steps: list[Step] = field(default_factory=list)
    _count: int = 0

    def shape(self, name: str) -> list[Length]:
        if name not in self.traced.runs[0].shapes:
            raise NoRule("it is not a tensor")
        shapes = [run.shapes[name] for run in self.traced.runs]
        if len(set(map(len, shapes))) > 1 or any(0 in shape for shape in shapes):
            raise NoRule("its shape is irregular")
        return list(zip(*shapes, strict=True))

    @property
    def batch(self) -> Length:
        return tuple(run.batch for run in self.traced.runs)

    def constant(self, node: NodeProto, index: int) -> np.ndarray | None:
        """The node's input, which must be constant, or None where it has no such input."""
        if index >= len(node.input) or not node.input[index]:
            return None
        value = real_constant(self.traced, node.input[index])
        if value is None:
            raise NoRule("its weights or parameters are not plain constants")
        return value

    def view(self, name: str) -> View:
        if name not in self.views:
            raise NoRule("the cells of its input are not known")
        return self.views[name]

    def add(
        self, tensor: str | None, numbered_from_0: View, inputs: Sequence[np.ndarray] = (), emit: Emit | None = None
    ) -> Step:
        view = numbered_from_0.with_columns(numbered_from_0.columns + self._count)
        self._steps.append(Step(tensor, view, self._count, inputs, emit))
        self._count += view.columns.size
        return self._steps[-1]

    def read_as(self, name: str, grid: Domain, axes: Iterable[Iterable[int | str]]) -> View:
        """A view of a tensor that will be read from the network as it is."""
        axes = [tuple(axis) for axis in axes]
        count = int(np.prod([factor for axis in axes for factor in axis if isinstance(factor, int)]))
        return self.add(name, View.make(grid, axes, np.arange(count))).view

    def as_map(self, name: str) -> View:
        """The view of a [B,C,H,W] tensor, made now if it has none."""
        if name not in self.views:
            shape = self.shape(name)
            if len(shape) != 4 or shape[0] != self.batch or len(set(shape[1])) > 1:
                raise NoRule("it is not a [B,C,H,W] map")
            like = View.of_map(Map(shape[0], shape[2], shape[3]), np.arange(shape[1][0]))
            self.views[name] = self.read_as(name, like.grid, like.axes)
        return self.views[name]

    def owners(self, columns: np.ndarray) -> list[tuple[Step, np.ndarray]]:
        """The steps behind `columns`, each with those of its own columns that are used, in order of appearance."""
        waiting = columns[np.sort(np.unique(columns, return_index=True)[1])]
        found = []
        while len(waiting):
            step = self._steps[bisect_right(self._steps, waiting[0], key=lambda step: step.first) - 1]
            own = (waiting >= step.first) & (waiting < step.first + step.view.columns.size)
            found.append((step, waiting[own] - step.first))
            waiting = waiting[~own]
        return found

    def find_step(self, tensor: str) -> Step | None:
        """The step that computes `tensor`, or None if that only rearranges other steps' columns."""
        return next((step for step in reversed(self._steps) if step.tensor == tensor), None)

    def parents(self, step: Step) -> list[Step]:
        return [parent for parent, _ in self.owners(np.concatenate(step.inputs))] if step.inputs else []
