"""Rough times in microseconds, to tell where moving work pays. They affect speed, never results."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import prod

from onnx import NodeProto

from nms_onnx.emit.pushdown.steps import Kernel
from nms_onnx.ir.tracing import TracedModel

# Counted in what `cells` and `rules/convolution` emit.
_NODES_FOR_NEIGHBOURS, _NODES_FOR_PRODUCT, _NODES_FOR_LEVEL, _NODES_FOR_ROUNDING = 14, 2, 6, 4
_PASSES_FOR_NEIGHBOURS = (
    8  # over the map of cells: MaxPool, two Pads, Cast, Mul, NonZero and CumSum, which counts twice
)
_FREE = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Constant", "Shape")  # they copy nothing
USUAL_THRESHOLD = 0.25


@dataclass(frozen=True)
class CostModel:
    """The defaults are what scripts/tools/measure_costs.py prints, rounded: ONNX Runtime 1.32 on one Zen 5 thread."""

    node: float = 1.5  # to run any small node, once the network has emptied the caches
    value: float = 1 / 8_000  # one pass over one value
    multiply_add: float = 1 / 100_000
    depthwise_multiply_add: float = 1 / 80_000
    int8_multiply_add: float = 1 / 300_000
    channel_block: int = 16  # a dense convolution computes its output channels in blocks of this many
    # Cells that pass on ordinary photos at the usual threshold: this many, or this share of a large input's.
    passing_cells: float = 35
    passing_share: float = 0.004
    passing_power: float = 0.4  # their number grows as the threshold falls, by this power of it

    def share(self, threshold: float, cells: float) -> float:
        """Of `cells`, those that pass. A high threshold changes nothing, so one plan serves all from the usual up."""
        usual = max(self.passing_share, self.passing_cells / cells)
        growth = (USUAL_THRESHOLD / min(max(threshold, 1e-9), USUAL_THRESHOLD)) ** self.passing_power
        return min(1.0, usual * growth)

    def saving(self, kernel: Kernel, cells: float, share: float, deferred: int) -> float:
        """From computing `deferred` output channels at a `share` of `cells`, instead of at all of them."""
        products = kernel.taps * kernel.inputs // kernel.groups
        dropped = self._in_blocks(kernel.outputs) - self._in_blocks(kernel.outputs - deferred)
        dense = dropped * products * self._multiply_add(kernel) + 2 * deferred * self.value
        copies = 3 if kernel.groups > 1 else 1  # a grouped product rearranges its patches, or multiplies and then sums
        gathered = deferred * products * self.multiply_add + copies * kernel.taps * kernel.inputs * self.value
        # Whichever side of the convolution is read densely has to be laid out in rows first. Integers already are.
        laying_out = 0 if kernel.int8 else (kernel.inputs - deferred) * self.value
        nodes = _NODES_FOR_PRODUCT + (_NODES_FOR_ROUNDING if kernel.int8 else 0)
        if kernel.taps > 1:
            nodes += _NODES_FOR_NEIGHBOURS
            laying_out += _PASSES_FOR_NEIGHBOURS * self.value
        return cells * (dense - share * gathered - laying_out) - nodes * self.node

    def saving_by_level(self, levels: int, values: float) -> float:
        """From gathering in each level, instead of joining the levels' `values` densely and gathering once."""
        return 2 * values * self.value - levels * _NODES_FOR_LEVEL * self.node

    def node_time(self, traced: TracedModel, node: NodeProto, kernel: Kernel | None) -> float:
        """Of one of the network's nodes, in the first traced run."""
        values = 0 if node.op_type in _FREE else prod(traced.shape(node.output[0]))
        if kernel is None:
            return values * self.value + multiply_adds(traced, node) * self.multiply_add
        padded = multiply_adds(traced, node) * self._in_blocks(kernel.outputs) / kernel.outputs
        return values * self.value + padded * self._multiply_add(kernel)

    def _in_blocks(self, channels: int) -> int:
        return -(-channels // self.channel_block) * self.channel_block

    def _multiply_add(self, kernel: Kernel) -> float:
        if kernel.groups == kernel.inputs > 1:
            return self.depthwise_multiply_add
        return self.int8_multiply_add if kernel.int8 else self.multiply_add


# Only dense arithmetic costs anything, and no cell passes: pushdown goes as far as its rules reach.
ALWAYS_PUSH = CostModel(node=0, value=1e-15, channel_block=1, passing_cells=0, passing_share=0)

_assumed = ContextVar("cost model", default=CostModel())  # noqa: B039  (it is frozen)


def get_costs() -> CostModel:
    return _assumed.get()


@contextmanager
def use_costs(costs: CostModel) -> Iterator[None]:
    """Plan with `costs` inside this block, in calls such as `append` that do not take a cost model themselves."""
    token = _assumed.set(costs)
    try:
        yield
    finally:
        _assumed.reset(token)


def widen_share(share: float, kernel: Kernel) -> float:
    """The share of cells that a kernel reads. Passing cells cluster, so their neighbours overlap."""
    return min(1.0, share * kernel.taps**0.5)


def multiply_adds(traced: TracedModel, node: NodeProto) -> int:
    """Of a convolution, in the first traced run."""
    if "Conv" not in node.op_type or len(node.input) < 2:
        return 0
    return prod(traced.shape(node.output[0])) * prod(traced.shape(node.input[1])[1:])
