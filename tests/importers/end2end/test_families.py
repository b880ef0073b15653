"""Detectors from PaddleDetection, MMDeploy and AutoML show by their layers how they take photos."""

import numpy as np
import pytest
from onnx import TensorProto

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.preprocessing.statistics import find_trained_range
from nms_onnx.ir.editor import Editor
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests import builders
from tests.builders import FEATURES, Net
from tests.importers.end2end import endings
from tests.importers.end2end.endings import CLASSES, SIZE
from tests.support import runner, traced_network

UNIT = np.stack(generate_pictures(1, SIZE, like_photos=True)).transpose(0, 3, 1, 2).astype(np.float32) / 255
CENTRED = (UNIT - UNIT.mean()) / UNIT.std()
IMAGENET = "RGB, (pixel - 123.675,116.28,103.53) / 58.395,57.12,57.375, stretch"


class Detector(endings.Ending):
    """A network with the given `layers`. Its batch normalisation has seen the pictures `trained_on`, if it has one."""

    def __init__(self, *layers, trained_on=None, **options):
        net = Net(strides=(2,), **options)
        g, x = net.g, net.image / 255.0 if options else net.image
        if "focus" in layers:
            x = net.conv(x.apply("SpaceToDepth", blocksize=2), 12, FEATURES, gain=0.01)
        else:
            weights = net.random.normal(0, 0.1, (FEATURES, 3, 2, 2)) + net.random.normal(0, 0.2, (FEATURES, 1, 1, 1))
            x = x.apply("Conv", weights.astype(np.float32), strides=[2, 2])
        if trained_on is not None:
            seen = runner(net.model({"seen": x}))(images=trained_on)["seen"]
            ones = np.ones(FEATURES, np.float32)
            x = x.apply("BatchNormalization", ones, ones / 4, seen.mean(axis=(0, 2, 3)), seen.var(axis=(0, 2, 3)))
        x = net.conv(x, FEATURES, FEATURES, 5, stride=2, groups=FEATURES if "depthwise" in layers else 1)
        if "attention" in layers:
            x = x * net.conv(x.apply("GlobalAveragePool"), FEATURES, FEATURES).apply("HardSigmoid")
        if "bins" in layers:
            sides = net.rows(net.branch(x, 16), 16).reshape(1, -1, 4, 4).apply("Softmax", axis=3)
            sides = sides @ np.arange(4, dtype=np.float32)
        else:
            sides = net.rows(net.branch(x, 4, gain=0.2), 4).apply("Exp")
        points = net.cells(x).reshape(1, 2, -1).transpose(0, 2, 1) + 0.5
        boxes = g.concat([points - sides.slice(0, 2, 2), points + sides.slice(2, 4, 2)], 2) * 4.0
        scores = net.rows(net.branch(x, CLASSES, bias=-1.5), CLASSES).apply("Sigmoid")
        self.editor = Editor(net.model({"corners": boxes, "classes": scores}), "ending")
        self.g, self.boxes, self.scores = self.editor.g, self.editor.tensor("corners"), self.editor.tensor("classes")


def steps(model, **options):
    return str(nms_onnx.inspect(model, pushdown=False, **options).head.preprocessing)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (("attention", "depthwise"), "BGR, (pixel - 103.53,116.28,123.675) / 57.375,57.12,58.395, top-left, pad 114"),
        (("focus",), "BGR, (pixel - 0) / 1, top-left, pad 114"),
        (("depthwise",), "None"),
    ],
    ids=["RTMDet", "YOLOX", "neither"],
)
def test_mmdeploy(layers, expected):
    assert steps(endings.mmdeploy(end=Detector(*layers))) == expected


@pytest.mark.parametrize(
    ("layers", "trained_on", "expected"),
    [(("depthwise",), None, IMAGENET), ((), CENTRED, IMAGENET), ((), UNIT, "RGB, (pixel - 0) / 255, stretch")],
    ids=["PicoDet", "PP-YOLOE", "PP-YOLOE+"],
)
def test_paddle(layers, trained_on, expected):
    model = endings.paddle(end=Detector("attention", "bins", *layers, trained_on=trained_on))
    assert steps(model) == expected
    model.graph.name = "another exporter's"
    assert steps(model) == "None"


def test_automls_efficientdet():
    end = Detector(input_axes="nhwc", input_type=TensorProto.UINT8)
    assert steps(endings.efficientdet(end)) == "RGB, (pixel - 0) / 1, top-left, pad 127"


def test_a_simplified_pp_yoloe_could_be_either():
    with pytest.raises(InputError, match=r"(?s)(?=.*mean=0 std=255)(?=.*123\.675)"):
        steps(endings.paddle(end=Detector("attention", "bins")), input="image")


def test_pp_yoloe_without_post_processing_is_not_given_yolov8s_pixels():
    end = Detector("attention", "bins", trained_on=CENTRED)
    model = end.model(rows=end.g.concat([end.boxes, end.scores], 2))
    assert "letterbox" in steps(model)
    model.producer_name = "PaddlePaddle"
    assert steps(model) == IMAGENET


@pytest.mark.parametrize(
    ("pictures", "expected"), [(UNIT * 0.5 + 0.4, "unit"), (CENTRED + 1.9, "centred"), (CENTRED + 0.5, "centred")]
)
def test_bright_photos_do_not_mislead(pictures, expected):
    end = Detector(trained_on=pictures)
    assert find_trained_range(traced_network(end.model(scores=end.scores))) == expected


def test_a_scaling_that_was_merged_into_the_weights_after_a_swap():
    """YOLOv6's --with-preprocess, once it is simplified."""
    editor = Editor(builders.yolov5())
    first = next(node for node in editor.nodes if node.op_type == "Conv")
    editor.set_input(first, 0, editor.tensor("images").take([2, 1, 0], 1))
    editor.set_input(first, 1, editor.array(first.input[1]) / 255)
    editor.set_input(first, 2, np.full(FEATURES, 0.5, np.float32))
    assert steps(editor.finish()) == "BGR, (pixel - 0) / 1, letterbox, pad 114"


@pytest.mark.parametrize(("preset", "scale"), [("efficientdet", 4), ("efficientdet-lite", 3)])
def test_efficientdet(preset, scale):
    net = Net(size=(128, 128), strides=(8, 16, 32, 64, 128))
    maps = [net.branch(x, 9 * width, bias, 0.5) for width, bias in ((3, -4.0), (4, 0.0)) for x in net.levels]
    head = nms_onnx.inspect(net.model(maps), head=preset, pushdown=False).head
    assert (head.scores.classes, head.boxes.order) == (3, "yx")
    shapes = np.array([(1, 1), (1.4, 0.7), (0.7, 1.4)])
    sizes = [scale * stride * 2 ** (step / 3) * shapes for stride in net.strides for step in range(3)]
    np.testing.assert_allclose(np.reshape(head.grid.anchors, (-1, 3, 2)), sizes, atol=0.051)
