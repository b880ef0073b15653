"""Qualcomm's simulator, WebGPU on a software driver, and ONNX Runtime's mobile checker, none of which needs a device.

They show where each node runs and what it computes, and say nothing about speed. Importing this sets nothing up.
"""

import os
import tempfile
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from nms_onnx.core.sessions import CPU, ort  # which turns its telemetry off first
from nms_onnx.reference.overlap import measure_for

PLUGINS = {"qnn": "onnxruntime_qnn", "webgpu": "onnxruntime_ep_webgpu"}
TARGETS = {"qnn": "npu", "webgpu": "gpu"}
SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")  # Debian 12's lavapipe is too old for WebGPU
_SNAPDRAGON_8_GEN_3 = "57"
_CHECKER_LISTS = {  # and the highest rank that each takes
    "CoreML": ("coreml_supported_mlprogram_ops.md", 5),
    "CoreML NeuralNetwork": ("coreml_supported_neuralnetwork_ops.md", 5),
    "NNAPI": ("nnapi_supported_ops.md", 4),
}


class Placed(NamedTuple):
    session: ort.InferenceSession
    partitions: int  # on the accelerator; WebGPU counts every node as one
    on_cpu: list[str]

    def run(self, feeds):
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feeds), strict=True))


def missing(name):
    """Why that accelerator cannot run here, or None."""
    if find_spec(PLUGINS[name]) is None:
        return f"needs `pip install {PLUGINS[name].replace('_', '-')}`"
    if name == "webgpu" and "VK_DRIVER_FILES" not in os.environ and not SWIFTSHADER.exists():
        return "needs Debian's chromium and libvulkan1, or VK_DRIVER_FILES naming a Vulkan driver"
    return None


@cache
def _device(name):
    plugin = import_module(PLUGINS[name])
    if name == "qnn":
        provider = "QNNExecutionProvider"
        options = {
            "backend_path": plugin.get_qnn_htp_path(),
            "enable_htp_fp16_precision": "1",
            "soc_model": _SNAPDRAGON_8_GEN_3,
            "offload_graph_io_quantization": "0",  # or it quantises an int8 model's input on the CPU, by choice
        }
    else:
        os.environ.setdefault("VK_DRIVER_FILES", str(SWIFTSHADER))
        os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        provider, options = plugin.get_ep_name(), {}
    ort.register_execution_provider_library(provider, plugin.get_library_path())
    return next(device for device in ort.get_ep_devices() if device.ep_name == provider), options


def place(model, name):
    """`model` opened on "qnn" or "webgpu"."""
    device, provider_options = _device(name)
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_provider_for_devices([device], provider_options)
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [f"{node.op_type} {node.name}" for part in parts if part.ep_name == CPU for node in part.get_nodes()]
    return Placed(session, sum(part.ep_name != CPU for part in parts), on_cpu)


def mobile_partitions(model):
    """How many stretches of `model` each mobile provider would take. The checker goes by operator and rank alone."""
    checker = import_module("onnxruntime.tools.mobile_helpers.usability_checker")
    with tempfile.TemporaryDirectory() as scratch:  # with constants folded, as the checker's command and a phone do
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath, options.log_severity_level = f"{scratch}/folded.onnx", 3
        ort.InferenceSession(model.SerializeToString(), options, providers=[CPU])
        graph = onnx.shape_inference.infer_shapes(onnx.load(options.optimized_model_filepath)).graph
    folder = Path(checker.__file__).parent
    return {
        name: checker.check_partitioning(graph, checker._SupportedOpsChecker(folder / file), True, rank).num_partitions
        for name, (file, rank) in _CHECKER_LISTS.items()
    }


def found_again(wanted, got, score):
    """How many of the detections in the outputs `wanted` score above `score`, and how many of those are in `got`."""
    clear = np.flatnonzero(wanted["det_scores"][0] > score)
    count = got["num_dets"][0, 0]
    boxes, classes = got["det_boxes"][0, :count], got["det_classes"][0, :count]
    overlap = measure_for("iou", boxes)
    again = [
        np.any((overlap(wanted["det_boxes"][0, row], boxes) > 0.8) & (classes == wanted["det_classes"][0, row]))
        for row in clear
    ]
    return len(clear), int(sum(again))
