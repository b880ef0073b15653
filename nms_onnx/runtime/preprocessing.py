"""What `reference.preprocess` states, tuned for speed: no copy of the photo, and floats that stay in the cache."""

from math import ceil

import numpy as np

from nms_onnx.reference.preprocess import Placement
from nms_onnx.spec.head import LUMA, Preprocessing
from nms_onnx.spec.record import NetworkInput

_BAND_VALUES = 200_000  # floats of the photo in hand at a time


def to_tensor(
    photo: np.ndarray, placement: Placement, steps: Preprocessing, network: NetworkInput, antialias: bool
) -> np.ndarray:
    """An RGB uint8 photo [H,W,3] as the network's input, a batch of one."""
    colours = steps.channels if network.channels == 3 else "rgb"
    planes = placed_planes(photo[..., ::-1] if colours == "bgr" else photo, placement, steps.pad, antialias)
    if network.channels == 1:
        planes = np.tensordot(np.array([LUMA], np.float32), planes, 1)
    if any(steps.mean):
        planes -= np.array(steps.mean, np.float32)[:, None, None]
    planes /= np.array(steps.std, np.float32)[:, None, None]
    if network.dtype == "uint8":
        planes = np.rint(planes)
    tensor = planes if network.axes.endswith("chw") else planes.transpose(1, 2, 0)
    return np.ascontiguousarray(tensor[None] if network.axes[0] == "n" else tensor, network.dtype)


def placed_planes(photo: np.ndarray, placement: Placement, pad: int, antialias: bool) -> np.ndarray:
    """float32 [3,h,w]: `photo` [H,W,3] resized and padded."""
    (width, height), (left, top) = placement.resized, placement.margin
    planes = np.full((3, placement.padded[1], placement.padded[0]), pad, np.float32)
    inside = planes[:, top : top + height, left : left + width]
    if photo.strides[2] < 0:  # a view with its channels reversed: read it in memory's order
        photo, inside = photo[..., ::-1], inside[::-1]
    if placement.source == placement.resized:
        inside[:] = photo.transpose(2, 0, 1)
    else:
        _resample(photo, inside, antialias)
    return planes


def _resample(photo: np.ndarray, planes: np.ndarray, antialias: bool) -> None:
    """Fill `planes` from `photo`. Both directions add whole rows, which NumPy does many times quicker than columns."""
    (old_height, old_width, _), (_, height, width) = photo.shape, planes.shape
    rows, row_weights = _taps(old_height, height, antialias)
    columns, column_weights = _taps(old_width, width, antialias)
    step = max(_BAND_VALUES // (rows.shape[1] * old_width * 3), 4)
    for start in range(0, height, step):
        band = slice(start, start + step)
        lines = photo[rows[band]].reshape(-1, rows.shape[1], old_width * 3).astype(np.float32)
        shorter = np.einsum("yt,ytv->yv", row_weights[band], lines)
        turned = np.ascontiguousarray(shorter.T).reshape(old_width, -1)
        narrower = np.einsum("xt,xtv->xv", column_weights, turned.take(columns, 0))
        planes[:, band] = narrower.T.reshape(3, -1, width)


def _taps(before: int, after: int, antialias: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel of a side: the old ones that it reads [after,T], and their weights [after,T]."""
    samples = ceil(before / (2 * after)) if antialias else 1
    centres = (np.arange(after * samples) + 0.5) * (before / (after * samples))
    position = np.clip(centres - 0.5, 0, before - 1).reshape(after, samples)
    first = position.astype(np.intp)
    share = (position - first).astype(np.float32)
    return np.hstack([first, np.minimum(first + 1, before - 1)]), np.hstack([1 - share, share]) / np.float32(samples)
