import json
import tempfile
import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from PIL import Image

import nms_onnx
from nms_onnx import Detector, InputError, VerificationError
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.request import Request
from nms_onnx.ir import topology
from nms_onnx.ir.loading import load
from nms_onnx.passes.runner import run_pass
from nms_onnx.pipeline.comparison import split_photos
from nms_onnx.pipeline.int8.agreement import Agreement
from nms_onnx.pipeline.int8.calibration import calibrate
from nms_onnx.pipeline.int8.choice import choose_nodes, last_convolution_outputs, list_float_tensors
from nms_onnx.pipeline.int8.quantise import _convert, quantise
from nms_onnx.pipeline.int8.rewrites import ForIntegerKernels
from nms_onnx.pipeline.int8.starting import prepare_for_quantiser
from nms_onnx.reference.matching import count_matches
from nms_onnx.runtime.detections import Detections
from nms_onnx.spec.settings import Settings
from tests import builders
from tests.pipeline.int8.quantisers import (
    dynamic_int8,
    integer_weights,
    kernels_of,
    operators,
    save_scenes,
    scene_tensor,
    static_int8,
)
from tests.pipeline.int8.valgrind import needs_another_cpu, run_without_vnni
from tests.support import DEMO, cli, runner, saved, traced_network


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return save_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def result(scenes):
    return nms_onnx.append(DEMO, int8=scenes)


def with_outliers(which):
    """The shapes detector with the same results, but one channel 10,000 times too large in some convolutions."""
    model = onnx.load(DEMO)
    weights = {each.name: each for each in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "Conv" and len(node.input) == 3][which]:
        factors, result = np.float32([1e4] + [1] * (weights[node.input[1]].dims[0] - 1)), node.output[0]
        for name in node.input[1:]:
            weights[name].CopyFrom(numpy_helper.from_array((numpy_helper.to_array(weights[name]).T * factors).T, name))
        model.graph.initializer.append(numpy_helper.from_array(factors.reshape(-1, 1, 1), f"{result} factors"))
        node.output[0] = f"{result} large"
        model.graph.node.append(helper.make_node("Div", [node.output[0], f"{result} factors"], [result]))
    topology.sort_nodes(model.graph)
    return model


def test_finds_the_true_shapes_in_new_scenes(result):
    detector, found, true, matched = Detector(result.model), 0, 0, 0
    for scene in map(make_scene, range(100, 112)):
        detections = detector(scene.image)
        truth = Detections(scene.boxes, np.ones(len(scene.classes)), scene.classes)
        found, true, matched = found + len(detections), true + len(truth), matched + count_matches(truth, detections)
    assert matched / true > 0.95 and matched / found > 0.9


def test_report(result):
    report = result.int8
    assert result.record.int8 and result.verification.detections and result.pushdown.convolutions
    assert (report.photos, report.calibration_photos, report.held_back.photos, report.unused_photos) == (16, 12, 4, 0)
    assert "3 had no detections" in replace(report, unused_photos=3).lines()[0]
    assert report.agreement > 0.9 and report.held_back.float_detections > 20 and not report.notes
    assert report.int8_convolutions == len(integer_weights(result.model))
    assert report.int8_bytes == result.model.ByteSize()
    assert report.int8_bytes < 0.8 * report.float_bytes
    assert "2.00x SLOWER" in replace(report, speedup=0.5).lines()[2]
    assert "2.00x as fast" in replace(report, speedup=2).lines()[2]


def test_every_quantised_convolution_runs_on_an_integer_kernel(result, tmp_path):
    kernels = kernels_of(result.model, tmp_path)
    assert kernels["QLinearConv"] == result.int8.int8_convolutions > 10
    assert kernels["QuantizeLinear"] == 1  # the image's: nothing goes back and forth between float and int8


def test_the_file_is_standard_and_keeps_its_metadata(result):
    onnx.checker.check_model(result.model, full_check=True)
    original = onnx.load(DEMO)
    assert result.model.opset_import == original.opset_import and result.model.ir_version == original.ir_version
    assert topology.metadata_of(result.model).keys() == {*topology.metadata_of(original), "nms_onnx", "nms_onnx_source"}


def test_scores_are_not_rounded(result):
    scores = np.concatenate([Detector(result.model)(make_scene(seed).image).scores for seed in range(3)])
    assert len(np.unique(scores)) == len(scores) > 20


