"""The ways in which a finished model is likely to take photos, from the kind of network that it is."""

from msgspec.structs import replace

from nms_onnx.finished.probing.flow import Flow
from nms_onnx.spec.head import COMMON_PREPROCESSING, Head, Preprocessing

_STRETCHED = Preprocessing("rgb", (0,), (255,), "stretch")
_IMAGENET = Preprocessing("rgb", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "stretch")
_SIGNED = Preprocessing("rgb", (127.5,), (127.5,), "stretch")
_YOLOX = Preprocessing("bgr", (0,), (1,), "top-left", 114)


def likely_preprocessing(flow: Flow, head: Head) -> tuple[Preprocessing, ...]:
    """Likeliest first."""
    one_table = len(head.outputs) == 1 and "classes" in head.fields
    if flow.has_queries:
        if one_table:  # as Ultralytics writes it
            return (_STRETCHED,)
        return (_IMAGENET, _STRETCHED) if head.scores.background == "last" else (_STRETCHED, _IMAGENET)
    if one_table and head.outputs[0].layout == "columns":  # YOLOv8 and its successors
        return (COMMON_PREPROCESSING,)
    if head.boxes.units == "fractions":
        return _SIGNED, _STRETCHED, _IMAGENET, replace(_STRETCHED, std=(1,))
    return COMMON_PREPROCESSING, _YOLOX, replace(_IMAGENET, fit="letterbox", pad=114), _SIGNED
