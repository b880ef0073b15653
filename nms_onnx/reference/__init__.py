"""The semantics in plain NumPy, written to be read. It shares no logic with the code that emits graphs."""

from nms_onnx.reference.methods import Kept, greedy_nms, resolve
from nms_onnx.reference.overlap import diou, ios, iou, probiou
from nms_onnx.reference.selection import Candidates, confidence_filter, select

__all__ = [
    "Candidates",
    "Kept",
    "confidence_filter",
    "diou",
    "greedy_nms",
    "ios",
    "iou",
    "probiou",
    "resolve",
    "select",
]
