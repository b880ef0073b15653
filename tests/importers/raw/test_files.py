import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.families import read_forms
from nms_onnx.importers.raw.recognition import recognise
from tests import builders
from tests.importers.raw.support import found, probed
from tests.support import assert_proven, cli, saved

OWN = """\
format = 1
name = "Mine"

[[outputs]]
fields = ["box", "objectness", "classes"]

[boxes]
coding = "exponential"

[grid]
strides = [8, 16, 32]
offset = 0
"""


def with_head(tmp_path, text, network=None):
    (tmp_path / "head.toml").write_bytes(text.encode())
    return nms_onnx.append(network or builders.yolox(), head=tmp_path / "head.toml")


@pytest.mark.parametrize(
    "text",
    [
        OWN,
        "\ufeff" + OWN.replace("\n", "\r\n\r\n"),
        OWN.replace("coding", "Coding").replace("exponential", "EXPONENTIAL"),
    ],
)
def test_a_head_file_as_people_save_it(tmp_path, text):
    result = with_head(tmp_path, text)
    assert_proven(result, pushed=False)
    assert (result.head.name, result.head.boxes.coding, result.head.scores.classes) == ("Mine", "exponential", 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[8, 16, 32]", "[8, 16]", r"grid\.strides: strides \[8, 16\] do not give the model's \[126\] boxes"),
        ("[8, 16, 32]", '["8"]', r"grid\.strides\[0\]: Expected int"),
        ("offset", "ofset", "grid: .*unknown field ofset"),
        ("exponential", "polar", r"boxes\.coding: .*'polar'.*corners"),
        ('"exponential"', '"centre"', r"boxes\.coding: .*not coordinates yet"),
        ("[boxes]", "[scores]\nclasses = 5\n[boxes]", r"outputs\.fields: .*has 8 values .*classes \(5\)"),
        ("[boxes]", '[scores]\nactivation = "sigmoid"\n[boxes]', r"scores\.activation: .*probabilities already"),
        ("[boxes]", 'names = ["out"]\n[boxes]', r"outputs\.names: the model has no output 'out', only 'output0'"),
        ('"objectness", ', "", "some are not classes"),
        ('"box", ', "", "must list 'box'"),
        ("format = 1", "format = 2", "format 2.*Upgrade nms-onnx"),
        ("format = 1", "format = ", "not valid TOML.*line 1"),
        ("format = 1", 'base = "yolo"', "base is 'yolo'"),
    ],
)
def test_errors_name_the_key_and_the_mismatch(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        with_head(tmp_path, OWN.replace(old, new))


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InputError, match=r"no head 'yolov99'.*yolov5-raw"):
        nms_onnx.append(builders.yolov8(), head="yolov99")


def test_a_new_family_takes_no_code(tmp_path):
    """Channels-last maps of distances in another field order, with a column to ignore."""
    net = builders.Net()
    network = net.model([net.branch(x, 2 * 8, bias=1.0).transpose(0, 2, 3, 1) for x in net.levels])
    text = """
        outputs = [{ fields = ["classes", "unused", "box"], layout = "map-last", per_level = true }]
        boxes = { coding = "distances", order = "yx" }
        scores = { activation = "softmax", background = "last" }
        grid = { per_cell = [2] }
    """
    result = with_head(tmp_path, text, network)
    assert_proven(result, pushed=False)
    assert (result.head.scores.classes, result.head.grid.strides) == (2, (8, 16, 32))


@pytest.mark.parametrize("preset", builders.FAMILIES)
def test_the_file_that_inspect_writes_gives_the_same_head(tmp_path, capsys, preset):
    model, file = saved(builders.FAMILIES[preset](), tmp_path / "model.onnx"), tmp_path / "head.toml"
    assert cli(capsys, "inspect", model, "--head", preset, "--write-head", file).status == 0
    assert found(model, file) == found(model, preset)


def test_a_starter_for_an_unsettled_model_says_so_and_replaces_nothing(tmp_path):
    assert "guess" in nms_onnx.write_head(builders.retinaface(), tmp_path / "head.toml")
    with pytest.raises(InputError, match="exists"):
        nms_onnx.write_head(builders.yolov8(), tmp_path / "head.toml")
    assert "retinaface" in (tmp_path / "head.toml").read_text()


