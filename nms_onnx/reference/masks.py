"""A finished mask, as `--masks` returns it."""

import numpy as np

from nms_onnx.reference.preprocess import Placement
from nms_onnx.spec.tasks import LEAST_EXTENT


def split_coefficients(values: np.ndarray, count: int, size: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """A row's coefficients for `count` prototypes, and the origin and extent of what those cover, in input pixels.

    That is the box whose corners follow the coefficients, or else the whole input, which has `size`.
    """
    first, last = (values[count:] if len(values) > count else np.array([0, 0, *size])).reshape(2, 2)
    return values[:count], first, np.maximum(last - first, LEAST_EXTENT)


def finish_mask(
    box: np.ndarray, coefficients: np.ndarray, prototypes: np.ndarray, placement: Placement, side: int
) -> np.ndarray:
    """uint8 [side,side]: the probability x 255 at the centres of a grid laid over `box`, in the photo's pixels.

    The weighted sum of the `prototypes` [M,h,w] is interpolated bilinearly.
    """
    coefficients, origin, extent = split_coefficients(coefficients, len(prototypes), placement.padded)
    logits = np.tensordot(coefficients, prototypes, 1)
    cells = np.array(logits.shape[::-1])
    centres = box[:2] + (box[2:] - box[:2]) * (np.arange(side)[:, None] + 0.5) / side
    in_input = (centres - placement.origin) / placement.scale + placement.margin
    x, y = ((in_input - origin) * cells / extent - 0.5).T
    narrow = np.array([np.interp(x, np.arange(len(row)), row) for row in logits])
    sampled = np.array([np.interp(y, np.arange(len(column)), column) for column in narrow.T]).T
    with np.errstate(over="ignore"):
        return np.rint(255 / (1 + np.exp(-sampled))).astype(np.uint8)
