"""`--crops`: the numbers that define a crop (docs/outputs.md)."""

from typing import Literal

Align = tuple[float, ...] | Literal["arcface"]

# The eyes, the nose and the mouth's corners, from left to right in the picture, in a crop of 112x112.
_ARCFACE = ((38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655), (70.7299, 92.2041))
_ARCFACE_SIDE = 112

WIDEST_MEAN = 64  # the most pixels that antialiasing averages along a side, which bounds a crop's memory
BLOCK_SLACK = 1.001  # a scale this near below a whole number counts as that number, whichever way it was rounded
FARTHEST = 1e7  # pixels. A crop whose place or scale is past this, or not a number, is black
GRID_SAMPLE_OPSET = 16


def list_template(align: Align, size: tuple[int, int]) -> list[tuple[float, float]]:
    """The (x, y) that each keypoint should have in a crop of `size`. ArcFace's follow its height, and are centred."""
    if align != "arcface":
        return list(zip(align[::2], align[1::2], strict=True))
    (width, height), middle, scale = size, _ARCFACE_SIDE / 2, size[1] / _ARCFACE_SIDE
    return [((x - middle) * scale + width / 2, (y - middle) * scale + height / 2) for x, y in _ARCFACE]


def template_problem(points: tuple[float, ...]) -> str | None:
    """Why these numbers are no template, or None if they are one."""
    if len(points) < 4 or len(points) % 2 or not all(abs(value) < FARTHEST for value in points):
        return "expected 'arcface', or an X,Y point for each keypoint"
    if all(0 <= value <= 1 for value in points):
        return "it takes the crop's pixels, so multiply fractions by the crop's width and height"
    return None if len(set(points[::2])) > 1 or len(set(points[1::2])) > 1 else "its points all lie in one place"
