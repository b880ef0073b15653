"""How photos are prepared is decided from evidence, or refused. The trained demo detector takes RGB / 255."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image

import nms_onnx
from nms_onnx import Detector, InputError
from nms_onnx.cli.demo.run import find_demo_model
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor
from tests import builders

FLOAT16 = onnx.TensorProto.FLOAT16
IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
RANGES = {"unscaled": ((0,), (1,)), "signed": ((127.5,), (127.5,)), "imagenet": IMAGENET}


def with_prologue(model, change):
    editor = Editor(model)
    name, editor.inputs[0].name = editor.inputs[0].name, f"before {editor.inputs[0].name}"
    editor.g.named(change(editor.tensor(editor.inputs[0].name)), name)
    return editor.finish()


def behind_nodes(mean, std):
    gain, shift = (np.float32(values).reshape(1, -1, 1, 1) / 255 for values in (std, mean))
    return with_prologue(onnx.load(find_demo_model()), lambda pixels: pixels * gain + shift)


def in_its_weights(model, gain, shift=0.0):
    """A model whose first convolution computes from x what it did from x * gain + shift."""
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weights, bias = (next(each for each in model.graph.initializer if each.name == name) for name in first.input[1:])
    values = numpy_helper.to_array(weights)
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + shift * values.sum((1, 2, 3)), bias.name))
    weights.CopyFrom(numpy_helper.from_array(values * gain, weights.name))
    return model


def chosen(model, **options):
    return nms_onnx.inspect(model, pushdown=False, **options).preprocessing


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(4):
        make_scene(seed).image.save(folder / f"{seed}.png")
    return folder


@pytest.mark.parametrize("name", RANGES)
def test_scaling_at_the_start_of_the_graph_is_not_repeated(name):
    choice = chosen(behind_nodes(*RANGES[name]))
    assert (choice.preprocessing.mean, choice.preprocessing.std) == RANGES[name]
    assert (choice.sources["std"], choice.sources["fit"]) == ("the file", "the family")


def test_a_scaling_in_float16_is_read_as_well():
    mean, std = (np.float16(values).reshape(1, 3, 1, 1) for values in IMAGENET)
    model = with_prologue(onnx.load(find_demo_model()), lambda x: ((x.cast(FLOAT16) - mean) / std).cast(FLOAT))
    head = {"base": "yolov8", "other_preprocessing": [{"mean": IMAGENET[0], "std": IMAGENET[1]}]}
    choice = chosen(model, head=head)
    assert (choice.preprocessing.mean, choice.preprocessing.std, choice.sources["std"]) == ((0,), (1,), "the file")


def test_such_a_model_finds_the_plain_ones_detections():
    swapped = with_prologue(behind_nodes(*RANGES["unscaled"]), lambda pixels: pixels.take([2, 1, 0], 1))
    results = [nms_onnx.append(model, input="image", verify=False) for model in (swapped, find_demo_model())]
    assert results[0].head.preprocessing.channels == "bgr"
    ours, theirs = (Detector(result)(make_scene(0).image) for result in results)
    assert len(ours) == len(theirs) > 5
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.05)


@pytest.mark.parametrize(("swaps", "channels"), [(False, "rgb"), (True, "bgr")])
def test_the_graph_shows_the_channel_order_where_the_scaling_is_settled(swaps, channels):
    """Of the family's two forms, only the second has the scaling that the graph applies."""
    head = {"base": "yolov8", "preprocessing": {"channels": "bgr", "std": [1]}}
    head["other_preprocessing"] = [{"channels": "rgb", "std": [255]}]
    order = [2, 1, 0] if swaps else [0, 1, 2]
    model = with_prologue(onnx.load(find_demo_model()), lambda pixels: pixels.cast(FLOAT).take(order, 1) / 255.0)
    assert chosen(model, head=head, mean=0, std=1).preprocessing.channels == channels
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    assert chosen(model, head=head).preprocessing.channels == channels


def test_weights_that_contradict_the_family_are_refused_with_the_flags_to_try(scenes):
    model = in_its_weights(onnx.load(find_demo_model()), 1 / 255)
    with pytest.raises(InputError, match=r'(?s)expects far larger values.*Try channels="rgb" mean=0 std=1'):
        chosen(model)
    assert chosen(model, std=1).sources["std"] == "you"
    choice = chosen(model, images=scenes)
    assert (choice.preprocessing.std, choice.sources["std"]) == ((1,), "the photos")


def test_large_weights_do_not_hide_the_contradiction():
    model = in_its_weights(onnx.load(find_demo_model()), 1 / 255)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    for tensor in model.graph.initializer:
        if tensor.name in first.input:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 100, tensor.name))
    with pytest.raises(InputError, match="expects far larger values"):
        chosen(model)


def test_what_the_user_gives_wins(scenes):
    choice = chosen(find_demo_model(), std=1, fit="stretch", images=scenes)
    assert (choice.preprocessing.std, choice.preprocessing.fit) == ((1,), "stretch")


