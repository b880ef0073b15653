"""Append verified decoding and NMS to an ONNX detector.

Each name is imported on first use, so `Detector` and `--help` do not pay for the builder.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nms_onnx.arrays.batched import batched_nms
    from nms_onnx.arrays.textbook import nms
    from nms_onnx.base.errors import InputError, VerificationError
    from nms_onnx.deploy.triton import write_triton_repository
    from nms_onnx.measure.accuracy import evaluate
    from nms_onnx.measure.speed import bench
    from nms_onnx.pipeline.api import append, build, inspect, verify, write_head
    from nms_onnx.runtime.detections import Detections
    from nms_onnx.runtime.detector import Detector

__version__ = "0.1.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports usage unless told not to before it loads

_HOMES = {
    "Detections": "runtime.detections",
    "Detector": "runtime.detector",
    "InputError": "base.errors",
    "VerificationError": "base.errors",
    "append": "pipeline.api",
    "batched_nms": "arrays.batched",
    "bench": "measure.speed",
    "build": "pipeline.api",
    "evaluate": "measure.accuracy",
    "inspect": "pipeline.api",
    "nms": "arrays.textbook",
    "verify": "pipeline.api",
    "write_head": "pipeline.api",
    "write_triton_repository": "deploy.triton",
}
__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "VerificationError",
    "append",
    "batched_nms",
    "bench",
    "build",
    "evaluate",
    "inspect",
    "nms",
    "verify",
    "write_head",
    "write_triton_repository",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nms_onnx' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"nms_onnx.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
