"""Files with NMS inside: replaced where that can be done, and wrapped where not."""

import numpy as np
import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.importers.end2end import preparation
from nms_onnx.importers.end2end.scores import DenseScores
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.runner import PassResult
from tests.importers.end2end import endings
from tests.importers.end2end.comparing import IMAGE, assert_same_rows, detections, stacked
from tests.importers.end2end.endings import SIZE, Ending
from tests.passes.networks import spoil_first_layer
from tests.support import runner


def options_of(result):
    settings = result.record.settings
    return settings.conf, settings.iou, settings.max_det, settings.agnostic, settings.multi_label


@pytest.mark.parametrize("seed", range(5))
def test_class_offsets_are_undone_with_the_files_own_options(seed):
    random = np.random.default_rng(seed)
    conf, iou = random.integers(15, 60, 2) / 100
    count, agnostic, task = int(random.integers(5, 60)), seed == 1, ["detect", "pose", "segment"][seed % 3]
    model = endings.class_offsets(task, float(conf), float(iou), count, agnostic, seed=seed, opset=11 + 2 * seed)
    result = nms_onnx.inspect(model)
    assert options_of(result) == (conf, iou, count, agnostic, False)
    assert_same_rows(detections(result), runner(model)(images=IMAGE)["rows"][0])


def test_rows_that_are_joined_before_they_are_picked():
    model = endings.joined_first()
    result = nms_onnx.inspect(model, conf=0.2)
    assert options_of(result) == (0.2, 0.5, 25, False, False)
    assert_same_rows(detections(result)[detections(result)[:, 4] > 0.3], runner(model)(images=IMAGE)["rows"])


def test_lower_confidence_gives_what_the_bare_file_gives():
    options = {"conf": 0.05, "iou": 0.7, "max_det": 100}
    ours, bare = (nms_onnx.append(model, **options) for model in (endings.class_offsets(), Ending().bare))
    assert_same_rows(detections(ours), detections(bare))
    assert len(detections(ours)) > 25


@pytest.mark.parametrize("image_number", [True, False])
def test_one_list_for_all_classes(image_number):
    model = endings.by_class(image_number=image_number)
    result = nms_onnx.append(model)
    assert options_of(result) == (0.35, 0.4, 300, False, True)
    assert_same_rows(detections(result), runner(model)(images=IMAGE)["rows"][:, [-6, -5, -4, -3, -1, -2]])


def test_indices_and_thresholds_that_are_inputs():
    ours = nms_onnx.append(endings.indices_with_fed_thresholds())
    assert_same_rows(detections(ours), detections(nms_onnx.inspect(Ending().bare, multi_label=True)))


@pytest.mark.parametrize(("cap", "batched"), [(8, False), (100, False), (100, True)])
def test_mmdeploys_ending(cap, batched):
    model = endings.mmdeploy(cap, batched)
    result, theirs = nms_onnx.append(model), runner(model)(images=IMAGE)
    assert f"replaced its own NMS (confidence 0.3, IoU 0.5, at most {cap})" in result.notes[0]
    assert_same_rows(detections(result), np.column_stack([theirs["dets"][0], theirs["labels"][0]]))


def test_paddles_ending_and_its_threshold_for_evaluation():
    model = endings.paddle()
    result = nms_onnx.append(model)
    theirs = runner(model)(images=IMAGE, scale_factor=np.ones((1, 2), np.float32))["rows"]
    assert_same_rows(detections(result), theirs[:, [2, 3, 4, 5, 1, 0]])
    assert "kept its confidence of 0.025" in result.notes[1]
    assert result.notes[1].endswith("try conf=0.25")


@pytest.mark.parametrize(("own", "options"), [(0.025, {"conf": 0.01}), (0.3, {})])
def test_no_threshold_is_suggested_to_one_who_has_chosen(own, options):
    assert "evaluation" not in " ".join(nms_onnx.inspect(endings.paddle(own), pushdown=False, **options).notes)


def test_a_preset_only_says_how_photos_are_prepared():
    result = nms_onnx.inspect(endings.by_class(), head="yolox", mean=0, std=255)
    assert (result.head.boxes.coding, result.head.preprocessing.fit) == ("corners", "top-left")


