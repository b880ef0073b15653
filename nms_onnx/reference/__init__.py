"""The semantics in plain NumPy, written to be read. It shares no logic with the code that emits graphs."""

from nms_onnx.reference.selection import Candidates, confidence_filter, greedy_nms, iou, probiou, select

__all__ = ["Candidates", "confidence_filter", "greedy_nms", "iou", "probiou", "select"]
