"""Where pushdown stops: at what something dense needs too, at a node with no rule, or where it would not pay."""

from collections.abc import Collection
from math import prod

import numpy as np

from nms_onnx.emit.pushdown.costs import CostModel, widen_share
from nms_onnx.emit.pushdown.steps import Step, Steps
from nms_onnx.emit.pushdown.views import Domain

SHARED, NO_GAIN = "the dense part needs it too", "moving it would cost more than it saves"
DEEPEST = 6  # convolutions to look ahead; by then a 3x3 chain reads every cell


class Stopper:
    """Says whether to read a step from the network instead of emitting it again."""

    def __init__(self, steps: Steps, grid: Domain, threshold: float, costs: CostModel) -> None:
        self.steps, self.costs = steps, costs
        self.dense: set[str] = set()
        self._too_small: set[Step] = set()
        first, network = steps.traced.runs[0], steps.traced.input
        self.scale = prod(network.size) / prod(first.size)  # from the first traced run to the usual size
        self.share = costs.share(threshold, self.count_cells(grid) / first.batch)

    def __call__(self, step: Step, wanted: np.ndarray, everywhere: bool) -> bool:
        if step.tensor is None:
            return False
        if step.tensor in self.dense:
            return True
        if step.fused_with is not None:  # reading between the two would undo their int8 kernel
            return step.fused_with.emit is None or self(step.fused_with, wanted, everywhere)
        if step.kernel is None and not step.levels:
            return False
        if everywhere and step.kernel:  # split the convolution, so that only the gate's channels stay dense?
            deferred = step.kernel.outputs - len(wanted)
            return not deferred or step.kernel.groups > 1 or self._own_saving(step, self.share, deferred) <= 0
        if self._saving(step, self.share, depth=0) <= 0:
            self._too_small.add(step)
        return step in self._too_small

    def reason(self, step: Step, needed_densely: bool) -> str:
        step = step.fused_with or step
        if step.emit is None and not needed_densely:
            return self.steps.refusals.get(str(step.tensor), "it is an input")
        return NO_GAIN if step in self._too_small else SHARED

    def count_cells(self, grid: Domain) -> float:
        """At the network's usual size."""
        return prod(length[0] for length in grid.lengths.values()) * self.scale

    def _own_saving(self, step: Step, share: float, deferred: int) -> float:
        cells = self.count_cells(step.view.grid)
        if step.kernel is None:
            return self.costs.saving_by_level(step.levels, cells * deferred)
        return self.costs.saving(step.kernel, cells, share, deferred)

    def _saving(self, step: Step, share: float, depth: int) -> float:
        """From moving a convolution or a join of levels, and the convolutions above it that are worth moving."""
        wider = widen_share(share, step.kernel) if step.kernel else share
        above = convolutions_above(self.steps, step, self.dense) if depth < DEEPEST else []
        further = sum(max(0.0, self._saving(each, wider, depth + 1)) for each in above)
        return self._own_saving(step, share, step.view.columns.size) + further


def convolutions_above(steps: Steps, step: Step, dense: Collection[str]) -> list[Step]:
    """The nearest convolutions that `step` is computed from, but for those behind the tensors `dense`."""
    seen: dict[Step, None] = {}
    waiting = steps.parents(step)
    while waiting:
        parent = waiting.pop()
        if parent not in seen and parent.tensor not in dense:
            seen[parent] = None
            if parent.kernel is None:
                waiting += steps.parents(parent)
    return [each for each in seen if each.kernel]