def odd_anchors(net):
    return [net.conv(x, builders.FEATURES, 3 * 9, bias=-1.0) for x in net.levels[:1]]


def seventeen_bins(net):
    return [y for x in net.levels for y in (net.branch(x, 68), net.branch(x, 5).apply("Sigmoid"))]


def ssd(net):
    return [
        net.branch(x, anchors * width) for x, anchors in zip(net.levels, (4, 6, 4), strict=True) for width in (4, 7)
    ]


@pytest.mark.parametrize(
    ("outputs", "fields", "classes"),
    [
        (odd_anchors, {"box", "objectness", "classes"}, 4),
        (seventeen_bins, {"box", "classes"}, 5),
        (ssd, {"box", "classes"}, 7),
    ],
)
def test_a_starter_for_an_unknown_model_fits_it_and_names_every_output(tmp_path, outputs, fields, classes):
    net = builders.Net()
    network = net.model(outputs(net))
    assert "guess" in nms_onnx.write_head(network, tmp_path / "head.toml")
    head = found(network, tmp_path / "head.toml")
    assert (set(head.fields), head.scores.classes) == (fields, classes)
    assert {name for output in head.outputs for name in output.names} == {each.name for each in network.graph.output}


def test_a_starter_does_not_turn_usual_preprocessing_into_the_users_word(tmp_path):
    nms_onnx.write_head(builders.yolox(), tmp_path / "head.toml")
    finding = recognise(probed(builders.yolox()), tmp_path / "head.toml")
    assert (finding.preprocessing_given, len(finding.preprocessings)) == (False, 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"other_preprocessing": [{"fit": "crop"}]}, "'crop'; expected one of 'letterbox'"),
        ({"decoded_from": {"rounding": "nearest"}}, "'nearest'; expected one of 'up'"),
        ({"alternatives": {"mine": []}}, "from 1 to 512 forms"),
        ({"outputs": [{"fields": ["size", "classes"]}]}, "both 'position' and 'size'"),
        ({"outputs": [{"fields": ["box", "class_id"]}]}, "needs its score"),
    ],
)
def test_mistakes_in_the_rarer_keys(table, message):
    with pytest.raises(InputError, match=message):
        read_forms({"base": "yolox", **table})


def test_a_file_on_a_base_means_what_it_did_before_the_base_gained_forms():
    own = [{"fields": ["box", "classes", "keypoints"], "layout": "map", "per_level": True}]
    forms = read_forms({"format": 1, "base": "yolov8-raw", "outputs": own})
    assert {form.head.outputs[0].layout for form in forms} == {"map"}
    assert forms[0].head.keypoints.coding == "as-box"
    assert read_forms({"format": 1, "base": "yolov8-raw", "boxes": {"coding": "corners", "bins": 1}})


def test_other_anchors_take_away_a_class_name_that_rested_on_them():
    assert read_forms("ultraface-priors")[0].head.class_names == ("face",)
    assert read_forms("ultraface-priors", "9x20 / 20x50 / 40x90 / 80x200")[0].head.class_names == ()


@pytest.mark.parametrize("softmax_inside", [False, True])
def test_a_starter_finds_the_grids_and_anchor_counts_of_an_ssd(tmp_path, softmax_inside):
    strides, counts = (16, 32, 64, 128, 256), (3, 6, 6, 4, 4)
    net = builders.Net(size=(150, 150), strides=strides)

    def rows(bias):
        levels = zip(net.levels, counts, strict=True)
        return net.g.concat([net.rows(net.branch(x, n * len(bias), bias=bias * n), len(bias)) for x, n in levels], 1)

    logits = rows([8.0, 0, 0, 0, 0, 0])
    network = net.model([rows([0.0] * 4), logits.apply("Softmax", axis=2) if softmax_inside else logits])
    assert "3, 6, 6, 4, 4 anchors" in nms_onnx.write_head(network, tmp_path / "head.toml")
    head = found(network, tmp_path / "head.toml")
    assert (head.grid.strides, head.grid.per_cell, head.boxes.coding) == (strides, counts, "exponential")
    assert (head.scores.classes, head.scores.background) == (5, "first")
    assert head.scores.activation == ("none" if softmax_inside else "softmax")
