"""Following a Reshape: its input's factors stay in order, and are dealt out again to the new axes."""

from collections import deque
from collections.abc import Sequence

from nms_onnx.passes.dynamic_shapes.factors import (
    Axes,
    Axis,
    Band,
    BatchSize,
    CannotResize,
    Concatenation,
    Factor,
    MapSide,
    constant_axis,
    measure,
    tidy,
)

_LARGEST_BLOCK = 4  # pixels moved into channels. Whether larger windows would grow or multiply, the graph does not say.
_UNCLEAR = "it reshapes a map in a way that holds for one size only"


def regroup(axes: Axes, shape: Sequence[int]) -> Axes:
    waiting = deque(tidy(*(factor for axis in axes for factor in axis)))
    result: list[Axis] = []
    for place, length in enumerate(shape):
        taken = _take(waiting, length, outermost=place == 0)
        only_features_follow = place == len(shape) - 2 and shape[-1] > 1
        if waiting and waiting[0] == BatchSize(1) and only_features_follow:
            taken.append(waiting.popleft())  # [tokens, batch, features] becomes [tokens x batch, features]
        result.append(tidy(*taken))
    if any(
        isinstance(factor, MapSide) for factor in waiting
    ):  # converters write a Transpose of such a map as a Reshape
        raise CannotResize(
            "a map has a single cell at the exported size, which does not show how more would be ordered"
        )
    if waiting and not result:
        raise CannotResize(_UNCLEAR)
    return (*result[:-1], tidy(*result[-1], *waiting)) if result else ()


def _take(waiting: deque[Factor], length: int, outermost: bool) -> list[Factor]:
    if length == 1:
        fits = waiting and measure((waiting[0],)) == 1 and (isinstance(waiting[0], BatchSize) or not outermost)
        return [waiting.popleft()] if fits else []
    taken: list[Factor] = []
    while length > 1:
        factor = waiting.popleft()
        if length % measure((factor,)):
            factor = _cut(factor, length, waiting, outermost)
        taken.append(factor)
        length //= measure((factor,))
    return taken


def _cut(factor: Factor, length: int, waiting: deque[Factor], outermost: bool) -> Factor:
    """The outer part of `factor`, of that length. What is left of it goes back to `waiting`."""
    inner, left_over = divmod(measure((factor,)), length)
    following = waiting[0] if waiting else None
    into_batch = outermost and length <= _LARGEST_BLOCK
    if into_batch and isinstance(factor, MapSide) and isinstance(following, MapSide):
        waiting[0] = Band((factor, following), length)
        return length
    if left_over:
        raise CannotResize(_UNCLEAR)
    if isinstance(factor, int):
        waiting.appendleft(inner)
        return length
    if isinstance(factor, MapSide) and inner <= _LARGEST_BLOCK and factor.extra % inner == 0:
        waiting.appendleft(inner)
        return MapSide(factor.direction, factor.stride * inner, factor.extra // inner, length)
    if isinstance(factor, MapSide):
        raise CannotResize("it cuts its maps into windows that were laid out for the exported size")
    if isinstance(factor, Concatenation):
        waiting.appendleft(inner)
        return Concatenation(tuple(_without_last(part, inner) for part in factor.parts))
    raise CannotResize(_UNCLEAR)


def _without_last(part: Axis, count: int) -> Axis:
    if not part or not isinstance(part[-1], int) or part[-1] % count:
        raise CannotResize(_UNCLEAR)
    return (*part[:-1], *constant_axis(part[-1] // count))
