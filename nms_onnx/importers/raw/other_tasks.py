"""Telling the owner of a classifier or a segmenter that it is no detector, since no head file would help."""

from itertools import pairwise
from math import prod

from nms_onnx.core.errors import InputError, Message
from nms_onnx.importers.raw.shapes import describe_outputs, map_stride
from nms_onnx.ir.layers import last_convolutions
from nms_onnx.ir.tracing import TracedModel

_BOX_AND_SCORE = 5  # values, which is the least that a detector returns for a cell
_COARSEST_MASK = 4  # the stride of a segmenter that leaves enlarging its map to the caller


def refuse_other_tasks(traced: TracedModel) -> None:
    """Raise InputError if a model returns one row of values and at most maps of features, or only pixel maps."""
    shapes = [traced.shape(name) for name in traced.outputs]
    has_features = {len(shape) for shape in shapes} == {2, 4}
    if all(_is_one_row(traced, shape) for shape in shapes if not (has_features and len(shape) == 4)):
        kind = "a classifier"
    elif _returns_pixel_maps(traced):
        kind = "a semantic segmenter, or another model that gives a value for each pixel"
    else:
        return
    raise InputError(
        f"{traced.label} is not a detector. It looks like {kind}: it returns no boxes, only "
        f"{describe_outputs(traced, traced.outputs)}.",
        Message("Give a detection model. If this is one after all, describe its outputs in a file for {--head}."),
    )


def _is_one_row(traced: TracedModel, shape: tuple[int, ...]) -> bool:
    """Whether an output holds one list of values for each image, however many axes of 1 surround it."""
    return prod(shape) == traced.runs[0].batch * max(shape[1:] or shape, default=1)


def _returns_pixel_maps(traced: TracedModel) -> bool:
    """Detectors that work on a fine map predict scores and boxes in separate layers, and none at the input's size."""
    maps = [_measure_map(traced, traced.shape(name)) for name in traced.outputs]
    if all(stride == 1 for stride, _ in maps):
        return True
    (stride, channels), *others = maps
    is_fine = not others and 0 < stride <= _COARSEST_MASK
    return is_fine and (channels < _BOX_AND_SCORE or len(last_convolutions(traced)[0]) == 1)


def _measure_map(traced: TracedModel, shape: tuple[int, ...]) -> tuple[int, int]:
    """The stride and the number of channels of an output that is laid out like the image, or zeros."""
    for rows, columns in pairwise(shape[-3:]):
        if rows * columns and (stride := map_stride(traced, rows, columns)):
            return stride, prod(shape) // (traced.runs[0].batch * rows * columns)
    return 0, 0
