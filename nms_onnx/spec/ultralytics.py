"""What Ultralytics' `YOLO("out.onnx")` needs of a packed model. scripts/checks/ultralytics.py tries each case."""

from collections.abc import Mapping
from math import gcd

from nms_onnx.core.errors import Message
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import NetworkInput, Record

_USUAL_STRIDE = 32


def ultralytics_metadata(record: Record, found: Mapping[str, str]) -> dict[str, str]:
    """The entries that it reads, as Python literals, given those `found` in the model. Only packed models get any."""
    head, network = record.head, record.input
    if record.settings.layout != "packed" or head is None or network is None:
        return {}
    labels = record.names or tuple(map(str, range(head.scores.classes or 0)))
    entries = {
        "end2end": "True",
        "task": head.task.name,
        "names": repr(dict(enumerate(labels))),
        "imgsz": repr([network.size[1], network.size[0]]),
        "stride": repr(_stride(head, network, found.get("stride", ""))),
        "batch": repr(network.batch or 1),
        "channels": repr(network.channels),
    }
    if head.task.has_keypoints:
        entries["kpt_shape"] = repr([head.keypoints.count, head.keypoints.values])
    if "RTDETR" in found.get("head", ""):  # it would read the rows as that network's own: centres and sizes, 0 to 1
        entries["head"] = "Detect"
    return entries


def _stride(head: Head, network: NetworkInput, found: str) -> int:
    """Ultralytics rounds the size up to a multiple of it, which a fixed size must therefore be."""
    stated = int(found) if found.isdecimal() else max(head.grid.strides, default=_USUAL_STRIDE)
    stride = network.stride or stated
    return stride if network.free_size else gcd(stride, *network.size)


def ultralytics_notes(record: Record) -> list[str]:
    """What a user of Ultralytics must know before loading this model, if it is packed."""
    head, network = record.head, record.input
    if record.settings.layout != "packed" or head is None or network is None:
        return []
    instead = Message("Run it with nms_onnx.Detector, or add {--input image} and feed it frames")
    if network.axes != "nchw" or network.dtype == "uint8":
        problem = f"feeds float NCHW, and the network takes {network.dtype} {network.axes.upper()}"
    elif head.preprocessing and not _takes_rgb_over_255(head, network):
        problem = f"feeds RGB / 255 and would find little or nothing, since the network takes {head.preprocessing}"
    else:
        problem = None
    if record.settings.input == "image":
        advice = (
            "Run it with nms_onnx.Detector" if problem else Message("For Ultralytics, write it with {--input tensor}")
        )
        return ["Ultralytics cannot run this model: it feeds a prepared tensor, not a frame. " + advice]
    if problem:
        return [f"Ultralytics cannot run this model: it {problem}. " + instead]
    if head.preprocessing and head.preprocessing.fit == "stretch":
        return ["Ultralytics pads photos, but this network expects them stretched, and may find less. " + instead]
    return []


def _takes_rgb_over_255(head: Head, network: NetworkInput) -> bool:
    steps = head.preprocessing
    assert steps
    in_order = steps.channels == "rgb" or network.channels == 1
    return in_order and set(steps.mean) == {0} and set(steps.std) == {255}


def hides_batch_name(record: Record) -> bool:
    """Ultralytics takes a named batch axis on the first output to mean that the size is free too, and then fails."""
    return record.settings.layout == "packed" and record.input is not None and not record.input.free_size
