"""Constants with an entry for each cell, such as grids, strides and anchors, computed for any size.

A table is accepted only if, on every level, each entry is exactly a + b x column + c x row.
"""

import numpy as np
from onnx import helper

from nms_onnx.ir.builder import FLOAT, Tensor
from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    Band,
    BatchSize,
    CannotResize,
    Concatenation,
    Factor,
    Lengths,
    MapSide,
    measure,
    varies,
)

_NO_GRID = (
    "it holds a table with an entry for each cell of the exported size, such as position embeddings or clipped "
    "priors, that is no plain grid"
)


class Tables:
    """`shift` moves every grid by that many pixels along "w" and "h", to show what the network does with them."""

    def __init__(self, lengths: Lengths, shift: dict[str, int] | None = None) -> None:
        self.g, self._lengths, self._shift = lengths.g, lengths, shift
        self.holds_grid = False

    def compute(self, values: np.ndarray, axes: Axes, may_broadcast: bool) -> Tensor:
        """The table for the input at hand. With `may_broadcast`, an axis that only repeats it may have length 1."""
        table = values.astype(np.float64)
        if may_broadcast:
            table, axes = _without_repeats(table, axes)
        if not any(map(varies, axes)):
            return self.g.constant(table.astype(values.dtype))
        result = self._by_parts(table, axes, 1e-3 if values.dtype == np.float16 else 1e-6)
        return result if values.dtype == np.float32 else result.cast(helper.np_dtype_to_tensor_dtype(values.dtype))

    def _by_parts(self, table: np.ndarray, axes: Axes, precision: float) -> Tensor:
        factors = [factor for axis in axes for factor in axis or (1,)]
        table = table.reshape([measure((factor,)) for factor in factors])
        place, joined = next(((i, f) for i, f in enumerate(factors) if isinstance(f, Concatenation)), (0, None))
        if joined is None:
            result = self._linear(table, factors, precision)
        else:
            pieces = np.split(table, np.cumsum([measure(part) for part in joined.parts[:-1]]), place)
            parts = [
                self._by_parts(piece, _apart(factors, place, part), precision)
                for piece, part in zip(pieces, joined.parts, strict=True)
            ]
            result = self.g.concat(parts, place)
        return result if len(factors) == len(axes) else self._reshape(result, axes)

    def _linear(self, table: np.ndarray, factors: list[Factor], precision: float) -> Tensor:
        free = {place: factor for place, factor in enumerate(factors) if not isinstance(factor, int)}
        if any(isinstance(factor, Band) for factor in free.values()):
            raise CannotResize(_NO_GRID)
        first = table[tuple(slice(1 if place in free else None) for place in range(table.ndim))]
        slopes = {place: _slope(table, first, place, factor) for place, factor in free.items()}
        fitted = first + sum(slope * _along(place, table.shape) for place, slope in slopes.items())
        if not np.allclose(fitted, table, 0, 4 * precision * np.abs(table).max()):
            raise CannotResize(_NO_GRID)

        for place, factor in free.items():
            if isinstance(factor, MapSide) and slopes[place].any():
                self.holds_grid = True
                if self._shift:
                    first = first + slopes[place] * self._shift[factor.direction] / factor.stride
        result = self.g.constant(first.astype(np.float32))
        if not any(slope.any() for slope in slopes.values()):
            return result.apply("Expand", self.g.vector(*(self._lengths.of((factor,)) for factor in factors)))
        for place, factor in reversed(free.items()):
            steps = self.g.arange(self._lengths.of((factor,))).cast(FLOAT)
            result = result + steps.reshape(-1, *[1] * (table.ndim - place - 1)) * slopes[place].astype(np.float32)
        for place, factor in free.items():
            if isinstance(factor, MapSide):
                result = self._spread_evenly(result, factor, slopes[place])
        return result

    def _spread_evenly(self, table: Tensor, side: MapSide, slope: np.ndarray) -> Tensor:
        """SSD's priors divide the image evenly among a map's cells, even where the stride does not divide it."""
        exported, fractions = self._lengths.measured_at[side.direction], np.isclose(slope * side.measured, 1)
        if side.measured * side.stride == exported or not fractions.any():
            return table
        step = self._lengths.of_input(side.direction).cast(FLOAT) / self._lengths.of_side(side).cast(FLOAT)
        return table * self.g.where(self.g.constant(fractions), step * (side.measured / exported), 1.0)

    def _reshape(self, tensor: Tensor, axes: Axes) -> Tensor:
        last_free = max(place for place, axis in enumerate(axes) if varies(axis))
        return tensor.reshape(*(-1 if place == last_free else self._lengths.of(x) for place, x in enumerate(axes)))


def _without_repeats(table: np.ndarray, axes: Axes) -> tuple[np.ndarray, Axes]:
    """A grid keeps both sides of its map, since pushdown reads a tensor at all of a cell's axes or at none."""
    repeats = [(table == table.take([0], place)).all() for place in range(table.ndim)]
    differs_by_cell = any(varies(axis) and not repeated for axis, repeated in zip(axes, repeats, strict=True))
    kept: list[Axis] = []
    for place, axis in enumerate(axes):
        is_batch = len(axis) == 1 and isinstance(axis[0], BatchSize)
        if repeats[place] and (is_batch or not (varies(axis) and differs_by_cell)):
            table = table.take([0], place)
            kept.append(())
        else:
            kept.append(axis)
    return table, tuple(kept)


def _apart(factors: list[Factor], place: int, part: Axis) -> Axes:
    """Each factor as an axis of its own, with `part` as the axis at `place`."""
    return tuple(part if index == place else (factor,) for index, factor in enumerate(factors))


def _slope(table: np.ndarray, first: np.ndarray, place: int, factor: Factor) -> np.ndarray:
    length = table.shape[place]
    if length == 1 and isinstance(factor, MapSide):
        raise CannotResize("it was exported so small that a grid has one cell, which does not show how it goes on")
    corner = [slice(size) for size in first.shape]
    corner[place] = slice(length - 1, length)
    return (table[tuple(corner)] - first) / max(length - 1, 1)


def _along(place: int, shape: tuple[int, ...]) -> np.ndarray:
    """0, 1, 2 and so on along one axis of that shape."""
    return np.indices(shape, sparse=True)[place]
