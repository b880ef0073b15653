"""The Python interface: typed keywords, results that can be passed back in, and errors in Python's words."""

import re
import runpy
import subprocess
import sys

import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.core.sessions import reason
from tests import builders
from tests.support import ROOT


def test_the_keywords_follow_the_settings():
    script = runpy.run_path(str(ROOT / "scripts" / "tools" / "write_keywords.py"))
    assert script["PATH"].read_text(encoding="utf-8") == script["text"](), "run python -m scripts.tools.write_keywords"


def test_a_type_checker_sees_wrong_options(tmp_path):
    pytest.importorskip("mypy")
    calls = ['conf=0.3, classes=["a", 2], size="640x384", std=255, batch="free"', "confidence=0.3", 'layout="pakced"']
    (tmp_path / "use.py").write_text("import nms_onnx\n" + "".join(f'nms_onnx.append("m", {x})\n' for x in calls))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    assert re.findall(r"use.py:(\d+): error", printed) == ["3", "4"]


def test_a_result_its_head_and_its_settings_go_back_in(tmp_path):
    model = builders.yolov8(names=["2", "0", "1"])
    first = nms_onnx.append(model, conf=0.1, classes="#2", class_conf={"#2": 0.2}, input="image", verify=False)
    again = nms_onnx.append(model, head=first.head, settings=first.settings, max_det=7, verify=False)
    assert (again.head, again.settings.classes, again.settings.conf) == (first.head, ("2",), 0.1)
    assert again.outputs["det_scores"] == "float32 [1,7]"
    assert nms_onnx.verify(model, again).detections
    assert nms_onnx.build(settings=first.settings, verify=False).settings.class_conf == {"2": 0.2}
    assert nms_onnx.Detector(first.save(tmp_path / "a.onnx").path).names == nms_onnx.Detector(first).names


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"confidence": 0.3}, "no option 'confidence'. Did you mean 'conf'"),
        ({"max_det": 1.5}, "^max_det cannot be 1.5: expected one whole number"),
        ({"frame": (4, 3)}, 'Add input="image"'),
        ({"agnostic": "maybe"}, "True or False"),
        ({"output": 5}, "output must be a path, not int"),
        ({"images": 5}, "images must be a folder"),
        ({"head": 5}, "head must be a preset's name"),
        ({"names": 5}, "no list of names"),
        ({"settings": [0.5]}, "settings must be"),
        ({"verify": "no"}, "verify must be True or False"),
        ({"method": "soft", "iou": 0.5}, 'iou has no effect with method="soft"'),
    ],
)
def test_errors_name_keywords(arguments, message):
    with pytest.raises(InputError, match=message):
        nms_onnx.append(builders.yolov8(), **arguments)


def test_running_out_of_memory_is_reported_as_that():
    with pytest.raises(MemoryError):
        reason(RuntimeError("[ONNXRuntimeError] : 1 : FAIL : Failed to allocate memory for requested buffer of size 9"))
