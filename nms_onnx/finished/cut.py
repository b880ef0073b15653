"""What each way of opening a finished model returns."""

from collections.abc import Callable
from dataclasses import dataclass

from nms_onnx.finished.probing.checking import SameRows
from nms_onnx.finished.probing.rows import OwnRows
from nms_onnx.finished.probing.rules import OwnRules
from nms_onnx.host.probe import Feeds
from nms_onnx.ir.editor import Editor
from nms_onnx.spec.head import Head
from nms_onnx.spec.kept import KeptSelection


@dataclass(frozen=True)
class Cut:
    editor: Editor  # holds the model with its new outputs
    head: Head
    rules: OwnRules
    notes: list[str]
    needs_nms: bool = False
    read: Callable[[Feeds], OwnRows] | None = None  # the original's own detections, in pixels, from its outputs
    agreed: SameRows | None = None  # with them, on planted scores
    kept: KeptSelection | None = None


def left_out_note(outputs: list[str]) -> list[str]:
    return [f"left out what else the file returns in {', '.join(map(repr, outputs))}"] if outputs else []
