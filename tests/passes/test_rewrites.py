"""Each rewrite must apply where it should, leave the rest alone, and keep the results."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx.ir import topology
from nms_onnx.passes.speed import apply_rewrites
from tests import builders
from tests.builders import FEATURES, Net
from tests.passes.networks import assert_same_outputs, operators
from tests.support import traced_network


def rewrite(block, **options):
    """The model with `block` after its first map, rewritten and checked. None if nothing applies."""
    net = Net(strides=(8, 16), **options)
    outputs = block(net, net.levels[0])
    model = net.model(outputs if isinstance(outputs, list) else [outputs])
    result = apply_rewrites(traced_network(model))
    if result is None:
        return None
    assert_same_outputs(result.model, model, (96, 64))
    return result.model


def silu(x):
    return x * x.apply("Sigmoid")


def split(x, *widths):
    return x.g.op_outputs("Split", len(widths), x, list(widths), axis=1)


def batch_norm(net, x, channels):
    return x.apply("BatchNormalization", *(net.random.random((4, channels), np.float32) + 0.5), epsilon=0.3)


@pytest.mark.parametrize(
    "block",
    [
        lambda net, x: split(silu(net.conv(x, FEATURES, 24)), 8, 16),
        lambda net, x: split(batch_norm(net, net.conv(x, FEATURES, 16), 16).apply("Clip", 0.0, 1.0), 8, 8),
        lambda net, x: [y.slice(start, start + 8, 1) for y in [net.conv(x, FEATURES, 16)] for start in (0, 8)],
    ],
)
def test_a_convolution_is_split(block):
    assert not {"Split", "Slice", "BatchNormalization"} & set(operators(rewrite(block)))


@pytest.mark.parametrize(
    "block",
    [
        lambda net, x: split(net.conv(x, FEATURES, 16, 3), 8, 8),
        lambda net, x: split(net.conv(x, FEATURES, 16), 5, 11),
        lambda net, x: split(net.conv(x, FEATURES, 16).apply("Softmax", axis=1), 8, 8),
        lambda net, x: [each for y in [net.conv(x, FEATURES, 16)] for each in (y, *split(y.apply("Relu"), 8, 8))],
        lambda net, x: [each for y in [net.conv(x, FEATURES, 16)] for each in (y, batch_norm(net, y, 16))],
        lambda net, x: net.conv(net.g.concat([enlarged(net), x], 1), 2 * FEATURES, 5, 3),
        lambda net, x: [x.apply("MaxPool", kernel_shape=[k, k], pads=[k // 2] * 4, strides=[2, 2]) for k in (3, 5)],
        lambda net, x: net.conv(depthwise(net, net.conv(x, FEATURES, 30).apply("Sigmoid"), 30), 30, 5),
    ],
)
def test_near_misses_are_left_alone(block):
    assert rewrite(block) is None


def enlarged(net, by_sizes=False, **options):
    if by_sizes:
        return net.levels[1].apply("Resize", None, None, net.levels[0].apply("Shape"), **options)
    return net.levels[1].apply("Resize", None, np.float32([1, 1, 2, 2]), **options)


@pytest.mark.parametrize("size", [(96, 64), None])
@pytest.mark.parametrize("options", [{}, {"mode": "linear"}, {"by_sizes": True}], ids=str)
def test_a_map_is_convolved_before_it_is_enlarged(size, options):
    def block(net, x):
        joined = net.g.concat([x, enlarged(net, **options), silu(x)], 1)
        return [net.conv(joined, 3 * FEATURES, 5), *split(silu(net.conv(joined, 3 * FEATURES, 16)), 8, 8)]

    model = rewrite(block, size=size)
    made_by = topology.producers(model.graph.node)
    assert [made_by[node.input[0]].op_type for node in model.graph.node if node.op_type == "Resize"] == ["Conv"] * 3


def test_wide_pools_are_chained():
    model = rewrite(lambda net, x: [x.apply("MaxPool", kernel_shape=[k, k], pads=[k // 2] * 4) for k in (13, 5, 9)])
    pools = [node for node in model.graph.node if node.op_type == "MaxPool"]
    assert [topology.attributes(node)["kernel_shape"] for node in pools] == [[5, 5]] * 3


def depthwise(net, x, channels):
    return net.conv(x, channels, channels, 3, groups=channels)


def test_channels_are_rounded_up():
    def block(net, x):
        for before, after in ((FEATURES, 42), (42, 72), (72, 80)):
            mixed = net.conv(depthwise(net, x, before), before, after)
            x = (mixed + x.pad([0, 0, 0, 0], [0, after - before, 0, 0])).apply("Relu")
        return x

    model = rewrite(block)
    groups = [topology.attributes(node).get("group", 1) for node in model.graph.node]
    assert ([count for count in groups if count > 1], operators(model).count("Pad")) == ([FEATURES, 44, 80], 2)


def with_spp():
    net = Net(strides=(16,))
    pools = [net.levels[0].apply("MaxPool", kernel_shape=[k, k], pads=[k // 2] * 4) for k in (3, 5)]
    net.levels[0] = pools[0] + pools[1]
    return net.model([net.branch(net.levels[0], 64 + 3, bias=-1.0)])


@pytest.mark.parametrize(("options", "widest"), [({}, 3), ({"pushdown": False}, 5), ({"target": "gpu"}, 5)], ids=str)
def test_only_the_default_rewrites_layers(options, widest):
    model = nms_onnx.inspect(with_spp(), head={"base": "yolov8-raw"}, **options).model
    pools = [node for node in model.graph.node if node.op_type == "MaxPool" and node.name.startswith("host")]
    assert max(topology.attributes(node)["kernel_shape"][0] for node in pools) == widest


def test_a_model_with_nothing_to_rewrite_says_nothing():
    assert not nms_onnx.inspect(builders.yolov8()).notes
