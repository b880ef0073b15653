"""`--fixed-camera`: where the network looks in each frame, and which earlier detections stay.

A block has changed if it has another colour than when it last did. The detections that touch such blocks are out of
date. Windows cover both with a margin, and what they show replaces only what is out of date. The whole frame is
looked at if the windows would cost nearly as much, or if one of them cuts an object. A weak box that is cut and
replaces none is dropped instead: networks often take a whole window of bare ground for a table.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import ceil
from typing import NamedTuple

import numpy as np

from nms_onnx.reference.frames import read_upright, yuv_to_rgb
from nms_onnx.reference.layouts import Final
from nms_onnx.reference.methods import group_numbers
from nms_onnx.reference.overlap import iou
from nms_onnx.reference.preprocess import Placement, resample
from nms_onnx.reference.tiles import Window, upright_bounds
from nms_onnx.spec import fixed_camera as spec
from nms_onnx.spec.frames import Geometry
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import SAME_OBJECT


class State(NamedTuple):
    key: object  # whatever has to stay the same for the detections to hold, such as the frame's size
    age: int  # frames since the whole frame was looked at
    blocks: np.ndarray  # [h,w,3]: each block's colour when it last changed, or when the whole frame was looked at
    found: Final


def measure_blocks(
    buffer: np.ndarray, geometry: Geometry, settings: Settings, network: NetworkInput, placement: Placement
) -> np.ndarray:
    """float32 [h,w,3]: the mean red, green and blue of each block of what the network is shown."""
    upright = read_upright(buffer, settings.frame_format, geometry)
    (left, top), (width, height), samples = placement.origin, placement.source, spec.BLOCK_SAMPLES
    columns, rows = (ceil(side / spec.BLOCK) for side in placement.resized)
    if settings.tile:
        counts = np.ceil(np.divide(placement.source, spec.tiled_block_sides(settings, network)))
        columns, rows = counts.clip(1, spec.MOST_TILED_BLOCKS).astype(int).tolist()
    sampled = resample(upright[top : top + height, left : left + width], (columns * samples, rows * samples), False)
    means = sampled.reshape(rows, samples, columns, samples, 3).mean(axis=(1, 3))
    return yuv_to_rgb(means, settings.colour_space) if settings.format.is_yuv else means


def find_moved(blocks: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """bool [h,w]: whether each block has another colour than the one `seen`."""
    return (np.abs(blocks - seen) >= spec.CHANGE).any(axis=2)


def find_changed_views(moved: np.ndarray, views: Sequence[Window]) -> list[int]:
    """With tiles: the numbers of the views that show any part of a block that `moved`. The first view shows all."""
    origin, size, counts = np.array(views[0][:2]), np.subtract(views[0][2:], views[0][:2]), moved.shape[::-1]
    spans = [((view[:2] - origin) * counts // size, -((origin - view[2:]) * counts // size)) for view in views]
    return [number for number, ((x1, y1), (x2, y2)) in enumerate(spans) if moved[y1:y2, x1:x2].any()]


def cut_window(
    tensor: np.ndarray, placement: Placement, network: NetworkInput, window: Sequence[int]
) -> tuple[np.ndarray, Placement]:
    """The part `window` of the network's input for the whole frame, and where the frame lies in that part."""
    (left, top, right, bottom), (x, y) = window, placement.margin
    parts = {"w": slice(left, right), "h": slice(top, bottom)}
    moved = placement._replace(margin=(x - left, y - top), padded=(right - left, bottom - top))
    return tensor[tuple(parts.get(axis, slice(None)) for axis in network.axes)], moved


