"""Verification must fail on graphs that are wrong."""

from copy import deepcopy
from functools import cache

import numpy as np
import pytest
from onnx import helper, numpy_helper

import nms_onnx
from nms_onnx import InputError, VerificationError
from nms_onnx.emit import tiled
from nms_onnx.emit.pushdown.cells import MapCells
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.pipeline import emission
from nms_onnx.verification import checking
from tests import builders
from tests.support import cli, saved

pytestmark = pytest.mark.usefixtures("always_push")


def node(model, name):
    return next(each for each in model.graph.node if each.name == name)


def constant(model, value):
    name = f"sabotage{len(model.graph.initializer)}"
    model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def spoil(model, tensor, op_type, value):
    """Apply an operator to `tensor`, for everything that reads it."""
    topology.producers(model.graph.node)[tensor].output[0] = f"{tensor} unspoilt"
    model.graph.node.append(helper.make_node(op_type, [f"{tensor} unspoilt", constant(model, value)], [tensor]))
    topology.sort_nodes(model.graph)


def change_constant(name, value):
    def change(model, taps):
        tensor = next(each for each in model.graph.initializer if each.name == getattr(taps, name))
        tensor.CopyFrom(numpy_helper.from_array(np.float32([value]), tensor.name))

    return change


def rewire(name, index, value):
    def change(model, _):
        node(model, name).input[index] = constant(model, value)

    return change


def ignore_classes(model, _):
    scatter = node(model, "nms/suppress/ScatterElements")
    node(model, "nms/suppress/NonMaxSuppression").input[1] = scatter.input[2]


def drop_last_image(model, taps):
    """Scores count only in images 0 and 1."""
    gate = node(model, "nms/gate/ScatterElements").input[0]
    topology.producers(model.graph.node)[gate].output[0] = "all images"
    model.graph.node.extend(
        [
            helper.make_node("Slice", ["all images", *(constant(model, [i]) for i in (0, 2, 0))], ["first two"]),
            helper.make_node("Slice", ["all images", *(constant(model, [i]) for i in (2, 99, 0))], ["rest"]),
            helper.make_node("Sub", ["rest", "rest"], ["none"]),
            helper.make_node("Concat", ["first two", "none"], [gate], axis=0),
        ]
    )
    topology.sort_nodes(model.graph)


SABOTAGE = {
    "a wrong stored confidence": (change_constant("conf", 0.3), "constant .* holds"),
    "a wrong stored IoU": (change_constant("iou", 0.5), "constant .* holds"),
    "a filter with its own threshold": (rewire("nms/filter/Less", 0, np.float32([0.3])), "is not a candidate"),
    "an operator with its own IoU": (rewire("nms/suppress/NonMaxSuppression", 3, np.float32([0.45])), "should be"),
    "a cap of 20 for each class": (rewire("nms/suppress/NonMaxSuppression", 2, np.int64([20])), "should be"),
    "high scores clipped": (lambda m, _: spoil(m, "nms/suppress/ScatterElements", "Min", np.float32(0.6)), "should be"),
    "classes ignored": (ignore_classes, "should be"),
    "a shifted candidate": (lambda m, taps: spoil(m, taps.candidates["boxes"], "Add", np.float32(0.1)), "the box of"),
    "a shifted output": (lambda m, _: spoil(m, "det_boxes", "Mul", np.float32(1.000001)), r"det_boxes\["),
    "scaled scores": (lambda m, taps: spoil(m, taps.candidates["scores"], "Mul", np.float32(0.99)), "the score of"),
    "shifted keypoints": (lambda m, taps: spoil(m, taps.candidates["extras"], "Add", np.float32(0.1)), "keypoint"),
    "classes off by one": (lambda m, _: spoil(m, "det_classes", "Add", np.int32(1)), r"det_classes\["),
    "a dropped image": (drop_last_image, "in image 2: .* is not a candidate"),
}


@cache
def sound(class_bias):
    network = builders.yolov8(task="pose", batch=None, class_bias=class_bias)
    result = nms_onnx.append(network, verify=False)
    assert nms_onnx.verify(network, result.model).suppressed
    return network, result


@pytest.mark.parametrize("class_bias", [-2.5, -9], ids=["detects on noise", "silent on noise"])
@pytest.mark.parametrize("name", SABOTAGE)
def test_sabotage_is_caught(name, class_bias):
    (network, result), (sabotage, message) = sound(class_bias), SABOTAGE[name]
    model = deepcopy(result.model)
    sabotage(model, result.record.taps)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.verify(network, model)


