"""Where a graph stops computing and starts choosing, read from its data flow alone."""

from collections.abc import Collection, Iterable
from functools import cached_property

from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.inputs import required_inputs
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.operators import CONVOLUTIONS, NMS, RESHAPERS, SELECTORS, SHAPE_READERS


class Dataflow:
    """`body` names the tensors up to the last layers with weights. `tail` holds the nodes after them."""

    def __init__(self, loaded: LoadedModel) -> None:
        model, self.outputs, self.made_by, self._stored = loaded.proto, loaded.outputs, loaded.made_by, loaded.stored
        needed = topology.upstream(self.made_by, self.outputs)
        self.nodes = [node for node in model.graph.node if needed.intersection(node.output)]
        self._readers = topology.readers(self.nodes)
        self.live = self.values_from(value.name for value in required_inputs(model))
        self.convolutions = [node for node in self.nodes if node.op_type in CONVOLUTIONS]
        self.layers = {node.output[0] for node in self.nodes if self._has_weights(node)}
        self.body = topology.upstream(self.made_by, self.layers)
        self.tail = [node for node in self.nodes if self.body.isdisjoint(node.output)]

    def downstream(self, names: Iterable[str]) -> set[str]:
        return topology.downstream(self._readers, names)

    def values_from(self, names: Iterable[str]) -> set[str]:
        """The tensors that depend on the values of `names`, and not only on their shapes."""
        return topology.downstream(self._readers, names, not_through=SHAPE_READERS)

    @cached_property
    def selection_nodes(self) -> list[NodeProto]:
        """The nodes that pick detections. Queries need no picking, so with them it is enough to pick a class."""
        found = self._in_tail(SELECTORS)
        return found or (self._in_tail(["ArgMax"]) if self.has_queries else [])

    @cached_property
    def chosen(self) -> set[str]:
        """The tensors that depend on what is picked."""
        return self.downstream(name for node in self.selection_nodes for name in node.output)

    @cached_property
    def labelled(self) -> set[str]:
        """The tensors that depend on which class is best."""
        return self.downstream(node.output[0] for node in self.tail if node.op_type == "ArgMax")

    @cached_property
    def overlap_tables(self) -> set[str]:
        """Chosen tensors that only lead to a mask. An NMS made of plain operators has many, of [K,K] each."""
        rankers = [node for node in self.selection_nodes if node.op_type != "NonZero"]
        wanted = [*self.outputs, *(name for node in rankers for name in topology.reads(node))]
        picks = {name for node in self.selection_nodes for name in node.output}
        return self.chosen - topology.upstream(self.made_by, wanted, stop=picks)

    @cached_property
    def suppressors(self) -> list[NodeProto]:
        """The NMS nodes that decide on the final detections, also those inside an If or a Loop."""
        return [inner for node in self.selection_nodes for inner in topology.within(node) if inner.op_type == NMS]

    @cached_property
    def has_two_stages(self) -> bool:
        """Whether layers with weights work on what an NMS has kept."""
        return any(holds_nms(node) for node in self.nodes if self.body.intersection(node.output))

    @cached_property
    def has_queries(self) -> bool:
        """Whether attention feeds an output with no convolution in between, as in DETR."""
        maps = {node.output[0] for node in self.convolutions} | (self.made_by.keys() - self.live)
        for node in self.convolutions:  # the scale of a dynamically quantised input goes round its convolution
            if node.op_type == "ConvInteger" and node.input[0] in self.made_by:
                maps.update(self.made_by[node.input[0]].output)
        late = topology.upstream(self.made_by, self.outputs, stop=maps)
        nodes = [node for node in self.nodes if late.intersection(node.output)]
        if any("Attention" in node.op_type for node in nodes):
            return True
        products = [node for node in nodes if self._multiplies_activations(node)]
        weighed = topology.upstream(self.made_by, [name for node in products for name in node.input], stop=maps)
        return any(node.op_type.endswith("Softmax") and node.output[0] in weighed for node in nodes)

    def _in_tail(self, operators: Collection[str]) -> list[NodeProto]:
        live = [node for node in self.tail if self.live.intersection(topology.reads(node))]
        return [node for node in live if any(inner.op_type in operators for inner in topology.within(node))]

    def _multiplies_activations(self, node: NodeProto) -> bool:
        factors = [node.input[0], node.input[3]] if node.op_type == "QLinearMatMul" else node.input[:2]
        return (_is_product(node) or node.op_type == "Einsum") and self.live.issuperset(factors)

    def _has_weights(self, node: NodeProto) -> bool:
        """A product with a 4x4 matrix of halves and ones is no layer: it turns centres and sizes into corners."""
        matrix = self._stored(node.input[1], (*RESHAPERS, "Cast")) if node.op_type == "MatMul" else None
        if matrix is not None and matrix.shape[-2:] == (4, 4) and not (matrix * 2 % 1).any():
            return False
        is_layer = node.op_type in CONVOLUTIONS or _is_product(node)
        return is_layer and node.output[0] in self.live and not self._multiplies_activations(node)


def _is_product(node: NodeProto) -> bool:
    """Also in the quantised and fused forms."""
    return "MatMul" in node.op_type or "Gemm" in node.op_type


def holds_nms(node: NodeProto) -> bool:
    return any(inner.op_type == NMS for inner in topology.within(node))
