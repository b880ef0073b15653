"""append, inspect, build and verify on the command line, with good input and bad."""

import errno
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx
import pytest
from onnx import helper
from PIL import Image

import nms_onnx
from tests import builders
from tests.support import ROOT, cli, saved

HOSTILE = ['say "hi"', "\x1b[31m[red]\n<b>", "猫 {0} %s"]


@pytest.fixture
def model(tmp_path):
    return saved(builders.yolov8(names=HOSTILE), tmp_path / "model.onnx")


def assert_refused(outcome, message):
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err, outcome.err
    assert "Traceback" not in outcome.err


def test_append_then_verify(capsys, model, photos):
    outcome = cli(capsys, "append", model, "--conf", ".2", "--classes", "0", "--classes", "2", "--class-conf", "2=0.3")
    assert outcome.status == 0
    for text in (
        "yolov8, 3 classes",
        "usual for this model family",
        "det_boxes float32 [1,300,4]",
        "Speed",
        "Verified",
        "Next",
    ):
        assert text in outcome.out
    outcome = cli(capsys, "verify", model, model.with_name("model_nms.onnx"), "--images", photos, "--json")
    report = json.loads(outcome.out)
    assert report["inputs"].startswith("3 photos")
    assert report["suppressed"] > 0
    assert report["box_difference"] < 1e-3


def test_inspect_writes_nothing_and_shows_the_stops(capsys, model, always_push):
    outcome = cli(capsys, "inspect", model)
    assert "run only where a score is high enough" in outcome.out
    assert "the dense part needs it too" in cli(capsys, "inspect", model, "--json").out
    assert list(model.parent.iterdir()) == [model]


def test_build(capsys, tmp_path):
    outcome = cli(capsys, "build", "-o", tmp_path / "nms.onnx", "--max-det", 7, "--json")
    assert json.loads(outcome.out)["outputs"]["det_scores"] == "float32 [batch,7]"
    assert (tmp_path / "nms.onnx").exists()


def test_class_names_stay_text(capsys, model):
    shown = cli(capsys, "inspect", model, "--classes", "0,1,2").out
    assert "\x1b" not in shown
    assert r'only say "hi", \x1b[31m[red]\n<b>, 猫 {0} %s' in shown
    assert json.loads(cli(capsys, "inspect", model, "--json").out)["record"]["names"] == HOSTILE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--conf 25", "from 0 to 1"),
        ("--conf 0,5", "from 0 to 1"),
        ("--iou nan", "from 0 to 1"),
        ("--max-det 0", "--max-det cannot be"),
        ("--max-det 100001", "the limit of 100,000"),
        ("--classes dog", "no class 'dog'"),
        ("--classes ,", "--classes cannot be"),
        ("--class-conf 0.5", "CLASS=THRESHOLD"),
        ("--layout wide", "'tensors', 'packed', 'flat'"),
        ("--frame 640x480", "--input image"),
        ("--mean 1,2", "one number, or three"),
        ("--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225", "Multiply values meant for 0 to 1 by 255"),
        ("--pad 114,114,114", "expected one whole number"),
        ("-o new/", "is a folder"),
        (f"-o {'x' * 300}", "File name too long"),
        ("--std 0", "--std cannot be"),
        ("--anchors 1x2", "fits no family"),
        ("--head yolov5", "Try --head yolov8"),
        ("--names missing.txt", "cannot read the names file"),
        ("--images missing", "missing"),
        ("--no-such-option", "No such option"),
    ],
)
def test_impossible_options(capsys, model, options, message):
    assert_refused(cli(capsys, "append", model, *options.split()), message)
    assert list(model.parent.iterdir()) == [model]


