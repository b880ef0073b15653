"""Small models with the structure that the real exporters write, each checked against its family's own formula."""

import numpy as np
import pytest
from onnx import TensorProto

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.ir.inputs import describe_input
from nms_onnx.reference.decode import decode, softmax
from tests import builders
from tests.builders import FEATURES, Net
from tests.importers.preprocessing.test_choice import in_its_weights, with_prologue
from tests.importers.raw.support import found
from tests.support import assert_proven, runner

SIZE = (96, 64)
IMAGE = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)
ACTIVATIONS = ("Sigmoid", "Sigmoid", "Softmax")
FACE_ANCHORS = [[[4, 5], [6, 8], [10, 12]], [[15, 19], [23, 30], [39, 52]], [[72, 97], [123, 164], [209, 297]]]


def decoded(model, head=None):
    return decode(found(model, head), runner(model)(images=IMAGE), SIZE)


def suggested(model):
    with pytest.raises(UnknownHead) as refusal:
        found(model)
    return [finding.head.name for finding in refusal.value.fitting]


def yolov7_face(grid):
    """The layer of the boxes and that of the keypoints are joined, and only then cut into three anchors."""
    net, maps, tables = Net(), [], []
    for x, stride, anchors in zip(net.levels, net.strides, FACE_ANCHORS, strict=True):
        boxes, factors = net.conv(x, FEATURES, 18, gain=2), net.random.normal(1, 0.02, (1, 18, 1, 1))
        boxes = boxes * net.g.constant(np.float32(factors)).apply("Expand", boxes.apply("Shape"))
        maps.append(net.g.concat([boxes, net.branch(x, 45)], 1))
        values = maps[-1].reshape(1, 3, 21, 64 // stride, 96 // stride).transpose(0, 1, 3, 4, 2)
        cells, squashed = net.cells(x).transpose(1, 2, 0) - 0.5, values.apply("Sigmoid")
        parts = [
            (squashed.slice(0, 2, 4) * 2.0 + cells) * float(stride),
            (squashed.slice(2, 4, 4) * 2.0) ** 2 * np.float32(anchors).reshape(1, 3, 1, 1, 2),
            squashed.slice(4, 6, 4),
        ]
        for start in range(6, 21, 3):
            parts.append((values.slice(start, start + 2, 4) * 2.0 + cells) * float(stride))
            parts.append(squashed.slice(start + 2, start + 3, 4))
        tables.append(net.g.concat(parts, 4).reshape(1, -1, 21))
    return net.model([net.g.concat(tables, 1), *maps] if grid else maps)


def test_yolov7s_keypoint_head_gives_the_same_with_and_without_its_grid():
    plain, grid = yolov7_face(grid=False), yolov7_face(grid=True)
    assert suggested(plain) == ["yolov7-face-raw"]
    table = runner(grid)(images=IMAGE)["output0"][0]
    for boxes, scores, points in (decoded(grid), decoded(plain, "yolov7-face-raw")):
        np.testing.assert_allclose(boxes[:, 2:] - boxes[:, :2], table[:, 2:4], atol=1e-3)
        np.testing.assert_allclose(scores[:, 0], table[:, 4], atol=1e-5)
        np.testing.assert_allclose(points.reshape(-1, 15), table[:, 6:], atol=1e-3)
    assert_proven(nms_onnx.append(plain, head="yolov7-face-raw"), pushed=False)


def test_sixteen_classes_are_not_a_class_and_five_keypoints():
    assert "yolov7-face-raw" not in suggested(builders.yolov5(classes=16, raw=True))


def early_yunet(batch_axis, size=SIZE):
    """One layer for each level holds everything, and every halving but the first rounds down."""
    net = Net(size=size, strides=(2,), scale=1 / 255)
    x, levels = net.levels[0].apply("MaxPool", kernel_shape=[2, 2], strides=[2, 2]), []
    for count in (3, 2, 2, 3):
        x = x.apply("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
        levels.append(net.rows(net.conv(x, FEATURES, 17 * count, gain=2), 17))
    table = net.g.concat(levels, 1)
    loc, conf, iou = table.slice(0, 14, 2), table.slice(14, 16, 2), table.slice(16, 17, 2)
    if batch_axis:
        return net.model([loc, conf, iou])
    return net.model([loc.squeeze(0), conf.squeeze(0).apply("Softmax", axis=1), iou.squeeze(0)])


@pytest.mark.parametrize("batch_axis", [False, True])
def test_early_yunet_clips_its_iou(batch_axis):
    model = early_yunet(batch_axis)
    _, conf, iou = (values.reshape(-1, values.shape[-1]) for values in runner(model)(images=IMAGE).values())
    assert iou.min() < 0 < 1 < iou.max()
    expected = np.sqrt((softmax(conf) if batch_axis else conf)[:, 1:] * iou.clip(0, 1))
    np.testing.assert_allclose(decoded(model).scores, expected, atol=1e-5)


def test_early_yunet_at_a_size_whose_first_halving_rounds_up():
    assert_proven(nms_onnx.append(early_yunet(True, size=(127, 71)), conf=0.1), pushed=False)


def test_faceboxes_has_anchors_all_over_a_cell():
    net = Net(size=(256, 128), strides=(32, 64, 128), scale=1 / 128)
    boxes, scores = (
        net.g.concat(
            [net.rows(net.branch(x, n * width), width) for x, n in zip(net.levels, (21, 1, 1), strict=True)], 1
        )
        for width in (4, 2)
    )
    result = nms_onnx.append(net.model([boxes, scores.apply("Softmax", axis=2)]))
    assert_proven(result, pushed=False)
    at_rest = decode(result.head, {"output0": np.zeros((1, 682, 4)), "output1": np.zeros((1, 682, 2))}, (256, 128))
    centres = (at_rest.boxes[:, :2] + at_rest.boxes[:, 2:]) / 2
    assert centres[[1, 15, 17, 20, 21, 672]].tolist() == [[8, 0], [24, 24], [16, 0], [16, 16], [32, 0], [32, 32]]


def fastestv2(form):
    net, levels = Net(strides=(16, 32)), []
    for x in net.levels:
        levels.append([net.branch(x, 12), net.branch(x, 3), net.branch(x, 5)])
    if form == "logits":
        return net.model([x for level in levels for x in level])
    maps = [
        net.g.concat([x.transpose(0, 2, 3, 1).apply(kind) for x, kind in zip(level, ACTIVATIONS, strict=True)], 3)
        for level in levels
    ]
    return net.model(maps if form == "maps" else [net.g.concat([x.reshape(-1, 20) for x in maps], 0)])


@pytest.mark.parametrize("form", ["rows", "logits"])
def test_each_form_of_fastestv2_gives_the_same_detections(form):
    def detect(model):
        result = nms_onnx.append(model, head="fastestv2", conf=0.1)
        return nms_onnx.Detector(result.model)((IMAGE[0].transpose(1, 2, 0) * 255).astype(np.uint8))

    expected = detect(fastestv2("maps"))
    assert len(expected)
    assert suggested(fastestv2(form)) == ["fastestv2"]
    np.testing.assert_allclose(detect(fastestv2(form)).boxes, expected.boxes, atol=1e-3)


@pytest.mark.parametrize("product", ["Einsum", "MatMul"])
def test_yolo_world_scores_its_classes_against_texts(product):
    class World(Net):
        def branch(self, x, outputs, bias=0.0, **options):
            if outputs != 3:
                return super().branch(x, outputs, bias, **options)
            embedded, texts = super().branch(x, 16), self.g.constant(np.float32(self.random.normal(size=(1, 3, 16))))
            if product == "Einsum":
                return embedded.apply("Einsum", texts, equation="bchw,bkc->bkhw") * 0.5 + bias
            return (texts @ embedded.reshape(1, 16, -1)).reshape(1, 3, x.dim(2), x.dim(3)) * 0.5 + bias

    result = nms_onnx.append(builders.yolov8(net=World()), conf=0.1)
    assert (result.head.name, result.head.scores.classes) == ("yolov8", 3)
    assert_proven(result, pushed=False)


def distances(bins, offset, unscaled=False, upsampling=False, gates=False, separable=False, ending="pair", **options):
    """Corners that lie at four distances from each cell's point, as in DAMO-YOLO, YOLO-NAS and RTMDet."""
    net, sides, points = Net(scale=1 / 255 if unscaled else 1.0, **options), [], []
    if upsampling:
        net.levels[0] += net.levels[1].apply("ConvTranspose", np.ones((8, 8, 2, 2), np.float32) / 8, strides=[2, 2])
    if separable:
        net.levels[1] += net.conv(net.levels[0], FEATURES, FEATURES, 3, stride=2, groups=FEATURES)
    if gates:
        net.levels = [x * x.apply("GlobalAveragePool").apply("HardSigmoid") for x in net.levels]
    for x, stride in zip(net.levels, net.strides, strict=True):
        values = net.rows(net.branch(x, 4 * bins, bias=2.0, gain=1), 4 * bins)
        if bins > 1:
            weights = values.reshape(1, -1, 4, bins).apply("Softmax", axis=3)
            ramp = np.arange(bins, dtype=np.float32)
            values = (weights * ramp).sum(3, keep=False) if upsampling else (weights @ ramp[:, None]).squeeze(3)
        sides.append(values * float(stride))
        points.append((net.cells(x).reshape(2, -1).transpose(1, 0) + offset) * float(stride))
    sides, points = net.g.concat(sides, 1), net.g.concat(points, 0)
    boxes = net.g.concat([points - sides.slice(0, 2, 2), points + sides.slice(2, 4, 2)], 2)
    scores = net.g.concat([net.rows(net.branch(x, 3, bias=-2.0), 3) for x in net.levels], 1).apply("Sigmoid")
    if ending == "pair":
        return net.model([scores, boxes])
    return net.model([net.g.concat([boxes, scores.max(2), scores.apply("ArgMax", axis=2).cast(builders.FLOAT)], 2)])


@pytest.mark.parametrize("ending", ["pair", "DeepStream"])
@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"bins": 17, "offset": 0.0, "unscaled": True}, ("rgb", 1, "stretch")),  # DAMO-YOLO
        ({"bins": 8, "offset": 0.0, "unscaled": True}, ("rgb", 1, "stretch")),  # its Nano models
        ({"bins": 17, "offset": 0.5, "upsampling": True}, ("rgb", 255, "letterbox")),  # YOLO-NAS
        ({"bins": 16, "offset": 0.5}, ("rgb", 255, "letterbox")),  # YOLO-World's own export
        ({"bins": 1, "offset": 0.0}, None),
    ],
)
def test_the_layers_show_the_family_where_the_ending_does_not(options, steps, ending):
    chosen = nms_onnx.inspect(distances(**options, ending=ending), pushdown=False).head.preprocessing
    assert (chosen and (chosen.channels, chosen.std[0], chosen.fit)) == steps