def test_a_cap_for_each_class_is_named():
    assert "without its cap of 2 for each class" in nms_onnx.inspect(endings.by_class(2)).notes[0]


@pytest.mark.parametrize("in_loop", [False, True])
def test_fractions_with_y_first_and_classes_from_one(in_loop):
    model = endings.tensorflow(in_loop)
    theirs = stacked(runner(model)(images=IMAGE))
    theirs[:, :4] = theirs[:, [1, 0, 3, 2]] * (SIZE * 2)
    result = nms_onnx.append(model)
    assert_same_rows(detections(result), theirs)
    assert ("left its own selection" in result.notes[0]) == in_loop


def test_the_best_logit_is_taken_before_the_sigmoid():
    model = endings.efficientdet()
    result = nms_onnx.inspect(model)
    assert options_of(result) == (0.3, 0.5, 30, True, False)
    assert "replaced its own NMS" in result.notes[0]
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE))[:, [1, 0, 3, 2, 4, 5]])


def test_boxes_that_are_decoded_only_once_picked(photos):
    model = endings.by_level()
    result = nms_onnx.append(model, images=photos, channels="rgb", mean=0, std=255, fit="stretch")
    assert options_of(result) == (0.3, 0.55, 30, False, True)
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE)))
    assert "If" not in {node.op_type for node in topology.all_nodes(result.model)}


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("EfficientNMS_TRT", {"score_threshold": 0.3, "iou_threshold": 0.6, "max_output_boxes": 50}),
        ("EfficientNMS_TRT", {"score_threshold": 0.3, "iou_threshold": 0.6, "max_output_boxes": 50, "box_coding": 1}),
        (
            "EfficientNMS_TRT",  # as YOLOv6, v7 and v9 write it
            {"score_threshold": [0.3], "iou_threshold": 0.6, "max_output_boxes": [50], "box_coding": [1]}
            | {"background_class": [-1], "score_activation": [0]},
        ),
        ("BatchedNMSDynamic_TRT", {"scoreThreshold": 0.3, "iouThreshold": 0.6, "keepTopK": 50, "backgroundLabelId": 0}),
    ],
)
def test_tensorrt_plugins(op_type, attributes):
    bare, model = endings.plugin(op_type, "box_coding" in attributes, **attributes)
    classes = [1, 2, 3] if "backgroundLabelId" in attributes else None
    expected = nms_onnx.inspect(bare, conf=0.3, iou=0.6, max_det=50, multi_label=True, classes=classes)
    result = nms_onnx.append(model)
    assert_same_rows(detections(result), detections(expected))
    assert [entry.domain for entry in result.model.opset_import] == [""]


def test_an_nms_that_keeps_other_boxes_than_ours_stays_inside():
    end = Ending()
    scores = end.scores.transpose(0, 2, 1)
    kept = end.nms(end.boxes + np.float32([0, 0, 30, 30]), scores, 50, 0.5, 0.3)  # it compares enlarged boxes
    boxes = end.boxes.apply("GatherND", kept.take([0, 2], 1))
    model = end.model(boxes=boxes, scores=scores.apply("GatherND", kept), labels=kept.take(1, 1))
    result = nms_onnx.append(model)
    assert "keeps other boxes than plain NMS does" in result.notes[0]
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE)))


def test_a_part_that_we_cut_wrongly_is_our_fault_and_no_lack_of_evidence(monkeypatch):
    monkeypatch.setattr(DenseScores, "feeds", lambda scores, *_: dict.fromkeys(scores.names, np.zeros(1, np.float32)))
    with pytest.raises(nms_onnx.VerificationError, match="fault of nms-onnx"):
        nms_onnx.inspect(endings.by_class())


