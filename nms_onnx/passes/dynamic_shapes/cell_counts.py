"""Finding constants that stand for a map's number of cells, which an exporter has folded for one input size.

Before: ReduceSum(x over a 20x20 map) / 399, as in SimAM
After:  ReduceSum(x over the map) / (height x width - 1)

Adaptive pooling is exported with a window that is such a constant too. That cannot be followed, and is refused.
"""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, helper

from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.operators import RESHAPERS
from nms_onnx.passes.dynamic_shapes.factors import Axis, CannotResize, measure
from nms_onnx.passes.dynamic_shapes.tracker import Tracker

_SCALERS = ("Mul", "Div")
_JOINERS = ("Add", "Concat", "Sum")
_CARRIERS = (*RESHAPERS, "Cast", "Expand")


def follow_cell_count(t: Tracker, node: NodeProto, cells: Axis) -> None:
    """Compute the count of `cells` where it scales what `node` adds up, or the result of that.

    A plain sum grows with the input, so training must have divided it by something. If that is neither such a count
    nor another sum, it has been folded into other numbers, and CannotResize is raised.
    """
    before = [t.editor.made_by[name] for name in node.input[:2] if name in t.editor.made_by]
    after = list(_readers_after(t, node.output[0]))
    followed = [_follow_scaling(t, each, cells) for each in (*before, *after)]
    if node.op_type != "ReduceSum" or any(followed):
        return
    is_ratio = all(each.op_type in _SCALERS and t.traced.live.issuperset(each.input) for each in after)
    if not (is_ratio or _is_weighted(t, node.input[0])):
        raise CannotResize("it adds up a whole map, and scales the sum by a number that holds for the exported size")


def _readers_after(t: Tracker, name: str) -> Iterator[NodeProto]:
    """The nodes that compute with `name`, looking past those that only reshape it or add a small constant to it."""
    for node in t.readers[name]:
        adds_constant = node.op_type == "Add" and not t.traced.live.issuperset(node.input)
        if node.op_type in _CARRIERS or adds_constant:
            yield from _readers_after(t, node.output[0])
        elif node.op_type != "Shape":
            yield node


def _follow_scaling(t: Tracker, node: NodeProto, cells: Axis) -> bool:
    """Replace the node's constant if it is n, n - 1, or one of 1 / n, 1 / (n - 1) and n / (n - 1), for n `cells`."""
    constants = [index for index, name in enumerate(node.input) if name not in t.traced.live]
    value = t.traced.constant(node.input[constants[0]]) if node.op_type in _SCALERS and constants else None
    count = measure(cells)
    if value is None or value.size != 1 or value.dtype.kind != "f" or count < 2:
        return False
    n = t.editor.g.vector(t.lengths.of(cells)).cast(FLOAT).apply("Reshape", np.array(value.shape, np.int64))
    forms = {
        count: lambda: n,
        count - 1: lambda: n - 1.0,
        1 / count: lambda: n.apply("Reciprocal"),
        1 / (count - 1): lambda: (n - 1.0).apply("Reciprocal"),
        count / (count - 1): lambda: n / (n - 1.0),
    }
    stated = next((number for number in forms if np.isclose(value.item(), number, np.finfo(value.dtype).eps, 0)), None)
    if stated is None:
        return False
    t.editor.set_input(node, constants[0], forms[stated]().cast(helper.np_dtype_to_tensor_dtype(value.dtype)))
    if (node.op_type, stated) == ("Mul", count):  # an unbiased variance goes on to divide by n - 1
        for reader in t.readers[node.output[0]]:
            _follow_scaling(t, reader, cells)
    return True


def _is_weighted(t: Tracker, name: str) -> bool:
    """Whether `name` is a product with a softmax, whose sum does not grow with the number of cells."""
    node = t.traced.made_by.get(name)
    if node is None or node.op_type not in ("Mul", "Softmax", *_CARRIERS):
        return False
    return node.op_type == "Softmax" or any(_is_weighted(t, each) for each in node.input)


def refuse_adaptive_pooling(t: Tracker, node: NodeProto) -> None:
    """Refuse pooling whose window may have been chosen to leave a set number of cells, as in pyramid pooling.

    A wide window is accepted only where the result is joined with another map, which must then shrink in proportion.
    A window of two cells is common between stages, and is refused only where its result is enlarged again.
    """
    options = topology.attributes(node)
    stride = max(options.get("strides", [1]))
    if any(options.get("pads", ())) or options.get("auto_pad", b"").startswith(b"SAME"):
        return  # adaptive pooling is never padded
    uses = _uses_of_map(t, node.output[0])
    if (stride > 2 and uses.isdisjoint(_JOINERS)) or (stride == 2 and uses == {"Resize"}):
        raise CannotResize("it pools its maps to a set number of cells, with windows chosen for the exported size")


def _uses_of_map(t: Tracker, name: str) -> set[str]:
    """The operators that first resize or reshape the map `name`, or join it with another."""
    uses, waiting = set(), [name]
    for each in waiting:  # which grows
        for node in t.readers[each]:
            joins = node.op_type in _JOINERS and len(t.traced.live.intersection(node.input)) > 1
            if joins or t.shape(node)[2:] != t.traced.shape(name)[2:]:
                uses.add(node.op_type)
            elif node.output[0] not in waiting:
                waiting.append(node.output[0])
    return uses - {"Shape"}