@pytest.mark.parametrize("scaling", [{}, {"mean": 0, "std": 255}])
@pytest.mark.parametrize("channels", ["rgb", "bgr"])
def test_the_users_channel_order_is_kept_where_the_graph_swaps_channels(channels, scaling):
    swaps = with_prologue(onnx.load(find_demo_model()), lambda pixels: pixels.take([2, 1, 0], 1))
    choice = chosen(swaps, channels=channels, **scaling)
    assert (choice.preprocessing.channels, choice.sources["channels"]) == (channels, "you")


@pytest.mark.parametrize(("gain", "second_std", "source"), [(1, 1, "the family"), (1 / 255, 1, "the weights")])
def test_the_weights_choose_among_a_familys_forms(gain, second_std, source):
    head = {"base": "yolov8", "other_preprocessing": [{"std": [second_std]}]}
    choice = chosen(in_its_weights(onnx.load(find_demo_model()), gain), head=head)
    assert (choice.preprocessing.std, choice.sources["std"]) == ((255 * gain,), source)


def test_photos_choose_where_the_weights_cannot(scenes):
    model = in_its_weights(onnx.load(find_demo_model()), 58 / 255, 114 / 255)
    with pytest.raises(InputError, match=r"(?s)clearly weaker detections.*123.675"):
        chosen(model, images=scenes)
    head = {"base": "yolov8", "other_preprocessing": [{"mean": IMAGENET[0], "std": IMAGENET[1]}]}
    choice = chosen(model, head=head, images=scenes)
    assert (choice.preprocessing.std, choice.sources["std"]) == (IMAGENET[1], "the photos")
    assert "no other scaling does clearly better" in chosen(find_demo_model(), images=scenes).evidence[-1]


def test_blank_photos_are_no_evidence(tmp_path):
    for number in range(3):
        Image.new("RGB", (300, 200), "white").save(tmp_path / f"{number}.png")
    assert chosen(find_demo_model(), images=tmp_path).sources["std"] == "the family"


def test_nodes_that_suit_no_usual_scaling_are_refused():
    with pytest.raises(InputError, match=r"input x 3 \+ 0, which suits none"):
        chosen(with_prologue(onnx.load(find_demo_model()), lambda pixels: pixels * 3.0))


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: builders.yolov8(input_type=onnx.TensorProto.UINT8), {"mean": 128}, "is uint8, which cannot hold"),
        (lambda: builders.yolov8(task="obb"), {"fit": "stretch"}, "does not map a rotated box"),
        (builders.pair, {"std": 255}, "only one of its mean and std|nothing says how"),
    ],
)
def test_values_that_cannot_be_right_are_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        chosen(build(), **options)


def test_zoo_files_that_differ_from_their_family(zoo):
    early = zoo / "found" / "yolox_nano_legacy.onnx"
    assert chosen(early).preprocessing is None  # a caller who prepares the tensor needs none
    with pytest.raises(InputError, match=r'Try channels="rgb" mean=\(123.675'):
        chosen(early, input="image")
    legacy = chosen(early, input="image", images=sorted((zoo / "coco/images").iterdir())[:16]).preprocessing
    assert (legacy.channels, legacy.mean, legacy.std) == ("rgb", *IMAGENET)
    assert chosen(zoo / "models" / "yolox_nano_416.onnx").preprocessing.std == (1,)
    to_unit = in_its_weights(onnx.load(zoo / "models" / "yolox_nano_416.onnx"), 255.0)
    with pytest.raises(InputError, match="expects far smaller values"):  # and is not taken for the early YOLOX
        chosen(to_unit, input="image")
    palm = nms_onnx.append(zoo / "found" / "palm_192.onnx", verify=False)
    assert Detector(palm)(zoo / "found" / "hand.jpg").labels == ["palm"]
    divides = with_prologue(onnx.load(zoo / "models" / "yolo11n_fp32_640.onnx"), lambda pixels: pixels / 255.0)
    assert chosen(divides).preprocessing.std == (1,)


@pytest.mark.parametrize(
    ("file", "name"), [("models/picodet_s_320", "picodet"), ("found/yolov5lite_320", "yolov5-raw")]
)
def test_photos_choose_among_decodings(zoo, file, name):
    result = nms_onnx.inspect(zoo / f"{file}.onnx", images=zoo / "coco" / "images", pushdown=False)
    assert result.head.name == name
    assert "your photos suit it better" in result.reasons[-1]


def test_a_few_cars_in_many_frames_do_not_overrule_the_family(zoo):
    """Seen from above they score higher with more contrast, but there are only four of them."""
    choice = chosen(zoo / "models" / "yolov8n_fp32_640.onnx", images=zoo / "videos" / "cars.mp4")
    assert (choice.preprocessing.mean, choice.preprocessing.std) == ((0,), (255,))
