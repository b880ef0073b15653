"""Nothing of the user's is replaced, exposed or left half written."""

import gzip
import os
import signal
import subprocess
import sys

import pytest

import nms_onnx
from nms_onnx import InputError
from tests import builders
from tests.support import ROOT, cli, saved

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


@pytest.fixture
def model(tmp_path):
    return saved(builders.yolov8(), tmp_path / "model.onnx")


@pytest.mark.parametrize("command", ["append", "build"])
def test_only_our_own_files_are_replaced(capsys, model, command):
    trained = saved(builders.yolov5(), model.with_name("best.onnx"))
    before, arguments = trained.read_bytes(), [command, *([model] if command == "append" else []), "--no-verify"]
    outcome = cli(capsys, *arguments, "-o", trained)
    assert outcome.status == 2 and "--force" in outcome.err
    assert trained.read_bytes() == before
    assert cli(capsys, *arguments, "-o", trained, "--force").status == 0
    assert cli(capsys, *arguments, "-o", trained, "--conf", 0.5).status == 0
    assert nms_onnx.inspect(trained).settings.conf == 0.5


def test_force_never_replaces_the_input(model):
    with pytest.raises(InputError, match="would replace the input"):
        nms_onnx.append(model, model, force=True)


def test_inspect_writes_no_model(model):
    with pytest.raises(InputError, match="no option 'output'"):
        nms_onnx.inspect(model, output=model.with_name("out.onnx"))
    with pytest.raises(InputError, match="does not verify"):
        nms_onnx.inspect(model).save(model.with_name("out.onnx"))
    assert list(model.parent.iterdir()) == [model]


@posix
@pytest.mark.parametrize(("source", "expected"), [(0o600, 0o600), (0o440, 0o640), (0o444, 0o644)])
def test_an_output_is_no_more_readable_than_its_source(model, source, expected):
    output = model.with_name("out.onnx")
    output.touch()
    output.chmod(0o644)
    model.chmod(source)
    assert nms_onnx.append(model, verify=False).save(output).path.stat().st_mode & 0o777 == expected


@posix
@pytest.mark.parametrize("call", ["main(['build', '-o', out, '--no-verify'])", "nms_onnx.build(out, verify=False)"])
def test_a_request_to_stop_leaves_no_partial_file(tmp_path, call):
    code = "import os, sys, signal, nms_onnx; from nms_onnx.cli import main; out = sys.argv[1]\n"
    code += f"os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)\n{call}"
    command = [sys.executable, "-c", code, tmp_path / "out.onnx"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode in (130, -signal.SIGTERM)
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_other_forms_of_a_model_are_named(model):
    for content, cause in [
        (gzip.compress(model.read_bytes()), "Unpack it"),
        (b"\x14\0\0\0ORTM" + bytes(20), r"\.ort|ORT format"),
    ]:
        model.write_bytes(content)
        for use in (nms_onnx.append, nms_onnx.Detector):
            with pytest.raises(InputError, match=cause):
                use(model)
