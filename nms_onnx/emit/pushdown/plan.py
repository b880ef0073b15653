"""Deciding what moves behind the gate, and reporting it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from nms_onnx.core.errors import Message
from nms_onnx.emit.appended import MakeReader, measure_extent
from nms_onnx.emit.decode import decode, score_bound
from nms_onnx.emit.pushdown.cascade import CascadeReader
from nms_onnx.emit.pushdown.costs import CostModel, get_costs, multiply_adds
from nms_onnx.emit.pushdown.reader import PushedReader, output_views
from nms_onnx.emit.pushdown.stopping import NO_GAIN, Stopper
from nms_onnx.emit.pushdown.walk import walk
from nms_onnx.emit.reading import Extent, Reader
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Builder
from nms_onnx.ir.editor import builder_for
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.cascade import Cascade
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings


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
    dense: frozenset[str] | None = None  # the network's tensors that are still computed; None for all


def plan_pushdown(
    traced: TracedModel,
    head: Head,
    settings: Settings,
    costs: CostModel | None = None,
    untouched: Collection[str] = (),
    cascade: Cascade | None = None,
) -> Plan:
    """The tensors `untouched` stay as the network computes them."""
    if not settings.pushdown:
        return Plan(Pushdown(False, "off"))
    if settings.device.caps_candidates:
        return Plan(
            Pushdown(
                False, Message("not used with {--target=}, where no shape may depend on the photo", settings.target)
            )
        )
    steps = walk(traced)
    views, refusals = output_views(steps, head)
    if not views:
        return Plan(Pushdown(False, "nothing moved: the outputs cannot be traced back to cells", stops=refusals))
    power = head.scores.objectness_power if "objectness" in head.fields else head.scores.class_power
    threshold = min([settings.conf, *settings.class_conf.values()]) ** (1 / power)
    stop = Stopper(steps, next(iter(views.values())).grid, threshold, costs or get_costs())
    stop.dense |= set(untouched)
    stop.dense |= topology.upstream(traced.made_by, [probe.tensor for probe in cascade or ()])
    steps.fed = frozenset(untouched)

    def make_reader(g: Builder, traced: TracedModel, head: Head, extent: Extent) -> PushedReader:
        if cascade:
            return CascadeReader(g, traced, head, extent, steps, views, stop, cascade)
        return PushedReader(g, traced, head, extent, steps, views, stop)

    whole = {head.masks.prototypes} if head.masks.prototypes else set()  # an output, so needed at every cell
    # Reading a tensor keeps all that it is computed from, which may include steps that were to be moved.
    while True:
        reader = _rehearse(traced, head, make_reader)
        assert isinstance(reader, PushedReader)
        needed = topology.upstream(traced.made_by, reader.lowering.host_reads | whole)
        if needed <= stop.dense:
            break
        stop.dense |= needed

    lowering = reader.lowering
    stops = refusals | {
        str(step.tensor): stop.reason(step, shared) for step, shared in lowering.stops.items() if step.tensor
    }
    if not cascade and _time_saved(reader, stop) < 0:
        return Plan(Pushdown(False, f"nothing moved: {NO_GAIN}", stops=stops))
    moved = {
        str(step.tensor): len(columns) / step.kernel.outputs for step, columns in lowering.moved.items() if step.kernel
    }
    work = sum(multiply_adds(traced, traced.made_by[name]) * part for name, part in moved.items())
    work_share = work / max(1, sum(multiply_adds(traced, node) for node in traced.proto.graph.node))
    report = Pushdown(True, _summary(moved, work_share), tuple(moved), work_share, stops)
    return Plan(report, make_reader, frozenset(stop.dense))


def _rehearse(traced: TracedModel, head: Head, make_reader: MakeReader) -> Reader:
    """Emit the head's nodes to no model, to see what they read and how many they are."""
    g = builder_for(traced.proto)
    reader = make_reader(g, traced, head, measure_extent(g, traced, head))
    reader.screen(lambda estimates: estimates)
    decode(reader, reader.select(score_bound(reader)))
    return reader


def _time_saved(reader: PushedReader, stop: Stopper) -> float:
    """Estimate the microseconds saved: the nodes that go, less their part that stays dense and the nodes added."""
    traced, lowering, costs = reader.traced, reader.lowering, stop.costs
    kernels = {step.tensor: step.kernel for step in lowering.moved}
    dropped = [node for node in traced.proto.graph.node if traced.live.intersection(node.output) - stop.dense]
    saved = sum(costs.node_time(traced, node, kernels.get(node.output[0])) for node in dropped)
    for step, columns in lowering.repeated.items():
        if step.tensor:
            whole = costs.node_time(traced, traced.made_by[step.tensor], step.kernel)
            saved -= whole * len(columns) / step.view.columns.size
    added = len(reader.g.nodes) - len(_rehearse(traced, reader.head, Reader).g.nodes) - len(dropped)
    return saved * stop.scale * (1 - stop.share) - added * costs.node


def _summary(moved: dict[str, float], work_share: float) -> str:
    if not moved:
        return "boxes are decoded only where a score is high enough"
    count = "1 convolution" if len(moved) == 1 else f"{len(moved)} convolutions"
    return f"{count} ({work_share:.0%} of the model's arithmetic) and decoding run only where a score is high enough"