@pytest.mark.parametrize(("swaps", "fit"), [(False, "letterbox"), (True, "top-left")])
def test_yolo_nas_with_its_own_preprocessing_takes_rgb(swaps, fit):
    """The export divides by 255 itself, and swaps channels for a network trained on BGR."""
    model = distances(17, 0.5, upsampling=True, input_type=TensorProto.UINT8)
    model = with_prologue(model, lambda pixels: pixels.take([2, 1, 0], 1)) if swaps else model
    steps = nms_onnx.inspect(model, pushdown=False).head.preprocessing
    assert (steps.channels, steps.std, steps.fit) == ("rgb", (1,), fit)


def test_weights_that_contradict_the_family_of_a_pair_leave_its_preprocessing_open():
    model = in_its_weights(distances(17, 0.5, upsampling=True), 1 / 255)
    assert nms_onnx.inspect(model, pushdown=False).head.preprocessing is None
    with pytest.raises(InputError, match="cannot tell how the model takes its pixels"):
        nms_onnx.inspect(model, input="image")


@pytest.mark.parametrize(("separable", "side", "source"), [(True, 320, "the family"), (False, 640, "the default")])
def test_rtmdet_nano_runs_at_its_own_size(separable, side, source):
    result = nms_onnx.inspect(distances(1, 0.0, gates=True, separable=separable, size=None), pushdown=False)
    assert (result.record.input.size, result.preprocessing.size_source) == ((side, side), source)


def test_four_channels_are_given_as_a_tensor():
    model = builders.yolov8(channels=4)
    result = nms_onnx.append(model, conf=0.1)
    assert_proven(result, pushed=False)
    tensor = np.random.default_rng(0).random((1, 4, 64, 96), np.float32)
    best = runner(model)(images=tensor)["output0"][0, 4:].max()
    assert runner(result.model)(images=tensor)["det_scores"][0, 0] == pytest.approx(best, abs=1e-5)
    assert nms_onnx.append(result, conf=0.2).record.input.channels == 4
    with pytest.raises(InputError, match="takes 4 channels, not photos"):
        nms_onnx.Detector(result.model)(np.zeros((64, 96, 3), np.uint8))
    for options in ({"input": "image"}, {"std": 255}):
        with pytest.raises(InputError, match="takes 4 channels, which a photo does not have"):
            nms_onnx.append(model, **options)


@pytest.mark.parametrize("axes", ["nchw", "nhwc"])
def test_four_channels_are_not_a_side_of_a_free_size(axes):
    network = describe_input(builders.yolov8(channels=4, size=None, input_axes=axes))
    assert (network.axes, network.channels, network.free_size) == (axes, 4, True)
