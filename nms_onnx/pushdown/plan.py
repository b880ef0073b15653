"""Where the pass stops: at what something dense needs too, at a node with no rule, or where it would not pay."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from nms_onnx.graph.appended import MakeReader, builder_for, measure_extent
from nms_onnx.graph.decode import decode, score_bound
from nms_onnx.graph.reading import Extent, Reader
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Builder
from nms_onnx.pushdown import costs
from nms_onnx.pushdown.reader import PushedReader, output_views
from nms_onnx.pushdown.steps import Step, Steps
from nms_onnx.pushdown.views import Domain
from nms_onnx.pushdown.walk import walk
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings

_SHARED, _NO_GAIN = "the dense part needs it too", "moving it would cost more than it saves"


@dataclass(frozen=True)
class Pushdown:
    """What moved behind the confidence filter, where the pass stopped, and why."""

    applied: bool
    summary: str
    convolutions: tuple[str, ...] = ()  # by output tensor
    work_share: float = 0.0  # of the model's multiply-adds
    stops: dict[str, str] = field(default_factory=dict)  # by tensor: the reason
    fell_back: bool = False  # the model failed verification with pushdown, and was written without it


@dataclass(frozen=True)
class Plan:
    report: Pushdown
    make_reader: MakeReader = Reader
    dense: frozenset[str] | None = None  # the host's tensors that are still computed; None for all


def plain_plan(failure: Exception) -> Plan:
    """For a second try, after the pushed-down model has failed verification."""
    return Plan(Pushdown(False, f"left out, since only the plain graph verifies: {failure}", fell_back=True))


def plan_pushdown(probe: Probe, head: Head, settings: Settings) -> Plan:
    if not settings.pushdown:
        return Plan(Pushdown(False, "off"))
    if settings.device.caps_candidates:
        return Plan(Pushdown(False, f"not used for the {settings.target} target, which keeps the network dense"))
    steps = walk(probe)
    views, refusals = output_views(steps, head)
    if not views:
        return Plan(Pushdown(False, "nothing moved: the pass cannot see through the outputs", stops=refusals))
    power = head.scores.objectness_power if "objectness" in head.fields else head.scores.class_power
    threshold = min([settings.conf, *settings.class_conf.values()]) ** (1 / power)
    stop = _Stop(steps, next(iter(views.values())).grid, threshold)

    def make_reader(g: Builder, probe: Probe, head: Head, extent: Extent) -> PushedReader:
        return PushedReader(g, probe, head, extent, steps, views, stop)

    # Reading a tensor keeps all that it is computed from, which may include steps that were to be moved.
    while True:
        reader = _rehearse(probe, head, make_reader)
        assert isinstance(reader, PushedReader)
        needed = topology.upstream(probe.made_by, [*reader.lowering.host_reads, *filter(None, [head.masks.prototypes])])
        if needed <= stop.dense:
            break
        stop.dense |= needed

    lowering = reader.lowering
    stops = refusals | {
        str(step.tensor): stop.reason(step, shared) for step, shared in lowering.stops.items() if step.tensor
    }
    if _time_saved(reader, stop) < 0:
        return Plan(Pushdown(False, f"nothing moved: {_NO_GAIN}", stops=stops))
    moved = {
        str(step.tensor): len(columns) / step.kernel.outputs for step, columns in lowering.moved.items() if step.kernel
    }
    work = sum(costs.multiply_adds(probe, probe.made_by[name]) * part for name, part in moved.items())
    work_share = work / max(1, sum(costs.multiply_adds(probe, node) for node in probe.host.proto.graph.node))
    report = Pushdown(True, _summary(moved, work_share, stops), tuple(moved), work_share, stops)
    return Plan(report, make_reader, frozenset(stop.dense))


def _rehearse(probe: Probe, head: Head, make_reader: MakeReader) -> Reader:
    """Emit the head's nodes to no model, to see what they read and how many they are."""
    g = builder_for(probe.host.proto)
    reader = make_reader(g, probe, head, measure_extent(g, probe, head))
    decode(reader, reader.select(score_bound(reader)))
    return reader