def scaled(tensor, factor):
    return lambda model: spoil(model, tensor, "Mul", np.float32(factor))


def with_constant(old, new):
    def change(model):
        (tensor,) = (each for each in model.graph.initializer if np.array_equal(numpy_helper.to_array(each), old))
        tensor.CopyFrom(numpy_helper.from_array(np.float32(new), tensor.name))

    return change


def claiming(key, old, new):
    """The metadata says that the graph does something else."""

    def change(model):
        (entry,) = (each for each in model.metadata_props if each.key == "nms_onnx")
        entry.value = entry.value.replace(f'"{key}":"{old}"', f'"{key}":"{new}"')

    return change


@pytest.mark.parametrize(
    ("options", "sabotage", "message"),
    [
        ({"method": "soft", "sigma": 0.4}, with_constant(-2.5, -2.45), "should be"),
        ({"method": "soft"}, claiming("method", "soft", "matrix"), "should be"),
        ({"method": "matrix"}, scaled("det_scores", 1.002), "det_scores"),
        ({"method": "blend"}, scaled("det_keypoints", 1.001), "det_keypoints"),
        ({"method": "blend"}, claiming("method", "blend", "greedy"), "det_boxes"),
        ({"overlap": "diou"}, claiming("overlap", "diou", "iou"), "should be"),
        ({"method": "none"}, claiming("method", "none", "soft"), "should be"),
        (
            {"target": "gpu", "candidates": 200},
            lambda m: rewire("nms/suppress/Less", 0, np.float32([0.2]))(m, None),
            "should be",
        ),
    ],
)
def test_each_method_is_held_to_its_own_rule(options, sabotage, message):
    network = builders.yolov8(task="pose")
    model = nms_onnx.append(network, verify=False, **options).model
    sabotage(model)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.verify(network, model)


@pytest.mark.parametrize(
    ("task", "options", "tensor", "op_type", "value", "message"),
    [
        ("segment", {}, "mask_prototypes", "Add", np.float32(0.1), "mask_prototypes"),
        ("segment", {}, "det_mask_coefs", "Mul", np.float32(1.001), "det_mask_coefs"),
        ("obb", {}, "det_boxes", "Mul", np.float32([1, 1, 1, 1, -1]), "det_boxes"),
        ("detect", {"input": "image"}, "images", "Mul", np.float32(0.9), "grey levels"),
        ("detect", {"input": "image"}, "det_boxes", "Mul", np.float32(1.001), "det_boxes"),
        ("detect", {"layout": "packed"}, "detections", "Mul", np.float32([1, 1, 1, 1, 1, 0]), "detections"),
        ("detect", {"layout": "flat"}, "detections", "Add", np.float32([1, 0, 0, 0, 0, 0, 0]), "detections"),
        ("detect", {"target": "gpu"}, "inexact", "Add", np.int32(1), "proves nothing"),
    ],
)
def test_each_task_and_stage_is_covered(task, options, tensor, op_type, value, message):
    network = builders.yolov8(task=task)
    model = nms_onnx.append(network, **options).model
    spoil(model, tensor, op_type, value)
    with pytest.raises(VerificationError, match=message):
        nms_onnx.verify(network, model)


@pytest.mark.parametrize(
    ("task", "role", "shift", "message"),
    [("obb", "boxes", [0, 0, 0, 0, 0.01], "the angle of"), ("pose", "extras", [0, 0, 0.01], "visibility of")],
)
def test_values_that_are_no_coordinates_are_compared_too(task, role, shift, message):
    network = builders.yolov8(task=task)
    result = nms_onnx.append(network, verify=False)
    spoil(result.model, result.record.taps.candidates[role], "Add", np.float32(shift))
    with pytest.raises(VerificationError, match=message):
        nms_onnx.verify(network, result.model)


def test_a_difference_that_only_the_untouched_file_shows(monkeypatch):
    """As when a runtime fuses nodes wrongly, which it cannot do in the copy whose inner tensors are outputs."""
    network, result = sound(-2.5)
    model = deepcopy(result.model)
    spoil(model, "det_boxes", "Add", np.float32(1))
    right = checking.with_taps
    monkeypatch.setattr(checking, "with_taps", lambda _, *taps: right(result.model, *taps))
    with pytest.raises(VerificationError, match="untouched file"):
        nms_onnx.verify(network, model)


