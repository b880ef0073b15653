"""Running a model to learn its real shapes and constants, since declared ones are often missing or wrong."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from math import gcd, prod

import numpy as np
from msgspec.structs import replace
from onnx import GraphProto, shape_inference

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, RunError
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declared_shape, exported_size, input_shape, other_feeds
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import CONVOLUTIONS, SHAPE_READERS
from nms_onnx.ir.running import Feeds, Runner
from nms_onnx.spec.record import NetworkInput

# Every side differs, so that an axis that follows the input cannot pass for a constant one.
_FREE_SIZES = (((320, 256), (192, 128)), ((768, 640), (512, 384)))
_COMMON_SIDES = (640, 416, 320, 512, 608, 480, 352, 300, 256, 224, 192, 128, 768, 800, 960, 1024, 1280)
_ODD_SIZES = ((203, 141), (208, 144))  # shows how grids round, where the model takes one


@dataclass(frozen=True)
class Run:
    batch: int
    size: tuple[int, int]
    shapes: dict[str, tuple[int, ...]]
    values: Feeds  # the outputs, and computed tensors that do not depend on the image's pixels


@dataclass(frozen=True, kw_only=True)
class TracedModel(LoadedModel):
    """A model and its runs: one if its shapes are fixed, and several, at different batches and sizes, if not."""

    input: NetworkInput
    runs: tuple[Run, ...]
    live: frozenset[str]  # the tensors that depend on the inputs' values
    types: dict[str, int]
    stride: int | None = None  # the multiple that each side should be; known once the size has been free
    needs_stride: bool = False  # we freed the size, and that is proved only for multiples of the stride
    spare_runs: tuple[Run, ...] = ()  # made only to compare with another network
    origin: LoadedModel | None = None  # an earlier network that computes the same outputs from the same inputs

    @property
    def reference(self) -> LoadedModel:
        """The earliest network that takes this one's inputs and gives its results, to verify against."""
        return self.origin or self

    @property
    def other_inputs(self) -> list[str]:
        return [value.name for value in self.proto.graph.input if value.name != self.input.name]

    def follows_batch(self, name: str) -> bool:
        return all(each.shapes[name][:1] == (each.batch,) for each in self.runs)

    def with_usual_size(self, size: tuple[int, int]) -> "TracedModel":
        """For a network of free size: set the size at which photos are given to it."""
        return dataclasses.replace(self, input=replace(self.input, size=size))

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape in the first run."""
        return self.runs[0].shapes.get(name, ())

    def constant(self, name: str) -> np.ndarray | None:
        """As for any model, and also a computed tensor that was the same in every run."""
        if name in self.live or name not in self.runs[0].values:
            return self.stored(name)
        first, *others = (run.values[name] for run in self.runs)
        return first if all(np.array_equal(first, other) for other in others) else None


def noise_feeds(loaded: LoadedModel, network: NetworkInput, batch: int, size: tuple[int, int]) -> Feeds:
    """Noise. Every batch starts with the same image. One of three or more repeats it, and then has a darker one."""
    noise = np.random.default_rng(0).random(input_shape(network, batch, size), np.float32)
    if batch > 2:
        noise[1] = noise[0]
        noise[2] /= 4
    image = (noise * 255 if network.dtype == "uint8" else noise).astype(network.dtype, copy=False)
    return {network.name: image, **other_feeds(loaded.proto, batch)}


def trace_model(loaded: LoadedModel, network: NetworkInput, before: TracedModel | None = None) -> TracedModel:
    """Measure `loaded`. An axis that is declared free but does not work as such comes back fixed.

    `before` is the network that this one was rewritten from. Its first input is run again, for comparison.
    """
    live = _live_tensors(loaded)
    tracer, batch = _Tracer(loaded, network, live), network.batch or 1
    stride, needs_stride = (before.stride, before.needs_stride) if before else (None, False)
    sizes = tracer.free_sizes(stride if needs_stride else None) if network.free_size else []
    if network.free_size and not sizes:
        size = next((size for size in likely_sizes(loaded, network) if tracer.runs_at(batch, size)), network.size)
        network = replace(network, size=size, free_size=False)
    runs = [tracer.measure(batch, size) for size in sizes or [network.size]]
    stride = stride or (_stride(loaded, *runs[:2]) if network.free_size else None)
    if network.batch is None:
        batched = tracer.try_batch(runs[-1])
        if batched is None:
            network = replace(network, batch=1)
        else:
            runs.append(batched)
    earlier = [(run.batch, run.size) for run in (before.runs[:1] if before else ())]
    spare = tuple(tracer.measure(*each) for each in earlier if takes(network, *each) and tracer.runs_at(*each))
    return TracedModel(
        **{each.name: getattr(loaded, each.name) for each in dataclasses.fields(LoadedModel)},
        input=network,
        runs=tuple(runs),
        live=live,
        types=tracer.types,
        stride=stride,
        needs_stride=needs_stride,
        spare_runs=spare,
    )


def likely_sizes(loaded: LoadedModel, network: NetworkInput) -> list[tuple[int, int]]:
    """The sizes to try, likeliest first. A model that is declared free may run only at the one it was exported at."""
    others = [exported_size(loaded.proto), *((side, side) for side in _COMMON_SIDES)]
    return [network.size, *(others if network.free_size else ())]


def takes(network: NetworkInput, batch: int, size: tuple[int, int]) -> bool:
    return network.batch in (None, batch) and (network.free_size or network.size == size)


def _stride(loaded: LoadedModel, large: Run, small: Run) -> int:
    """How many pixels more the input needs for the coarsest map to gain one cell."""
    gains = [1]
    for name in (node.output[0] for node in loaded.proto.graph.node if node.op_type in CONVOLUTIONS):
        pairs = zip(large.shapes[name][2:], small.shapes[name][2:], strict=True)
        gains += [(large.size[0] - small.size[0]) // (more - fewer) for more, fewer in pairs if more > fewer]
    return max(gains)


def _live_tensors(loaded: LoadedModel) -> frozenset[str]:
    graph = loaded.proto.graph
    sources = [value.name for value in graph.input]
    sources += [node.output[0] for node in graph.node if node.op_type.startswith("Random")]
    return frozenset(topology.downstream(topology.readers(graph.node), sources, not_through=SHAPE_READERS))


def _refuse_huge_outputs(graph: GraphProto) -> None:
    """Apply the limits that inferred shapes already show to be passed, before running the model takes the memory."""
    for output in graph.output:
        shape = [size or 1 for size in declared_shape(output)]
        limits.enforce(f"the number of values in the output {output.name!r}", prod(shape), limits.MAX_SCORES)
        boxes = max(shape, default=1) if len(shape) < 4 else min(prod(shape[1:-1]), prod(shape[2:]))  # at least
        limits.enforce(f"the number of boxes in the output {output.name!r}", boxes, limits.MAX_BOXES)


def infer_types(loaded: LoadedModel) -> tuple[dict[str, int], set[str]]:
    """Each tensor's element type, and the names of what is no tensor."""
    try:
        graph = shape_inference.infer_shapes(loaded.proto, data_prop=True).graph
    except (shape_inference.InferenceError, ValueError, RuntimeError):
        graph = loaded.proto.graph  # ONNX Runtime will name the fault
    _refuse_huge_outputs(graph)
    typed = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in typed}
    containers = {value.name for value in typed if value.type.WhichOneof("value") not in ("tensor_type", None)}
    if unusable := containers & {output.name for output in graph.output}:
        raise InputError(f"the output {min(unusable)!r} of {loaded.label} is not a tensor. Export raw outputs only.")
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}, containers


