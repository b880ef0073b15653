"""A tensor seen as columns of per-cell values, whatever its shape.

Each axis is a product of factors: "b" the batch, "h" and "w" a map's sides, "n" the boxes of joined levels, or a
plain number. Reshape, Transpose, Slice and Concat only rearrange factors and column numbers, so they need no nodes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

Length = tuple[int, ...]  # one value for each traced run
Factor = int | str
Axis = tuple[Factor, ...]


class NoRule(Exception):
    """Why the pass cannot see through a node."""


@dataclass(frozen=True)
class Map:
    batch: Length
    height: Length
    width: Length

    @property
    def lengths(self) -> dict[str, Length]:
        return {"b": self.batch, "h": self.height, "w": self.width}


class Level(NamedTuple):
    map: Map
    anchors: int
    anchors_first: bool  # boxes run (anchor, y, x) rather than (y, x, anchor)


@dataclass(frozen=True)
class Stack:
    """Levels joined end to end. Its unit is the box, not the cell."""

    levels: tuple[Level, ...]

    @property
    def lengths(self) -> dict[str, Length]:
        boxes = sum(np.multiply(each.map.height, each.map.width) * each.anchors for each in self.levels)
        return {"b": self.levels[0].map.batch, "n": tuple(np.asarray(boxes).tolist())}


Domain: TypeAlias = Map | Stack


def tags_of(grid: Domain) -> tuple[str, ...]:
    """The grid's factors, in row order. One that is always 1 is left out everywhere."""
    return tuple(tag for tag, length in grid.lengths.items() if set(length) != {1})


def _tidy(factors: Iterable[Factor]) -> Axis:
    merged: list[Factor] = []
    for factor in factors:
        if isinstance(factor, int) and merged and isinstance(merged[-1], int):
            merged[-1] *= factor
        elif factor != 1:
            merged.append(factor)
    return tuple(merged)


def _numbers(axes: Iterable[Axis]) -> list[int]:
    return [factor for axis in axes for factor in axis if isinstance(factor, int)]


@dataclass(frozen=True, eq=False)
class View:
    grid: Domain
    axes: tuple[Axis, ...]
    columns: np.ndarray  # column numbers, one dimension for each numeric factor

    @staticmethod
    def make(grid: Domain, axes: Iterable[Iterable[Factor]], columns: np.ndarray) -> "View":
        tidy = tuple(_tidy(axis) for axis in axes)
        return View(grid, tidy, np.reshape(columns, _numbers(tidy)))

    @staticmethod
    def of_map(grid: Map, columns: np.ndarray) -> "View":
        """A [B,C,H,W] tensor."""
        b, h, w = ([tag] if tag in tags_of(grid) else [] for tag in "bhw")
        return View.make(grid, [b, [columns.size], h, w], columns)

    @property
    def is_map(self) -> bool:
        return isinstance(self.grid, Map) and self.axes == View.of_map(self.grid, self.columns).axes

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(factor for axis in self.axes for factor in axis if isinstance(factor, str))

    def length(self, factors: Iterable[Factor]) -> np.ndarray:
        lengths = self.grid.lengths
        each = (np.array(factor if isinstance(factor, int) else lengths[factor]) for factor in factors)
        return prod(each, start=np.ones(len(lengths["b"]), np.int64))

    def with_columns(self, columns: np.ndarray) -> "View":
        return replace(self, columns=columns.reshape(self.columns.shape))

    def reshape(self, *dims: int | Length) -> "View":
        """Regroup the factors. As in NumPy, one of `dims` may be -1."""
        waiting = list(_tidy(factor for axis in self.axes for factor in axis))
        known = prod((np.array(dim) for dim in dims if dim != -1), start=self.length(()))
        axes: list[list[Factor]] = []
        for dim in dims:
            left = self.length(waiting + [f for axis in axes for f in axis]) // known if dim == -1 else np.array(dim)
            axis: list[Factor] = []
            while (left != 1).any():
                if not waiting:
                    raise NoRule("it changes the number of cells")
                factor = waiting.pop(0)
                if isinstance(factor, int) and left.min() == left.max() > 0 and factor % left.max() == 0:
                    waiting[:0] = _tidy([factor // int(left.max())])
                    factor = int(left.max())
                if (left % self.length([factor])).any() or not left.all():
                    raise NoRule("it splits the cells")
                left = left // self.length([factor])
                axis.append(factor)
            axes.append(axis)
        if waiting:
            raise NoRule("it changes the number of cells")
        return View.make(self.grid, axes, self.columns)

    def transpose(self, *perm: int) -> "View":
        order = [dimension for axis in perm for dimension in self._dimensions(axis)]
        return View(self.grid, tuple(self.axes[axis] for axis in perm), self.columns.transpose(order))

    def _dimensions(self, axis: int) -> range:
        first = len(_numbers(self.axes[:axis]))
        return range(first, first + len(_numbers([self.axes[axis]])))

    def along(self, axis: int) -> np.ndarray:
        """[groups, length]: the column numbers with `axis` last. It must not run over cells."""
        if any(isinstance(factor, str) for factor in self.axes[axis]):
            raise NoRule("it works across cells")
        others = [each for each in range(len(self.axes)) if each != axis % len(self.axes)]
        return self.transpose(*others, axis % len(self.axes)).columns.reshape(-1, int(self.length(self.axes[axis])[0]))

    def with_axis(self, axis: int, columns: np.ndarray) -> "View":
        """The opposite of `along`, for `columns` [groups, any length]."""
        axis, last = axis % len(self.axes), len(self.axes) - 1
        moved = View.make(self.grid, [*self.axes[:axis], *self.axes[axis + 1 :], [columns.shape[1]]], columns)
        return moved.transpose(*range(axis), last, *range(axis, last))

    def broadcast_to(self, axes: Sequence[Axis]) -> np.ndarray:
        """The column numbers for each column of a tensor with `axes`, which this one broadcasts to."""
        own = [()] * (len(axes) - len(self.axes)) + list(self.axes)
        if any(mine and mine != theirs for mine, theirs in zip(own, axes, strict=True)):
            raise NoRule("its inputs arrange their cells differently")
        shape = [size if mine else 1 for mine, theirs in zip(own, axes, strict=True) for size in _numbers([theirs])]
        return np.broadcast_to(self.columns.reshape(shape), _numbers(axes)).ravel()
