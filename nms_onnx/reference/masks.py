"""A finished mask, as `--masks` returns it."""

import numpy as np

from nms_onnx.reference.preprocess import Placement


def finish_mask(
    box: np.ndarray, coefficients: np.ndarray, prototypes: np.ndarray, placement: Placement, side: int
) -> np.ndarray:
    """uint8 [side,side]: the probability x 255 at the centres of a grid laid over `box`, in the photo's pixels.

    `prototypes` [M,h,w] cover the network's whole input. Their weighted sum is interpolated bilinearly.
    """
    logits = np.tensordot(coefficients, prototypes, 1)
    cells = np.array(logits.shape[::-1])
    centres = box[:2] + (box[2:] - box[:2]) * (np.arange(side)[:, None] + 0.5) / side
    x, y = (((centres - placement.origin) / placement.scale + placement.margin) * cells / placement.padded - 0.5).T
    narrow = np.array([np.interp(x, np.arange(len(row)), row) for row in logits])
    sampled = np.array([np.interp(y, np.arange(len(column)), column) for column in narrow.T]).T
    with np.errstate(over="ignore"):
        return np.rint(255 / (1 + np.exp(-sampled))).astype(np.uint8)
