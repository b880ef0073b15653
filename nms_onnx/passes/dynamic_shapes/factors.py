"""What each axis of a tensor is made of, so that a map's side of 80 is never taken for 80 classes.

An axis is a product of factors, outermost first: YOLOv5's 19,200 rows of one level are (3, height/8, width/8).
"""

from dataclasses import dataclass, field
from math import prod
from typing import Literal, TypeAlias

from nms_onnx.core.errors import InputError
from nms_onnx.ir.builder import Builder, Dim, Tensor
from nms_onnx.spec.record import NetworkInput


class CannotResize(InputError):
    """The network works only as exported. `reason` completes the sentence "... cannot be changed: "."""

    def __init__(self, reason: str, message: str | None = None) -> None:
        super().__init__(message or reason)
        self.reason = reason


@dataclass(frozen=True)
class BatchSize:
    measured: int


@dataclass(frozen=True)
class MapSide:
    """The input's width or height / `stride` + `extra`, wherever the stride divides it."""

    direction: Literal["w", "h"]
    stride: int
    extra: int
    measured: int = field(compare=False)


@dataclass(frozen=True)
class Band:
    """One of `count` equal runs of a map's cells, as attention by areas takes them."""

    sides: tuple[MapSide, MapSide]
    count: int

    @property
    def measured(self) -> int:
        return measure(self.sides) // self.count


@dataclass(frozen=True)
class Concatenation:
    """Axes that were concatenated, such as the cells of every level."""

    parts: tuple["Axis", ...]

    @property
    def measured(self) -> int:
        return sum(map(measure, self.parts))


Factor: TypeAlias = int | BatchSize | MapSide | Band | Concatenation
Axis: TypeAlias = tuple[Factor, ...]
Axes: TypeAlias = tuple[Axis, ...]


def measure(axis: Axis) -> int:
    """Its length in the network as exported."""
    return prod(factor if isinstance(factor, int) else factor.measured for factor in axis)


def varies(axis: Axis) -> bool:
    return not all(isinstance(factor, int) for factor in axis)


def follows_size(axis: Axis) -> bool:
    return not all(isinstance(factor, int | BatchSize) for factor in axis)


def constant_axis(length: int) -> Axis:
    return () if length == 1 else (length,)


def tidy(*factors: Factor) -> Axis:
    """One spelling for each axis: numbers multiplied together, no 1, and bands made whole where all are there."""
    axis: list[Factor] = []
    for factor in factors:
        last = axis[-1] if axis else None
        if isinstance(last, int) and isinstance(factor, int):
            axis[-1] = last * factor
        elif isinstance(last, int) and isinstance(factor, Band) and last % factor.count == 0:
            axis[-1:] = [*constant_axis(last // factor.count), *factor.sides]
        elif factor != 1:
            axis.append(factor)
    return tuple(axis)


def concatenate(axes: list[Axis]) -> Axis:
    if not any(map(varies, axes)):
        return constant_axis(sum(map(measure, axes)))
    parts = [part for axis in axes for part in parts_of(axis)]
    return parts[0] if len(parts) == 1 else (Concatenation(tuple(parts)),)


def parts_of(axis: Axis) -> tuple[Axis, ...]:
    return axis[0].parts if len(axis) == 1 and isinstance(axis[0], Concatenation) else (axis,)


def scale_side(side: MapSide, times: int, more: int = 0) -> MapSide:
    """`side` x `times` + `more`."""
    if side.stride % times:
        raise CannotResize("it enlarges a map beyond the input's own pixels")
    return MapSide(side.direction, side.stride // times, side.extra * times + more, side.measured * times + more)


def as_side(axis: Axis) -> MapSide:
    """The axis as one side of a map. A side whose cells were each repeated is a finer side."""
    match axis:
        case (MapSide() as side,):
            return side
        case (MapSide() as side, int(times)):
            return scale_side(side, times)
    raise CannotResize("it treats as a map's side an axis that is none")


class Lengths:
    def __init__(self, g: Builder, network: NetworkInput, measured_at: tuple[int, int]) -> None:
        self.g, self._network = g, network
        self.measured_at = dict(zip("wh", measured_at, strict=True))

    def of(self, axis: Axis) -> Dim:
        return prod(map(self._of_factor, axis))

    def _of_factor(self, factor: Factor) -> Dim:
        if isinstance(factor, int):
            return factor
        if isinstance(factor, BatchSize):
            return self.of_input("n")
        if isinstance(factor, MapSide):
            return self.of_side(factor)
        if isinstance(factor, Band):
            return self.of(factor.sides) // factor.count
        return sum(map(self.of, factor.parts))

    def of_side(self, side: MapSide) -> Tensor:
        return (self.of_input(side.direction) + self._rounding(side)) // side.stride

    def of_input(self, axis: str) -> Tensor:
        return self.g.tensor(self._network.name).dim(self._network.axes.index(axis))

    def _rounding(self, side: MapSide) -> int:
        """What to add before dividing. Up or down matters only for an export that its stride does not divide."""
        for rounding in (side.stride - 1, 0):
            added = side.extra * side.stride + rounding
            if (self.measured_at[side.direction] + added) // side.stride == side.measured:
                return added
        raise CannotResize("its maps are rounded in a way that holds for one size only")
