"""Masks in COCO's run-length encoding, made from the part inside the box alone."""

from typing import Any

import numpy as np

from nms_onnx.runtime.masks import Crop

_BITS = 5  # of a number in each letter
_MORE, _FIRST_LETTER = 32, 48
_MOST_LETTERS = 7  # enough for the pixel count of any photo


def run_lengths(crop: Crop, size: tuple[int, int]) -> list[int]:
    """COCO's uncompressed RLE of a mask in a photo of `size`: runs of 0 and 1 in turn, column by column."""
    width, height = size
    column, row = np.nonzero(np.diff(crop.pixels.T, axis=1, prepend=False, append=False))
    edges, times = np.unique((column + crop.left) * height + row + crop.top, return_counts=True)
    edges = edges[(times == 1) & (edges < width * height)]  # a run that goes on in the next column has no edge there
    return np.diff(edges, prepend=0, append=width * height).tolist()


def compressed_rle(crop: Crop, size: tuple[int, int]) -> dict[str, Any]:
    """The form that pycocotools decodes.

    From the fourth on, a run is stored as its difference from the one before the last. Each number takes as many
    letters as it needs, low bits first, until all that is left of it is its sign.
    """
    runs = np.array(run_lengths(crop, size), np.int64)
    numbers = runs.copy()
    numbers[3:] -= runs[1:-2]
    shifted = numbers[:, None] >> (_BITS * np.arange(_MOST_LETTERS))
    more = (shifted < -(_MORE // 2)) | (shifted >= _MORE // 2)
    used = np.pad(more[:, :-1], [(0, 0), (1, 0)], constant_values=True)
    letters = _FIRST_LETTER + shifted % _MORE + np.where(more, _MORE, 0)
    return {"size": [size[1], size[0]], "counts": letters[used].astype(np.uint8).tobytes().decode()}
