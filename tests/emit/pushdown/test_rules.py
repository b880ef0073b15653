"""Each rule, before and after: on border cells alone, on no candidates, on some and on all."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.emit.pushdown.rules import RULES, pointwise
from nms_onnx.ir.builder import FLOAT
from tests import builders
from tests.builders import FEATURES as C
from tests.builders import Net
from tests.emit.pushdown.comparing import WIDTH, assert_same_before_and_after, host_with
from tests.support import newest_opset, runner

pytestmark = pytest.mark.usefixtures("always_push")


def channel_values(net, low=0.5, shape=(1, C, 1, 1)):
    return net.random.uniform(low, 1.5, shape).astype(np.float32)


def grouped(x, net, work):
    """Apply `work` to the channels as [B,2,C/2,cells]."""
    return work(x.reshape(net.batch, 2, C // 2, -1)).reshape(net.batch, -1, x.dim(2), x.dim(3))


def rounded(x, step):
    return x.apply("QuantizeLinear", np.float32(step), np.int8(3)).apply(
        "DequantizeLinear", np.float32(step), np.int8(3)
    )


def widen(net, x, channels):
    return net.conv(x, channels, C)


LAYERS = {
    "Conv 1x1": lambda net, x: net.conv(x, C, C),
    "Conv 3x3 twice": lambda net, x: net.conv(net.conv(x, C, C, 3, bias=1.0).apply("Sigmoid"), C, C, 3),
    "Conv 5x5 depthwise": lambda net, x: net.conv(x, C, C, 5, groups=C),
    "Conv 1x1 depthwise": lambda net, x: net.conv(x, C, C, 1, groups=C),
    "Conv grouped": lambda net, x: net.conv(x, C, C, 3, groups=2),
    "Conv channel multiplier": lambda net, x: net.conv(x, C, 2 * C, 3, groups=C).slice(3, 3 + C, 1),
    "Conv dilated": lambda net, x: net.conv(x, C, C, 3, dilations=[2, 3], pads=[2, 3, 2, 3]),
    "Conv uneven padding": lambda net, x: net.conv(x, C, C, 3, pads=[2, 0, 0, 2]),
    "Conv even kernel upper": lambda net, x: net.conv(x, C, C, 2, auto_pad="SAME_UPPER"),
    "Conv even kernel lower": lambda net, x: net.conv(x, C, C, 4, auto_pad="SAME_LOWER"),
    "Conv 1x3 without bias": lambda net, x: x.apply("Conv", channel_values(net, -1, (C, C, 1, 3)), pads=[0, 1, 0, 1]),
    "Conv across bins": lambda net, x: grouped(x, net, lambda y: net.conv(y, 2, 2)),
    "BatchNormalization": lambda net, x: x.apply("Tanh").apply(  # or it is folded into the convolution
        "BatchNormalization", *(channel_values(net, shape=C) for _ in range(4)), epsilon=0.3
    ),
    "Cast": lambda net, x: x.cast(FLOAT),
    "Identity": lambda net, x: x.apply("Identity"),
    "Reshape Transpose shuffle": lambda net, x: grouped(x, net, lambda y: y.transpose(0, 2, 1, 3)),
    "Squeeze Unsqueeze": lambda net, x: x.unsqueeze(2).apply("Neg").squeeze(2),
    "Flatten": lambda net, x: x.apply("Flatten", axis=2).reshape(net.batch, C, x.dim(2), x.dim(3)),
    "Slice backwards": lambda net, x: x.apply("Slice", [-1], [-99], [1], [-1]),
    "Split Concat": lambda net, x: net.g.concat(net.g.op_outputs("Split", 2, x, [3, C - 3], axis=1)[::-1], 1),
    "Concat with a dense tensor": lambda net, x: widen(
        net, net.g.concat([x, x.apply("MaxPool", kernel_shape=[1, 1])], 1), 2 * C
    ),
    "Gather": lambda net, x: x.take([7, 0, 0, 3, -2, 5, 1, 2], 1),
    "Softmax": lambda net, x: grouped(x, net, lambda y: y.apply("Softmax", axis=2)),
    "LogSoftmax": lambda net, x: x.apply("LogSoftmax", axis=1),
    "MatMul": lambda net, x: (x.transpose(0, 2, 3, 1) @ channel_values(net, -1, (C, C))).transpose(0, 3, 1, 2),
    "Add a residual": lambda net, x: x + net.conv(x, C, C, 3),
    "Add a grid": lambda net, x: x + net.cells(x).slice(0, 1, 0) * 0.1,
    "Mul by each image's scale": lambda net, x: net.conv(x, C, C) * x.apply("GlobalAveragePool"),
    "int8 rounding": lambda net, x: rounded(rounded(x, 1 / 16).apply("Identity"), 1 / 16),
    "Clip": lambda net, x: x.apply("Clip", None, 0.3),
    **{
        name: lambda net, x, name=name: widen(net, grouped(x, net, lambda y: y.reduce(name, 2)), 2)
        for name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
    },
    **{
        name: lambda net, x, name=name: (x.apply("Abs") + 0.1).apply(name, channel_values(net))
        for name in pointwise.BROADCASTING
    },
    **{
        name: lambda net, x, name=name: (x * x + 0.1 if name in ("Log", "Sqrt", "Reciprocal") else x).apply(name)
        for name in pointwise.UNARY
        if name != "Clip"
    },
}


def test_every_rule_has_a_case():
    """Counting only the operators that a case applies to the features, and not those that make its constants."""
    applied = set()
    for layer in LAYERS.values():
        net = Net(strides=(8,))
        live = {net.levels[0].name}
        layer(net, net.levels[0])
        for node in net.g.nodes:
            if node.op_type != "Shape" and not live.isdisjoint(node.input):
                applied.add(node.op_type)
                live.update(node.output)
    assert RULES.keys() <= applied


# Elementwise operators share their code, so one of each kind stands for all at a free size.
_FIXED_ONLY = {*pointwise.UNARY, *pointwise.BROADCASTING} - {"Sigmoid", "Mul"}


@pytest.mark.parametrize(
    ("layer", "free"), [(name, False) for name in LAYERS] + [(name, True) for name in LAYERS if name not in _FIXED_ONLY]
)
def test_rule(layer, free):
    opset = {"Gelu": 20, "Mish": 18, "Swish": 24}.get(layer, 17)
    if opset > 17 and opset > newest_opset():
        pytest.skip(f"this ONNX Runtime does not load opset {opset}")
    net = Net(None if free else (96, 64), None if free else 1, opset, strides=(8, 16))
    network = host_with(net, lambda x: net.conv(LAYERS[layer](net, net.conv(x, C, C, 3)), C, WIDTH))
    report = assert_same_before_and_after(network, free)
    # The first convolution of each level moved too, unless the layer needs it densely.
    assert len(report.convolutions) >= 4
    if "dense" not in layer and "each image" not in layer:
        assert set(report.stops.values()) == {"the dense part needs it too"}


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda net, x: x.apply("MaxPool", kernel_shape=[3, 3], pads=[1] * 4), "there is no rule for MaxPool"),
        (lambda net, x: x.apply("Softmax", axis=3), "Softmax: it works across cells"),
        (
            lambda net, x: net.g.op_outputs("DynamicQuantizeLinear", 3, x)[0].cast(FLOAT) / 255.0,
            "DynamicQuantizeLinear",
        ),
        (lambda net, x: x.apply("Slice", [-1], [-999], [3], [-1]), "Slice: it works across cells"),
    ],
)
def test_the_pass_stops_and_says_why(layer, reason):
    net = Net(strides=(8, 16))
    network = host_with(net, lambda x: net.conv(layer(net, net.conv(x, C, C, 3)), C, WIDTH, 3))
    report = assert_same_before_and_after(network, free=False)
    assert len(report.convolutions) == 2
    assert sum(reason in text for text in report.stops.values()) == 2


def test_a_convolution_is_split_so_that_only_objectness_stays_dense():
    for options in ({}, {"batch": None, "size": None}):
        graph = nms_onnx.inspect(builders.yolov5(classes=20, **options)).model.graph
        weights = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        pointwise_outputs = [
            weights[n.input[1]][0] for n in graph.node if n.op_type == "Conv" and weights[n.input[1]][2] == 1
        ]
        assert pointwise_outputs == [3, 3, 3]


@pytest.mark.parametrize("classes", [1, 4])
def test_a_softmax_with_a_background_is_bounded_instead_of_computed(classes):
    network = builders.ultraface(classes)
    pushed, plain = (nms_onnx.inspect(network, conf=0.05, pushdown=each).model for each in (True, False))
    assert [node.name for node in pushed.graph.node if node.op_type == "Softmax"] == ["nms/decode/Softmax"]
    images = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)
    after, before = runner(pushed)(images=images), runner(plain)(images=images)
    assert before["num_dets"].all()
    for name, values in before.items():
        np.testing.assert_allclose(after[name], values, atol=1e-3, err_msg=name)
