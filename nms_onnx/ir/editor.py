"""The one way to change an ONNX model: edit a private copy, write new nodes with the Builder, then `finish`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Builder, Tensor

DeclaredShape = Sequence[int | str | None]


def builder_for(model: ModelProto, prefix: str = "nms") -> Builder:
    """A builder whose names cannot collide with the model's."""
    taken = {name.partition("/")[0] for name in topology.all_names(model.graph)}
    return Builder(topology.opset_of(model), topology.unused_name(prefix, taken))


def declare_value(name: str, elem_type: int, shape: DeclaredShape | None = None) -> ValueInfoProto:
    """An input's or output's declaration. Without `shape` even its rank is left open."""
    return helper.make_tensor_value_info(name, elem_type, shape)


class Editor:
    """A tensor's name keeps its meaning: after `replace`, old and new nodes alike read the replacement.

    `nodes`, `inputs`, `outputs` and `metadata` are private copies, which may be changed in place. The tensors in
    `weights` are the model's own, so that a large model is copied only once, by `finish`. Never change those.
    """

    def __init__(self, model: ModelProto, prefix: str = "edit") -> None:
        self._model, graph = model, model.graph
        self.g = builder_for(model, prefix)
        self.nodes = [deepcopy(node) for node in graph.node]
        self.inputs = [deepcopy(value) for value in graph.input]
        self.outputs = [deepcopy(value) for value in graph.output]
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.metadata = topology.metadata_of(model)
        self.ir_version = model.ir_version
        self.made_by = topology.producers(self.nodes)
        self._replacements: dict[str, str] = {}
        self._new_names: dict[str, str] = {}

    def tensor(self, name: str) -> Tensor:
        return self.g.tensor(name)

    def all_nodes(self) -> Iterator[NodeProto]:
        """`nodes`, and the nodes of their subgraphs."""
        return (inner for node in self.nodes for inner in topology.within(node))

    def array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.weights[name])

    def like(self, node: NodeProto, *inputs: Any, **changed: Any) -> Tensor:
        """A new node with the operator and attributes of `node`, but for those `changed`. None removes one."""
        options = {key: value for key, value in (topology.attributes(node) | changed).items() if value is not None}
        return self.g.op(node.op_type, *inputs, **options)

    def set_input(self, node: NodeProto, index: int, value: Any) -> None:
        """Make one of `nodes` read a Tensor, a new constant or, for None, nothing. Other readers are not affected."""
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = self.g.name_of(value)

    def set_attributes(self, node: NodeProto, **changed: Any) -> None:
        """Change attributes of one of `nodes`. None removes one."""
        kept = [deepcopy(attribute) for attribute in node.attribute if attribute.name not in changed]
        del node.attribute[:]
        node.attribute.extend(kept)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in changed.items() if value is not None)

    def detach(self, name: str) -> Tensor:
        """What a node or weight holds as `name`, under a new name. Use it to build on a tensor that you `replace`."""
        moved = self.g.fresh_name(name.strip("/"))
        if name in self.weights:
            self.weights[moved] = self.weights.pop(name)
        else:
            node = self.made_by[moved] = self.made_by.pop(name)
            node.output[list(node.output).index(name)] = moved
        return self.tensor(moved)

    def replace(self, name: str, value: Any) -> None:
        """From now on `name` is `value`, a Tensor or a constant. An input that is replaced is no longer an input."""
        self._release(name)
        self._replacements[name] = self.g.name_of(value)

    def cut(self, name: str, elem_type: int, shape: DeclaredShape | None = None) -> Tensor:
        """Make `name` an input: a new one, a tensor that was computed, or an input that is declared anew in place."""
        names = [value.name for value in self.inputs]
        self._release(name)
        self.inputs.insert(names.index(name) if name in names else len(names), declare_value(name, elem_type, shape))
        return self.tensor(name)

    def expose(self, names: Iterable[str]) -> None:
        """Return these tensors too. Their types are left for the runtime to find."""
        returned = {value.name for value in self.outputs}
        self.outputs += [ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in returned]

    def set_outputs(self, outputs: Iterable[str | ValueInfoProto]) -> None:
        """Return only these. A name that was an output keeps its declaration."""
        known = {value.name: value for value in self.outputs}
        self.outputs = [known.get(x, ValueInfoProto(name=x)) if isinstance(x, str) else x for x in outputs]

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Takes effect in `finish`, so go on using the old names."""
        self._new_names |= new_names

    def finish(self, drop_unused_inputs: bool = False) -> ModelProto:
        """The edited model: sorted, without what its outputs do not need, and without shapes for inner tensors."""
        model = ModelProto(**_fields(self._model, "graph", "metadata_props"))
        model.ir_version = self.ir_version
        helper.set_model_props(model, self.metadata)
        graph = model.graph
        graph.name, graph.doc_string = self._model.graph.name, self._model.graph.doc_string
        graph.node.extend([*self.nodes, *self.g.nodes])
        graph.output.extend(self.outputs)
        aliases = self._aliases()
        topology.rename(graph, aliases)
        for output, wanted in zip(graph.output, self.outputs, strict=True):
            if output.name != wanted.name:
                graph.node.append(helper.make_node("Identity", [output.name], [wanted.name]))
                output.name = wanted.name
        topology.prune(graph)
        topology.sort_nodes(graph)
        needed = {name for node in graph.node for name in topology.reads(node)} | {out.name for out in graph.output}
        graph.input.extend(value for value in self.inputs if value.name in needed or not drop_unused_inputs)
        needed.update(value.name for value in graph.input)
        for name, tensor in (self.weights | {tensor.name: tensor for tensor in self.g.initializers}).items():
            if name in needed:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        graph.sparse_initializer.extend(self._model.graph.sparse_initializer)
        topology.rename(graph, self._new_names)
        return model

    def _release(self, name: str) -> None:
        if name in self.made_by or name in self.weights:
            self.detach(name)
        self.inputs = [value for value in self.inputs if value.name != name]

    def _aliases(self) -> dict[str, str]:
        """A new node's output takes the name that it replaces. Otherwise the readers move to the replacement."""
        unclaimed = set(topology.producers(self.g.nodes)) - {value.name for value in self.outputs}
        aliases = {}
        for name, new in self._replacements.items():
            if new in unclaimed:
                unclaimed.remove(new)
                aliases[new] = name
            else:
                aliases[name] = new
        for name in aliases:
            while aliases[name] in aliases:
                if aliases[name] == name:
                    raise ValueError(f"{name!r} is replaced by itself. Use `detach` to build on its old value.")
                aliases[name] = aliases[aliases[name]]
        return aliases


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name not in left_out}


def join_models(first: ModelProto, second: ModelProto) -> ModelProto:
    """`second`, reading the outputs of `first` by name. A tensor that both compute is the same in both."""
    editor = Editor(second)
    between = {output.name for output in first.graph.output}
    own_inputs = {value.name for value in first.graph.input}
    editor.inputs = [*first.graph.input, *(x for x in editor.inputs if x.name not in between | own_inputs)]
    editor.nodes += [node for node in first.graph.node if editor.made_by.keys().isdisjoint(node.output)]
    editor.weights |= {tensor.name: tensor for tensor in first.graph.initializer}
    return editor.finish()
