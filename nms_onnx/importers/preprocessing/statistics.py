"""The range of the pixels that a network was trained on, as its first batch normalisation has recorded it."""

from typing import Literal

import numpy as np

from nms_onnx.ir.layers import first_convolution
from nms_onnx.ir.tracing import TracedModel

_DARKEST_MEAN = 0.1  # of a whole data set, in 0..1
_WIDEST_SPREAD = 0.5  # no values in 0..1 have a larger standard deviation
_EPSILON = 1e-4  # a filter that training has left dead stays below this


def find_trained_range(traced: TracedModel) -> Literal["unit", "centred"] | None:
    """Whether training fed it pixels in 0..1, or pixels less their mean. None where the file does not show that.

    The mean of a filter's output is its summed weights times the mean pixel. A simplifier that merges the
    normalisation into the convolution leaves no such record.
    """
    first = first_convolution(traced)
    nodes = traced.proto.graph.node
    norm = next((x for x in nodes if first and x.op_type == "BatchNormalization" and x.input[0] in first.output), None)
    if first is None or norm is None or first.input[0] != traced.input.name or first.input[2:]:
        return None
    weights, means, variances = (traced.stored(name) for name in (first.input[1], *norm.input[3:5]))
    if weights is None or means is None or variances is None or not means.any():
        return None
    if (np.sqrt(variances) > _WIDEST_SPREAD * np.abs(weights).sum(axis=(1, 2, 3)) + _EPSILON).any():
        return "centred"  # no values in 0..1 could have made a filter vary so much
    gains = weights.sum(axis=(2, 3), dtype=np.float64)  # [filters,channels]
    mean = np.linalg.lstsq(gains, means.astype(np.float64), rcond=None)[0].mean()
    # Edges add to each filter's variance, so the smoothest filter gives the closest bound on the pixels' own.
    bounds = np.sqrt(variances) / np.maximum(np.abs(gains.sum(axis=1)), _EPSILON)
    spread = bounds[variances > _EPSILON**2].min(initial=np.inf)
    if _DARKEST_MEAN < mean < 1:
        return "unit" if spread < _WIDEST_SPREAD else None
    return "centred" if spread > _WIDEST_SPREAD / 2 else None
