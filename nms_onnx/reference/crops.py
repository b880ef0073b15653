"""A detection's crop, as `--crops` returns it. Pixel i of a side covers the span from i to i + 1."""

import numpy as np

from nms_onnx.reference.frames import yuv_to_rgb
from nms_onnx.spec import crops as spec
from nms_onnx.spec.frames import COLOUR_SPACES
from nms_onnx.spec.settings import Settings


def cut_crop(upright: np.ndarray, box: np.ndarray, keypoints: np.ndarray | None, settings: Settings) -> np.ndarray:
    """uint8 RGB [H,W,3] from an `upright` frame, as `read_upright` gives it. What lies outside the frame is black.

    Each pixel of an upright crop is the mean of the area that it covers, widened to at least one of the frame's pixels.
    A slanted crop is interpolated between the means of whole blocks, which are no larger than its own pixels.
    """
    assert settings.crops
    centre, axes = _find_pose(box, keypoints, settings)
    if not np.abs(centre).sum() + np.abs(axes).sum() < spec.FARTHEST:
        return np.zeros((*settings.crops[::-1], 3), np.uint8)
    xs, ys = (np.arange(side) - (side - 1) / 2 for side in settings.crops)
    points = centre + xs[:, None] * axes[0] + ys[:, None, None] * axes[1]  # [H,W,2]: the centres of its pixels
    scale, widest = np.linalg.norm(axes, axis=0), spec.WIDEST_MEAN if settings.antialias else 1
    black = np.array(COLOUR_SPACES[settings.colour_space].black) * settings.format.is_yuv
    if len(box) == 4 and not settings.align:
        pixels = _average(upright, points[0, :, 0], points[:, 0, 1], scale.clip(1, widest), black)
    else:
        pixels = _interpolate(upright, points, np.floor(scale * spec.BLOCK_SLACK).clip(1, widest), black)
    return np.rint(yuv_to_rgb(pixels + black, settings.colour_space) if black.any() else pixels).astype(np.uint8)


def _find_pose(box: np.ndarray, keypoints: np.ndarray | None, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """A crop's centre in the frame, and [2,2]: the way from one of its pixels to the next, across and down."""
    assert settings.crops
    box, size, zoom = box.astype(float), np.array(settings.crops), 1 + 2 * settings.crop_margin
    if settings.align and keypoints is not None:
        # As complex numbers, a similarity is one product. Like OpenCV, it puts whole numbers at the pixels' centres.
        found, wanted = (
            keypoints[:, :2] @ [1, 1j],
            np.array(spec.list_template(settings.align, settings.crops)) @ [1, 1j],
        )
        with np.errstate(all="ignore"):
            offsets = found - found.mean()
            turn = np.vdot(offsets, offsets) / np.vdot(offsets, wanted - wanted.mean())
            middle = found.mean() + turn * ((size - 1) / 2 @ [1, 1j] - wanted.mean())
        return np.array([middle.real, middle.imag]) + 0.5, _rotation(turn) * zoom
    if len(box) == 5:
        return box[:2], _rotation(np.exp(1j * box[4])) * (box[2:4] / size * zoom)[:, None]
    return (box[:2] + box[2:]) / 2, np.diag((box[2:] - box[:2]) / size * zoom)


def _rotation(turn: complex) -> np.ndarray:
    return np.array([[turn.real, turn.imag], [-turn.imag, turn.real]])


def _average(frame: np.ndarray, xs: np.ndarray, ys: np.ndarray, sides: np.ndarray, black: np.ndarray) -> np.ndarray:
    """[y,x,3]: the mean above `black` of a rectangle with `sides` around each point of a grid."""

    def shares(centres: np.ndarray, side: float, length: int) -> np.ndarray:
        covered = (np.arange(length + 1) - (centres[:, None] - side / 2)).clip(0, side)
        return (np.diff(covered) / side).astype(np.float32)

    across, down = shares(xs, sides[0], frame.shape[1]), shares(ys, sides[1], frame.shape[0])
    columns, rows = across.any(axis=0), down.any(axis=0)
    under = frame[rows][:, columns] - black.astype(np.float32)
    return across[:, columns] @ np.tensordot(down[:, rows], under, 1)


def _interpolate(frame: np.ndarray, points: np.ndarray, block: np.ndarray, black: np.ndarray) -> np.ndarray:
    """[H,W,3] at `points` [H,W,2]: bilinear between the means above `black` of the frame's blocks of size `block`."""
    position = (points / block - 0.5).clip(-1, np.ceil(frame.shape[1::-1] / block))
    first, last = np.floor(position.min(axis=(0, 1))), np.floor(position.max(axis=(0, 1))) + 1
    xs, ys = ((np.arange(first[axis], last[axis] + 1) + 0.5) * block[axis] for axis in (0, 1))
    means = _average(frame, xs, ys, block, black)
    (x, y), (right, below) = np.divmod((position - first).transpose(2, 0, 1), 1)
    x, y, right, below = x.astype(int), y.astype(int), right[..., None], below[..., None]
    upper, lower = (means[row, x] * (1 - right) + means[row, x + 1] * right for row in (y, y + 1))
    return upper * (1 - below) + lower * below
