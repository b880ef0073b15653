"""Each cut of a network must decode to what its whole export gives, and odd columns must not become classes."""

import numpy as np
import pytest
from onnx import helper

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.raw.recognition import UnknownHead, recognise
from nms_onnx.ir import topology
from nms_onnx.ir.builder import END, FLOAT
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.reference.decode import decode
from tests import builders
from tests.importers.raw.support import found, probed
from tests.support import assert_proven, runner

SIZE = (96, 64)
IMAGE = np.random.default_rng(0).random((1, 3, 64, 96), np.float32)


def decoded(model, head=None):
    return decode(found(model, head), runner(model)(images=IMAGE), SIZE)


def with_outputs(model, change):
    """`model`, which has one output, returning `change(output)` instead."""
    editor = Editor(model)
    result = change(editor.tensor("output0"))
    editor.set_outputs([declare_value(editor.g.named(result, "changed").name, FLOAT)])
    return editor.finish()


def raw_yolo(arrange, bins=16, classes=3, extra=0, prototypes=False, metadata=None):
    """`arrange(net, levels)` makes the outputs from each level's box, class and extra maps."""
    net = builders.Net()
    widths = [(4 * bins, 1.0), (classes, -6.0), *([(extra, 0.0)] if extra else [])]
    levels = [[net.branch(x, width, bias=bias) for width, bias in widths] for x in net.levels]
    others = [net.branch(net.levels[0].apply("Resize", None, np.float32([1, 1, 2, 2])), extra)] if prototypes else []
    return net.model([*arrange(net, levels), *others], metadata)


def joined(net, levels):
    return [net.g.concat(maps, 1) for maps in levels]


def apart(net, levels):
    return [x for maps in levels for x in maps]


def rockchip(net, levels):
    outputs = []
    for box, logits, *extra in levels:
        scores = logits.apply("Sigmoid")
        outputs += [box, scores, scores.sum(1).apply("Clip", 0.0, 1.0), *extra]
    return outputs


def channels_last(net, levels):
    return [x.transpose(0, 2, 3, 1) for x in apart(net, levels)]


def columns(net, levels):
    return [net.g.concat([x.reshape(1, x.dim(1), -1) for x in joined(net, levels)], 2)]


def by_hand(model, bins, visibility):
    """Boxes, scores and keypoints from maps that are `apart`, as Ultralytics documents them."""
    maps, rows = [x[0] for x in runner(model)(images=IMAGE).values()], []
    for stride, (box, logits, extra) in zip((8, 16, 32), zip(*[iter(maps)] * 3, strict=True), strict=True):
        for y, x in np.ndindex(box.shape[1:]):
            sides = box[:, y, x]
            if bins > 1:
                weights = np.exp(sides.reshape(4, bins))
                sides = weights @ np.arange(bins) / weights.sum(axis=1)
            cell, points = np.array([x, y]), extra[:, y, x].reshape(-1, 2 + visibility).copy()
            points[:, :2] = (points[:, :2] * 2 + cell if bins > 1 else points[:, :2] + cell + 0.5) * stride
            points[:, 2:] = 1 / (1 + np.exp(-points[:, 2:]))
            corners = np.r_[cell + 0.5 - sides[:2], cell + 0.5 + sides[2:]] * stride
            rows.append(np.r_[corners, 1 / (1 + np.exp(-logits[:, y, x])), points.ravel()])
    return np.array(rows)


@pytest.mark.parametrize("arrange", [joined, apart, channels_last, columns])
@pytest.mark.parametrize(("bins", "head", "extra"), [(16, None, 15), (16, None, 10), (1, "yolo26-raw", 15)])
def test_raw_pose_maps(arrange, bins, head, extra):
    expected = by_hand(raw_yolo(apart, bins, extra=extra), bins, visibility=extra == 15)
    boxes, scores, points = decoded(raw_yolo(arrange, bins, extra=extra), head)
    np.testing.assert_allclose(np.c_[boxes, scores, points.reshape(len(boxes), -1)], expected, atol=1e-3)