def advance(
    state: State | None,
    key: object,
    blocks: np.ndarray,
    look: Callable[[Window], Final],
    placement: Placement,
    network: NetworkInput,
    settings: Settings,
) -> State:
    """The state after one more frame. `look` gives what the model finds in a window, in the frame's pixels."""
    whole, cell = Window(0, 0, *placement.padded), spec.cell_side(network)
    if state is None or state.key != key or state.age + 1 >= settings.refresh:
        return State(key, 0, blocks, look(whole))
    moved = find_moved(blocks, state.blocks)
    if not moved.any():
        return state._replace(age=state.age + 1)
    xs, ys = (
        np.arange(count + 1) * length // count + margin
        for count, length, margin in zip(moved.shape[::-1], placement.resized, placement.margin, strict=True)
    )

    def cover(found: Final) -> list[np.ndarray]:
        """For each detection, bool [h,w] with the blocks that it touches."""
        boxes = _to_network(found, placement) + np.array([-1, -1, 1, 1]) * spec.REACH
        return [np.outer((y1 < ys[1:]) & (ys[:-1] < y2), (x1 < xs[1:]) & (xs[:-1] < x2)) for x1, y1, x2, y2 in boxes]

    def touch_change(found: Final) -> np.ndarray:
        return np.array([(each & moved).any() for each in cover(found)], bool)

    is_stale, cells = touch_change(state.found), np.zeros((ceil(whole.bottom / cell), ceil(whole.right / cell)), bool)
    for y, x in np.argwhere(np.any([moved, *cover(_take(state.found, is_stale))], axis=0)):
        cells[_widen(ys[y], ys[y + 1], cell), _widen(xs[x], xs[x + 1], cell)] = True
    rectangles = _merge(cells)
    cost = sum((x2 - x1) * (y2 - y1) + spec.WINDOW_COST for x1, y1, x2, y2 in rectangles) - 0.5
    # What a full list left out may now have room, and it can lie anywhere.
    if not network.stride or cost > spec.WHOLE_SHARE * cells.size or len(is_stale) >= settings.max_det:
        return State(key, 0, blocks, look(whole))
    parts = [_take(state.found, ~is_stale)]
    for rectangle in rectangles:
        window = Window(*np.minimum(np.multiply(rectangle, cell), placement.padded * 2).tolist())
        found = look(window)
        is_known, replaces = _match_old(found, state.found, is_stale, settings)
        is_news = (touch_change(found) | replaces) & ~is_known
        clearance = (_to_network(found, placement) - window) * [1, 1, -1, -1]
        is_cut = (clearance[:, np.not_equal(window, whole)] < spec.REACH).any(axis=1)
        if (is_news & is_cut & (replaces | (found.scores > spec.SURE))).any():
            return State(key, 0, blocks, look(whole))
        parts.append(_take(found, is_news & ~is_cut))
    pool = _join(parts)
    best = _take(pool, np.argsort(-pool.scores, kind="stable")[: settings.max_det])
    return State(key, state.age + 1, np.where(moved[..., None], blocks, state.blocks), best)


def _to_network(found: Final, placement: Placement) -> np.ndarray:
    """[N,4]: the upright box around each detection, in the network's pixels."""
    corners = upright_bounds(found.boxes).reshape(-1, 2, 2)
    return ((corners - placement.origin) / placement.scale + placement.margin).reshape(-1, 4)


def _widen(start: int, stop: int, cell: int) -> slice:
    """The cells that hold a span of pixels and its margin."""
    return slice(max(start - spec.MARGIN, 0) // cell, ceil((stop + spec.MARGIN) / cell))


def _merge(cells: np.ndarray) -> list[Sequence[int]]:
    """Separate rectangles that hold the `cells` that are set, from the last in reading order to the first."""
    boxes: list[Sequence[int]] = [(x, y, x + 1, y + 1) for y, x in np.argwhere(cells).tolist()]

    def touch(a: Sequence[int], b: Sequence[int]) -> bool:
        """A corner is enough."""
        return a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]

    while pair := next((pair for pair in combinations(boxes, 2) if touch(*pair)), None):
        boxes = [box for box in boxes if box not in pair]
        boxes.insert(0, (*np.min(pair, axis=0)[:2].tolist(), *np.max(pair, axis=0)[2:].tolist()))
    return sorted(boxes, key=lambda box: (box[1], box[0]), reverse=True)


def _match_old(found: Final, old: Final, is_stale: np.ndarray, settings: Settings) -> np.ndarray:
    """bool [2,N]: whether each detection is an `old` one that stays, and whether it replaces one that does not."""
    flags = np.zeros((2, len(found.scores)), bool)
    groups, old_groups = (group_numbers(each.classes, settings) for each in (found, old))
    for row, (box, group) in enumerate(zip(upright_bounds(found.boxes), groups, strict=True)):
        overlaps = np.nan_to_num(iou(box, upright_bounds(old.boxes)))
        rivals = overlaps * (old_groups == group)
        flags[0, row] = rivals[~is_stale].max(initial=0) > rivals[is_stale].max(initial=SAME_OBJECT)
        flags[1, row] = overlaps[is_stale].max(initial=0) > SAME_OBJECT
    return flags


def _take(found: Final, rows: np.ndarray) -> Final:
    return Final._make(None if part is None else part[rows] for part in found)


def _join(parts: Sequence[Final]) -> Final:
    return Final._make(None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))
