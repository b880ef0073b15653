"""Writing an axis's length as nodes that read nothing but the input's own shape."""

from math import prod

from nms_onnx.ir.builder import Builder, Dim, Tensor
from nms_onnx.passes.freeing.factors import Axis, Band, BatchSize, CannotResize, Factor, MapSide
from nms_onnx.spec.record import NetworkInput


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