class _Tracer:
    """A session on a copy of the model that also returns every tensor's shape, and the static tensors."""

    def __init__(self, loaded: LoadedModel, network: NetworkInput, live: frozenset[str]) -> None:
        self.loaded, self.network = loaded, network
        self.done: dict[tuple[int, tuple[int, int]], Run] = {}
        self.types, containers = infer_types(loaded)
        editor = Editor(loaded.proto, "trace")
        read_live = {name for node in editor.nodes if not live.isdisjoint(node.output) for name in node.input}
        static = sorted((read_live & editor.made_by.keys()) - live - containers)
        # Quantised weights stay out of reach of pushdown.
        editor.expose(name for name in static if editor.made_by[name].op_type != "DequantizeLinear")
        self.kept = [output.name for output in editor.outputs]
        measured = [
            name for name in (*(value.name for value in editor.inputs), *editor.made_by) if name not in containers
        ]
        self.shape_outputs = {name: editor.tensor(name).apply("Shape").name for name in measured}
        editor.expose(self.shape_outputs.values())
        self.run = Runner(loaded.with_proto(editor.finish()))

    def measure(self, batch: int, size: tuple[int, int]) -> Run:
        if (batch, size) not in self.done:
            results = self.run(noise_feeds(self.loaded, self.network, batch, size))
            shapes = {name: tuple(results[output].tolist()) for name, output in self.shape_outputs.items()}
            shapes |= {tensor.name: tuple(tensor.dims) for tensor in self.loaded.proto.graph.initializer}
            self.done[batch, size] = Run(batch, size, shapes, {name: results[name] for name in self.kept})
        return self.done[batch, size]

    def free_sizes(self, multiple: int | None) -> list[tuple[int, int]]:
        """Sizes at which a model of free size really runs."""
        batch = self.network.batch or 1
        for pair in _FREE_SIZES:
            if all(self.runs_at(batch, size) for size in pair):
                odd = [size for size in _ODD_SIZES if gcd(*size) % (multiple or 1) == 0]
                return [*pair, *(size for size in odd if self.runs_at(batch, size))]
        return []

    def runs_at(self, batch: int, size: tuple[int, int]) -> bool:
        with suppress(RunError):
            return bool(self.measure(batch, size))
        return False

    def try_batch(self, single: Run) -> Run | None:
        with suppress(RunError):
            batched = self.measure(3, single.size)
            pairs = [(single.shapes[out.name], batched.shapes[out.name]) for out in self.loaded.proto.graph.output]
            if all(one[:1] == (1,) and three == (3, *one[1:]) for one, three in pairs):
                return batched
        return None
