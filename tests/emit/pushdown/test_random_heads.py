"""Random convolutional heads, with operators that have no rule among them: pushed down equals plain."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.emit.pushdown.stopping import NO_GAIN
from tests import builders
from tests.builders import FEATURES as C
from tests.builders import Net
from tests.emit.pushdown.comparing import WIDTH, assert_same_before_and_after, host_with
from tests.emit.pushdown.test_rules import LAYERS

UNRULY = [
    lambda net, x: x.apply("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    lambda net, x: x.apply("InstanceNormalization", np.ones(C, np.float32), np.zeros(C, np.float32)),
    lambda net, x: x.apply("Softmax", axis=2),
    lambda net, x: x.apply("CumSum", 3) * 0.1,
    lambda net, x: x.transpose(0, 1, 3, 2).reshape(net.batch, C, x.dim(2), x.dim(3)),  # scrambles the cells
    lambda net, x: net.conv(x.transpose(0, 1, 3, 2), C, C, 3).transpose(0, 1, 3, 2),
    lambda net, x: x * x.max(3),
    lambda net, x: net.conv(x.pad([0, 0, 1, 1], [0, 0, 1, 1]), C, C, 3, pads=[0] * 4),
]
RULED = [
    layer for name, layer in LAYERS.items() if name not in ("Gelu", "Mish", "Swish", "Exp", "Pow", "int8 rounding")
]


@pytest.mark.parametrize("seed", range(30))
def test_random_head(seed, request):
    random, free = np.random.default_rng(seed), seed % 2 == 1
    if seed % 5:  # the others leave the stops to the cost model
        request.getfixturevalue("always_push")
    net = Net(None if free else (96, 64), None if free else 1, 17, strides=(8, 16), seed=seed)

    def branch(x):
        made = [x]
        for _ in range(random.integers(2, 8)):
            layers = UNRULY if random.random() < 0.15 else RULED
            layer = layers[random.integers(len(layers))]
            made.append(layer(net, net.conv(made[-1], C, C, int(random.choice([1, 3])))).apply("Tanh"))
            if random.random() < 0.3:
                made[-1] = made[-1] + made[random.integers(len(made))]
        return net.conv(made[-1], C, WIDTH)

    report = assert_same_before_and_after(host_with(net, branch), free)
    assert report.convolutions or not seed % 5 or "row by row" in str(report.stops)  # a transposed map


def test_the_cost_model_declines_a_tiny_head_and_moves_a_large_one():
    tiny = nms_onnx.inspect(builders.blazeface(), head="blazeface").pushdown
    assert not tiny.convolutions and NO_GAIN in tiny.stops.values()
    assert nms_onnx.inspect(builders.yolov8(size=(1280, 1280), bins=16)).pushdown.convolutions


@pytest.mark.usefixtures("always_push")
def test_a_nan_class_does_not_hide_the_others():
    network = builders.yolov8(classes=40)
    for bias in (each for each in network.graph.initializer if each.dims == [40]):
        values = np.frombuffer(bias.raw_data, np.float32).copy()
        values[[0, 17, 39]] = np.nan
        bias.raw_data = values.tobytes()
    result = nms_onnx.append(network, head="yolov8")
    assert result.pushdown.applied
    assert result.verification.detections_as_saved