def test_a_network_that_never_detects_proves_nothing():
    network = edited(builders.yolov8(), "output0", lambda rows: rows * np.float32([[1]] * 4 + [[0]] * 3))
    with pytest.raises(VerificationError, match="proves nothing"):
        nms_onnx.append(network, head=nms_onnx.inspect(builders.yolov8()).head)


def test_the_merging_of_tiles_is_covered():
    network = builders.yolov8()
    model = nms_onnx.append(network, input="image", tile=48, pushdown=False, verify=False).model
    with pytest.raises(VerificationError, match=r"tiles: det_boxes\["):
        nms_onnx.verify(network, edited(model, "det_boxes", lambda boxes: boxes + 1.0))


def test_masks_are_compared_where_nothing_passes_the_threshold():
    network = builders.yolov8(task="segment", class_bias=-9)
    model = nms_onnx.append(network, masks=8, pushdown=False, verify=False).model
    with pytest.raises(VerificationError, match="from the reference's mask"):
        nms_onnx.verify(network, edited(model, "det_masks", lambda masks: masks.transpose(0, 1, 3, 2)))


def edited(model, name, change):
    editor = Editor(model)
    editor.replace(name, change(editor.detach(name)))
    return editor.finish()


@pytest.mark.parametrize(
    ("tile", "change", "message"),
    [
        (None, lambda masks: masks.apply("Max", np.uint8(1)), "is not zero after"),
        (None, lambda masks: masks.slice(0, 4, 2), "is missing, or is not uint8"),
        (48, lambda masks: masks.transpose(0, 1, 3, 2), "is not the mask that its tile gave"),
    ],
)
def test_finished_masks_are_covered(tile, change, message):
    network = builders.yolov8(task="segment")
    model = nms_onnx.append(network, input="image", masks=8, tile=tile, pushdown=False, verify=False).model
    with pytest.raises(VerificationError, match=message):
        nms_onnx.verify(network, edited(model, "det_masks", change))


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda windows: windows.slice(0, -1, 0), "the loop runs"), (lambda windows: windows + 2, "does not look at")],
)
def test_the_tiles_windows_are_covered(change, message, monkeypatch):
    right = tiled.emit_windows
    monkeypatch.setattr(tiled, "emit_windows", lambda *given: change(right(*given)))
    with pytest.raises(VerificationError, match=message):
        nms_onnx.append(builders.yolov8(), input="image", tile=48, pushdown=False, trim_padding=False)


def test_a_file_whose_thresholds_were_renamed_is_said_to_be_changed():
    network, result = sound(-2.5)
    model = deepcopy(result.model)
    topology.rename(model.graph, {result.record.taps.iou: "merged with another constant"})
    with pytest.raises(VerificationError, match="Another tool, such as onnxslim"):
        nms_onnx.verify(network, model)


def test_other_weights_are_a_difference_and_another_shape_is_bad_input(tmp_path, capsys):
    appended = nms_onnx.append(builders.yolov8(), tmp_path / "out.onnx").path
    assert cli(capsys, "verify", saved(builders.yolov8(seed=1), tmp_path / "a.onnx"), appended).status == 1
    with pytest.raises(InputError, match="was not made from"):
        nms_onnx.verify(builders.yolov8(classes=4), appended)
    with pytest.raises(InputError, match="was not written by nms-onnx"):
        nms_onnx.verify(appended, tmp_path / "a.onnx")


def test_a_faulty_pushdown_falls_back_to_the_plain_graph(monkeypatch):
    right = MapCells.neighbours
    monkeypatch.setattr(MapCells, "neighbours", lambda cells, offsets: right(cells, -offsets))
    result = nms_onnx.append(builders.yolov8())
    assert not result.pushdown.applied
    assert result.pushdown.fell_back
    assert result.verification.suppressed


def test_nothing_is_written_when_verification_fails(tmp_path, capsys, monkeypatch):
    def faulty(*arguments):
        model, record = right(*arguments)
        spoil(model, "det_boxes", "Add", np.float32(1))
        return model, record

    right = emission.append_nms
    monkeypatch.setattr(emission, "append_nms", faulty)
    (tmp_path / "model_nms.onnx").write_text("earlier")
    outcome = cli(capsys, "append", saved(builders.yolov8(), tmp_path / "model.onnx"), "--force")
    assert (outcome.status, outcome.out) == (1, "")
    assert "verification failed" in outcome.err
    assert (tmp_path / "model_nms.onnx").read_text() == "earlier"
