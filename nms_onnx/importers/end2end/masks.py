"""Models that return a finished mask for each row. Those masks become the prototypes, and each row picks its own."""

import numpy as np
from msgspec.structs import replace

from nms_onnx.importers.end2end.assembling import add_output
from nms_onnx.importers.end2end.boxes import correlation
from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.importers.end2end.rows import RowLayout
from nms_onnx.importers.end2end.scores import are_logits
from nms_onnx.importers.end2end.tail import Tail
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds, SubgraphError, SubgraphRunner
from nms_onnx.spec.head import Boxes, Head, Prototypes

_LEAST_PROBABILITY = 1e-4  # which keeps a logit finite
_LEAST_CORRELATION = 0.5  # of a mask with its pasted copy. Another row's mask, or a turned one, gives about 0.


def find_query_masks(tail: Tail, outputs: list[str], boxes: str) -> str | None:
    """The one of a DETR's `outputs` that is [B,Q,h,w]: a mask over the whole input for each of its `boxes`."""
    width, height = tail.input.size
    maps = [name for name in outputs if len(tail.shape(name)) == 4 and tail.shape(name)[:2] == tail.shape(boxes)[:2]]
    # A few values for each of several keypoints have the same rank, but not the input's proportions.
    maps = [name for name in maps if np.isclose(tail.shape(name)[3] / tail.shape(name)[2], width / height, rtol=0.2)]
    return maps[0] if len(maps) == 1 and tail.holds_floats(maps[0]) else None


def add_query_masks(tail: Tail, editor: Editor, head: Head, name: str) -> Head:
    """`head` with the masks in the output `name`, which holds logits or probabilities."""
    masks, count = editor.tensor(name).cast(FLOAT), tail.shape(name)[1]
    logits = masks if are_logits(tail.values[name]) else _logit(masks)
    return _with_masks(editor, head, _identity(masks, count), Prototypes(count, logits.name))


def add_box_masks(
    tail: Tail, whole: LoadedModel, editor: Editor, head: Head, layout: RowLayout, planted: Feeds, count: int
) -> Head:
    """`head` with the masks of a Mask R-CNN, whose last layers draw a small one in each of its `count` final boxes.

    `whole` still has those layers, which `tail` lacks. `planted` are scores that make it return a few rows.
    Any pasting of the masks into the picture is left behind, since it costs a whole picture for each.
    """
    dropped = [name for name in whole.outputs if name not in tail.flow.outputs]
    if len(dropped) != 1 or tail.batch > 1 or head.task.extra or head.boxes != Boxes("corners"):
        return head
    flow = Dataflow(whole)
    later = [node for node in flow.nodes if node.output[0] not in tail.flow.made_by]
    layers = [node.output[0] for node in later if node.output[0] in flow.layers]
    if not any(node.op_type == "RoiAlign" for node in later):
        return head
    after = flow.values_from(layers[-1:])
    names = [node.output[0] for node in later if node.output[0] in after]
    inputs = {value.name: tail.values[value.name] for value in tail.loaded.proto.graph.input}
    try:
        values = SubgraphRunner(whole, [*names, *whole.outputs], planted)(inputs)
    except SubgraphError:  # its pasting cannot take such rows, so nothing shows where the masks belong
        return head
    is_real, sides = layout.score.read(values) > 0, values[layers[-1]].shape[-2:]
    name = [name for name in names if getattr(values[name], "shape", ())[-2:] == sides][-1]
    small, pasted = values[name], values[dropped[0]]
    if not is_real.any() or small.size != len(is_real) * np.prod(sides) or are_logits(small):
        return head
    if name != dropped[0] and not _fill_boxes(small.reshape(-1, *sides), pasted, layout, values):
        return head

    editor.nodes += later
    editor.made_by |= topology.producers(later)
    editor.weights = {tensor.name: tensor for tensor in whole.proto.graph.initializer} | editor.weights
    masks = editor.tensor(name).cast(FLOAT).reshape(1, -1, *sides)
    logits = _logit(masks.pad([0, 0, 0, 0], [0, count, 0, 0]).slice(0, count, 1))
    boxes = editor.tensor(head.outputs[0].names[0]).slice(0, 4, 2)
    coefficients = editor.g.concat([_identity(boxes, count), boxes], 2)
    return _with_masks(editor, head, coefficients, Prototypes(count, logits.name, "box"))


def _fill_boxes(small: np.ndarray, pasted: np.ndarray, layout: RowLayout, outputs: Feeds) -> bool:
    """Whether each of the masks `pasted` [N,...,H,W] holds its `small` one [N,h,w], stretched over its box."""
    if pasted.size != len(small) * np.prod(pasted.shape[-2:]):
        return False
    pasted = pasted.reshape(len(small), *pasted.shape[-2:])
    x1, y1, x2, y2 = (column.read(outputs) for column in layout.box)
    x = np.linspace(x1, x2, 2 * small.shape[2] + 1, axis=1)[:, 1::2].astype(int).clip(0, pasted.shape[2] - 1)
    y = np.linspace(y1, y2, 2 * small.shape[1] + 1, axis=1)[:, 1::2].astype(int).clip(0, pasted.shape[1] - 1)
    sampled = pasted[np.arange(len(small))[:, None, None], y[:, :, None], x[:, None, :]]
    return correlation(sampled.ravel(), small.ravel()) > _LEAST_CORRELATION


def _with_masks(editor: Editor, head: Head, coefficients: Tensor, masks: Prototypes) -> Head:
    output = add_output(editor, ("masks",), coefficients, "rows")
    editor.expose([*output.names, str(masks.prototypes)])
    return replace(head, outputs=(*head.outputs, output), masks=masks)


def _identity(rows: Tensor, count: int) -> Tensor:
    """[B,count,count]: the coefficients with which each of `rows` [B,count,...] picks the prototype of its number."""
    return rows.g.op("Expand", np.eye(count, dtype=np.float32), rows.g.vector(rows.dim(0), count, count))


def _logit(probabilities: Tensor) -> Tensor:
    inside = probabilities.apply("Clip", _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return (inside / (1.0 - inside)).apply("Log")
