"""`mobile`, and the commands that open its .ort file."""

import json
import stat

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import load
from nms_onnx.ir.ort_format import convert_to_ort
from nms_onnx.pipeline import mobile
from nms_onnx.spec.record import KEY, encode
from tests import builders
from tests.support import DEMO, ROOT, cli

SCENE = make_scene(3)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mobile")
    options = {"input": "image", "conf": 0.9, "class_conf": {"heart": 1}, "verify": False}
    model = nms_onnx.append(DEMO, folder / "app.onnx", **options).path
    model.chmod(0o600)
    return model, nms_onnx.write_mobile(model, folder / "app")


def test_the_three_files(written):
    model, files = written
    assert sorted(path.name for path in files.model.parent.iterdir()) == [
        *("labels.txt", "model.ort", "required_operators.config")
    ]
    assert files.labels.read_text().splitlines() == list(nms_onnx.Detector(model).names)
    assert {"Conv", "NonMaxSuppression", "If"} <= set(files.operator_types)
    assert "/" not in files.operators.read_text()  # the converter names the folder that it worked in
    assert {stat.S_IMODE(path.stat().st_mode) for path in files.model.parent.iterdir()} == {0o600}


def test_detector_opens_it_by_any_name_or_as_bytes(written, tmp_path):
    model, files = written
    (tmp_path / "asset.bin").write_bytes(files.model.read_bytes())
    expected = nms_onnx.Detector(model)(SCENE.image)
    for source in (files.model, tmp_path / "asset.bin", files.model.read_bytes()):
        found = nms_onnx.Detector(source)(SCENE.image)
        assert found.labels == expected.labels != []
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)


def test_detect_eval_and_bench_open_it(written, tmp_path, capsys):
    model, files = written
    SCENE.image.save(tmp_path / "scene.png")
    weak = nms_onnx.Detector(nms_onnx.append(model, conf=0.01, class_conf={"heart": 0.01}))(tmp_path / "scene.png")
    assert "heart" in weak.labels
    lines = [
        f"{label} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
        for label, (x1, y1, x2, y2) in zip(weak.classes, weak.boxes / (SCENE.image.size * 2), strict=True)
    ]
    (tmp_path / "scene.txt").write_text("".join(lines))
    theirs, ours = nms_onnx.evaluate([model, files.model], tmp_path, tmp_path)
    assert ours.ap == pytest.approx(theirs.ap) == pytest.approx(100)  # so both thresholds were lowered
    assert ours.quality.recall == theirs.quality.recall < 100
    assert cli(capsys, "detect", files.model, tmp_path / "scene.png").status == 0
    timings = json.loads(cli(capsys, "bench", model, files.model, "--runs", 2, "--json").out)
    assert timings[0]["size"] == timings[1]["size"]


def test_what_an_ort_file_cannot_do(written, tmp_path):
    model, files = written
    for use in (nms_onnx.append, nms_onnx.inspect, lambda path: nms_onnx.write_mobile(path, tmp_path)):
        with pytest.raises(InputError, match=r"Give the \.onnx file"):
            use(files.model)
    SCENE.image.save(tmp_path / "scene.png")
    (tmp_path / "scene.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    (tmp_path / "plain.ort").write_bytes(convert_to_ort(load(model)).model.content)
    assert len(nms_onnx.Detector(tmp_path / "plain.ort")(SCENE.image))
    with pytest.raises(InputError, match="cannot be lowered"):
        nms_onnx.evaluate(tmp_path / "plain.ort", tmp_path, tmp_path)
    with pytest.raises(InputError, match="not written by nms-onnx"):
        nms_onnx.write_mobile(DEMO, tmp_path)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {"frame_format": "nv21", "padded_rows": True, "rotate": "free", "crops": 8}),
        ("segment", {"masks": 8, "tile": 48}),
        ("pose", {"fixed_camera": True, "layout": "packed", "runtime_thresholds": True}),
    ],
)
def test_other_kinds_of_model(task, options, tmp_path):
    model = nms_onnx.append(builders.yolov8(task=task), input="image", verify=False, **options)
    assert "agree on" in nms_onnx.write_mobile(model, tmp_path).verified


def test_nms_alone_has_no_labels(tmp_path):
    assert nms_onnx.write_mobile(nms_onnx.build(verify=False), tmp_path).labels is None


def test_float16_weights_stay_small(written, tmp_path):
    model, files = written
    half = nms_onnx.write_mobile(nms_onnx.append(model, float16=True, verify=False), tmp_path)
    assert files.model.stat().st_size - half.model.stat().st_size > 0.4 * DEMO.stat().st_size


@pytest.mark.parametrize(("output", "factor"), [("det_boxes", 1.1), ("det_scores", 0.97), ("det_keypoints", 1.1)])
def test_a_file_that_differs_is_not_written(output, factor, monkeypatch, tmp_path):
    def convert_wrongly(loaded):
        editor = Editor(loaded.proto)
        editor.replace(output, editor.detach(output) * factor)
        return convert_to_ort(loaded.with_proto(editor.finish()))

    monkeypatch.setattr(mobile, "convert_to_ort", convert_wrongly)
    with pytest.raises(VerificationError, match="agree on only"):
        nms_onnx.write_mobile(nms_onnx.append(builders.yolov8(task="pose"), verify=False), tmp_path / "app")
    assert not list(tmp_path.iterdir())


def test_only_its_own_files_are_replaced(written, tmp_path, capsys):
    model, _ = written
    nms_onnx.write_mobile(nms_onnx.append(model, names=list("abcdef"), verify=False), tmp_path)
    assert cli(capsys, "mobile", model, "-o", tmp_path).status == 0
    for name in ("labels.txt", "required_operators.config", "model.ort"):
        ours = (tmp_path / name).read_bytes()
        (tmp_path / name).write_text("my own")
        outcome = cli(capsys, "mobile", model, "-o", tmp_path)
        assert (outcome.status, (tmp_path / name).read_text()) == (2, "my own")
        assert name in outcome.err
        (tmp_path / name).write_bytes(ours)
    (tmp_path / "labels.txt").write_text("my own")
    assert "star" in nms_onnx.write_mobile(model, tmp_path, force=True).labels.read_text()


def test_int8_that_can_saturate_is_refused(tmp_path):
    result = nms_onnx.append(DEMO, verify=False)
    onnx.helper.set_model_props(result.model, {KEY: encode(replace(result.record, may_saturate=True))})
    with pytest.raises(InputError, match="another tool's int8"):
        nms_onnx.write_mobile(result, tmp_path)


def test_yolo11n_needs_no_more_operators_than_the_docs_list(zoo):
    model = nms_onnx.append(zoo / "models" / "yolo11n_fp32_640.onnx", input="image", verify=False)
    page = (ROOT / "docs" / "phones.md").read_text(encoding="utf-8")
    own = {node.op_type for node in onnx.load(zoo / "models" / "yolo11n_fp32_640.onnx").graph.node}
    added = {node.op_type for node in topology.all_nodes(model.model)} - own
    assert [name for name in added if name not in page] == []
