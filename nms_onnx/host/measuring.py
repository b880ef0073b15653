"""Running a model to learn its real shapes and constants, since declared ones are often missing or wrong."""

from nms_onnx.host.probe import probe

__all__ = ["probe"]