def test_no_two_neighbouring_weights_can_saturate_16_bits(result):
    largest = []
    for weights in integer_weights(result.model):
        pairs = weights.astype(int).reshape(len(weights), -1, 2, weights[0, 0].size).sum(axis=2)
        assert 255 * np.abs(pairs).max() < 2**15
        largest.append(np.abs(weights).max())
    assert min(largest) > 64  # and yet they are finer than 7 bits


@needs_another_cpu
def test_a_cpu_without_vnni_gives_the_same_scores(result, tmp_path):
    image = np.asarray(make_scene(0).image, np.float32).transpose(2, 0, 1)[None] / 255
    np.save(tmp_path / "image.npy", image)
    onnx.save(result.model, tmp_path / "model.onnx")
    script = (
        "import numpy as np, onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = 1; "
        "session = ort.InferenceSession('model.onnx', options); "
        "np.save('scores.npy', session.run(['det_scores'], {'images': np.load('image.npy')})[0])"
    )
    run_without_vnni(script, cwd=tmp_path)
    expected = runner(result.model)(images=image)["det_scores"]
    assert expected.any()
    np.testing.assert_allclose(np.load(tmp_path / "scores.npy"), expected, atol=1e-5)


def test_the_command_is_quiet_and_leaves_only_its_output(scenes, tmp_path, capfd, caplog, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(capfd, "append", DEMO, "-o", "out.onnx", "--int8", scenes[0].parent, "--json")
    assert (status, err, caplog.text) == (0, "", "")
    assert json.loads(out)["int8"]["held_back"]["photos"] == 4
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]


@pytest.mark.parametrize(
    "options",
    [
        {"pushdown": False, "conf": 0.01, "layout": "flat"},
        {"target": "gpu"},
        {"target": "npu", "input": "image", "frame": (320, 320), "candidates": 512},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_combine_and_leave_the_comparison_at_its_own_confidence(result, scenes, options):
    other = nms_onnx.append(DEMO, int8=scenes, images=scenes[:2], **options)
    assert other.int8.agreement > 0.9 and other.verification.detections
    assert other.int8.held_back.float_detections == result.int8.held_back.float_detections
    assert not other.pushdown.fell_back
    if not other.pushdown.applied:  # then the box branch is dense, and int8 too
        assert other.int8.int8_convolutions > result.int8.int8_convolutions
    if options.get("target") == "gpu":
        weights = {each.name: numpy_helper.to_array(each) for each in other.model.graph.initializer}
        zeros = [weights[node.input[2]] for node in other.model.graph.node if node.op_type == "DequantizeLinear"]
        assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: builders.yolov8(task="pose"), {"method": "blend", "input": "image", "frame": (160, 60)}),
        (lambda: builders.yolov8(task="segment"), {"input": "image", "masks": 16}),
        (lambda: builders.yolov8(), {"input": "image", "tile": (200, 200), "method": "soft"}),
        (lambda: builders.yolov8(task="obb"), {}),
        (lambda: builders.yolov8(size=None, batch=None), {}),
        (lambda: builders.yolov8(batch=2, input_axes="nhwc", input_type=TensorProto.UINT8), {"std": 1}),
        (lambda: builders.yolov8(opset=11), {}),
    ],
    ids=["pose", "segment", "tiles", "obb", "free", "uint8-pairs", "opset-11"],
)
def test_hosts(build, options, scenes, always_push):
    model = build()
    helper.set_model_props(model, {"imgsz": "[64, 96]"})
    options = {"mean": 0, "std": 255, **options}  # photos tell nothing about random weights
    plain, int8 = nms_onnx.inspect(model, **options), nms_onnx.append(model, int8=scenes, **options)
    assert (int8.inputs, int8.outputs) == (plain.inputs, plain.outputs)
    assert int8.pushdown.convolutions == plain.pushdown.convolutions != ()
    assert len(integer_weights(int8.model)) == int8.int8.int8_convolutions > 0
    raised = topology.opset_of(model) < 13
    assert topology.opset_of(int8.model) == max(13, topology.opset_of(model))
    assert any("raised the opset from 11 to 13" in line for line in int8.int8.lines()) == raised


def test_the_quantised_network_does_not_depend_on_the_threshold(result, scenes):
    other = nms_onnx.append(DEMO, int8=scenes, conf=0.001, class_conf={"star": 0.0001}, verify=False)

    def quantised(model):
        weights = {tensor.name: tensor for tensor in model.graph.initializer}
        nodes = [node for node in model.graph.node if node.op_type == "DequantizeLinear" and node.input[0] in weights]
        read = (name for node in nodes for name in node.input)  # a bias's scale holds its input's scale too
        return {numpy_helper.to_array(weights[name]).tobytes() for name in read}

    assert quantised(other.model) == quantised(result.model)


