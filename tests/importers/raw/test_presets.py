import itertools
import random

import numpy as np
import pytest
from onnx import helper, numpy_helper

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.families import preset_forms, preset_names
from nms_onnx.importers.raw.matching import Matcher
from nms_onnx.importers.raw.recognition import UnknownHead, recognise
from nms_onnx.importers.raw.response import measure_response
from nms_onnx.importers.raw.shapes import Mismatch
from nms_onnx.ir import topology
from nms_onnx.runtime.media.synthetic import generate_pictures
from tests import builders
from tests.builders import FAMILIES
from tests.importers.raw.support import found, probed
from tests.reference.test_decode import CASES
from tests.support import assert_proven

pytestmark = pytest.mark.usefixtures("always_push")
SETTLED = [
    *("yolov8", "yolov8-raw", "yolov5", "yolox", "fastestdet", "ultraface", "yunet", "pair", "blazeface", "scrfd"),
    "centerface",
]
V5_ANCHORS = {"yolov5-raw", "yolov7-raw", "yolov3-raw", "yolov4-raw"}
NANODETS = {"nanodet", "nanodet-plus", "picodet"}
# All the presets that a family's model allows, where that is more than its own.
ALLOWED = {
    "yolov5-raw": V5_ANCHORS,
    "yolov4-raw": V5_ANCHORS,
    "nanodet": NANODETS,
    "picodet": NANODETS,
    "ultraface": {"ultraface", "pair"},
}
FORMS = {
    "plain": {},
    "one class at opset 11, free batch": {"classes": 1, "opset": 11, "batch": None},
    "odd size, batch 2": {"classes": 4, "size": (100, 75), "batch": 2},
    "free size": {"size": None, "batch": None},
}


def stripped(model):
    """The model with no metadata, and numbers for names."""
    names = sorted(topology.all_names(model.graph))
    random.Random(0).shuffle(names)
    topology.rename(model.graph, {name: str(number) for number, name in enumerate(names)})
    for node in model.graph.node:
        node.name = ""
    del model.metadata_props[:]
    return model


