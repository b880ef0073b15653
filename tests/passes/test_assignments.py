import numpy as np
import pytest

import nms_onnx
from nms_onnx.ir.editor import Editor
from tests import builders


def assigning(columns):
    """A YOLOv8 that assigns its `columns` to themselves."""
    editor = Editor(builders.yolov8(), "assigning")
    rows = editor.detach("output0")
    indices = np.stack(np.meshgrid([0], columns, np.arange(126), indexing="ij"), axis=-1)
    values = rows.take(columns, 1) if columns == [0, 2] else rows.slice(columns[0], columns[-1] + 1, 1)
    editor.replace("output0", rows.apply("ScatterND", indices, values.apply("Identity")))
    return editor.finish()


@pytest.mark.parametrize("columns", [[0, 1], [2, 3]])
def test_an_assigned_range_can_be_resized_and_pushed_down(always_push, columns):
    result = nms_onnx.append(assigning(columns), head="yolov8", size="128x96")
    assert any("restated 1 ScatterND" in note for note in result.notes)
    assert result.pushdown.convolutions


def test_scattered_columns_stay():
    assert not any("ScatterND" in note for note in nms_onnx.inspect(assigning([0, 2]), head="yolov8").notes)
