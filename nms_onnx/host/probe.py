"""Running a model to learn its real shapes and constants, since declared ones are often missing or wrong."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.base.sessions import reason
from nms_onnx.host.inputs import declared_shape, input_shape, other_feeds
from nms_onnx.host.loading import Host
from nms_onnx.ir import topology
from nms_onnx.spec.record import NetworkInput

Feeds = dict[str, np.ndarray]

# Every side differs, so that an axis that follows the input cannot pass for a constant one.
_FREE_SIZES = (((320, 256), (192, 128)), ((768, 640), (512, 384)))
_ODD_SIZES = ((203, 141), (208, 144))  # shows how grids round, where the model takes one


@dataclass(frozen=True)
class Run:
    batch: int
    size: tuple[int, int]
    shapes: dict[str, tuple[int, ...]]
    values: Feeds  # the outputs, and computed tensors that do not depend on the image's pixels


@dataclass(frozen=True)
class Probe:
    """One run for a fixed model; several, at different batches and sizes, for a free one."""

    host: Host
    network: NetworkInput
    runs: tuple[Run, ...]
    live: frozenset[str]  # tensors that depend on the inputs' values
    types: dict[str, int]

    @cached_property
    def made_by(self) -> dict[str, NodeProto]:
        return topology.producers(self.host.proto.graph.node)

    @cached_property
    def weights(self) -> dict[str, TensorProto]:
        return {tensor.name: tensor for tensor in self.host.proto.graph.initializer}

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.host.proto.graph.output]

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape in the first run."""
        return self.runs[0].shapes.get(name, ())

    def constant(self, name: str) -> np.ndarray | None:
        """The tensor's value, if no input can change it and it is at hand."""
        if name in self.weights:
            tensor = self.weights[name]
            return None if tensor.data_location == TensorProto.EXTERNAL else numpy_helper.to_array(tensor)
        if name in self.live or name not in self.runs[0].values:
            return None
        first, *others = (run.values[name] for run in self.runs)
        return first if all(np.array_equal(first, other) for other in others) else None


def probe_feeds(host: Host, network: NetworkInput, batch: int, size: tuple[int, int]) -> Feeds:
    noise = np.random.default_rng(0).random(input_shape(network, batch, size), np.float32)
    image = (noise * 255 if network.dtype == "uint8" else noise).astype(network.dtype, copy=False)
    return {network.name: image, **other_feeds(host.proto, batch)}


def run(host: Host, session: ort.InferenceSession, feeds: Feeds) -> Feeds:
    try:
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no base class
        shapes = ", ".join(str(list(value.shape)) for value in feeds.values())
        raise InputError(
            f"{host.label} does not run on an input of shape {shapes}: {reason(error)}\n"
            "If its size is free, give one that it takes with --size. Otherwise export it again."
        ) from error


def probe(host: Host, network: NetworkInput, notes: list[str]) -> Probe:
    """Measure `host`. An axis that is declared free but does not work as such comes back fixed."""
    live = _live_tensors(host)
    prober = _Prober(host, network, live)
    if network.free_size and not prober.sizes:
        notes.append(f"fixed the size at {network.size[0]}x{network.size[1]}: the model fails at other sizes")
        network = replace(network, free_size=False)
    sizes = prober.sizes or [network.size]
    runs = [prober.measure(network.batch or 1, size) for size in sizes]
    if network.batch is None:
        if batched := prober.try_batch(runs[-1]):
            runs.append(batched)
        else:
            notes.append("fixed the batch at 1: it is declared free, but the model does not keep images apart")
            network = replace(network, batch=1)
    return Probe(host, network, tuple(runs), live, prober.types)


def _live_tensors(host: Host) -> frozenset[str]:
    live = {value.name for value in host.proto.graph.input}
    for node in host.proto.graph.node:
        reads_values = node.op_type not in ("Shape", "Size") and not live.isdisjoint(topology.reads(node))
        if reads_values or node.op_type.startswith("Random"):
            live.update(node.output)
    return frozenset(live)


def _refuse_huge_outputs(graph: GraphProto) -> None:
    """Apply the limits that inferred shapes already show to be passed, before running the model takes the memory."""
    for output in graph.output:
        shape = [size or 1 for size in declared_shape(output)]
        limits.enforce(f"the number of values in the output {output.name!r}", prod(shape), limits.MAX_SCORES)
        boxes = max(shape, default=1) if len(shape) < 4 else min(prod(shape[1:-1]), prod(shape[2:]))  # at least
        limits.enforce(f"the number of boxes in the output {output.name!r}", boxes, limits.MAX_BOXES)


class _Prober:
    """A session on a copy of the model that also returns every tensor's shape, and the static tensors."""

    def __init__(self, host: Host, network: NetworkInput, live: frozenset[str]) -> None:
        self.host, self.network = host, network
        self.done: dict[tuple[int, tuple[int, int]], Run] = {}
        try:
            model = shape_inference.infer_shapes(host.proto, data_prop=True)
        except (shape_inference.InferenceError, ValueError, RuntimeError):
            model = host.copy().proto  # ONNX Runtime will name the fault
        graph = model.graph
        _refuse_huge_outputs(graph)
        typed = [*graph.input, *graph.value_info, *graph.output]
        self.types = {value.name: value.type.tensor_type.elem_type for value in typed}
        self.types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        containers = {value.name for value in typed if value.type.WhichOneof("value") not in ("tensor_type", None)}
        if unusable := containers & {output.name for output in graph.output}:
            raise InputError(f"the output {min(unusable)!r} of {host.label} is not a tensor. Export raw outputs only.")
        graph.ClearField("value_info")
        made_by = topology.producers(graph.node)
        read_live = {name for node in graph.node if not live.isdisjoint(node.output) for name in node.input}
        self.kept = [output.name for output in graph.output]
        for name in sorted((read_live & made_by.keys()) - live - containers - set(self.kept)):
            if made_by[name].op_type != "DequantizeLinear":  # quantised weights stay out of reach of pushdown
                self.kept.append(name)
                graph.output.add(name=name)
        self.measured = [name for name in (*(value.name for value in graph.input), *made_by) if name not in containers]
        for name in self.measured:
            graph.node.append(helper.make_node("Shape", [name], [f"{name} (shape)"]))
            graph.output.add(name=f"{name} (shape)")
        self.session = host.with_proto(model).session(optimise=False)

    def measure(self, batch: int, size: tuple[int, int]) -> Run:
        if (batch, size) not in self.done:
            results = run(self.host, self.session, probe_feeds(self.host, self.network, batch, size))
            shapes = {name: tuple(results[f"{name} (shape)"].tolist()) for name in self.measured}
            shapes |= {tensor.name: tuple(tensor.dims) for tensor in self.host.proto.graph.initializer}
            self.done[batch, size] = Run(batch, size, shapes, {name: results[name] for name in self.kept})
        return self.done[batch, size]

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """Sizes at which a model of free size really runs."""
        if not self.network.free_size:
            return []
        working = next((list(pair) for pair in _FREE_SIZES if all(map(self._runs_at, pair))), [])
        return working + [size for size in _ODD_SIZES if working and self._runs_at(size)]

    def _runs_at(self, size: tuple[int, int]) -> bool:
        with suppress(InputError):
            return bool(self.measure(self.network.batch or 1, size))
        return False

    def try_batch(self, single: Run) -> Run | None:
        with suppress(InputError):
            batched = self.measure(3, single.size)
            pairs = [(single.shapes[out.name], batched.shapes[out.name]) for out in self.host.proto.graph.output]
            if all(one[:1] == (1,) and three == (3, *one[1:]) for one, three in pairs):
                return batched
        return None
