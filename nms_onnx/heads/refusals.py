"""Models that no head can help: they need no NMS, or their scores are lost."""

from nms_onnx.base.errors import InputError
from nms_onnx.heads.fitting import describe_outputs
from nms_onnx.heads.trace import tail
from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.passes.repair import COARSE, shared_step
from nms_onnx.spec.head import Head


def refuse_final_outputs(probe: Probe) -> None:
    label, (_, nodes) = probe.host.label, tail(probe)
    shapes = [probe.shape(name) for name in probe.outputs]
    if all(len(shape) in (2, 4) and shape[0] == probe.runs[0].batch and set(shape[2:]) <= {1} for shape in shapes):
        raise InputError(
            f"{label} looks like a classifier, not a detector: it returns no boxes, only "
            f"{describe_outputs(probe, probe.outputs)}. Give a detection model."
        )
    made_by = topology.producers(nodes)
    products = [node for node in nodes if node.op_type in ("MatMul", "Einsum") and probe.live.issuperset(node.input)]
    weighed = topology.upstream(made_by, [name for node in products for name in node.input]) & made_by.keys()
    operators = {node.op_type for node in nodes}
    if any("Attention" in name for name in operators) or any(made_by[name].op_type == "Softmax" for name in weighed):
        why = "its outputs come from attention over queries, as in DETR, so each object appears once"
    elif topology.metadata_of(probe.host.proto).get("end2end") == "True":
        why = "its metadata says that it is end-to-end, as YOLOv10 and YOLO26 can be"
    elif "TopK" in operators:
        raise InputError(
            f"{label} seems to need no NMS: it picks its detections with TopK, as YOLOv10 and end-to-end YOLO26 do. "
            "Use it as it is. If that TopK only shortens the list, describe the head in a file: see docs/heads.md."
        )
    else:
        return
    raise InputError(f"{label} needs no NMS: {why}. Use it as it is, and filter its rows by score.")


def refuse_rounded_scores(probe: Probe, head: Head) -> None:
    step = max(shared_step(probe.host.proto.graph, name) for name in head.place("classes").output.names)
    if step > COARSE and head.scores.activation == "none":
        raise InputError(
            f"the scores of {probe.host.label} cannot be recovered: quantisation rounds them to steps of {step:.3g}, "
            "and they exist nowhere unrounded. Run `nms-onnx append --int8 PHOTOS` on the float model instead."
        )
