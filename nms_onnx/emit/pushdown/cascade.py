"""A second gate before the usual one, so that the scores too are computed at some cells only (docs/cascade.md).

Before: gate <- score branch <- features
After:  gate <- score branch <- Gather(cells) <- features, for the cells where gate <- probe <- features
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nms_onnx.emit.pushdown.lowering import Lowering
from nms_onnx.emit.pushdown.reader import PushedReader, output_views
from nms_onnx.emit.pushdown.steps import Step, Steps
from nms_onnx.emit.pushdown.stopping import DEEPEST, Stopper, convolutions_above
from nms_onnx.emit.pushdown.views import Level, NoRule, Stack, View
from nms_onnx.emit.reading import Extent, Rows, largest
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Builder, Tensor
from nms_onnx.ir.editor import builder_for
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.cascade import ESTIMATES, Cascade
from nms_onnx.spec.head import Field, Head, Output


class Branch(NamedTuple):
    """The convolutions that nothing but one level's gate needs at every cell, from the last one up."""

    level: Level
    convolutions: list[Step]
    inputs: list[str]  # the map that each reads, where a probe may stand


def list_branches(steps: Steps, head: Head) -> list[Branch]:
    """Each level's branch. Raises NoRule where the scores do not come from such branches."""
    traced, field = steps.traced, _gate_field(head)
    if field == "classes" and head.scores.activation == "softmax":
        raise NoRule("its scores are a softmax over all classes")
    output, start, stop, _ = head.place(field)
    view = output_views(steps, head)[0].get(output)
    if view is None:
        raise NoRule("its scores cannot be traced back to the cells of a map")
    assert isinstance(view.grid, Stack)
    lowering = Lowering(builder_for(traced.proto), steps, traced.runs[0].batch, lambda step, *_: bool(step.kernel))
    lowering.rows(view.columns.ravel()[start:stop], None)
    lasts = [step for name in lowering.host_reads if (step := steps.find_step(name)) and step.kernel]
    branches = []
    for level in view.grid.levels:
        chain = [step for step in lasts if step.view.grid == level.map]
        if len(chain) != 1:
            raise NoRule("the scores of a level do not come from one last convolution")
        others = [str(step.tensor) for step in lasts if step is not chain[0]]
        shared = topology.upstream(traced.made_by, [*others, *filter(None, [head.masks.prototypes])])
        while len(chain) < DEEPEST and len(above := convolutions_above(steps, chain[-1], shared)) == 1:
            chain += above
        branches.append(Branch(level, chain, [traced.made_by[str(step.tensor)].input[0] for step in chain]))
    return branches


def _gate_field(head: Head) -> Field:
    return "objectness" if "objectness" in head.fields else "classes"


class CascadeReader(PushedReader):
    """Computes the gate's field only where the probes' estimate passes the gate too."""

    def __init__(
        self,
        g: Builder,
        traced: TracedModel,
        head: Head,
        extent: Extent,
        steps: Steps,
        views: dict[Output, View],
        stop: Stopper,
        cascade: Cascade,
    ) -> None:
        super().__init__(g, traced, head, extent, steps, views, self._stops_at)
        self._stop, self._cascade = stop, cascade
        self._branch: set[Step] | None = None  # the steps behind the first gate, once they have all been emitted

    def _stops_at(self, step: Step, wanted: np.ndarray, everywhere: bool) -> bool:
        if self._branch is None or step in self._branch:
            return step.tensor in self._stop.dense
        return self._stop(step, wanted, everywhere)

    def screen(self, gate: Callable[[Tensor], Tensor]) -> None:
        parts = []
        for probe, level in zip(self._cascade, self.stack.levels, strict=True):
            features = self.lowering.rows(self.lowering.steps.views[probe.tensor].columns.ravel(), None)
            weights = np.array(probe.weights, np.float32)[:, None].repeat(level.anchors, axis=1)
            parts.append(features @ weights + float(probe.bias))
        logits = self.lowering.join_dense(self.stack, parts, 1).reshape(self.extent.batch, self.extent.boxes)
        self._passes = gate(self.g.named(logits.apply("Sigmoid"), ESTIMATES))
        self._screened = super().select(self._passes)
        self._values = super().read(_gate_field(self.head), self._screened)
        self._branch = set(self.lowering.moved)

    def best(self, field: Field) -> Tensor:
        """The value of a box that did not pass means nothing, since `select` leaves it out."""
        best = self._screened.mask.reshape(-1).apply("ScatterElements", self._screened.index, largest(self._values, 1))
        return best.reshape(self.extent.batch, self.extent.boxes)

    def select(self, passes: Tensor) -> Rows:
        return super().select(passes * self._passes)

    def read(self, field: Field, rows: Rows | None) -> Tensor:
        if rows is None or field != _gate_field(self.head):
            return super().read(field, rows)
        return self._values.take(rows.mask.reshape(-1).take(self._screened.index).nonzero())
