"""Rewrites of the layers nearest the outputs. The runner checks that results are kept."""

import numpy as np
import pytest

from nms_onnx.passes.rewrites.joined import activate_before_joining
from nms_onnx.passes.rewrites.siblings import merge_siblings
from nms_onnx.passes.rewrites.transposed import merge_transposed
from nms_onnx.passes.runner import run_pass
from nms_onnx.passes.speed import apply_rewrites
from tests.builders import FEATURES as C
from tests.builders import Net
from tests.support import traced_network


def operators_after(rewrite, model):
    traced = run_pass(traced_network(model), lambda before: apply_rewrites(before, {"it": rewrite}))
    return [node.op_type for node in traced.proto.graph.node]


@pytest.mark.parametrize(
    ("widths", "kernels", "convolutions"),
    [((1, 4, 10), (), 1), ((2, 4, 10), (3, 3, 3), 2), ((2, 4), (3, 5), 4), ((2, 4), (3,), 3), ((4, 40), (), 2)],
)
def test_narrow_siblings_become_one(widths, kernels, convolutions):
    net = Net(None, None, strides=(2,))
    maps = [net.conv(net.levels[0], C, width) for width in widths]
    for index, kernel in enumerate(kernels):
        maps[index] = net.conv(maps[index], widths[index], widths[index], kernel, groups=widths[index])
    model = net.model([net.rows(x, width) for x, width in zip(maps, widths, strict=True)])
    assert operators_after(merge_siblings, model).count("Conv") == 1 + convolutions


def test_an_activation_moves_ahead_of_a_concat():
    net = Net(strides=(2,))
    joined = net.g.concat([net.conv(net.levels[0], C, 4, kernel) for kernel in (1, 3)], 1)
    found = operators_after(activate_before_joining, net.model([joined.apply("LeakyRelu", alpha=0.2)]))
    assert found[: found.index("Concat")].count("LeakyRelu") == found.count("LeakyRelu") == 2


@pytest.mark.parametrize(("kernel", "merged"), [(3, True), (5, False)])
def test_a_transposed_convolution_merges_into_the_next(kernel, merged):
    net = Net(None, None, strides=(8,))
    weights, bias = (net.random.normal(size=shape).astype(np.float32) for shape in ((C, 5, 2, 2), 5))
    doubled = net.levels[0].apply("ConvTranspose", weights, bias, strides=[2, 2])
    assert (
        "ConvTranspose" not in operators_after(merge_transposed, net.model([net.conv(doubled, 5, 3, kernel)]))
    ) == merged
