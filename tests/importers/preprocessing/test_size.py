"""The size at which a network of free size runs comes from the file, the photos or the family."""

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx.importers.preprocessing import size
from nms_onnx.importers.preprocessing.mirror import Support
from tests import builders
from tests.support import cli, saved


def chosen(model, **options):
    result = nms_onnx.inspect(model, pushdown=False, **options)
    return result.record.input.size, result.preprocessing.size_source


def test_the_user_comes_before_the_file_and_the_file_before_the_family():
    model = builders.fastestdet(size=None)
    assert chosen(model, input="image") == ((352, 352), "the family")
    model.metadata_props.add(key="imgsz", value="[96, 128]")
    assert chosen(model) == ((128, 96), "the file")
    assert chosen(model, size="64x64") == ((64, 64), None)


def test_the_summary_names_the_source_and_the_size_is_kept_when_appended_anew(tmp_path, capsys):
    model = saved(builders.fastestdet(size=None), tmp_path / "model.onnx")
    assert "352x352, based on what is usual for this model family" in cli(capsys, "inspect", model).out
    assert chosen(nms_onnx.append(model, verify=False, pushdown=False), conf=0.3)[0] == (352, 352)


@pytest.mark.parametrize(
    ("strength", "expected"), [(2.0, ((320, 320), "the photos")), (1.02, ((640, 640), "the default"))]
)
def test_photos_change_the_size_only_for_clearly_stronger_detections(tmp_path, monkeypatch, strength, expected):
    class Measured:
        def __init__(self, traced, photos):
            self.values = np.full(len(photos), strength if traced.input.size == (320, 320) else 1.0)

        def support(self, heads, count):
            return {heads[0]: Support(self.values, self.values, self.values)}

    monkeypatch.setattr(size, "MirrorTest", Measured)
    for number in range(4):
        Image.new("RGB", (32, 32)).save(tmp_path / f"{number}.png")
    assert chosen(builders.yunet(size=None), images=tmp_path, mean=0, std=1) == expected


def test_rtmdet_nano_runs_at_the_size_that_it_was_trained_at(zoo):
    assert chosen(zoo / "found/rtmdet_nano_person.onnx") == ((320, 320), "the family")
