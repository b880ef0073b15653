"""Where a frame's tiles lie, and how their detections become the candidates of the whole frame."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

from nms_onnx.base.errors import InputError, Message
from nms_onnx.base.limits import MAX_TILES
from nms_onnx.reference.layouts import Final
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.tiles import COVERED, CUT_PENALTY, tile_steps


class Window(NamedTuple):
    """A part of a frame, in whole pixels."""

    left: int
    top: int
    right: int
    bottom: int


def windows(frame: tuple[int, int], settings: Settings) -> list[Window]:
    """The whole frame and then, if it is larger than a tile, its tiles row by row.

    They are spread evenly. But where padding is trimmed a narrow tile costs less, so the last column is cut short.
    """
    assert settings.tile
    columns, rows = map(_spans, frame, settings.tile, tile_steps(settings))
    if settings.trim_padding:
        lefts = [number * tile_steps(settings)[0] for number in range(len(columns))]
        columns = [(left, min(left + settings.tile[0], frame[0])) for left in lefts]
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        raise InputError(
            Message(
                "a frame of {}x{} needs {:,} tiles, past the limit of {:,}. Use a larger {--tile} or a smaller "
                "{--tile-overlap}.",
                frame[0],
                frame[1],
                count,
                MAX_TILES,
            )
        )
    tiles = [Window(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return [Window(0, 0, *frame), *tiles] if count > 1 else tiles


def _spans(length: int, tile: int, step: int) -> list[tuple[int, int]]:
    if length <= tile:
        return [(0, length)]
    steps = ceil((length - tile) / step)
    starts = [number * (length - tile) // steps for number in range(steps + 1)]
    return [(start, start + tile) for start in starts]


def pooled(found: Sequence[Final], parts: Sequence[Window], reach: float, agnostic: bool) -> Final:
    """The detections `found` in each of `parts`, one after another and in the frame's pixels.

    A box is cut if it comes within `reach` of an edge of its tile that lies inside the frame. Its score is halved, or
    is 0 if it is a piece of an object that the whole frame showed better.
    """
    whole, moved = found[0], []
    for (boxes, scores, classes, keypoints), window in zip(found, parts, strict=True):
        corner = np.array(window[:2], np.float32)
        offset = [*corner, 0, 0, 0] if boxes.shape[1] == 5 else [*corner, *corner]
        boxes = boxes + np.array(offset, np.float32)
        if keypoints is not None:
            keypoints = np.concatenate([keypoints[..., :2] + corner, keypoints[..., 2:]], axis=2)
        bounds, edges = _bounds(boxes), np.array(window, np.float32)
        gaps = np.hstack([bounds[:, :2] - edges[:2], edges[2:] - bounds[:, 2:]])
        cut = ((gaps < np.float32(reach)) & (edges != parts[0])).any(axis=1)
        scores = np.where(cut, scores * np.float32(CUT_PENALTY), scores)
        for row in np.flatnonzero(cut):
            rivals = (whole.scores > scores[row]) & (agnostic | (whole.classes == classes[row]))
            if _is_covered(bounds[row], _bounds(whole.boxes[rivals])):
                scores[row] = 0
        moved.append(Final(boxes, scores, classes, keypoints))
    boxes, scores, classes = (np.concatenate([each[field] for each in moved]) for field in range(3))
    points = [each.extras for each in moved if each.extras is not None]
    return Final(boxes, scores, classes, np.concatenate(points) if points else None)


def _bounds(boxes: np.ndarray) -> np.ndarray:
    """Corners [N,4] of the upright boxes around `boxes`."""
    if boxes.shape[1] == 4:
        return boxes
    cos, sin = np.abs(np.cos(boxes[:, 4:])), np.abs(np.sin(boxes[:, 4:]))
    half = (boxes[:, [2, 3]] * cos + boxes[:, [3, 2]] * sin) / 2
    return np.hstack([boxes[:, :2] - half, boxes[:, :2] + half])


def _is_covered(box: np.ndarray, others: np.ndarray) -> bool:
    shared = np.maximum(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0)
    return bool((shared.prod(axis=1) > (box[2:] - box[:2]).prod() * np.float32(COVERED)).any())