@pytest.mark.parametrize("start", [dynamic_int8, static_int8])
def test_it_starts_from_int8_files(start, result, scenes):
    other = nms_onnx.append(start(onnx.load(DEMO)), int8=scenes, dequantise=True)
    assert other.int8.agreement > 0.9 and other.int8.int8_convolutions == result.int8.int8_convolutions
    assert other.model.ByteSize() < result.model.ByteSize()


def test_it_starts_from_float16(scenes):
    half = convert_float_to_float16(onnx.load(DEMO))
    other = nms_onnx.append(half, int8=scenes)
    assert other.int8.agreement > 0.9 and other.inputs == {"images": "float16 [1,3,320,320]"}
    assert all(tensor.data_type != TensorProto.FLOAT16 for tensor in other.model.graph.initializer)


@pytest.mark.parametrize("seed", range(12))
def test_the_rewrites_before_quantising_keep_the_results(seed):
    """The runner compares each rewritten network with its input."""
    random, free = np.random.default_rng(seed), seed % 3 == 0
    net = builders.Net(None if free else (96, 64), None if free else 1, strides=(2,), seed=seed)
    kernel, stride = int(random.integers(2, 7)), int(random.integers(1, 4))
    left = int(random.integers(kernel))
    x = net.conv(net.levels[0], 8, 12, kernel, stride, pads=[1, left, 0, kernel - 1 - left])
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = x.apply("Resize", np.float32([]), np.float32([1, 1, 3, 2]), **modes)
    traced = traced_network(net.model([net.conv(x, 12, 16)]))
    floats = list_float_tensors(traced, (), 0)
    rewrite = ForIntegerKernels(
        choose_nodes(traced, floats, Settings().device), last_convolution_outputs(traced), False
    )
    found = operators(run_pass(traced, rewrite).proto)
    assert (found["Resize"], found["MatMul"], len(rewrite.starts)) == (0, 1, 2 if free else 3)


def test_a_relu_is_kept_after_a_narrow_convolution_and_after_pooling(result, scenes):
    net = builders.Net(size=(64, 64), strides=(2,))
    x = net.conv(net.conv(net.levels[0], 8, 8, 3).apply("Relu"), 8, 16).apply("MaxPool", kernel_shape=[2, 2])
    traced = traced_network(net.model([net.conv(net.conv(x.apply("Relu"), 16, 16), 16, 4)]))
    network = _convert(traced, result.head, Settings(), scenes[:4], (), 0).network
    assert operators(network.proto)["Relu"] == 1
    before, after = (runner(each.proto)(images=scene_tensor(0, (64, 64)))["output0"] for each in (traced, network))
    assert np.linalg.norm(after - before) < 0.05 * np.linalg.norm(before)


def test_pixels_that_the_network_dequantises_itself(result, scenes):
    net = builders.Net(size=(64, 64), strides=(2,), input_type=TensorProto.UINT8)
    x = net.g.tensor("images").apply("DequantizeLinear", np.float32(1 / 128), np.uint8(128))
    traced = traced_network(net.model([net.conv(net.conv(x, 3, 16, 3, stride=2), 16, 4)]))
    unscaled = msgspec.structs.replace(result.head.preprocessing, std=(1,))
    head = msgspec.structs.replace(result.head, preprocessing=unscaled)
    with pytest.raises(InputError, match="cannot find a range"):  # instead of never returning
        _convert(traced, head, Settings(), scenes[:2], (), 0)
    assert _convert(prepare_for_quantiser(traced), head, Settings(), scenes[:2], (), 0).int8_convolutions == 1


def test_a_frame_of_any_shape_gets_the_same_integer_kernels(scenes, tmp_path):
    framed = nms_onnx.append(DEMO, int8=scenes, input="image", frame_format="bgra", runtime_thresholds=True)
    assert framed.record.input.free_size and framed.int8.agreement > 0.9
    kernels = kernels_of(framed.model, tmp_path)
    assert kernels["QLinearConv"] == framed.int8.int8_convolutions
    assert kernels["QuantizeLinear"] == 1
    scene = make_scene(200).image.crop((0, 0, 320, 150))
    assert len(Detector(framed.model)(scene))


def test_first_layers_that_int8_ruins_stay_float(scenes):
    report = nms_onnx.append(with_outliers(slice(1)), int8=scenes).int8
    assert report.agreement > 0.9 and "kept the first 4 convolutions in float" in report.notes[0]


