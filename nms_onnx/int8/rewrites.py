"""Rewrites of a float host that keep its results, and suit the quantiser and the integer kernels."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort
from onnx import ModelProto, NodeProto, helper, numpy_helper

from nms_onnx.base.errors import InputError
from nms_onnx.base.sessions import CPU, reason
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology

_CHANNEL_BLOCK = 4  # the integer dot-product instructions take four input channels at a time


def fold_constants(host: Host) -> Host:
    """A copy with batch normalisation, scales and shifts inside the convolutions, and every constant a weight."""
    with TemporaryDirectory(prefix="nms-onnx-") as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 4  # fatal errors only
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        try:
            ort.InferenceSession(host.proto.SerializeToString(), options, providers=[CPU])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(
                f"cannot simplify {host.label} for --int8: {reason(error)}\n"
                f"Check that {Path(folder).parent} has room for a copy of the model."
            ) from error
        return with_nodes_of(host, onnx.load(options.optimized_model_filepath))


def with_nodes_of(host: Host, rewritten: ModelProto) -> Host:
    """A copy of `host` that computes as `rewritten` does, without the metadata and imports that tools leave behind."""
    copy = host.copy()
    graph = copy.proto.graph
    del graph.node[:], graph.initializer[:]
    graph.node.extend(rewritten.graph.node)
    graph.initializer.extend(rewritten.graph.initializer)
    topology.sort_nodes(graph)
    topology.prune(graph)
    return copy


class Editor:
    """Edits a graph in place, under names that are not taken."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph, self._taken = graph, topology.all_names(graph)
        self.weights = {tensor.name: tensor for tensor in graph.initializer}

    def new_name(self, stem: str) -> str:
        name = topology.unused_name(stem, self._taken)
        self._taken.add(name)
        return name

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.weights[name])

    def constant(self, values: np.ndarray, stem: str) -> str:
        name = self.new_name(stem)
        self.graph.initializer.append(numpy_helper.from_array(values, name))
        self.weights[name] = self.graph.initializer[-1]
        return name

    def give(self, node: NodeProto, index: int, values: np.ndarray) -> None:
        """Make `values` an input of `node` alone. The constant that was there may have other readers."""
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = self.constant(values, f"{node.output[0]}/{node.op_type.lower()}_input_{index}_")


def widen_stem(host: Host, image: str) -> str | None:
    """Give the convolution that reads the image a fourth channel with zero weights, which halves its int8 time.

    Returns the widened image's name, if there is such a convolution.
    """
    editor = Editor(host.proto.graph)
    readers = [node for node in editor.graph.node if image in node.input and node.op_type == "Conv"]
    if len(readers) != 1 or readers[0].input[1] not in editor.weights:
        return None
    stem, weights = readers[0], editor.array(readers[0].input[1])
    if weights.ndim != 4 or weights.shape[1] != 3 or topology.attributes(stem).get("group", 1) != 1:
        return None
    editor.give(stem, 1, np.pad(weights, [(0, 0), (0, _CHANNEL_BLOCK - 3), (0, 0), (0, 0)]))
    # Unlike Pad, Gather is an operator that every release of ONNX Runtime runs on the integers themselves.
    channels = editor.constant(np.arange(_CHANNEL_BLOCK, dtype=np.int64).clip(max=2), f"{image}/channels")
    stem.input[0] = widened = editor.new_name(f"{image}/widened")
    editor.graph.node.insert(0, helper.make_node("Gather", [image, channels], [widened], axis=1))
    return widened


def upsample_by_gathering(probe: Probe, nodes: Sequence[NodeProto]) -> bool:
    """Replace each Resize among `nodes` that repeats cells with Gathers, and say whether there was one.

    Integer maps are held channels last. There Resize copies a byte at a time, and Gather a whole cell or row.
    """
    editor = Editor(probe.host.proto.graph)
    resizes = [node for node in nodes if _repeats_cells(probe, node)]
    for node in resizes:
        before, after, result = probe.shape(node.input[0]), probe.shape(node.output[0]), node.output[0]
        names = [editor.new_name(f"{result}/{step}") for step in ("channels_last", "columns", "rows")]
        added = [helper.make_node("Transpose", node.input[:1], names[:1], perm=[0, 2, 3, 1])]
        for source, target, axis in ((names[0], names[1], 2), (names[1], names[2], 1)):
            index = np.arange(before[axis + 1], dtype=np.int64).repeat(after[axis + 1] // before[axis + 1])
            added.append(
                helper.make_node("Gather", [source, editor.constant(index, f"{target}_index")], [target], axis=axis)
            )
        node.CopyFrom(helper.make_node("Transpose", names[2:], [result], node.name, perm=[0, 3, 1, 2]))
        editor.graph.node.extend(added)
    if resizes:
        topology.sort_nodes(editor.graph)
        topology.prune(editor.graph)
    return bool(resizes)


def _repeats_cells(probe: Probe, node: NodeProto) -> bool:
    """Whether `node` doubles a map of fixed size, or multiplies it by another whole number, as PyTorch exports that."""
    if node.op_type != "Resize" or probe.network.free_size:
        return False
    options, before, after = topology.attributes(node), probe.shape(node.input[0]), probe.shape(node.output[0])
    modes = [options.get(key) for key in ("coordinate_transformation_mode", "nearest_mode")]
    scales = probe.constant(node.input[2]) if any(node.input[2:3]) else None
    return (
        options.get("mode", b"nearest") == b"nearest"
        and modes == [b"asymmetric", b"floor"]
        and (len(before), before[:2]) == (4, after[:2])
        and not np.remainder(after, before).any()
        and (scales is None or not (scales % 1).any())
    )
