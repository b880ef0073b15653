"""Computing a model's other inputs inside its graph: the picture's size, a scale factor, a mask of real pixels."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from onnx import ValueInfoProto

from nms_onnx.finished.probing.boxes import box_form
from nms_onnx.finished.probing.trial import Trial, Unreadable
from nms_onnx.host.inputs import declared_shape, required_inputs
from nms_onnx.host.probe import Feeds
from nms_onnx.ir.builder import Dim
from nms_onnx.ir.editor import Editor

Meaning = Literal["width", "height", "side", "1"]
SizeInputs = dict[str, tuple[Meaning, ...]]

_LARGER = 64


def find_size_inputs(trial: Trial, boxes_with: Callable[[Feeds], np.ndarray], in_grid: bool) -> SizeInputs:
    """What each value of the small inputs means. From here on, `trial` feeds them that way.

    `boxes_with` gives boxes [N,4]. All values start at 1; the one that makes the x values grow is the width.
    """
    names = [value.name for value in _other_inputs(trial) if value.name not in trial.flow.body]
    names = [name for name in names if 2 <= trial.size(name) // trial.batch <= 4]
    y_first = bool(names) and box_form(boxes_with({}), trial.network.size, in_grid).order == "yx"

    def extents(given: Feeds) -> np.ndarray:
        sums = np.abs(boxes_with(given), dtype=np.float64).reshape(-1, 2).sum(axis=0)
        return sums[::-1] if y_first else sums

    found: SizeInputs = {}
    for name in names:
        count = trial.size(name) // trial.batch
        found[name] = tuple(_meaning(trial, name, index, extents) for index in range(count))
    width, height = trial.network.size
    numbers = {"width": width, "height": height, "side": width, "1": 1}
    for name, meanings in found.items():
        like = trial.values[name]
        trial.values[name] = np.resize([numbers[meaning] for meaning in meanings], like.shape).astype(like.dtype)
    return found


def _meaning(trial: Trial, name: str, index: int, extents: Callable[[Feeds], np.ndarray]) -> Meaning:
    raised = trial.values[name].copy()
    raised.reshape(trial.batch, -1)[:, index] = _LARGER
    x_grew, y_grew = extents({name: raised}) > 2 * extents({})
    if x_grew and y_grew and (np.ptp(trial.network.size) or trial.network.free_size):
        raise Unreadable(f"nothing shows which value of its input {name!r} is the width")
    if x_grew and y_grew:  # it undoes a letterbox, which a square picture of the input's own size does not have
        return "side"
    return "width" if x_grew else "height" if y_grew else "1"


def feed_from_graph(trial: Trial, editor: Editor, sizes: SizeInputs) -> list[str]:
    """Replace size inputs and masks of real pixels, so that the model takes only the picture. Returns notes."""
    notes = []
    network, g = trial.network, editor.g
    image = editor.tensor(network.name)
    batch: Dim = image.dim(0) if network.axes[0] == "n" else 1
    width, height = (image.dim(network.axes.index(axis)) for axis in "wh")
    lengths: dict[Meaning, Dim] = {"width": width, "height": height, "side": width, "1": 1}
    for value in _other_inputs(trial):
        name, shape = value.name, declared_shape(value)
        if name in sizes:
            fed = g.vector(*(lengths[meaning] for meaning in sizes[name]))
            fed = fed.apply("Expand", g.vector(batch, *trial.shape(name)[1:])) if len(shape) > 1 else fed
            notes.append(f"the input {name!r} is now computed in the graph, as ({', '.join(sizes[name])})")
        elif is_pixel_mask(value):
            fed = g.op("Expand", [1], g.vector(batch, shape[1] or height, shape[2] or width))
            notes.append(f"the input {name!r} is now computed in the graph, and marks every pixel as real")
        else:
            continue
        editor.replace(name, fed.cast(value.type.tensor_type.elem_type))
    return notes


def is_pixel_mask(value: ValueInfoProto) -> bool:
    shape = declared_shape(value)
    return len(shape) == 3 and all(side is None or side > 4 for side in shape[1:])


def _other_inputs(trial: Trial) -> list[ValueInfoProto]:
    return [value for value in required_inputs(trial.host.proto) if value.name != trial.network.name]
