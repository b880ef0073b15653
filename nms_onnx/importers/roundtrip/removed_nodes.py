"""The part of a network that a written model no longer holds, and putting the two together again.

Pushdown drops the network's last nodes and cuts up their weights. The spare graph holds those nodes, and nodes that
gather each weight from its pieces, so it adds kilobytes to a file where a copy of the weights would add megabytes.
"""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Builder, Tensor
from nms_onnx.ir.editor import Editor, builder_for
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import SubgraphRunner

_SMALL_BYTES = 1024  # cheaper to keep than to describe


def collect_removed(loaded: LoadedModel, written: ModelProto, in_loop: bool) -> GraphProto:
    """What `written` lacks of `loaded`. Its `value_info` names the weights that have to be computed first."""
    network, held = loaded.proto, topology.producers(_nodes(written, in_loop))
    nodes = [node for node in network.graph.node if held.get(next(filter(None, node.output))) != node]
    spare = helper.make_graph(nodes, "spare", network.graph.input, network.graph.output)
    weights = _weights(written)
    missing = [tensor for tensor in network.graph.initializer if weights.get(tensor.name) != tensor]
    own = {tensor.name for tensor in network.graph.initializer}
    pieces = _Pieces(builder_for(written, "spare"), [tensor for name, tensor in weights.items() if name not in own])
    for tensor in map(loaded.inline_tensor, missing):
        is_small = tensor.ByteSize() < _SMALL_BYTES
        gathered = None if is_small or tensor.name in weights else _from_pieces(pieces, tensor, network)
        if gathered is None:
            spare.initializer.append(tensor)
        else:
            pieces.g.named(gathered, tensor.name)
    spare.node.extend(pieces.g.nodes)
    spare.initializer.extend(pieces.g.initializers)
    for name in sorted(own - {tensor.name for tensor in spare.initializer}):
        spare.value_info.add(name=name)
    return spare


def restore_network(written: LoadedModel, spare: GraphProto, in_loop: bool) -> ModelProto:
    """The network that `written` was made from, with the metadata of `written`."""
    editor = Editor(written.proto)
    provided = {*topology.producers(spare.node), *(value.name for value in spare.input)}
    provided.update(tensor.name for tensor in spare.initializer)
    editor.nodes = [node for node in _nodes(written.proto, in_loop) if provided.isdisjoint(node.output)]
    editor.nodes += spare.node
    editor.weights = {name: tensor for name, tensor in _weights(written.proto).items() if name not in provided}
    editor.weights |= {tensor.name: tensor for tensor in spare.initializer}
    if computed := [value.name for value in spare.value_info if value.name not in editor.weights]:
        editor.inputs = []
        values = SubgraphRunner(written, computed, {}, editor)()
        editor.nodes = [node for node in editor.nodes if values.keys().isdisjoint(node.output)]
        editor.weights |= {name: numpy_helper.from_array(value, name) for name, value in values.items()}
    editor.inputs = list(spare.input)
    editor.set_outputs(spare.output)
    return editor.finish()


def _from_pieces(pieces: "_Pieces", weight: TensorProto, network: ModelProto) -> Tensor | None:
    """The pieces of an int8 weight are floats, so they are rounded back."""
    reader = next((node for node in network.graph.node if weight.name in node.input), None)
    if reader is None or reader.op_type != "DequantizeLinear":
        return pieces.gather(weight)
    stored = {tensor.name: tensor for tensor in network.graph.initializer}
    if len(weight.dims) != 4 or len(reader.input) < 3 or not stored.keys() >= set(reader.input):
        return None
    scale, zero = (
        numpy_helper.to_array(stored[name]).astype(np.float32).reshape(-1, 1, 1, 1) for name in reader.input[1:]
    )
    if len(scale) not in (1, weight.dims[0]):
        return None
    floats = pieces.gather(numpy_helper.from_array((numpy_helper.to_array(weight) - zero) * scale))
    return None if floats is None else ((floats / scale).apply("Round") + zero).cast(weight.data_type)


def _weights(written: ModelProto) -> dict[str, TensorProto]:
    """A tiled model keeps its weights in the Loop too."""
    return {tensor.name: tensor for graph in topology.all_graphs(written.graph) for tensor in graph.initializer}


def _nodes(written: ModelProto, in_loop: bool) -> Iterator[NodeProto]:
    """With tiles or a fixed camera, the network lies inside a Loop."""
    for node in written.graph.node:
        yield node
        if in_loop and node.op_type == "Loop":
            yield from (inner for body in topology.subgraphs(node) for inner in body.node)


class _Pieces:
    """Where each output channel of a weight lies among the written model's new constants."""

    def __init__(self, g: Builder, constants: list[TensorProto]) -> None:
        self.g = g
        self._constants = {tensor.name: tensor for tensor in constants if len(tensor.dims) in (2, 4)}
        self._halves = {x.raw_data: x for x in constants if x.data_type == TensorProto.FLOAT16}
        self._places: dict[bytes, tuple[str, int]] = {}
        for name, tensor in self._constants.items():
            for row, channel in enumerate(_channels(tensor)):
                self._places.setdefault(channel.tobytes(), (name, row))

    def gather(self, weight: TensorProto) -> Tensor | None:
        """Nodes that compute `weight`: from its float16 copy or, for a convolution, from its channels."""
        if self._halves and weight.data_type == FLOAT and weight.data_location != TensorProto.EXTERNAL:
            with np.errstate(over="ignore"):
                half = self._halves.get(numpy_helper.to_array(weight).astype(np.float16).tobytes())
            if half is not None:
                return self.g.tensor(half.name).cast(FLOAT).reshape(*weight.dims)
        if len(weight.dims) != 4 or weight.data_location == TensorProto.EXTERNAL:
            return None
        places = [place for channel in _channels(weight) if (place := self._places.get(channel.tobytes()))]
        names = list(dict.fromkeys(name for name, _ in places))
        if len(places) < weight.dims[0] or any(self._constants[x].data_type != weight.data_type for x in names):
            return None
        starts, tables, total = {}, [], 0
        for name in names:
            dims, values = self._constants[name].dims, self.g.tensor(name)
            tables.append(values.transpose(1, 0) if len(dims) == 2 else values.transpose(0, 2, 3, 1).reshape(0, -1))
            starts[name], total = total, total + (dims[1] if len(dims) == 2 else dims[0])
        rows = self.g.concat(tables, 0).take([starts[name] + row for name, row in places])
        outputs, inputs, height, width = weight.dims
        return rows.reshape(outputs, height, width, inputs).transpose(0, 3, 1, 2)


def _channels(tensor: TensorProto) -> np.ndarray:
    """[outputs, taps x inputs], from a convolution's weights or from the matrix of a product."""
    values = numpy_helper.to_array(tensor)
    return values.T if values.ndim == 2 else values.transpose(0, 2, 3, 1).reshape(len(values), values[0].size)
