"""Restating an assignment to some columns, which exporters write with an index for every value.

Before: ScatterND(x, the indices of x[..., 2:4], values)
After:  Concat(x[..., :2], values, x[..., 4:])

The indices hold for one input size only, and hide from later steps that each cell is computed from itself.
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import END
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.tracing import Run, TracedModel
from nms_onnx.passes.runner import PassResult


def restate_assignments(traced: TracedModel) -> PassResult | None:
    blocks = {name: _block(traced, node) for name, node in traced.made_by.items() if node.op_type == "ScatterND"}
    if not any(blocks.values()):
        return None
    editor = Editor(traced.proto, "assigned")
    for name, block in blocks.items():
        if block is not None:
            axis, start, stop = block
            data, _, values = traced.made_by[name].input
            parts = [editor.tensor(_as_computed(traced, values))]
            if start > 0:
                parts.insert(0, editor.tensor(data).slice(0, start, axis))
            if stop < traced.shape(data)[axis]:
                parts.append(editor.tensor(data).slice(stop, END, axis))
            editor.replace(name, editor.g.concat(parts, axis))
    count = sum(block is not None for block in blocks.values())
    return PassResult(editor.finish(), [f"restated {count} ScatterND nodes as Concat, with the same results"])


def _block(traced: TracedModel, node: NodeProto) -> tuple[int, int, int] | None:
    """(axis, start, stop), if the node replaces that range of one axis and does so in every run."""
    if node.input[1] in traced.live or topology.attributes(node).get("reduction", b"none") != b"none":
        return None
    found = {_block_in(traced, node, run) for run in traced.runs}
    return found.pop() if len(found) == 1 else None


def _block_in(traced: TracedModel, node: NodeProto, run: Run) -> tuple[int, int, int] | None:
    indices = run.values.get(node.input[1], traced.constant(node.input[1]))
    whole, part = run.shapes[node.input[0]], run.shapes[node.input[2]]
    if indices is None or not indices.size or len(whole) != len(part) or indices.ndim != indices.shape[-1] + 1:
        return None
    narrower = [axis for axis in range(len(whole)) if whole[axis] != part[axis]]
    if len(narrower) != 1 or narrower[0] == 0:  # along the batch it fills in one image, which is not a column
        return None
    (axis,) = narrower
    shifts = indices - np.moveaxis(np.indices(indices.shape[:-1]), 0, -1)
    start = int(shifts[..., axis].min())
    expected = np.where(np.arange(indices.shape[-1]) == axis, start, 0)
    return (axis, start, start + part[axis]) if start >= 0 and (shifts == expected).all() else None


def _as_computed(traced: TracedModel, name: str) -> str:
    """Before the Expand and Reshape that fit the values to their place, where those change nothing."""
    node = traced.made_by.get(name)
    if node is None or node.op_type not in ("Expand", "Reshape"):
        return name
    unchanged = all(run.shapes[name] == run.shapes[node.input[0]] for run in traced.runs)
    return _as_computed(traced, node.input[0]) if unchanged else name
