"""Changing a model that nms-onnx wrote, with no original at hand."""
