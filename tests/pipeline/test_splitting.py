import json
import shutil

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.ir.inputs import declared_shape
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests import builders
from tests.support import cli, runner, saved

PHOTO = generate_pictures(1, (120, 80))[0]
MODELS = {
    "detect": builders.yolov8,
    "pose": lambda: builders.yolov8(task="pose"),
    "masks": lambda: builders.yolov8(task="segment"),
    "rotated": lambda: builders.yolov8(task="obb"),
    "anchors": builders.yolov5,
    "free": lambda: builders.yolox(size=None, batch=None),
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_pair_finds_what_append_finds(kind, tmp_path, always_push):
    model, options = MODELS[kind](), {"conf": 0.1, "size": (96, 64)}
    pair = nms_onnx.split(model, tmp_path / "new", **options)
    network, post = (onnx.load(path).graph for path in (pair.network, pair.post))
    last = {node.op_type for node in network.node if node.output[0] in pair.between}
    assert last == {"Conv"}
    assert all(all(declared_shape(value)) for value in (*network.input, *network.output, *post.input))
    assert {value.name for value in post.input} == set(pair.between)
    ours, theirs = Detector(pair.folder)(PHOTO), Detector(nms_onnx.append(model, verify=False, **options))(PHOTO)
    assert ours.classes.tolist() == theirs.classes.tolist() != []
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.01)


def test_the_files_run_one_after_the_other_and_verify(capsys, tmp_path):
    model = saved(builders.yolov8(), tmp_path / "model.onnx")
    for _ in range(2):
        report = json.loads(cli(capsys, "split", model, "-o", tmp_path / "out", "--conf", 0.05, "--json").out)
    maps = runner(report["network"])(images=np.ones((1, 3, 64, 96), np.float32))
    assert runner(report["post"])(**maps)["num_dets"][0, 0] > 0
    assert nms_onnx.verify(model, tmp_path / "out").suppressed


def test_halves_that_are_alone_mixed_up_or_not_ours_are_refused(tmp_path):
    first, second = (nms_onnx.split(builders.yolov8(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    for half in (first.network, first.post):
        with pytest.raises(InputError, match="Give the folder"):
            Detector(half)
    shutil.copy(second.network, first.network)
    with pytest.raises(InputError, match="do not belong together"):
        Detector(first.folder)
    saved(builders.yolov8(), first.network)
    with pytest.raises(InputError, match="did not write it"):
        nms_onnx.split(builders.yolov8(), first.folder)
    with pytest.raises(InputError, match="does not apply to `split`"):
        nms_onnx.split(builders.yolov8(), second.folder, input="image")
