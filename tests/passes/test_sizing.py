"""A network that is given another size or batch must equal the same weights exported that way."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper

import nms_onnx
from nms_onnx.ir.builder import END, FLOAT
from nms_onnx.passes.dynamic_shapes import proof
from nms_onnx.passes.sizing import resize_network, stride_of
from tests import builders
from tests.builders import FEATURES, Net
from tests.passes.networks import assert_same_outputs, operators, simplified, spoil_first_layer
from tests.support import assert_proven, runner, traced_network

SQUARE = (128, 128)  # which does not tell height from width; and a side of 16, 8 or 4 is also a channel count


def with_block(block, size, batch=1):
    """A network whose map of stride 8 goes through `block(net, x, batch, height, width)`."""
    net = Net(size, batch, strides=(8, 16))
    return net.model([block(net, net.levels[0], batch, size[1] // 8, size[0] // 8)])


def attention(net, x, batch, height, width, areas=1):
    tokens = x.reshape(batch, FEATURES, height * width).transpose(0, 2, 1)
    heads = tokens.reshape(batch * areas, height * width // areas, 2, 4).transpose(0, 2, 1, 3)
    mixed = (heads @ heads.transpose(0, 1, 3, 2)).apply("Softmax", axis=-1) @ heads
    return net.branch(mixed.transpose(0, 2, 1, 3).reshape(batch, height, width, FEATURES).transpose(0, 3, 1, 2), 5)


def channel_shuffle(net, x, batch, height, width):
    halves = x.reshape(batch * FEATURES // 2, 2, height * width).transpose(1, 0, 2)
    return net.conv(halves.reshape(2, -1, FEATURES // 2, height, width).take(1), FEATURES // 2, 5, 3)


def resize_by_sizes(net, x, batch, height, width):
    pooled = x.apply("GlobalAveragePool")
    enlarged = (each.apply("Resize", None, None, [batch, FEATURES, height, width]) for each in (net.levels[1], pooled))
    return net.g.concat([x, *enlarged], 1)


def pixels_to_channels(net, x, batch, height, width):
    blocks = x.reshape(batch, FEATURES, height // 2, 2, width // 2, 2).transpose(0, 1, 3, 5, 2, 4)
    every_other = x.apply("Slice", [1, 0], [height, width], [2, 3], [2, 2])
    return net.g.concat([blocks.reshape(batch, 4 * FEATURES, height // 2, width // 2), every_other, net.levels[1]], 1)


def repeated_cells(net, x, batch, height, width):
    small = net.levels[1].reshape(batch, FEATURES, height // 2, 1, width // 2, 1).apply("Tile", [1, 1, 1, 2, 1, 2])
    return net.branch(small.reshape(batch, FEATURES, height, width), 5)


def padded_and_cropped(net, x, batch, height, width):
    pooled = x.pad([0, 0, 1, 1], [0, 0, 2, 2]).apply("MaxPool", kernel_shape=[3, 3])
    return pooled.apply("Slice", [0, 0], [height, width], [2, 3]) + x


def levels_joined_and_split(net, x, batch, height, width):
    flat = [each.transpose(0, 2, 3, 1).apply("Flatten") for each in net.levels]
    rows = net.g.concat(flat, 1).reshape(batch, -1, 4)
    _, coarse = net.g.op_outputs("Split", 2, rows, [2 * height * width, height * width // 2], axis=1)
    return coarse.reshape(batch, height // 2, width // 2, FEATURES)


def best_pairs(net, x, batch, height, width):
    rows = x.reshape(batch, FEATURES, -1).transpose(0, 2, 1)
    scores, pairs = rows.apply("Flatten").top(5)
    return rows.take_along((pairs // FEATURES).unsqueeze(2).apply("Tile", [1, 1, 4]), 1) * scores.unsqueeze(2)


def simam(net, x, batch, height, width):
    squares = (x - x.apply("GlobalAveragePool")) ** 2
    variance = squares.apply("ReduceSum", [2, 3]) / float(height * width - 1)
    return x * (squares / ((variance + 1e-4) * 4.0) + 0.5).apply("Sigmoid")


def unbiased_variance(net, x, batch, height, width):
    return x * ((x * x).apply("GlobalAveragePool") * float(height * width) / float(height * width - 1)) * 100.0


def mean_of_products(net, x, batch, height, width):
    rows = x.reshape(batch, FEATURES, height * width)
    return (rows.transpose(0, 2, 1) @ rows * (1 / (height * width))) @ rows.transpose(0, 2, 1)


def sums_that_do_not_grow(net, x, batch, height, width):
    rows = x.reshape(batch, FEATURES, height * width)
    weights = rows.apply("Sigmoid")
    return (rows * rows.apply("Softmax", axis=2)).sum(2) + (rows * weights).sum(2) / (weights.sum(2) + 1e-6)


def pooled_to_another_map(net, x, batch, height, width):
    coarse = net.conv(net.levels[1], FEATURES, FEATURES, 3, stride=2)
    return net.g.concat([x.apply("AveragePool", kernel_shape=[4, 4], strides=[4, 4]), coarse], 1)


BLOCKS = (
    *(simam, unbiased_variance, mean_of_products, sums_that_do_not_grow, pooled_to_another_map),
    *(attention, partial(attention, areas=4), channel_shuffle, resize_by_sizes, pixels_to_channels, repeated_cells),
    *(padded_and_cropped, levels_joined_and_split, best_pairs),
)
NETWORKS = {
    "pose": partial(builders.yolov8, task="pose", classes=16),
    "segment": partial(builders.yolov8, task="segment", opset=11),
    "yolov5": builders.yolov5,
    "yolox": partial(builders.yolox, decoded=True),
    "fractions": partial(builders.pair, fractions=True, order="yx"),
    "fractions of centres": partial(builders.pair, fractions=True, coding="centre"),
    **{getattr(block, "__name__", "areas"): partial(with_block, block) for block in BLOCKS},
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_freed_network_equals_other_exports(name):
    build = NETWORKS[name]
    free = traced_network(simplified(build(size=SQUARE)), size="free", batch="free").proto
    onnx.checker.check_model(onnx.shape_inference.infer_shapes(free), full_check=True)
    for size, batch in [((192, 64), 1), ((96, 160), 3)]:
        assert_same_outputs(free, build(size=size, batch=batch), size, batch)


@pytest.mark.parametrize("seed", range(4))
def test_any_export_becomes_any_other(seed):
    random = np.random.default_rng(seed)
    build = NETWORKS[["pose", "yolov5", "areas", "channel_shuffle"][seed]]
    old, new = (tuple(32 * int(side) for side in random.integers(2, 7, 2)) for _ in range(2))
    old_batch, new_batch = random.permutation([1, 2, 3])[:2].tolist()
    fixed = traced_network(simplified(build(size=old, batch=old_batch)), size=new, batch=new_batch)
    fixed = resize_network(fixed, batch=new_batch).proto
    assert "Shape" not in operators(fixed)
    assert_same_outputs(fixed, build(size=new, batch=new_batch), new, new_batch)


def test_shapes_that_were_never_simplified():
    free = traced_network(builders.yolov5(size=SQUARE), size="free").proto
    assert_same_outputs(free, builders.yolov5(size=(64, 192)), (64, 192))


def test_float16_grids():
    free = traced_network(builders.in_float16(simplified(builders.yolov5(size=SQUARE))), size="free").proto
    images = np.random.default_rng(0).random((1, 3, 64, 192)).astype(np.float16)
    expected = runner(builders.in_float16(builders.yolov5(size=(192, 64))))(images=images)["output0"]
    found = runner(free)(images=images)["output0"]
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, 0.01, 0.01)


def test_priors_of_a_size_that_the_stride_does_not_divide():
    free = traced_network(builders.ultraface(size=(320, 272)), size="free").proto
    assert_same_outputs(free, builders.ultraface(size=(384, 512)), (384, 512))


def test_the_batch_of_a_network_whose_size_is_free():
    free = traced_network(builders.yolov8(size=None), batch="free").proto
    assert_same_outputs(free, builders.yolov8(size=None, batch=2), (96, 64), 2)


def test_another_input_gets_the_batch_too():
    net = Net()
    net.inputs.append(helper.make_tensor_value_info("gain", FLOAT, [1, 1]))
    model = net.model([net.levels[0].reshape(1, -1) * net.g.tensor("gain")])
    outputs = runner(traced_network(model, batch="free").proto)(
        images=np.ones((2, 3, 64, 96), np.float32), gain=np.float32([[1], [3]])
    )["output0"]
    np.testing.assert_allclose(outputs[1], 3 * outputs[0], 1e-6)


def position_embedding(net, x, batch, height, width):
    return x + net.random.random((1, FEATURES, height, width), np.float32)


def coordinates_as_features(net, x, batch, height, width):
    return net.conv(net.g.concat([x, net.cells(x).unsqueeze(0) / float(width)], 1), FEATURES + 2, 5)


def clipped_boxes(net, x, batch, height, width):
    return ((x.slice(0, 2, 1) + net.cells(x)) * 8.0).apply("Min", 8.0 * width)


def weights_for_each_cell(net, x, batch, height, width):
    return x.apply("Flatten") @ np.ones((FEATURES * height * width, 5), np.float32)


def whole_map_pooled(net, x, batch, height, width):
    return x * x.apply("AveragePool", kernel_shape=[height, width])


def pyramid_pooling(net, x, batch, height, width, cells):
    window = [height // cells, width // cells]
    pooled = net.conv(x.apply("AveragePool", kernel_shape=window, strides=window), FEATURES, FEATURES)
    return x + (pooled * pooled.apply("Sigmoid")).apply("Resize", None, None, [batch, FEATURES, height, width])


def count_folded_into_a_scale(net, x, batch, height, width):
    return x * (x.apply("ReduceSum", [2, 3]) * (4 / (height * width - 1)))


def windows(net, x, batch, height, width):
    return x.reshape(batch, FEATURES, height // 8, 8, width // 8, 8).apply("Softmax", axis=3)


def resized_input(net, x, batch, height, width):
    return net.conv(net.image.apply("Resize", None, None, [batch, 3, 64, 64]), 3, 5)


def middle_crop(net, x, batch, height, width):
    return x.slice(height // 2, END, 2)


def columns_from_indices(net, x, batch, height, width):
    return x.slice(0, 1, 1).apply("Flatten").top(5)[1].apply("Mod", width).cast(FLOAT)


def anchors_by_index(net, x, batch, height, width):
    anchors = net.g.constant(net.random.random((1, height * width), np.float32))
    return anchors.take_along(x.slice(0, 1, 1).apply("Flatten").top(5)[1], 1)


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (position_embedding, "position embeddings"),
        (coordinates_as_features, "the grid feeds further layers"),
        (clipped_boxes, "clipped"),
        (weights_for_each_cell, "weights for each cell"),
        (whole_map_pooled, "as large as a whole map"),
        (partial(pyramid_pooling, cells=4), "set number of cells"),
        (partial(pyramid_pooling, cells=8), "set number of cells"),
        (count_folded_into_a_scale, "scales the sum"),
        (windows, "windows"),
        (resized_input, "resizes its input"),
        (middle_crop, "cuts its maps"),
        (columns_from_indices, "positions from indices"),
        (anchors_by_index, "picks from a table"),
    ],
)
def test_what_holds_for_one_size_is_refused_but_takes_a_batch(block, reason):
    traced = traced_network(simplified(with_block(block, SQUARE)))
    with pytest.raises(nms_onnx.InputError, match=f"works only at 128x128: .*{reason}"):
        resize_network(traced, size=(256, 192))
    if block is not anchors_by_index:
        assert resize_network(traced, batch="free").input.batch is None


def test_a_freed_network_must_give_the_files_own_outputs(monkeypatch):
    right = proof.declare_input

    def spoil(editor, network):
        right(editor, network)
        spoil_first_layer(editor)

    monkeypatch.setattr(proof, "declare_input", spoil)
    with pytest.raises(nms_onnx.InputError, match="failed the check"):
        resize_network(traced_network(simplified(builders.yolov8())), size="free")


def test_a_network_that_mixes_images_keeps_its_batch():
    model = with_block(lambda net, x, *_: x - x.apply("ReduceMean"), SQUARE)
    with pytest.raises(nms_onnx.InputError, match="depend on the other images"):
        traced_network(model, batch="free")


@pytest.mark.parametrize("exported", [SQUARE, None])
def test_a_size_is_rounded_up_to_the_stride(exported):
    build = partial(with_block, lambda net, x, *_: x + net.levels[1].apply("Resize", None, np.float32([1, 1, 2, 2])))
    model = build(SQUARE)
    for dim in [] if exported else model.graph.input[0].type.tensor_type.shape.dim[2:]:
        dim.dim_param = "side"
    traced = traced_network(model, size=(200, 100))
    assert traced.input.size == (208, 112)
    assert "rounded the size up from 200x100 to 208x112: each side must be a multiple of 16" in traced.notes


def test_a_size_and_batch_past_the_limit_are_refused_before_they_run():
    with pytest.raises(nms_onnx.InputError, match="past the limit"):
        traced_network(builders.yolov8(), size=(8192, 8192), batch=64)


def test_a_size_that_is_declared_free_is_freed():
    model = simplified(builders.yolov5(size=(320, 320)))
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dim.dim_param = name
    assert_same_outputs(traced_network(model).proto, builders.yolov5(), (96, 64))


def test_a_declared_size_of_one_cell_is_freed():
    network = traced_network(builders.yolov8_raw(size=(32, 32), batch=10)).input
    assert (network.batch, network.free_size, network.size) == (None, True, (640, 640))


@pytest.mark.usefixtures("always_push")
@pytest.mark.parametrize("options", [{"size": "free", "batch": "free"}, {"size": "160x64", "batch": 2}], ids=str)
def test_a_resized_model_is_pushed_down_and_verifies(options):
    model = simplified(builders.yolov8())
    result = nms_onnx.append(model, **options)
    assert_proven(result)
    assert result.inputs["images"] in ("float32 [batch,3,height,width]", "float32 [2,3,64,160]")
    assert nms_onnx.verify(model, result.model).detections


def test_the_fixed_yolov8n_equals_the_dynamic_one(zoo):
    free = traced_network(zoo / "models/yolov8n_fp32_640.onnx", size="free", batch="free")
    dynamic = onnx.load(zoo / "models/yolov8n_fp32_dynamic.onnx")
    assert stride_of(free) == 32
    for size, batch in [((672, 384), 1), ((160, 288), 2), ((224, 96), 3)]:
        assert_same_outputs(free.proto, dynamic, size, batch)