@pytest.mark.parametrize("rewrite", ["_drop_later_layers", "_fix_thresholds", "_allow_no_proposals"])
def test_the_rewrites_that_open_a_file_are_checked(rewrite, monkeypatch):
    def spoil(loaded):
        editor = Editor(loaded.proto)
        spoil_first_layer(editor)
        return PassResult(editor.finish())

    monkeypatch.setattr(preparation, rewrite, spoil)
    with pytest.raises(nms_onnx.VerificationError, match="the rewritten network's output"):
        nms_onnx.inspect(endings.two_stages())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"op_type": "SomeNMS"}, "SomeNMS node.*Export it without NMS"),
        ({"iou_threshold": 0.5, "max_output_boxes": 9, "background_class": 1}, "neither the first nor the last"),
        ({"iou_threshold": 0.5, "max_output_boxes": 9, "box_coding": [1, 0]}, "box_coding .* as one number"),
    ],
)
def test_a_plugin_that_cannot_be_read_is_named(attributes, message):
    with pytest.raises(InputError, match=message):
        nms_onnx.inspect(endings.plugin(**attributes)[1])


def test_boxes_that_are_scaled_after_a_plugin_are_refused():
    editor = Editor(endings.plugin(iou_threshold=0.5, max_output_boxes=9)[1])
    editor.replace("det_boxes", editor.detach("det_boxes") * 2.0)
    with pytest.raises(InputError, match="goes on computing after"):
        nms_onnx.inspect(editor.finish())


def changed_after_nms(change_scores=lambda scores: scores, numbers=(0, 1, 2, 3)):
    end = Ending()
    scores = end.scores.transpose(0, 2, 1)
    kept = end.nms(end.boxes, scores, 50, 0.5, 0.3)
    boxes, labels = end.boxes.apply("GatherND", kept.take([0, 2], 1)), end.g.constant(np.array(numbers))
    found = change_scores(scores.apply("GatherND", kept))
    return end.model(boxes=boxes, scores=found, labels=labels.take(kept.take(1, 1)))


def test_classes_that_are_renumbered_after_the_nms_come_out_as_the_file_gives_them():
    model = changed_after_nms(numbers=(2, 0, 3, 1))
    result = nms_onnx.append(model)
    assert "left its own selection" in result.notes[0]
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE)))


def test_scores_that_are_changed_after_the_nms_are_refused():
    with pytest.raises(InputError, match="which values are the scores"):
        nms_onnx.inspect(changed_after_nms(lambda scores: scores * scores))


def test_rows_that_stay_have_as_many_classes_as_their_argmax_picks_from():
    """As YOLOv7-face, which multiplies its scores after a first filter."""
    end = Ending()
    table = end.rows.take(0).apply("Sigmoid") * 0.0 + end.g.concat([end.boxes, end.scores], 2).take(0)
    table = table.take((table.take(4, 1) > 0.01).nonzero())
    scores = table.slice(4, 8, 1) * table.slice(4, 5, 1)
    rows = endings.joined(table.slice(0, 4, 1), scores.max(1, keep=False), scores.apply("ArgMax", axis=1, keepdims=0))
    kept = end.nms(rows.slice(0, 4, 1).unsqueeze(0), rows.take(4, 1).reshape(1, 1, -1), 50, 0.5).take(2, 1)
    result = nms_onnx.inspect(end.model(rows=rows.take(kept)))
    assert (result.head.name, result.head.scores.classes) == ("final rows", endings.CLASSES)


def test_two_stages_keep_their_nms_and_take_stricter_options():
    model = endings.two_stages()
    theirs = stacked(runner(model)(images=IMAGE))
    result = nms_onnx.append(model)
    assert_same_rows(detections(result), theirs)
    assert "'masks'" in result.notes[1]
    assert_same_rows(detections(nms_onnx.inspect(model, conf=0.4)), theirs, conf=0.4)
    assert len(detections(nms_onnx.inspect(model, iou=0.1))) < len(theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf": 0.1}, "below 0.2"),
        ({"class_conf": {1: 0.1}}, "below 0.2"),
        ({"iou": 0.6}, "more than 0.5"),
        ({"max_det": 21}, "20 rows"),
        ({"method": "soft"}, "Leave out"),
        ({"target": "npu"}, "constant shapes"),
        ({"multi_label": True}, "Leave out"),
    ],
)
def test_two_stages_refuse_what_they_cannot_honour(options, message):
    with pytest.raises(InputError, match=f"second stage.*{message}"):
        nms_onnx.inspect(endings.two_stages(), **options)
