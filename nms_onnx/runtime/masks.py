"""Instance masks, built on demand and only inside each box, so that their cost follows the boxes' area."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.reference.preprocess import Placement

_STRIP = 64  # rows built at a time: they read few cells, and their logits stay in the cache


class Crop(NamedTuple):
    """One mask inside its box. `pixels` is bool [h,w], and its first pixel is (`left`, `top`) of the photo."""

    left: int
    top: int
    pixels: np.ndarray


@dataclass(frozen=True, eq=False)
class Masks:
    """`masks[i]` builds one `Crop`, and `masks.full()` builds them all at the photo's size.

    A pixel belongs to a mask if its centre lies in the box and the logit, interpolated bilinearly, is above 0.
    """

    boxes: np.ndarray  # [N,4] in the photo's pixels
    coefficients: np.ndarray  # [N,M]
    prototypes: np.ndarray  # [M,h,w], covering the network's whole input
    network: tuple[int, int]  # that input's (width, height)
    placements: Sequence[Placement]  # from the photo to that input

    @property
    def size(self) -> tuple[int, int]:
        """The photo's (width, height)."""
        return self.placements[0].source if self.placements else self.network

    def __len__(self) -> int:
        return len(self.boxes)

    def __iter__(self) -> Iterator[Crop]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Crop:
        corners = np.ceil(self.boxes[index].reshape(2, 2) - 0.5).clip(0, self.size).astype(int)
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        if left == right or top == bottom:
            return Crop(left, top, np.zeros((bottom - top, right - left), bool))
        x, y = self._cell_positions(0, left, right), self._cell_positions(1, top, bottom)
        window = self.prototypes[:, _span(y), _span(x)]
        logits = (self.coefficients[index] @ window.reshape(len(window), -1)).reshape(window.shape[1:])
        x, y = x - int(x[0]), y - int(y[0])
        before = x.astype(np.intp)
        near, far = logits.take(before, 1), logits.take(before + 1, 1, mode="clip")
        wide = near + (far - near) * (x % 1)  # [cells,w]
        weights = np.maximum(1 - np.abs(y[:, None] - np.arange(len(wide), dtype=np.float32)), 0)  # [h,cells]
        pixels = np.empty((len(y), len(x)), bool)
        for start in range(0, len(y), _STRIP):
            strip = slice(start, start + _STRIP)
            cells = _span(y[strip])
            np.greater(weights[strip, cells] @ wide[cells], 0, out=pixels[strip])
        return Crop(left, top, pixels)

    def full(self) -> np.ndarray:
        """Every mask over the whole photo, bool [N,H,W]."""
        masks = np.zeros((len(self), self.size[1], self.size[0]), bool)
        for mask, (left, top, pixels) in zip(masks, self, strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    def take(self, which: Any) -> "Masks":
        return replace(self, boxes=self.boxes[which], coefficients=self.coefficients[which])

    def _cell_positions(self, axis: int, start: int, stop: int) -> np.ndarray:
        """Where pixels `start:stop` of an axis (0 is x) lie among the prototypes' cells."""
        position = np.arange(start, stop) + 0.5
        for source, resized, margin, _ in self.placements:
            position = position * (resized[axis] / source[axis]) + margin[axis]
        cells = self.prototypes.shape[2 - axis]
        return (position * (cells / self.network[axis]) - 0.5).clip(0, cells - 1).astype(np.float32)


def _span(positions: np.ndarray) -> slice:
    """The cells that interpolation at these rising positions reads."""
    return slice(int(positions[0]), int(positions[-1]) + 2)
