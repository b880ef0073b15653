"""Running a model to learn its real shapes and constants, since declared ones are often missing or wrong."""

from contextlib import suppress
from math import gcd, prod

from msgspec.structs import replace
from onnx import GraphProto, shape_inference

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.host.inputs import declared_shape, exported_size
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe, Run, probe_feeds, run
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.spec.record import NetworkInput

# Every side differs, so that an axis that follows the input cannot pass for a constant one.
_FREE_SIZES = (((320, 256), (192, 128)), ((768, 640), (512, 384)))
_COMMON_SIDES = (640, 416, 320, 512, 608, 480, 352, 300, 256, 224, 192, 128, 768, 800, 960, 1024, 1280)
_ODD_SIZES = ((203, 141), (208, 144))  # shows how grids round, where the model takes one


def probe(host: Host, network: NetworkInput, also: Run | None = None, multiple: int = 1) -> Probe:
    """Measure `host`. An axis that is declared free but does not work as such comes back fixed.

    If the network takes the input of the run `also`, it is given that too, for comparison. A free size is not
    tried at sides that `multiple` does not divide.
    """
    live = _live_tensors(host)
    prober = _Prober(host, network, live)
    sizes = prober.free_sizes(multiple) if network.free_size else []
    if network.free_size and not sizes:
        network = replace(network, size=prober.only_size(), free_size=False)
    runs = [prober.measure(network.batch or 1, size) for size in sizes or [network.size]]
    stride = _stride(host, *runs[:2]) if network.free_size else None
    if network.batch is None:
        batched = prober.try_batch(runs[-1])
        if batched is None:
            network = replace(network, batch=1)
        else:
            runs.append(batched)
    spare = []
    if also and _takes(network, also) and prober.runs_at(also.batch, also.size):
        spare.append(prober.measure(also.batch, also.size))
    return Probe(host, network, tuple(runs), live, prober.types, stride, multiple, tuple(spare))


def _takes(network: NetworkInput, other: Run) -> bool:
    return network.batch in (None, other.batch) and (network.free_size or network.size == other.size)


def _stride(host: Host, large: Run, small: Run) -> int:
    """How many pixels more the input needs for the coarsest map to gain one cell."""
    gains = [1]
    for name in (node.output[0] for node in host.proto.graph.node if "Conv" in node.op_type):
        pairs = zip(large.shapes[name][2:], small.shapes[name][2:], strict=True)
        gains += [(large.size[0] - small.size[0]) // (more - fewer) for more, fewer in pairs if more > fewer]
    return max(gains)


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


def _types(host: Host) -> tuple[dict[str, int], set[str]]:
    """Each tensor's element type, and the names of what is no tensor."""
    try:
        graph = shape_inference.infer_shapes(host.proto, data_prop=True).graph
    except (shape_inference.InferenceError, ValueError, RuntimeError):
        graph = host.proto.graph  # ONNX Runtime will name the fault
    _refuse_huge_outputs(graph)
    typed = [*graph.input, *graph.value_info, *graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in typed}
    containers = {value.name for value in typed if value.type.WhichOneof("value") not in ("tensor_type", None)}
    if unusable := containers & {output.name for output in graph.output}:
        raise InputError(f"the output {min(unusable)!r} of {host.label} is not a tensor. Export raw outputs only.")
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}, containers


class _Prober:
    """A session on a copy of the model that also returns every tensor's shape, and the static tensors."""

    def __init__(self, host: Host, network: NetworkInput, live: frozenset[str]) -> None:
        self.host, self.network = host, network
        self.done: dict[tuple[int, tuple[int, int]], Run] = {}
        self.types, containers = _types(host)
        editor = Editor(host.proto, "probe")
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
        self.session = host.with_proto(editor.finish()).session(optimise=False)

    def measure(self, batch: int, size: tuple[int, int]) -> Run:
        if (batch, size) not in self.done:
            results = run(self.host, self.session, probe_feeds(self.host, self.network, batch, size))
            shapes = {name: tuple(results[output].tolist()) for name, output in self.shape_outputs.items()}
            shapes |= {tensor.name: tuple(tensor.dims) for tensor in self.host.proto.graph.initializer}
            self.done[batch, size] = Run(batch, size, shapes, {name: results[name] for name in self.kept})
        return self.done[batch, size]

    def free_sizes(self, multiple: int) -> list[tuple[int, int]]:
        """Sizes at which a model of free size really runs."""
        batch = self.network.batch or 1
        for pair in _FREE_SIZES:
            if all(self.runs_at(batch, size) for size in pair):
                odd = [size for size in _ODD_SIZES if gcd(*size) % multiple == 0]
                return [*pair, *(size for size in odd if self.runs_at(batch, size))]
        return []

    def only_size(self) -> tuple[int, int]:
        """The size that a model was exported at, if it is only declared free."""
        guesses = [self.network.size, exported_size(self.host.proto), *((side, side) for side in _COMMON_SIDES)]
        return next((size for size in guesses if self.runs_at(self.network.batch or 1, size)), self.network.size)

    def runs_at(self, batch: int, size: tuple[int, int]) -> bool:
        with suppress(InputError):
            return bool(self.measure(batch, size))
        return False

    def try_batch(self, single: Run) -> Run | None:
        with suppress(InputError):
            batched = self.measure(3, single.size)
            pairs = [(single.shapes[out.name], batched.shapes[out.name]) for out in self.host.proto.graph.output]
            if all(one[:1] == (1,) and three == (3, *one[1:]) for one, three in pairs):
                return batched
        return None