@pytest.mark.parametrize("arrange", [joined, apart, rockchip])
@pytest.mark.parametrize(("bins", "head"), [(16, None), (1, "yolo26-raw")])
@pytest.mark.parametrize("masks", [0, 6])
def test_raw_maps_with_and_without_masks(arrange, bins, head, masks):
    expected = by_hand(raw_yolo(apart, bins, extra=6), bins, visibility=False)
    model = raw_yolo(arrange, bins, extra=6, prototypes=True)
    if not masks:
        model = raw_yolo(lambda net, levels: arrange(net, [maps[:2] for maps in levels]), bins, extra=6)
    boxes, scores, coefficients = decoded(model, head)
    np.testing.assert_allclose(np.c_[boxes, scores], expected[:, :7], atol=1e-3)
    assert coefficients.shape == (126, 6) if masks else coefficients is None


def rockchip_pose(net, levels):
    points = []
    for (_, _, raw), stride in zip(levels, net.strides, strict=True):
        values = raw.reshape(1, 5, 3, -1)
        xy = (values.slice(0, 2, 2) * 2.0 + net.cells(raw).reshape(2, -1)) * float(stride)
        points.append(net.g.concat([xy, values.slice(2, 3, 2).apply("Sigmoid")], 2))
    return [*joined(net, [maps[:2] for maps in levels]), net.g.concat(points, 3)]


def test_raw_maps_with_decoded_keypoints():
    expected = by_hand(raw_yolo(apart, extra=15), 16, visibility=True)
    np.testing.assert_allclose(
        decoded(raw_yolo(rockchip_pose, extra=15)).extras.reshape(126, -1), expected[:, 7:], atol=1e-3
    )


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (lambda: raw_yolo(joined, extra=15), None),
        (lambda: raw_yolo(joined, extra=1), "yolov8-raw"),
        (lambda: raw_yolo(rockchip_pose, extra=15), None),
        (lambda: raw_yolo(rockchip, 1, extra=6, prototypes=True), "yolo26-raw"),
        (lambda: builders.yolov5(11, raw=True), "yolov5-face-raw"),
        (lambda: builders.yolov5(raw=True, strides=(16, 32)), "yolov4-tiny-raw"),
    ],
)
def test_the_graph_decodes_as_the_reference_does(always_push, model, head):
    assert_proven(nms_onnx.append(model(), head=head, conf=0.003), pushed=False)


def test_a_sigmoid_inside_a_convolution_is_not_applied_again():
    plain, fused = raw_yolo(apart), raw_yolo(apart)
    made_by = topology.producers(fused.graph.node)
    for output in fused.graph.output[1::2]:
        node = made_by[output.name]
        node = made_by[node.input[0]] if node.op_type == "Identity" else node
        node.op_type, node.domain = "FusedConv", "com.microsoft"
        node.attribute.append(helper.make_attribute("activation", "Sigmoid"))
    fused.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    np.testing.assert_allclose(decoded(fused).scores, decoded(plain).scores, atol=1e-5)


def test_maps_with_no_bins_are_not_read_as_bins():
    with pytest.raises(UnknownHead) as refusal:
        found(raw_yolo(joined, bins=1, classes=80))
    assert [(each.head.name, each.head.scores.classes) for each in refusal.value.fitting] == [("yolo26-raw", 80)]


def test_keypoints_that_can_be_counted_in_two_ways_need_the_metadata_or_a_head_file():
    with pytest.raises(InputError, match="4 points with a visibility, or 6 without"):
        found(raw_yolo(joined, extra=12))
    for shape in ([4, 3], [6, 2]):
        points = found(raw_yolo(joined, extra=12, metadata={"kpt_shape": str(shape)})).keypoints
        assert [points.count, points.values] == shape
    assert found(raw_yolo(joined, extra=12), {"base": "yolov8-raw", "keypoints": {"count": 6}}).keypoints.values == 2


def rockchip_rotated(net, levels):
    angles = net.g.concat([maps[2].reshape(1, 1, -1) for maps in levels], 2).apply("Sigmoid")
    return [*joined(net, [maps[:2] for maps in levels]), angles]