def test_a_model_that_disagrees_is_not_saved(scenes, tmp_path, capsys):
    model = saved(with_outliers(slice(14)), tmp_path / "model.onnx")
    status, _, err = cli(capsys, "append", model, "-o", tmp_path / "out.onnx", "--int8", scenes[0].parent)
    assert status == 1 and "agrees with the float one on only" in err and "Try more photos" in err
    assert list(tmp_path.iterdir()) == [model]


def test_verify_compares_the_network_on_photos(result, scenes, tmp_path):
    assert "Give photos with `images`" in nms_onnx.verify(DEMO, result.model).notes[-1]
    assert "agrees with the original on" in nms_onnx.verify(DEMO, result.model, images=scenes[:2]).notes[-1]
    Image.new("RGB", (64, 64), "white").save(blank := tmp_path / "blank.png")
    assert "was not compared" in nms_onnx.verify(DEMO, result.model, images=blank).notes[-1]
    damaged = topology.copy_of(result.model)
    weights = next(each for each in damaged.graph.initializer if each.data_type == TensorProto.INT8 and each.dims[1:])
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights)[::-1].copy(), weights.name))
    with pytest.raises(VerificationError, match="on only"):
        nms_onnx.verify(DEMO, damaged, images=scenes[:2])


def test_unusable_photos_are_refused(scenes, tmp_path):
    with pytest.raises(InputError, match=r"at least 16 photos.* has 15"):
        nms_onnx.append(DEMO, int8=scenes[:15])
    for number in range(16):
        Image.new("RGB", (32, 32), "white").save(tmp_path / f"{number}.png")
    with pytest.raises(InputError, match=r"no detections at confidence 0\.25"):
        nms_onnx.append(DEMO, int8=tmp_path, conf=0.0001, mean=0, std=255)
    (tmp_path / "0.png").write_bytes(b"text")
    with pytest.raises(InputError, match=r"0\.png is not a photo"):
        nms_onnx.append(DEMO, int8=tmp_path)


def test_unusable_models_are_refused(result, scenes, tmp_path):
    with pytest.raises(InputError, match="Give `channels`"):
        nms_onnx.append(builders.pair(), head="pair", int8=scenes)
    large = import_detector(replace(load(DEMO), data_folder=tmp_path), Request())
    with pytest.raises(InputError, match="up to 2 GB"):
        quantise(large, scenes)


def test_calibration_memory_does_not_grow_with_the_photos(result, scenes):
    traced = traced_network(DEMO)
    nodes, peaks = choose_nodes(traced, list_float_tensors(traced, (), 0), Settings().device), []
    for photos in (scenes[:4], scenes * 2):
        tracemalloc.start()
        calibrate(traced, nodes, result.head.preprocessing, Settings(), photos)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_both_parts_of_the_split_get_photos_with_objects():
    counts = [0] * 37 + [3, 1, 2]
    calibration, held_back, unused = split_photos(range(40), counts)
    assert sorted(calibration + held_back + unused) == list(range(40))
    assert (len(calibration), len(held_back)) == (8, 10)  # most of the empty ones would only narrow the ranges
    assert (calibration[-2:], held_back[-1]) == ([38, 39], 37)


def test_a_match_needs_the_class_and_an_overlap_and_is_used_once():
    expected = Detections([[0, 0, 10, 10], [0, 0, 10, 11], [20, 0, 30, 10], [40, 0, 50, 10]], [0.9] * 4, [0] * 4)
    got = Detections([[0, 0, 10, 10], [20, 0, 30, 10], [45, 0, 55, 10]], [0.9] * 3, [0, 1, 0])
    assert count_matches(expected, got) == 1
    assert count_matches(expected, got[:0]) == count_matches(expected[:0], got) == 0


@pytest.mark.parametrize(
    ("counts", "bad"),
    [((50, 50, 40), False), ((50, 50, 39), True), ((50, 100, 50), True), ((2, 1, 1), False), ((1, 0, 0), True)],
)
def test_what_counts_as_bad(counts, bad):
    assert Agreement(4, *counts).is_bad == bad


def test_a_real_detector(zoo):
    photos = sorted((zoo / "coco" / "images").iterdir())[:16]
    result = nms_onnx.append(zoo / "models" / "yolo11n_fp32_640.onnx", int8=photos)
    assert result.int8.agreement >= 0.85 and not result.int8.notes
    assert result.int8.int8_bytes < result.int8.float_bytes / 2
    assert len(result.pushdown.convolutions) == 9