def test_every_way_of_decoding_has_a_model_and_a_worked_formula():
    assert set(FAMILIES) <= set(CASES)
    formulas = {(preset_forms(name)[0].head.boxes.coding) for name in FAMILIES}
    assert {form.head.boxes.coding for name in preset_names() for form in preset_forms(name)} - formulas == {"top-left"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("preset", FAMILIES)
def test_preset(preset, form):
    options = FORMS[form] | ({"size": (64, 128)} if (preset, form) == ("ultraface", "free size") else {})
    if preset == "centerface":
        options = {key: value for key, value in options.items() if key != "classes"}
    network = FAMILIES[preset](**options)
    network.metadata_props.add(key="imgsz", value="[96, 128]")  # keeps the free-size runs small
    result = nms_onnx.append(network, head=preset, conf=0.1)
    assert_proven(result)
    assert result.pushdown.convolutions
    assert result.head.scores.classes == options.get("classes", result.head.scores.classes)


@pytest.mark.parametrize("preset", FAMILIES)
def test_recognised_only_where_the_file_settles_it(preset):
    traced = probed(stripped(FAMILIES[preset]()))
    if preset in SETTLED:
        assert recognise(traced).head.name == preset
    else:
        with pytest.raises(UnknownHead, match=f'(?s)cannot tell how to decode.*head="{preset}"') as refusal:
            recognise(traced)
        assert {finding.head.name for finding in refusal.value.fitting} == ALLOWED.get(preset, {preset})


@pytest.mark.parametrize("options", [{}, {"classes": 80}], ids=str)
@pytest.mark.parametrize("preset", FAMILIES)
def test_every_other_head_is_refused(preset, options):
    traced = probed(FAMILIES[preset](**({} if preset == "centerface" else options)))
    matcher = Matcher(traced, measure_response(traced))
    for other in set(preset_names()) - ALLOWED.get(preset, {preset}):
        with pytest.raises(Mismatch):
            matcher.first_fit(preset_forms(other))


@pytest.mark.parametrize(
    "preset", ["yolov5-raw", "nanodet", "yunet", "scrfd", "retinaface", "blazeface", "pair", "centerface"]
)
def test_output_order_does_not_matter(preset):
    network = FAMILIES[preset]()
    expected = found(network, preset)
    outputs = list(network.graph.output)
    random.Random(1).shuffle(outputs)
    network.graph.ClearField("output")
    network.graph.output.extend(outputs)
    shuffled = found(network, preset)
    first = 2 if preset == "yunet" else 0  # its lone class and its objectness may trade places
    assert (shuffled.outputs[first:], shuffled.grid) == (expected.outputs[first:], expected.grid)


@pytest.mark.parametrize("strides", [(16,), (16, 32), (4, 8, 16, 32), (8, 16, 32, 64)])
@pytest.mark.parametrize("preset", ["yolox", "nanodet", "yolov8-raw", "scrfd", "yunet"])
def test_levels_are_found(preset, strides):
    assert found(FAMILIES[preset](strides=strides, size=(192, 128)), preset).grid.strides == strides


@pytest.mark.parametrize(
    ("options", "task", "classes"),
    [
        ({"classes": 1}, "detect", 1),
        ({"classes": 1203}, "detect", 1203),
        ({"classes": 4, "transposed": True}, "detect", 4),
        ({"task": "pose", "classes": 1}, "pose", 1),
        ({"task": "pose", "classes": 2, "points": (6, 2)}, "pose", 2),
        ({"task": "pose", "classes": 2, "points": (1, 3)}, "pose", 2),
        ({"task": "segment", "classes": 1}, "segment", 1),
        ({"task": "obb", "classes": 1}, "obb", 1),
        ({"task": "obb", "classes": 15}, "obb", 15),
    ],
)
def test_no_extra_column_is_read_as_a_class(options, task, classes):
    head = found(stripped(builders.yolov8(**options)))
    assert (head.name, head.task.name, head.scores.classes) == ("yolov8", task, classes)
    assert task != "pose" or (head.keypoints.count, head.keypoints.values) == options.get("points", (4, 3))


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("decoded", [False, True])
def test_yolox_is_not_mistaken_for_yolov5(decoded, classes):
    network = builders.yolox(classes, decoded)
    head = nms_onnx.append(network).head
    assert (head.name, head.boxes.coding) == ("yolox", "centre" if decoded else "exponential")
    with pytest.raises(InputError, match=r"(?s)does not fit.*Try head=.yolox"):
        nms_onnx.append(network, head="yolov5")


def test_other_forms():
    assert_proven(nms_onnx.append(builders.yolov8_raw(split=True), head="yolov8-raw"))
    assert nms_onnx.append(builders.scrfd(batch_axis=False), head="scrfd").head.keypoints.count == 5
    assert nms_onnx.append(builders.scrfd(landmarks=False), head="scrfd").head.task.name == "detect"
    assert nms_onnx.append(builders.nanodet(classes=32), head="nanodet").head.outputs[0].names[0] == "output0"


def test_outputs_that_fit_in_two_ways_are_refused():
    with pytest.raises(InputError, match="more than one way"):
        nms_onnx.append(builders.yolov8_raw(classes=64, split=True), head="yolov8-raw")


@pytest.mark.parametrize(
    ("coding", "order", "fractions", "background"),
    list(itertools.product(["corners", "centre", "top-left"], ["xy", "yx"], [False, True], [False, True])),
)
def test_the_form_of_a_pair_is_read_from_the_model(coding, order, fractions, background):
    activation = "softmax" if background else "sigmoid"
    result = nms_onnx.append(stripped(builders.pair(4, coding, order, fractions, activation, background)), conf=0.05)
    assert_proven(result)
    boxes, scores = result.head.boxes, result.head.scores
    assert (boxes.coding, boxes.order, boxes.units == "fractions") == (coding, order, fractions)
    assert (scores.classes, scores.background) == (4, "first" if background else "none")


@pytest.mark.parametrize(("activation", "background"), [("sigmoid", "none"), ("sigmoid", "last"), ("softmax", "first")])
def test_a_pair_of_logits_needs_its_activation_stated(activation, background):
    network = builders.pair(activation=None, background=background != "none")
    with pytest.raises(InputError, match=r"scores\.activation"):
        nms_onnx.append(network, head="pair")
    result = nms_onnx.append(
        network, head={"base": "pair", "scores": {"activation": activation, "background": background}}
    )
    assert_proven(result)
    assert result.head.scores.classes == 3


def test_anchors_can_be_replaced():
    network = builders.yolov5(raw=True, strides=(16, 32))
    with pytest.raises(InputError, match=r"grid\.anchors: it has 3 levels, the model 2"):
        nms_onnx.append(network, head="yolov5-raw")
    head = nms_onnx.append(network, head="yolov5-raw", anchors="10,14 23,27 37,58 / 81x82, 135x169, 344x319").head
    assert (head.grid.strides, head.grid.anchors[1][2]) == ((16, 32), (344, 319))


def test_anchors_may_have_fewer_levels_than_the_presets_strides():
    anchors = "8x8 11x11 / 14x14 19x19"
    net = builders.Net(strides=(8, 16))
    rows = [net.g.concat([net.rows(net.branch(x, 2 * n), n) for x in net.levels], 1) for n in (4, 2, 10)]
    assert found(net.model(rows), "retinaface", anchors).grid.strides == (8, 16)


def test_a_classifier_is_refused():
    net = builders.Net()
    with pytest.raises(InputError, match="classifier"):
        found(net.model([net.levels[0].apply("GlobalAveragePool").reshape(1, -1)]), "yolov8")


def test_shapes_alone_settle_nothing():
    net = builders.Net()
    network = net.model([net.image.reshape(1, -1).slice(0, 7 * 126, 1).reshape(1, 7, 126)])
    with pytest.raises(InputError, match=r"(?s)only their shapes are known.*head=.yolov8"):
        nms_onnx.inspect(network)
    assert nms_onnx.inspect(network, head="yolov8").head.scores.classes == 3


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, h, w: x.transpose(0, 2, 3, 1),
        lambda x, h, w: x.reshape(1, 3, 8, h, w).transpose(0, 1, 3, 4, 2),
        lambda x, h, w: x.reshape(1, 3, 8, h, w).transpose(0, 3, 4, 1, 2),
        lambda x, h, w: x.apply("Sigmoid"),
    ],
    ids=["BHWC", "BAHWF", "BHWAF", "after the sigmoid"],
)
def test_each_cut_of_yolov5_gives_the_same_detections(arrange):
    def detections(arrange):
        net = builders.Net()
        maps = [net.conv(x, builders.FEATURES, 24, gain=2, bias=-0.7) for x in net.levels]
        network = net.model(
            [arrange(x, 64 // stride, 96 // stride) for x, stride in zip(maps, net.strides, strict=True)]
        )
        return nms_onnx.Detector(nms_onnx.append(network, head="yolov5-raw").model)(generate_pictures(1, (96, 64))[0])

    expected = detections(lambda x, h, w: x)
    assert len(expected)
    np.testing.assert_allclose(detections(arrange).boxes, expected.boxes, atol=1e-3)


def test_rows_in_another_order_than_the_heads_are_refused():
    with pytest.raises(InputError, match=r"grid\.anchor_order: .* do not run \(anchor, y, x\)"):
        nms_onnx.append(builders.retinaface(), head={"base": "retinaface", "grid": {"anchor_order": "first"}})


def test_raw_maps_beside_the_decoded_output_are_dropped():
    network = builders.yolov5()
    network.graph.output.extend(
        helper.make_empty_tensor_value_info(node.input[0]) for node in network.graph.node if node.op_type == "Sigmoid"
    )
    result = nms_onnx.append(network)
    assert_proven(result)
    assert (result.head.name, result.head.outputs[0].names) == ("yolov5", ("output0",))


def test_class_names_that_disagree_leave_the_head_unsettled():
    network = builders.yolov8(classes=7, names=["a", "b"])
    with pytest.raises(InputError, match="names 2 classes, but as yolov8 it has 7"):
        nms_onnx.inspect(network)
    assert nms_onnx.inspect(network, head="yolov8").record.names is None


def test_keypoints_in_other_units_than_the_boxes_are_refused():
    network = builders.yolov8(classes=1, task="pose")
    topology.producers(network.graph.node)["output0"].CopyFrom(
        helper.make_node("Mul", [topology.producers(network.graph.node)["output0"].input[0], "scale"], ["output0"])
    )
    network.graph.initializer.append(
        numpy_helper.from_array(np.float32([1 / 96, 1 / 64] * 2 + [1] * 13)[:, None], "scale")
    )
    with pytest.raises(InputError, match="not in the boxes' units"):
        nms_onnx.inspect(network, head="yolov8")


def test_a_head_file_can_say_that_a_topk_only_shortens_the_list():
    net = builders.Net()
    rows = (
        net.rows(net.branch(net.levels[0], 6), 6)
        + net.rows(net.cells(net.levels[0]).unsqueeze(0).take([0, 1, 0, 1, 0, 0], 1), 6)
        * np.float32([8, 8, 8, 8, 0, 0])
        + np.float32([0, 0, 30, 30, 0, 0])
    )
    network = net.model([rows.take(rows.slice(4, 6, 2).max(2, keep=False).top(40)[1].reshape(-1), 1)])
    head = {
        "outputs": [{"fields": ["box", "classes"]}],
        "boxes": {"coding": "corners"},
        "scores": {"activation": "sigmoid"},
    }
    assert_proven(nms_onnx.append(network, head=head), pushed=False)