@pytest.mark.parametrize("arrange", [joined, apart, rockchip_rotated])
def test_classes_and_an_angle_are_not_keypoints_and_a_class(arrange):
    model = raw_yolo(apart, classes=15, extra=1)
    upright = decoded(raw_yolo(lambda net, levels: apart(net, [maps[:2] for maps in levels]), classes=15, extra=1))
    logit = runner(model)(images=IMAGE)["output2"][0, 0, 0, 0]
    angle, (x1, y1, x2, y2) = (1 / (1 + np.exp(-logit)) - 0.25) * np.pi, upright.boxes[0]
    centre = 4 + 4j + complex((x1 + x2) / 2 - 4, (y1 + y2) / 2 - 4) * np.exp(1j * angle)  # turned about its cell
    rotated = decoded(raw_yolo(arrange, classes=15, extra=1), "yolov8-raw")
    np.testing.assert_allclose(rotated.boxes[0], [centre.real, centre.imag, x2 - x1, y2 - y1, angle], atol=1e-3)
    np.testing.assert_allclose(rotated.scores, upright.scores)


def test_the_class_map_is_the_one_that_finds_nothing_in_noise():
    head = found(raw_yolo(apart, classes=64))
    assert head.place("classes").output.names[0] == "output1"


@pytest.mark.parametrize("preset", [None, "yolov5-raw", "yolov7-raw"])
def test_one_class_is_scored_by_objectness_alone(preset):
    whole = runner(builders.yolov5(1))(images=IMAGE)["output0"][0]
    np.testing.assert_allclose(decoded(builders.yolov5(1, raw=bool(preset)), preset).scores, whole[:, 4:5], atol=1e-6)


def test_other_families_train_their_one_class():
    for model, head in [(builders.yolox(1), None), (builders.yolov5(1, raw=True), "yolov4-raw")]:
        assert "objectness" in found(model, head).fields
    own = {"base": "yolov5", "outputs": [{"fields": ["box", "objectness", "classes"]}]}
    assert "objectness" in found(builders.yolov5(1), own).fields


@pytest.mark.parametrize("classes", [1, 5])
@pytest.mark.parametrize("first", [True, False])
def test_the_best_score_is_not_a_class(classes, first):
    def with_best(rows):
        box, scores = rows.slice(0, 4, 2), rows.slice(4, 4 + classes, 2)
        return rows.g.concat([box, scores.max(2), scores] if first else [box, scores, scores.max(2)], 2)

    plain = builders.yolov8(classes, transposed=True)
    np.testing.assert_allclose(decoded(with_outputs(plain, with_best)).scores, decoded(plain).scores)


def test_classes_that_hold_the_objectness_are_not_multiplied_again():
    def multiplied(rows):
        return rows.g.concat([rows.slice(0, 5, 2), rows.slice(5, 8, 2) * rows.slice(4, 5, 2)], 2)

    with pytest.raises(InputError, match="multiplied by the objectness already"):
        found(with_outputs(builders.yolov5(), multiplied), "yolov5")


def test_landmarks_before_the_classes():
    def with_landmarks(rows):
        return rows.g.concat([rows.slice(0, 5, 2), rows.take([0, 1] * 4, 2), rows.slice(5, 7, 2)], 2)

    head = found(with_outputs(builders.yolov5(2), with_landmarks))
    assert (head.fields, head.scores.classes, head.keypoints.count) == (
        ("box", "objectness", "keypoints", "classes"),
        2,
        4,
    )


def test_shared_classes_reach_every_anchor():
    model = builders.fastestv2()
    cells = runner(model)(images=IMAGE)["output0"].reshape(-1, 18)
    expected = cells[:, 12:15, None] * cells[:, None, 15:]
    np.testing.assert_allclose(decoded(model, "fastestv2").scores[:72], expected.reshape(72, 3), atol=1e-6)


def test_yolov9_returns_its_auxiliary_branch_first():
    def dual(names):
        model = builders.yolov8(names=names)
        editor = Editor(model)
        editor.set_outputs(
            ["output0", declare_value(editor.g.named(editor.tensor("output0") * np.float32([1]), "main").name, FLOAT)]
        )
        return editor.finish()

    assert found(dual(["a", "b", "c"])).outputs[0].names == ("main",)
    with pytest.raises(UnknownHead, match="yolov9-dual"):
        found(dual(None))