def _time_saved(reader: PushedReader, stop: "_Stop") -> float:
    """Microseconds, estimated: the host's nodes that go, less the part of them that stays dense and the nodes added."""
    probe, lowering = reader.probe, reader.lowering
    dropped = [node for node in probe.host.proto.graph.node if probe.live.intersection(node.output) - stop.dense]
    saved = sum(costs.node_time(probe, node) for node in dropped)
    for step, columns in lowering.repeated.items():
        if step.tensor:
            saved -= costs.node_time(probe, probe.made_by[step.tensor]) * len(columns) / step.view.columns.size
    added = len(reader.g.nodes) - len(_rehearse(probe, reader.head, Reader).g.nodes) - len(dropped)
    return saved * stop.scale * (1 - stop.share) - added * costs.NODE


def _summary(moved: dict[str, float], work_share: float, stops: dict[str, str]) -> str:
    if not moved:
        return f"decoding runs only on passing cells; stopped because {', and '.join(sorted({*stops.values()}))}"
    convolutions = f"{len(moved)} convolution{'s' * (len(moved) > 1)} ({work_share:.0%} of the model's arithmetic)"
    return f"{convolutions} and decoding run only on passing cells"


class _Stop:
    """Says whether to read a step from the host instead of emitting it again."""

    def __init__(self, steps: Steps, grid: Domain, threshold: float) -> None:
        self.steps = steps
        self.dense: set[str] = set()
        self._too_small: set[Step] = set()
        first, network = steps.probe.runs[0], steps.probe.network
        self.scale = prod(network.size) / prod(first.size)  # from the first probe run to the usual size
        self.share = costs.passing_share(threshold, self._cells(grid) / first.batch)

    def __call__(self, step: Step, wanted: np.ndarray, everywhere: bool) -> bool:
        if step.tensor is None or step.tensor in self.dense:
            return step.tensor is not None
        if step.kernel is None and not step.levels:
            return False
        if everywhere and step.kernel:  # split the convolution, so that only the gate's channels stay dense?
            deferred = step.kernel.outputs - len(wanted)
            return not deferred or step.kernel.groups > 1 or self._own_saving(step, self.share, deferred) <= 0
        if self._saving(step, self.share, depth=0) <= 0:
            self._too_small.add(step)
        return step in self._too_small

    def reason(self, step: Step, needed_densely: bool) -> str:
        if step.emit is None and not needed_densely:
            return self.steps.refusals.get(str(step.tensor), "it is an input")
        return _NO_GAIN if step in self._too_small else _SHARED

    def _cells(self, grid: Domain) -> float:
        return prod(length[0] for length in grid.lengths.values()) * self.scale

    def _own_saving(self, step: Step, share: float, deferred: int) -> float:
        cells = self._cells(step.view.grid)
        if step.kernel is None:
            return costs.saving_by_level(step.levels, cells * deferred)
        return costs.saving(step.kernel, cells, share, deferred)

    def _saving(self, step: Step, share: float, depth: int) -> float:
        """From moving a convolution or a join of levels, and the convolutions above it that are worth moving."""
        wider = costs.widened(share, step.kernel) if step.kernel else share
        above = self._convolutions_above(step) if depth < 6 else []
        further = sum(max(0.0, self._saving(each, wider, depth + 1)) for each in above)
        return self._own_saving(step, share, step.view.columns.size) + further

    def _convolutions_above(self, step: Step) -> list[Step]:
        seen: dict[Step, None] = {}
        waiting = self.steps.parents(step)
        while waiting:
            parent = waiting.pop()
            if parent not in seen and parent.tensor not in self.dense:
                seen[parent] = None
                waiting += [] if parent.kernel else self.steps.parents(parent)
        return [each for each in seen if each.kernel]
