"""Append verified decoding and NMS to an ONNX detector.

Each name is imported on first use, so `Detector` and `--help` do not pay for the builder.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nms_onnx.core.errors import FallbackWarning, InputError, VerificationError
    from nms_onnx.core.timing import Timing
    from nms_onnx.emit.pushdown.plan import Pushdown
    from nms_onnx.evaluation.accuracy import Accuracy, evaluate
    from nms_onnx.evaluation.budget.report import BudgetTuning
    from nms_onnx.evaluation.gates import LimitExceeded
    from nms_onnx.evaluation.speed import bench
    from nms_onnx.evaluation.tuning.api import tune
    from nms_onnx.evaluation.tuning.report import Tuning
    from nms_onnx.pipeline.api import append, build, inspect, verify, write_head
    from nms_onnx.pipeline.cascade.judging import CascadeReport
    from nms_onnx.pipeline.config import write_config
    from nms_onnx.pipeline.int8.agreement import Int8Report
    from nms_onnx.pipeline.mobile import MobileModel, write_mobile
    from nms_onnx.pipeline.names import write_names
    from nms_onnx.pipeline.results import Result
    from nms_onnx.pipeline.splitting import Split, split
    from nms_onnx.pipeline.triton import TritonModel, write_triton_repository
    from nms_onnx.runtime.arrays.batched import batched_nms
    from nms_onnx.runtime.arrays.suppression import suppress
    from nms_onnx.runtime.arrays.textbook import nms
    from nms_onnx.runtime.detections import Detections
    from nms_onnx.runtime.detector import Detector
    from nms_onnx.spec.head import Head, Preprocessing
    from nms_onnx.spec.keywords import AppendOptions, BuildOptions
    from nms_onnx.spec.settings import Settings
    from nms_onnx.verification.report import Verification

__version__ = "0.3.0"

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports usage unless told not to before it loads

_HOMES = {
    "Accuracy": "evaluation.accuracy",
    "AppendOptions": "spec.keywords",
    "BudgetTuning": "evaluation.budget.report",
    "BuildOptions": "spec.keywords",
    "CascadeReport": "pipeline.cascade.judging",
    "Detections": "runtime.detections",
    "Detector": "runtime.detector",
    "FallbackWarning": "core.errors",
    "Head": "spec.head",
    "InputError": "core.errors",
    "Int8Report": "pipeline.int8.agreement",
    "LimitExceeded": "evaluation.gates",
    "MobileModel": "pipeline.mobile",
    "Preprocessing": "spec.head",
    "Pushdown": "emit.pushdown.plan",
    "Result": "pipeline.results",
    "Settings": "spec.settings",
    "Split": "pipeline.splitting",
    "Timing": "core.timing",
    "TritonModel": "pipeline.triton",
    "Tuning": "evaluation.tuning.report",
    "Verification": "verification.report",
    "VerificationError": "core.errors",
    "append": "pipeline.api",
    "batched_nms": "runtime.arrays.batched",
    "bench": "evaluation.speed",
    "build": "pipeline.api",
    "evaluate": "evaluation.accuracy",
    "inspect": "pipeline.api",
    "nms": "runtime.arrays.textbook",
    "split": "pipeline.splitting",
    "suppress": "runtime.arrays.suppression",
    "tune": "evaluation.tuning.api",
    "verify": "pipeline.api",
    "write_config": "pipeline.config",
    "write_head": "pipeline.api",
    "write_mobile": "pipeline.mobile",
    "write_names": "pipeline.names",
    "write_triton_repository": "pipeline.triton",
}
__all__ = [
    "Accuracy",
    "AppendOptions",
    "BudgetTuning",
    "BuildOptions",
    "CascadeReport",
    "Detections",
    "Detector",
    "FallbackWarning",
    "Head",
    "InputError",
    "Int8Report",
    "LimitExceeded",
    "MobileModel",
    "Preprocessing",
    "Pushdown",
    "Result",
    "Settings",
    "Split",
    "Timing",
    "TritonModel",
    "Tuning",
    "Verification",
    "VerificationError",
    "append",
    "batched_nms",
    "bench",
    "build",
    "evaluate",
    "inspect",
    "nms",
    "split",
    "suppress",
    "tune",
    "verify",
    "write_config",
    "write_head",
    "write_mobile",
    "write_names",
    "write_triton_repository",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nms_onnx' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"nms_onnx.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