@pytest.mark.parametrize(
    ("model", "head", "names"),
    [
        (builders.blazeface, None, ("face",)),
        (lambda: builders.blazeface(per_cell=[1], strides=(4,)), None, ("face",)),
        (lambda: builders.blazeface(points=7), None, ("palm",)),
        (lambda: builders.blazeface(points=7), "blazeface", ()),
        (lambda: builders.blazeface(points=4, per_cell=[2, 2, 6], strides=(8, 16, 32)), None, ("person",)),
        (builders.retinaface, "retinaface", ("face",)),
        (lambda: builders.retinaface(points=4), "retinaface", ()),
        (builders.ultraface, None, ("face",)),
        (lambda: builders.pair(1, fractions=True, activation="softmax", background=True), None, ()),
    ],
)
def test_a_class_name_needs_the_familys_exact_form(model, head, names):
    assert found(model(), head).class_names == names


def test_ssd_offsets_decode_to_the_decoded_export():
    """At a height of 64, no level would show that cells are spread over the image."""
    size, image = (96, 80), np.random.default_rng(0).random((1, 3, 80, 96), np.float32)
    models = [builders.ultraface(decoded=decoded, size=size) for decoded in (True, False)]
    heads = [found(models[0]), found(models[1], "ultraface-priors")]
    whole, cut = (decode(head, runner(model)(images=image), size) for head, model in zip(heads, models, strict=True))
    np.testing.assert_allclose(cut.boxes, whole.boxes, atol=1e-3)


def test_anchors_are_never_presented_as_known():
    for model in (builders.yolov5(raw=True), builders.retinaface(), builders.fastestv2()):
        with pytest.raises(UnknownHead, match="does not hold its anchors"):
            found(model)
    with pytest.raises(UnknownHead) as refusal:
        found(builders.yolov5(raw=True), anchors="1x2 3x4 5x6 / 7x8 9x10 11x12 / 13x14 15x16 17x18")
    assert [each.head.name for each in refusal.value.fitting] == ["yolov5-raw", "yolov3-raw", "yolov4-raw"]
    assert {each.head.grid.anchors[2][2] for each in refusal.value.fitting} == {(17, 18)}


def test_preprocessing_is_open_until_the_user_states_it():
    traced = probed(builders.yolox())
    assert [steps.channels for steps in recognise(traced).preprocessings] == ["bgr", "rgb"]
    for source in ("yolox", {"base": "yolox"}):
        assert not recognise(traced, source).preprocessing_given
    stated = recognise(traced, {"base": "yolox", "preprocessing": {"std": [255]}})
    assert stated.preprocessing_given
    assert [steps.std for steps in stated.preprocessings] == [(255,)]


def test_final_rows_in_separate_outputs():
    net = builders.Net(batch=2)
    rows = net.rows(net.branch(net.levels[0], 4), 4)
    corners = net.g.concat([rows.slice(0, 2, 2) * 30.0 + shift for shift in (10.0, 60.0)], 2)
    score, kind = (rows.slice(start, start + 1, 2).apply("Sigmoid").reshape(2, -1) for start in (2, 3))
    model = net.model({"boxes": corners, "scores": score, "labels": (kind * 3.0).apply("Floor")})
    outputs = [{"fields": ["box"], "names": ["boxes"]}]
    for field, name in [("objectness", "scores"), ("class_id", "labels")]:
        outputs.append({"fields": [field], "names": [name], "layout": "flat"})
    head = {"outputs": outputs, "boxes": {"coding": "corners", "clip": True}, "scores": {"classes": 3}}
    result = nms_onnx.append(model, head=head)
    assert_proven(result, pushed=False)
    boxes = runner(result.model)(images=IMAGE.repeat(2, axis=0))["det_boxes"]
    assert (boxes.min(), boxes[..., 3].max()) == (0, 64)


@pytest.mark.parametrize("classes", [1, 2, 80])
@pytest.mark.parametrize("family", ["yolov8", "yolov5"])
def test_a_best_score_with_its_class_number(family, classes):
    def best_only(rows):
        scores = rows.slice(4, END, 2) if family == "yolov8" else rows.slice(5, END, 2) * rows.slice(4, 5, 2)
        return rows.g.concat([rows.slice(0, 4, 2), scores.max(2), scores.apply("ArgMax", axis=2).cast(FLOAT)], 2)

    whole = builders.yolov8(classes, transposed=True) if family == "yolov8" else builders.yolov5(max(2, classes))
    expected, ours = decoded(whole), decoded(with_outputs(whole, best_only))
    np.testing.assert_allclose(ours.boxes, expected.boxes)
    np.testing.assert_allclose(
        ours.scores, expected.scores * (expected.scores == expected.scores.max(1, keepdims=True))
    )
