"""Instance masks, built on demand and only inside each box, so that their cost follows the boxes' area."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nms_onnx.core.errors import InputError
from nms_onnx.reference.masks import split_coefficients
from nms_onnx.reference.preprocess import Placement

_STRIP = 64  # rows built at a time, so that their values stay in the cache


class Crop(NamedTuple):
    """One mask inside its box. `pixels` is bool [h,w], and its first pixel is (`left`, `top`) of the photo."""

    left: int
    top: int
    pixels: np.ndarray


class MaskList(ABC):
    """`masks[i]` builds one `Crop`, and `masks.full()` builds them all at the photo's size."""

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The photo's (width, height)."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Crop: ...

    @abstractmethod
    def take(self, which: Any) -> "MaskList": ...

    def __iter__(self) -> Iterator[Crop]:
        return (self[index] for index in range(len(self)))

    def full(self) -> np.ndarray:
        """Every mask over the whole photo, bool [N,H,W]."""
        masks = np.zeros((len(self), self.size[1], self.size[0]), bool)
        for mask, (left, top, pixels) in zip(masks, self, strict=True):
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return masks


class _InBoxes(MaskList):
    """Masks that hold only pixels whose centres lie in their boxes."""

    boxes: np.ndarray

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> Crop:
        corners = np.ceil(self.boxes[index].reshape(2, 2) - 0.5).clip(0, self.size).astype(int)
        (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
        if left == right or top == bottom:
            return Crop(left, top, np.zeros((bottom - top, right - left), bool))
        return Crop(left, top, self._pixels(index, left, top, right, bottom))

    @abstractmethod
    def _pixels(self, index: int, left: int, top: int, right: int, bottom: int) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Masks(_InBoxes):
    """From prototypes. A pixel belongs to a mask if the logit, interpolated bilinearly, is above 0."""

    boxes: np.ndarray  # [N,4] in the photo's pixels
    coefficients: np.ndarray  # [N,M], or [N,M+4] with the box of the network's input that the prototypes cover
    prototypes: np.ndarray  # [M,h,w], which otherwise cover that whole input
    network: tuple[int, int]  # that input's (width, height)
    placements: Sequence[Placement]  # from the photo to that input

    @property
    def size(self) -> tuple[int, int]:
        return self.placements[0].whole if self.placements else self.network

    def _pixels(self, index: int, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        count, height, width = self.prototypes.shape
        coefficients, origin, extent = split_coefficients(self.coefficients[index], count, self.network)
        x = _among_cells((self._in_input(0, left, right) - origin[0]) / extent[0], width)
        y = _among_cells((self._in_input(1, top, bottom) - origin[1]) / extent[1], height)
        # A matrix product would be no quicker, and would leave the threads of NumPy's BLAS spinning.
        logits = np.einsum("m,myx->yx", coefficients, self.prototypes[:, _span(y), _span(x)])
        return _above_zero(logits, x - int(x[0]), y - int(y[0]))

    def take(self, which: Any) -> "Masks":
        return replace(self, boxes=self.boxes[which], coefficients=self.coefficients[which])

    def _in_input(self, axis: int, start: int, stop: int) -> np.ndarray:
        """Where pixels `start:stop` of an axis (0 is x) lie in the network's input."""
        position = np.arange(start, stop) + 0.5
        for each in self.placements:
            position = (position - each.origin[axis]) * (each.resized[axis] / each.source[axis]) + each.margin[axis]
        return position


@dataclass(frozen=True, eq=False)
class FinishedMasks(_InBoxes):
    """From `det_masks`. Each is stretched bilinearly into its box, and holds the pixels above half of 255."""

    boxes: np.ndarray  # [N,4] that the masks cover, in the photo's pixels. They may reach past its edges.
    probabilities: np.ndarray  # uint8 [N,S,S]
    photo_size: tuple[int, int]

    @property
    def size(self) -> tuple[int, int]:
        return self.photo_size

    def _pixels(self, index: int, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        (x1, y1, x2, y2), values = self.boxes[index], self.probabilities[index] - np.float32(127.5)
        x = _among_cells((np.arange(left, right) + 0.5 - min(x1, x2)) / abs(x2 - x1), len(values))
        y = _among_cells((np.arange(top, bottom) + 0.5 - min(y1, y2)) / abs(y2 - y1), len(values))
        upright = values[:: 1 if y1 < y2 else -1, :: 1 if x1 < x2 else -1]
        return _above_zero(upright, x, y)

    def take(self, which: Any) -> "FinishedMasks":
        return replace(self, boxes=self.boxes[which], probabilities=self.probabilities[which])


def _among_cells(fractions: np.ndarray, cells: int) -> np.ndarray:
    return (fractions * cells - 0.5).clip(0, cells - 1).astype(np.float32)


def _above_zero(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """bool [len(y),len(x)]: where `values`, interpolated at these rising positions, are positive."""
    before = x.astype(np.intp)
    near, far = values.take(before, 1), values.take(before + 1, 1, mode="clip")
    wide = near + (far - near) * (x % 1)  # [cells,w]
    falls = wide - np.concatenate([wide[1:], wide[-1:]])  # from each row of cells to the next
    rows, shares = y.astype(np.intp), y[:, None] % 1
    pixels = np.empty((len(y), len(x)), bool)
    for start in range(0, len(y), _STRIP):
        strip = slice(start, start + _STRIP)
        fallen = falls.take(rows[strip], 0)
        fallen *= shares[strip]
        np.greater(wide.take(rows[strip], 0), fallen, out=pixels[strip])
    return pixels


def _span(positions: np.ndarray) -> slice:
    """The cells that interpolation at these rising positions reads."""
    return slice(int(positions[0]), int(positions[-1]) + 2)


@dataclass(frozen=True, eq=False)
class JoinedMasks(MaskList):
    """Masks from several lists, each still built only when it is asked for."""

    lists: Sequence[MaskList]
    places: np.ndarray  # [N,2]: which list, and where in it

    @classmethod
    def of(cls, lists: Sequence[MaskList]) -> "JoinedMasks":
        if len(sizes := {masks.size for masks in lists}) > 1:
            raise InputError(f"these masks are from photos of different sizes: {sorted(sizes)}. Join one photo's.")
        places = [(number, index) for number, masks in enumerate(lists) for index in range(len(masks))]
        return cls(lists, np.array(places, int).reshape(-1, 2))

    @property
    def size(self) -> tuple[int, int]:
        return self.lists[0].size

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> Crop:
        number, place = self.places[index].tolist()
        return self.lists[number][place]

    def take(self, which: Any) -> "JoinedMasks":
        return JoinedMasks(self.lists, self.places[which])
