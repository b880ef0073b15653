"""What a model with a cascade may leave out. Whether its estimates are good is judged on photos, as it is fitted."""

import numpy as np

from nms_onnx.reference.decode import Decoded
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.spec.settings import Settings


def without_screened(truth: Decoded, estimates: np.ndarray, found: np.ndarray, settings: Settings) -> Decoded:
    """`truth` with no scores for the boxes whose `estimates` [N] pass no threshold, unless they are among `found`."""
    is_screened = estimates <= class_thresholds(settings, truth.scores.shape[1]).min()
    is_screened[found] = False
    return truth._replace(scores=np.where(is_screened[:, None], np.nan, truth.scores))
