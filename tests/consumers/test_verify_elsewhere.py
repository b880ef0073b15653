"""`verify --runtime openvino` and `verify --provider NAME`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.ir import topology
from tests.builders import yolov8
from tests.support import cli, saved


@pytest.fixture
def files(tmp_path, always_push):
    original = saved(yolov8(), tmp_path / "model.onnx")
    return original, nms_onnx.append(original, tmp_path / "nms.onnx", verify=False).path


@pytest.mark.parametrize(
    "options",
    [{}, {"input": "image", "layout": "packed", "max_det": 5}, {"target": "gpu", "runtime_thresholds": True}],
)
def test_openvino_verifies_although_a_blank_frame_is_full_of_ties(require, always_push, options):
    require("openvino")
    original = yolov8(batch=None, task="pose")
    report = nms_onnx.verify(original, nms_onnx.append(original, verify=False, **options).model, runtime="OpenVINO")
    assert report.runtime.startswith("OpenVINO")
    assert report.detections and report.suppressed and report.lowest_conf is not None


@pytest.mark.parametrize(("op_type", "attribute"), [("NonMaxSuppression", "center_point_box"), ("Gemm", "alpha")])
def test_openvino_finds_a_damaged_node(require, always_push, op_type, attribute):
    require("openvino")
    model = nms_onnx.append(yolov8(), verify=False).model
    node = next(node for node in model.graph.node if node.op_type == op_type)
    node.attribute.append(helper.make_attribute(attribute, 0.5 if attribute == "alpha" else 1))
    with pytest.raises(VerificationError, match=r"should be|tolerance"):
        nms_onnx.verify(yolov8(), model, runtime="openvino")


def test_openvino_is_given_frames_of_many_sizes(require):
    """Without its clamp, resizing reads the wrong border, but only where a frame is enlarged."""
    require("openvino")
    model = nms_onnx.append(yolov8(), input="image", verify=False).model
    made_by = topology.producers(topology.all_nodes(model))
    for node in topology.all_nodes(model):
        if node.op_type == "Min" and node.name.startswith("nms/image") and made_by[node.input[0]].op_type == "Relu":
            made_by[node.input[0]].op_type = "Identity"
    assert nms_onnx.verify(yolov8(), model).detections
    with pytest.raises(VerificationError, match=r"a frame of \d+x\d+: the network's input is .* grey levels"):
        nms_onnx.verify(yolov8(), model, runtime="openvino")


def test_allowing_for_ties_does_not_allow_a_wrong_order(require):
    require("openvino")
    model = nms_onnx.append(yolov8(), verify=False, max_det=8).model
    top = next(node for node in model.graph.node if node.op_type == "TopK")
    place, real = list(model.graph.node).index(top), list(top.output)
    top.output[:] = [f"{name}_sorted" for name in real]
    model.graph.initializer.append(helper.make_tensor("swap", 7, [8], np.array([1, 0, 2, 3, 4, 5, 6, 7])))
    for name in real:
        model.graph.node.insert(place + 1, helper.make_node("Gather", [f"{name}_sorted", "swap"], [name], axis=1))
    with pytest.raises(VerificationError, match="generated picture: det_boxes"):
        nms_onnx.verify(yolov8(), model, runtime="openvino")


def test_the_command_reports_no_usage(require, files, tmp_path):
    """Both runtimes store an identifier in the home folder before they send anything. Sockets are refused here."""
    require("openvino")
    home = tmp_path / "home"
    home.mkdir()
    program = """if True:
        import os, sys
        def refuse(event, _):
            if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
                os._exit(99)
        sys.addaudithook(refuse)
        from nms_onnx.cli import main
        main()
    """
    command = [sys.executable, "-c", program, "verify", *files, "--runtime", "openvino", "--json"]
    done = subprocess.run(command, env={"HOME": str(home), "PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["runtime"].startswith("OpenVINO")
    assert not list(home.iterdir())


def test_a_provider_by_its_short_name(files, capsys):
    report = json.loads(cli(capsys, "verify", *files, "--provider", "cpu", "--json").out)
    assert report["runtime"].endswith("(CPU)") and report["tolerance"] == "float32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--provider", "abacus"], "no provider 'abacus'. It has"),
        (["--runtime", "abacus"], "expected 'onnxruntime' or 'openvino'"),
        (["--runtime", "openvino", "--provider", "cpu"], "Leave out --runtime openvino"),
    ],
)
def test_a_bad_choice_is_bad_input(files, capsys, arguments, message):
    outcome = cli(capsys, "verify", *files, *arguments)
    assert outcome.status == 2 and message in outcome.err


def test_without_openvino(files, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(InputError, match="pip install openvino"):
        nms_onnx.verify(*files, runtime="openvino")
