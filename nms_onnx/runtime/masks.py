"""Instance masks, built on demand and only inside each box, so that their cost follows the boxes' area."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.reference.preprocess import Placement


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
        columns, across = self._interpolation(0, left, right)
        rows, down = self._interpolation(1, top, bottom)
        window = self.prototypes[:, rows, columns]
        logits = (self.coefficients[index] @ window.reshape(len(window), -1)).reshape(window.shape[1:])
        return Crop(left, top, down @ (logits @ across.T) > 0)

    def full(self) -> np.ndarray:
        """Every mask over the whole photo, bool [N,H,W]."""
        masks = np.zeros((len(self), self.size[1], self.size[0]), bool)
        for mask, (left, top, pixels) in zip(masks, self, strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks

    def take(self, which: Any) -> "Masks":
        return replace(self, boxes=self.boxes[which], coefficients=self.coefficients[which])

    def _interpolation(self, axis: int, start: int, stop: int) -> tuple[slice, np.ndarray]:
        """The prototype cells under pixels `start:stop` of an axis (0 is x), and their weights [pixels,cells]."""
        position = np.arange(start, stop) + 0.5
        for source, resized, margin in self.placements:
            position = position * (resized[axis] / source[axis]) + margin[axis]
        cells = self.prototypes.shape[2 - axis]
        position = (position * (cells / self.network[axis]) - 0.5).clip(0, cells - 1).astype(np.float32)
        first, last = int(position[0]), min(int(position[-1]) + 2, cells)
        distance = np.abs(position[:, None] - np.arange(first, last, dtype=np.float32))
        return slice(first, last), np.maximum(1 - distance, 0)
