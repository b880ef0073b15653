"""Walking and editing an ONNX graph by tensor name, subgraphs included."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

STANDARD_DOMAINS = ("", "ai.onnx")


def opset_of(model: ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def metadata_of(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for subgraph in subgraphs(node):
            yield from all_graphs(subgraph)


def within(node: NodeProto) -> Iterator[NodeProto]:
    """The node, and every node of its subgraphs."""
    yield node
    for subgraph in subgraphs(node):
        for inner in subgraph.node:
            yield from within(inner)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for node in (*model.graph.node, *(node for function in model.functions for node in function.node)):
        yield from within(node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        yield from graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def all_names(graph: GraphProto) -> set[str]:
    names: set[str] = set()
    for each in all_graphs(graph):
        names.update([value.name for value in each.input], [tensor.name for tensor in each.initializer])
        names.update(name for node in each.node for name in (node.name, *node.output))
    return names


def unused_name(stem: str, taken: Collection[str]) -> str:
    """`stem`, or else the first of stem1, stem2 and so on that is not taken."""
    return next(name for number in count() if (name := f"{stem}{number or ''}") not in taken)


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node reads, directly or from inside its subgraphs."""
    names = [name for name in node.input if name]
    for subgraph in subgraphs(node):
        names += [name for inner in subgraph.node for name in reads(inner)]
        names += [output.name for output in subgraph.output]
    return names


def producers(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def readers(nodes: Iterable[NodeProto]) -> dict[str, list[NodeProto]]:
    """For each tensor, the nodes that read it. A tensor that none reads has an empty list."""
    found: dict[str, list[NodeProto]] = defaultdict(list)
    for node in nodes:
        for name in dict.fromkeys(reads(node)):
            found[name].append(node)
    return found


def upstream(made_by: Mapping[str, NodeProto], names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """`names` and every tensor that they are computed from, going no further than the tensors in `stop`."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            if name in made_by and name not in stop:
                waiting += reads(made_by[name])
    return found


def downstream(
    read_by: Mapping[str, list[NodeProto]], names: Iterable[str], not_through: Collection[str] = ()
) -> set[str]:
    """`names` and every tensor that is computed from them, other than by the operators `not_through`."""
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name and name not in found:
            found.add(name)
            waiting += [out for node in read_by[name] if node.op_type not in not_through for out in node.output]
    return found


def prune(graph: GraphProto) -> None:
    """Remove the nodes and weights that the outputs do not need."""
    needed = upstream(producers(graph.node), [output.name for output in graph.output])
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    needed.update(value.name for value in graph.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def move_into_branches(graph: GraphProto) -> None:
    """Move each node of a sorted graph that only an If's branches need into those branches."""
    for result in [node.output[0] for node in graph.node if node.op_type == "If"]:
        choice = producers(graph.node).get(result)
        if choice is None:  # it has been moved into another
            continue
        others = [node for node in graph.node if result not in node.output]
        needed = upstream(producers(others), [*(output.name for output in graph.output), *choice.input])
        private = producers(node for node in others if needed.isdisjoint(node.output))
        moved: set[str] = set()
        for branch in subgraphs(choice):
            wanted = upstream(private, [name for node in branch.node for name in reads(node)]) & private.keys()
            body = GraphProto(node=[*(node for node in others if not wanted.isdisjoint(node.output)), *branch.node])
            branch.ClearField("node")
            branch.node.extend(body.node)
            moved |= wanted
        for index in reversed(range(len(graph.node))):
            if not moved.isdisjoint(graph.node[index].output):
                del graph.node[index]


def sort_nodes(graph: GraphProto) -> None:
    """Put each node after those that it reads. A sorted graph keeps its order."""
    index_of = {name: index for index, node in enumerate(graph.node) for name in node.output}
    position: dict[int, int] = {}
    entered: set[int] = set()
    waiting = list(reversed(range(len(graph.node))))
    while waiting:
        index = waiting[-1]
        if index in entered:
            position.setdefault(waiting.pop(), len(position))
        else:
            entered.add(index)
            parents = (index_of[name] for name in reads(graph.node[index]) if name in index_of)
            waiting += [parent for parent in parents if parent not in entered]
    if any(index != place for index, place in position.items()):
        nodes = [graph.node[index] for index in position]
        graph.ClearField("node")
        graph.node.extend(nodes)


def rename(graph: GraphProto, new_names: Mapping[str, str]) -> None:
    for each in all_graphs(graph):
        values: list[Any] = [*each.input, *each.output, *each.value_info, *each.initializer]
        for value in values:
            value.name = new_names.get(value.name, value.name)
        for node in each.node:
            for names in (node.input, node.output):
                names[:] = [new_names.get(name, name) for name in names]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy
