"""The ways in which a finished model may take photos, from the family that its graph shows."""

from typing import NamedTuple

from msgspec.structs import replace

from nms_onnx.finished.probing.flow import Flow
from nms_onnx.finished.probing.trial import Trial
from nms_onnx.ir import topology
from nms_onnx.spec.head import COMMON_PREPROCESSING, Head, Preprocessing

_STRETCHED = Preprocessing("rgb", (0,), (255,), "stretch")
_UNSCALED = Preprocessing("rgb", (0,), (1,), "stretch")
_SIGNED = Preprocessing("rgb", (127.5,), (127.5,), "stretch")
_IMAGENET = Preprocessing("rgb", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "stretch")
_IMAGENET_BGR = Preprocessing("bgr", _IMAGENET.mean[::-1], _IMAGENET.std[::-1], "top-left", 114)
_YOLOX = Preprocessing("bgr", (0,), (1,), "top-left", 114)
_EARLY_YOLOX = replace(_IMAGENET, fit="top-left", pad=114, may_trim=False)
_PATCH = 8  # the least stride with which a vision transformer cuts up a picture


class Family(NamedTuple):
    forms: tuple[Preprocessing, ...]  # likeliest first
    is_known: bool = True  # otherwise only evidence may pick one of `forms`


def family_of(trial: Trial, head: Head) -> Family:
    if trial.flow.has_queries:
        if len(head.outputs) == 1 and "classes" in head.fields:  # as Ultralytics writes RT-DETR
            return Family((_STRETCHED,))
        if head.scores.background == "none" and _is_like_rt_detr(trial.flow):
            return Family((_STRETCHED, _IMAGENET))
        return Family((_IMAGENET, _STRETCHED))
    if topology.metadata_of(trial.host.proto).get("author") == "Ultralytics" or _has_yolov8_table(trial):
        return Family((COMMON_PREPROCESSING,))
    if _has_objectness_table(trial, head):
        if any(node.op_type == "Exp" for node in trial.flow.tail):  # YOLOX, or Darknet
            return Family((_YOLOX, COMMON_PREPROCESSING, _EARLY_YOLOX), is_known=False)
        return Family((COMMON_PREPROCESSING,))  # YOLOv5, v6 and v7
    return Family((_STRETCHED, _UNSCALED, _IMAGENET, _SIGNED, _IMAGENET_BGR, _YOLOX), is_known=False)


def _is_like_rt_detr(flow: Flow) -> bool:
    """RT-DETR, D-FINE and DEIM mix their levels with convolutions, and take 0..1 unless a transformer comes first."""
    strides = [max(topology.attributes(node).get("strides", [1])) for node in flow.convolutions]
    maps = flow.values_from(node.output[0] for node in flow.convolutions)
    resized = [
        node.output[0] for node in flow.nodes if node.op_type in ("Resize", "Upsample") and node.input[0] in maps
    ]
    mixed = flow.values_from(resized)
    return any(node.output[0] in mixed for node in flow.convolutions) and max(strides) < _PATCH


def _has_yolov8_table(trial: Trial) -> bool:
    """Boxes [B,4,N] joined with scores [B,C,N]."""
    firsts = [trial.shape(node.input[0]) for node in trial.flow.tail if node.op_type == "Concat"]
    joined = [trial.shape(node.output[0]) for node in trial.flow.tail if node.op_type == "Concat"]
    return any(
        len(first) == 3 and first[1] == 4 < whole[1] and first[2] > 4
        for first, whole in zip(firsts, joined, strict=True)
        if len(whole) == 3
    )


def _has_objectness_table(trial: Trial, head: Head) -> bool:
    """[B,N,5+C], before any box is picked."""
    width = 5 + (head.scores.classes or 1)
    names = [node.output[0] for node in trial.flow.tail if node.output[0] not in trial.flow.chosen]
    return any(trial.shape(name)[2:] == (width,) and name not in trial.flow.labelled for name in names)