def test_files_that_are_not_models(capsys, model):
    whole = model.read_bytes()
    with zipfile.ZipFile(model, "w") as archive:
        archive.writestr("data.pkl", "")
    cases = {
        model.read_bytes(): "PyTorch checkpoint",
        b"": "is empty",
        whole[: len(whole) // 2]: "truncated",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n": "git lfs pull",
        b"<!DOCTYPE html><html></html>": "not an ONNX model",
    }
    for content, message in cases.items():
        model.write_bytes(content)
        for command in (["append"], ["inspect"], ["verify", model], ["bench"]):
            assert_refused(cli(capsys, *command, model), message)
    assert_refused(cli(capsys, "append", model.parent), "Is a directory")
    assert_refused(cli(capsys, "append", model.with_name("gone.onnx")), "No such file")


def test_custom_operators(capsys, tmp_path):
    host = builders.yolov8()
    next(node for node in host.graph.node if node.op_type == "Tanh").domain = "acme"
    host.opset_import.append(helper.make_opsetid("acme", 1))
    assert_refused(cli(capsys, "append", saved(host, tmp_path / "model.onnx")), "acme:Tanh")


def test_external_data_that_is_missing_short_or_outside(capsys, tmp_path):
    (tmp_path / "in").mkdir()
    path, data = tmp_path / "in" / "model.onnx", tmp_path / "in" / "weights.bin"
    onnx.save(builders.yolov8(), path, save_as_external_data=True, location=data.name, size_threshold=100)
    outside = tmp_path / "weights.bin"
    outside.write_bytes(data.read_bytes())
    data.write_bytes(outside.read_bytes()[:100])
    assert_refused(cli(capsys, "append", path), "truncated")
    data.unlink()
    assert_refused(cli(capsys, "append", path), "needs the external data file 'weights.bin'")
    data.symlink_to(outside)
    assert_refused(cli(capsys, "append", path), "outside its folder")
    for location in ("../weights.bin", str(outside)):
        host = onnx.load(path, load_external_data=False)
        for tensor in host.graph.initializer:
            for entry in tensor.external_data[:1]:
                entry.value = location
        path.write_bytes(host.SerializeToString())
        assert_refused(cli(capsys, "append", path), "outside its folder")


def test_inputs_are_never_replaced(capsys, model, tmp_path):
    before, names = model.read_bytes(), tmp_path / "names.txt"
    names.write_text("a\nb\nc")
    (tmp_path / "link.onnx").symlink_to(model)
    for output in (model, tmp_path / "link.onnx", names):
        assert_refused(cli(capsys, "append", model, "-o", output, "--names", names), "would replace the input")
    assert_refused(cli(capsys, "append", model, "-o", tmp_path), "is a folder")
    assert_refused(cli(capsys, "append", model, "-o", tmp_path / "no" / "out.onnx"), "folder does not exist")
    assert model.read_bytes() == before


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 2, "No space left"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), 2, "Read-only"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_while_saving_leaves_earlier_files_whole(capsys, model, monkeypatch, failure, status, message):
    def fail(_):
        raise failure

    output = model.with_name("model_nms.onnx")
    output.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    outcome = cli(capsys, "append", model, "--force")
    assert outcome.status == status
    assert message in outcome.err
    assert output.read_text() == "earlier"
    assert sorted(model.parent.iterdir()) == [model, output]


def test_a_tilde_after_an_equals_sign_is_home(capsys, model, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: model.parent)
    assert cli(capsys, "append", model, "--output=~/out.onnx").status == 0
    assert model.with_name("out.onnx").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_standard_output_that_is_closed_or_full(model):
    def inspect(stdout):
        command = [sys.executable, "-m", "nms_onnx", "inspect", model]
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, cwd=ROOT)

    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed, Path("/dev/full").open("w") as full:
        quiet, loud = inspect(closed), inspect(full)
    assert (quiet.returncode, quiet.stderr) == (141, "")
    assert (loud.returncode, loud.stderr.count("\n")) == (2, 1)
    assert "No space left" in loud.stderr


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_detect_replaces_only_what_it_wrote(capsys, model, photos, tmp_path, suffix):
    appended, folder = nms_onnx.append(model, tmp_path / "out.onnx").path, tmp_path / "photos"
    for name in ("photos", "others"):
        (tmp_path / name).mkdir()
        Image.open(photos / "0.png").save(tmp_path / name / f"a{suffix}")
    for _ in range(2):
        assert (
            cli(capsys, "detect", appended, folder, "--draw", folder / "drawn", "--json", tmp_path / "a.json").status
            == 0
        )
    assert [path.name for path in (folder / "drawn").iterdir()] == [f"a{suffix}"]
    (tmp_path / "labels.json").write_text('{"images": []}')
    assert_refused(cli(capsys, "detect", appended, folder, "--json", tmp_path / "labels.json"), "not marked as its")
    assert_refused(
        cli(capsys, "detect", appended, folder / f"a{suffix}", "--draw", tmp_path / "others"), "did not draw"
    )
