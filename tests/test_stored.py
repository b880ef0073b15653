"""What users stored in each format opens whole in every later release. Never regenerate these fixtures."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec import to_builtins

import nms_onnx
from nms_onnx.ir.loading import load
from nms_onnx.ir.topology import metadata_of
from nms_onnx.spec import record as metadata

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"
FORMAT_2, FORMAT_3 = FIXTURES.with_name("format-2"), FIXTURES.with_name("format-3")  # of one original


def assert_holds(read, written):
    """Every value that was written is there. Later formats may add keys."""
    if not isinstance(written, dict):
        assert read == written
        return
    for key, value in written.items():
        assert_holds(read[key], value)


def test_a_stored_model_opens_whole():
    stored = metadata_of(onnx.load(FIXTURES / "appended.onnx"))
    record, written = metadata.read_record(stored, "it"), json.loads(stored[metadata.KEY])
    assert_holds(json.loads(metadata.encode(record)), written | {"format": metadata.FORMAT})
    assert not any((record.settings.trim_padding, record.settings.antialias, record.settings.dequantise))
    assert nms_onnx.verify(FIXTURES / "original.onnx", FIXTURES / "appended.onnx").suppressed


def test_a_stored_model_gives_its_detections():
    found, expected = (
        nms_onnx.Detector(FIXTURES / "appended.onnx")(FIXTURES / "photo.png"),
        json.loads((FIXTURES / "detections.json").read_text()),
    )
    assert list(found.labels) == expected["labels"]
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.01)
    np.testing.assert_allclose(found.keypoints, expected["keypoints"], atol=0.01)


def test_a_stored_head_file_gives_the_stored_head():
    head = nms_onnx.inspect(FIXTURES / "original.onnx", head=FIXTURES / "head.toml").head
    stored = json.loads(metadata_of(onnx.load(FIXTURES / "appended.onnx"))[metadata.KEY])["head"]
    assert json.loads(json.dumps(to_builtins(head))) == stored


@pytest.mark.parametrize(
    ("number", "name"),
    [
        *((2, name) for name in ("trimmed.onnx", "tiled.onnx", "split")),
        *((3, name) for name in ("camera.onnx", "tiled.onnx", "fixed.onnx", "grouped.onnx")),
    ],
)
def test_a_later_model_opens_whole_and_gives_its_detections(number, name):
    path = FIXTURES.with_name(f"format-{number}") / name
    stored = metadata_of(load(path).proto)
    written = json.loads(stored[metadata.KEY])
    assert written["format"] == number
    read = json.loads(metadata.encode(metadata.read_record(stored, "it")))
    assert_holds(read, written | {"format": metadata.FORMAT})
    found = nms_onnx.Detector(path)(FIXTURES / "photo.png")
    expected = json.loads(path.with_name("detections.json").read_text())[name]
    if name == "split":  # its fifth box lies mostly in the padding that Detector adds
        del expected["labels"][4], expected["boxes"][4]
    assert found.labels == expected["labels"] != []
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.01)
    assert nms_onnx.verify(FORMAT_2 / "original.onnx", path).detections


@pytest.mark.parametrize(
    "path",
    [
        *(FORMAT_2 / name for name in ("trimmed.onnx", "tiled.onnx")),
        *(FORMAT_3 / name for name in ("camera.onnx", "fixed.onnx", "grouped.onnx")),
    ],
)
def test_a_later_model_still_holds_its_network(path):
    changed = nms_onnx.append(path, max_det=3, verify=False)
    assert changed.outputs["det_masks"] == "uint8 [1,3,8,8]"
    assert nms_onnx.verify(FORMAT_2 / "original.onnx", changed).detections


def test_tiles_that_are_merged_by_the_older_rule_are_pointed_out():
    original, old = FORMAT_2 / "original.onnx", FORMAT_2 / "tiled.onnx"
    assert any("older rule" in note for note in nms_onnx.verify(original, old).notes)
    assert not nms_onnx.append(old).verification.notes


def test_a_newer_format_gets_a_clear_message():
    model = onnx.load(FIXTURES / "appended.onnx")
    onnx.helper.set_model_props(model, {metadata.KEY: '{"format": 4, "anything": []}'})
    for use in (nms_onnx.Detector, lambda newer: nms_onnx.verify(FIXTURES / "original.onnx", newer)):
        with pytest.raises(nms_onnx.InputError, match=r"format 4.*Upgrade nms-onnx"):
            use(model)
