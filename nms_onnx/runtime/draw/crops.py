"""Saving the crops that a model returns, each as a PNG that replaces nothing but an earlier crop."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import atomic_writer, make_folder
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.media.listing import is_drawn

CROP_MARK = "cut by nms-onnx"  # not a drawing's, since a folder of crops is one that a second model should read
_LONGEST_LABEL = 40


def save_crops(start: Path, found: Detections, sources: Sequence[Path]) -> None:
    """Write each crop as `start`_ROW_CLASS.png. Only those who can read `sources` can read it."""
    assert found.crops is not None
    notes = PngInfo()
    notes.add_text("comment", CROP_MARK)
    for row, (crop, label) in enumerate(zip(found.crops, found.labels, strict=True)):
        word = re.sub(r"\W+", "-", label)[:_LONGEST_LABEL]
        path = start.with_name(f"{start.name}_{row}_{word}.png")
        if os.path.lexists(path) and not is_drawn(path, CROP_MARK):
            template = "{--save-crops} would replace {}, which it did not write. Choose another folder."
            raise InputError(Message(template, path))
        make_folder(path.parent)
        with atomic_writer(path, sources) as stream:
            Image.fromarray(crop).save(stream, "PNG", compress_level=3, pnginfo=notes)
