"""Where a model will run, and what that asks of its graph (docs/targets.md)."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["cpu", "openvino", "gpu", "npu"]

FLOAT16_COUNTS_TO = 2048


@dataclass(frozen=True)
class Target:
    name: TargetName
    caps_candidates: bool  # no shape may depend on what is found, so the network stays dense and NMS has a cap
    needs_constant_shapes: bool  # nor on the batch or the frame
    tuned_for_cpu_kernels: bool  # rewrites that suit a CPU's kernels pay
    symmetric_int8: bool  # int8 in TensorRT's form, around convolutions only
    arithmetic_only: bool = False  # CoreML and NNAPI hand comparisons and Min back to the CPU, so do without them
    fuses_activations: bool = False  # OpenVINO's int8 convolutions apply their activation in float, then round
    computes_float16: bool = False  # with --float16. CPUs gain nothing by it, and NPUs choose their own precision


TARGETS: dict[TargetName, Target] = {
    "cpu": Target(
        "cpu", caps_candidates=False, needs_constant_shapes=False, tuned_for_cpu_kernels=True, symmetric_int8=False
    ),
    "openvino": Target(
        "openvino",
        caps_candidates=False,
        needs_constant_shapes=False,
        tuned_for_cpu_kernels=True,
        symmetric_int8=False,
        fuses_activations=True,
    ),
    "gpu": Target(
        "gpu",
        caps_candidates=True,
        needs_constant_shapes=False,
        tuned_for_cpu_kernels=False,
        symmetric_int8=True,
        computes_float16=True,
    ),
    "npu": Target(
        "npu",
        caps_candidates=True,
        needs_constant_shapes=True,
        tuned_for_cpu_kernels=False,
        symmetric_int8=False,
        arithmetic_only=True,
    ),
}
