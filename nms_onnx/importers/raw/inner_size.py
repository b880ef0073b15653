"""Networks that resize their own input, and return boxes in the pixels of that inner size.

Before: an input of any size, Resize to 320x256, the layers
After:  an input of 320x256, the layers
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto

from nms_onnx.importers.raw.matching import Finding
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declare_input
from nms_onnx.ir.layers import first_convolution
from nms_onnx.ir.operators import NMS, RESIZERS
from nms_onnx.ir.running import Feeds, Runner
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.equality import compare_outputs
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.reference.decode import decode
from nms_onnx.spec.head import Head

Size = tuple[int, int]

_WIDEST_PADDING = 7  # of a first convolution's own. More is a letterbox, whose boxes a size alone does not place.
_LEAST_BOXES = 50  # for the mean of their centres to show the middle of the picture


def take_inner_size(traced: TracedModel, find_head: Callable[[TracedModel], Finding]) -> tuple[TracedModel, bool]:
    """The network without its own Resize, if its boxes are in that Resize's pixels, and whether it stretches photos."""
    found = _find_input_resize(traced)
    if found is None:
        return traced, False
    resize, (width, height) = found
    outer = traced.input
    stretches = outer.free_size or outer.size[0] * height != outer.size[1] * width
    editor, inner_input = Editor(traced.proto), replace(outer, size=(width, height), free_size=False)
    declare_input(editor, inner_input)
    editor.replace(resize.output[0], editor.tensor(resize.input[0]))
    note = f"takes {width}x{height}, to which the file resized its input, since its boxes are in those pixels"
    inner = run_pass(traced, lambda _: PassResult(editor.finish(), [note], inner_input), _check_same_on_grey)
    head = find_head(inner).head
    return inner if _boxes_are_inner(traced, head, (width, height)) else traced, stretches


def _find_input_resize(traced: TracedModel) -> tuple[NodeProto, Size] | None:
    """The one node that takes the whole image to a set size before the first convolution, and that size."""
    first = first_convolution(traced)
    early = topology.upstream(traced.made_by, first.input[:1] if first else []) & traced.live
    nodes = [node for name, node in traced.made_by.items() if name in early]
    resizers = [node for node in nodes if node.op_type in RESIZERS]
    pads = [np.subtract(traced.shape(x.output[0]), traced.shape(x.input[0])) for x in nodes if x.op_type == "Pad"]
    if len(resizers) != 1 or any(added.max() > _WIDEST_PADDING for added in pads):
        return None
    (resize,), sizes = resizers, set()
    for run in traced.runs:
        before, after = run.shapes[resize.input[0]], run.shapes[resize.output[0]]
        axis = next((axis for axis in range(len(before)) if before[axis : axis + 2] == run.size[::-1]), None)
        sizes.add(None if axis is None else (after[axis + 1], after[axis]))
    size = sizes.pop()
    return (resize, size) if size and not sizes and any(run.size != size for run in traced.runs) else None


def _boxes_are_inner(traced: TracedModel, head: Head, inner: Size) -> bool:
    """A network's boxes lie all over the picture, so the mean of their centres shows which size they are in."""
    if head.has_grid or head.boxes.units == "fractions":
        return head.has_grid
    run = max(traced.runs, key=lambda run: np.abs(np.log(np.divide(run.size, inner))).sum())
    boxes = decode(head, run.values, run.size).boxes
    is_ranked = any(node.op_type == NMS for node in topology.all_nodes(traced.proto))
    if is_ranked or len(boxes) < _LEAST_BOXES:
        return False
    extent = np.nanmean(2 * boxes[:, :2] if head.task.rotated else boxes[:, :2] + boxes[:, 2:], axis=0)
    return bool(np.abs(extent - inner).sum() < np.abs(extent - run.size).sum())


def _check_same_on_grey(before: TracedModel, after: TracedModel) -> None:
    """Resizing does not change a picture of one colour."""

    def run(traced: TracedModel) -> Feeds:
        feeds = noise_feeds(
            traced,
            traced.input,
            traced.input.batch or 1,
            after.input.size if traced.input.free_size else traced.input.size,
        )
        feeds[traced.input.name][...] = 100
        return Runner(traced)(feeds)

    compare_outputs(run(before), run(after), before)
