"""Models that no head can help: they return no boxes, or their scores are lost."""

from nms_onnx.base.errors import InputError
from nms_onnx.heads.shapes import describe_outputs
from nms_onnx.host.probe import Probe
from nms_onnx.passes.repair import COARSE, shared_step
from nms_onnx.spec.head import Head


def refuse_classifiers(probe: Probe) -> None:
    shapes = [probe.shape(name) for name in probe.outputs]
    if all(len(shape) in (2, 4) and shape[0] == probe.runs[0].batch and set(shape[2:]) <= {1} for shape in shapes):
        raise InputError(
            f"{probe.host.label} looks like a classifier, not a detector: it returns no boxes, only "
            f"{describe_outputs(probe, probe.outputs)}. Give a detection model."
        )


def refuse_rounded_scores(probe: Probe, head: Head) -> None:
    step = max(shared_step(probe.host.proto.graph, name) for name in head.place("classes").output.names)
    if step > COARSE and head.scores.activation == "none":
        raise InputError(
            f"the scores of {probe.host.label} cannot be recovered: quantisation rounds them to steps of {step:.3g}, "
            "and they exist nowhere unrounded. Run `nms-onnx append --int8 PHOTOS` on the float model instead."
        )
