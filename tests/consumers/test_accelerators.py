"""The npu target on Qualcomm's simulator and by ONNX Runtime's mobile checker, and the gpu target on WebGPU."""

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.verification.cases import generate_boxes
from scripts.checks.simulators import found_again, mobile_partitions, place
from tests.emit.accelerated import CASES, FRAME, TASKS, accelerated
from tests.support import runner

(PHOTO,) = generate_pictures(1, (160, 90))


def assert_runs_whole_on_qnn(result):
    placed, preprocessor = place(result.model, "qnn"), make_preprocessor(result.record, "the model")
    assert (placed.partitions, placed.on_cpu) == (1, [])
    feeds = {preprocessor.name: preprocessor.prepare(PHOTO)[0]}
    wanted, found = found_again(runner(result.model)(**feeds), placed.run(feeds), 0.3)
    assert found >= 0.8 * wanted > 0  # these random networks have near ties, which float16 decides otherwise


@pytest.mark.parametrize("case", ["segment, image", "obb", "matrix", "blend", "nv12"])
def test_qnn_finds_the_cpus_detections(require, case):
    require("qnn")
    assert_runs_whole_on_qnn(accelerated(case, "npu"))


@pytest.mark.parametrize(("task", "options"), [("detect", FRAME), ("pose", {})])
def test_qnn_finds_them_in_int8(require, tmp_path, task, options):
    require("qnn")
    for number, photo in enumerate(generate_pictures(16, (160, 90))):
        Image.fromarray(photo).save(tmp_path / f"{number}.bmp")
    host = TASKS[task][0]()
    scaling = {"mean": 0, "std": 255}  # photos cannot choose one for random weights
    assert_runs_whole_on_qnn(
        nms_onnx.append(host, target="npu", candidates=100, int8=tmp_path, verify=False, **scaling, **options)
    )


@pytest.mark.parametrize("case", CASES)
def test_webgpu_leaves_no_node_on_the_cpu(require, case):
    require("webgpu")
    assert place(accelerated(case, "gpu").model, "webgpu").on_cpu == []


def test_webgpu_selects_what_the_cpu_does(require):
    """Without a network, whose shaders take a software driver many seconds to compile."""
    require("webgpu")
    model = nms_onnx.build(target="gpu", shape=(2, 40, 3), max_det=40, verify=False).model
    feeds = {name: np.nan_to_num(values) for name, values in generate_boxes(2, 40, 3).items()}
    expected, got = runner(model)(**feeds), place(model, "webgpu").run(feeds)
    assert expected["num_dets"].all()
    for name, values in expected.items():
        np.testing.assert_array_equal(got[name], values, name, strict=True)


@pytest.mark.parametrize("case", ["detect", "pose, image", "segment, image", "yolox"])
def test_coreml_and_nnapi_get_at_most_one_more_partition(case):
    bare, ours = mobile_partitions(CASES[case][0]()), mobile_partitions(accelerated(case, "npu").model)
    assert ours["CoreML"] <= bare["CoreML"] + 1
    assert ours["NNAPI"] <= bare["NNAPI"] + 1
