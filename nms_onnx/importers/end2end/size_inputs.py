"""Computing a model's other inputs inside its graph: the picture's size, a scale factor, a mask of real pixels."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np
from onnx import ValueInfoProto

from nms_onnx.importers.end2end.boxes import box_form
from nms_onnx.importers.end2end.scores import run_tail
from nms_onnx.importers.end2end.tail import Tail, Unreadable, refusal
from nms_onnx.importers.request import Request
from nms_onnx.ir.builder import Dim
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import declared_shape, required_inputs
from nms_onnx.ir.loading import InputValue, LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.passes.runner import PassResult, run_pass

Meaning = Literal["width", "height", "side", "1"]
SizeInputs = dict[str, tuple[Meaning, ...]]

_LARGER = 64


def find_size_inputs(tail: Tail, boxes_with: Callable[[Feeds], np.ndarray], in_grid: bool) -> SizeInputs:
    """What each value of the small inputs means. From here on, `tail` feeds them that way.

    `boxes_with` gives boxes [N,4]. All values start at 1; the one that makes the x values grow is the width.
    """
    names = [value.name for value in _other_inputs(tail) if value.name not in tail.flow.body]
    names = [name for name in names if 2 <= tail.size(name) // tail.batch <= 4]
    y_first = bool(names) and box_form(boxes_with({}), tail.input.size, in_grid).order == "yx"

    def extents(given: Feeds) -> np.ndarray:
        sums = np.abs(boxes_with(given), dtype=np.float64).reshape(-1, 2).sum(axis=0)
        return sums[::-1] if y_first else sums

    found: SizeInputs = {}
    for name in names:
        count = tail.size(name) // tail.batch
        found[name] = tuple(_find_meaning(tail, name, index, extents) for index in range(count))
    for name, meanings in found.items():
        tail.values[name] = _size_values(meanings, tail.values[name], tail.batch, tail.input.size)
    return found


def _find_meaning(tail: Tail, name: str, index: int, extents: Callable[[Feeds], np.ndarray]) -> Meaning:
    raised = tail.values[name].copy()
    raised.reshape(tail.batch, -1)[:, index] = _LARGER
    x_grew, y_grew = extents({name: raised}) > 2 * extents({})
    if x_grew and y_grew and (np.ptp(tail.input.size) or tail.input.free_size):
        raise Unreadable(f"nothing shows which value of its input {name!r} is the width")
    if x_grew and y_grew:  # it undoes a letterbox, which a square picture of the input's own size does not have
        return "side"
    return "width" if x_grew else "height" if y_grew else "1"


def feed_from_graph(tail: Tail, editor: Editor, sizes: SizeInputs) -> tuple[list[str], dict[str, InputValue]]:
    """Replace size inputs and masks of real pixels, so that the model takes only the picture.

    Returns notes, and the value that each removed input now has.
    """
    notes, removed = [], dict[str, InputValue]()
    network, g = tail.input, editor.g
    image = editor.tensor(network.name)
    batch: Dim = image.dim(0) if network.axes[0] == "n" else 1
    width, height = (image.dim(network.axes.index(axis)) for axis in "wh")
    for value in _other_inputs(tail):
        name, shape = value.name, declared_shape(value)
        if name in sizes:
            fed = g.vector(*_lengths(sizes[name], width, height))
            fed = fed.apply("Expand", g.vector(batch, *tail.shape(name)[1:])) if len(shape) > 1 else fed
            notes.append(f"the input {name!r} is now computed in the graph, as ({', '.join(sizes[name])})")
            removed[name] = partial(_size_values, sizes[name], tail.values[name])
        elif len(shape) == 3 and all(side is None or side > 4 for side in shape[1:]):
            fed = g.op("Expand", [1], g.vector(batch, shape[1] or height, shape[2] or width))
            notes.append(f"the input {name!r} is now computed in the graph, and marks every pixel as real")
            removed[name] = partial(_mask_values, shape, tail.values[name])
        else:
            continue
        editor.replace(name, fed.cast(value.type.tensor_type.elem_type))
    return notes, removed


def compute_size_inputs(canonical: LoadedModel, request: Request) -> LoadedModel:
    """For a raw detector: replace the small inputs that scale its boxes, such as PaddleDetection's `scale_factor`."""
    if len(canonical.proto.graph.input) == 1:
        return canonical
    tail = run_tail(canonical, request.over().fixed_size)
    scaled = tail.flow.values_from(value.name for value in _other_inputs(tail))
    boxes = [name for name in canonical.outputs if name in scaled and tail.shape(name)[-1:] >= (4,)]
    if not boxes:
        return canonical
    name = min(boxes, key=lambda name: tail.shape(name)[-1])
    run = tail.experiment([name])
    try:
        sizes = find_size_inputs(tail, lambda given: run(given)[name].reshape(-1, tail.shape(name)[-1])[:, :4], True)
    except Unreadable as error:
        raise refusal(canonical.label, error) from error
    editor = Editor(canonical.proto, "sizes")
    notes, removed = feed_from_graph(
        tail, editor, {each: sizes[each] for each in sizes if name in tail.flow.values_from([each])}
    )
    return run_pass(canonical, lambda _: PassResult(editor.finish(), notes, removed_inputs=removed))


def _lengths(meanings: tuple[Meaning, ...], width: Dim, height: Dim) -> list[Dim]:
    lengths: dict[Meaning, Dim] = {"width": width, "height": height, "side": width, "1": 1}
    return [lengths[meaning] for meaning in meanings]


def _size_values(meanings: tuple[Meaning, ...], like: np.ndarray, batch: int, size: tuple[int, int]) -> np.ndarray:
    shape = (batch, *like.shape[1:]) if like.ndim > 1 else like.shape
    return np.resize(np.array(_lengths(meanings, *size), like.dtype), shape)


def _mask_values(shape: list[int | None], like: np.ndarray, batch: int, size: tuple[int, int]) -> np.ndarray:
    return np.ones((batch, shape[1] or size[1], shape[2] or size[0]), like.dtype)


def _other_inputs(tail: Tail) -> list[ValueInfoProto]:
    return [value for value in required_inputs(tail.loaded.proto) if value.name != tail.input.name]
