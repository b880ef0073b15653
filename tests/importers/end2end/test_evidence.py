"""What a finished model does not state, its way of taking photos and its order of x and y, is never guessed."""

import numpy as np
import onnx
import pytest

import nms_onnx
from nms_onnx import InputError
from nms_onnx.cli.demo.run import find_demo_model
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.importers.end2end.boxes import grid_order
from nms_onnx.ir.editor import Editor
from nms_onnx.spec.head import Boxes
from tests import builders
from tests.builders import FEATURES, Net
from tests.importers.end2end import endings
from tests.importers.end2end.comparing import IMAGE, assert_same_rows, detections, stacked
from tests.importers.end2end.endings import CLASSES, Queries
from tests.support import runner


def steps(model, **options):
    return nms_onnx.inspect(model, pushdown=False, **options).head.preprocessing


class MixedLevels(Net):
    """As in RT-DETR, a convolution reads each level joined with the next one, enlarged."""

    def __init__(self, patches=False):
        super().__init__()
        mixed = self.levels[1] + self.levels[2].apply("Resize", None, np.float32([1, 1, 2, 2]))
        if patches:
            mixed = mixed + self.conv(self.image, 3, FEATURES, 16, stride=16, pads=[0] * 4)
        self.levels[1] = self.conv(mixed, FEATURES, FEATURES)


class LikeRtDetr(Queries, MixedLevels):
    pass


@pytest.mark.parametrize(
    ("build", "std"),
    [
        (lambda bias: LikeRtDetr(bias), 255),
        (lambda bias: LikeRtDetr(bias, patches=True), 58.395),  # as RF-DETR and the larger DEIMv2
        (Queries, 58.395),  # as Deformable DETR
    ],
)
def test_a_detrs_layers_show_its_family(build, std):
    net = build([-4] * CLASSES)
    assert steps(net.model([net.logits, net.boxes])).std[0] == std


def with_nms(editor, centres, scores):
    middle, half = centres.slice(0, 2, 2), centres.slice(2, 4, 2) / 2.0
    boxes, scores = editor.g.concat([middle - half, middle + half], 2), scores.transpose(0, 2, 1)
    kept = editor.g.op("NonMaxSuppression", boxes, scores, [50], [0.5], [0.3])
    outputs = [boxes.apply("GatherND", kept.take([0, 2], 1)), scores.apply("GatherND", kept), kept.take(1, 1)]
    editor.set_outputs([editor.g.named(tensor, f"result{number}").name for number, tensor in enumerate(outputs)])
    return editor.finish()


def test_yolo_is_known_by_its_table():
    editor = Editor(builders.yolov5())
    rows = editor.detach("output0")
    for model in (with_nms(editor, rows, rows.slice(5, 8, 2) * rows.slice(4, 5, 2)), endings.by_class()):
        assert str(steps(model)) == "RGB, (pixel - 0) / 255, letterbox, pad 114"


def test_an_unknown_family_needs_flags_or_photos(tmp_path):
    editor = Editor(onnx.load(find_demo_model()))
    editor.metadata.clear()
    centres, scores = (editor.tensor(name) for name in editor.made_by[editor.outputs[0].name].input)
    model = with_nms(editor, centres.transpose(0, 2, 1), scores.transpose(0, 2, 1))
    assert steps(model) is None
    with pytest.raises(InputError, match="does not show which family"):
        steps(model, input="image")
    with pytest.raises(InputError, match="nothing gives its channels and fit"):
        steps(model, input="image", mean=0, std=255)
    assert steps(model, input="image", mean=0, std=255, channels="rgb", fit="letterbox").std == (255,)
    for seed in range(4):
        make_scene(seed).image.save(tmp_path / f"{seed}.png")
    with pytest.raises(InputError, match=r'(?s)photos do not decide.*Try channels="rgb" mean=0 std=255 fit='):
        steps(model, input="image", images=tmp_path)  # such plain shapes are found under any scaling
    nms_onnx.write_head(model, tmp_path / "head.toml")
    assert "[preprocessing]\n" not in (tmp_path / "head.toml").read_text()


@pytest.mark.parametrize("sides", [(52, 26, 13), (13, 26, 52), (13, 26), (19, 10, 5, 3, 2, 1)])
@pytest.mark.parametrize("anchor_axis", [0, 1])
def test_any_order_of_levels_and_anchors_shows_whether_y_comes_first(sides, anchor_axis):
    random = np.random.default_rng(0)
    cells = [(np.indices((side, side)).reshape(2, -1).T + 0.5) / side for side in sides]
    centres = np.vstack([np.stack([level] * 3, anchor_axis).reshape(-1, 2) for level in cells])
    centres += random.normal(0, 0.01, centres.shape)
    half = random.uniform(0, 0.2, centres.shape)
    boxes = np.hstack([centres - half, centres + half])
    form = Boxes("corners")
    assert (grid_order(boxes, form), grid_order(boxes[:, [1, 0, 3, 2]], form)) == ("yx", "xy")
    assert grid_order(random.permutation(boxes), form) is None


@pytest.mark.parametrize("coding", ["centre", "top-left"])
def test_a_position_with_a_size_may_be_the_centre_or_the_corner(coding):
    end = endings.Ending()
    boxes = end.centres
    if coding == "top-left":
        boxes = end.g.concat([end.boxes.slice(0, 2, 2), end.centres.slice(2, 4, 2)], 2)
    model = end.model(rows=endings.joined(*endings.best_pairs(boxes, end.scores, CLASSES, 40)))
    theirs = runner(endings.end_to_end())(images=IMAGE)["rows"][0]
    assert_same_rows(detections(nms_onnx.inspect(model, multi_label=True)), theirs, conf=0.25)


@pytest.mark.parametrize(("order", "fractions"), [("xy", True), ("yx", False)])
def test_an_nms_that_stays_takes_its_order_from_the_grid(order, fractions):
    model = endings.tensorflow(in_loop=True, order=order, fractions=fractions)
    assert nms_onnx.inspect(model, pushdown=False).head.boxes.order == order


def test_a_frame_without_proposals_has_no_detections():
    model = endings.two_stages(least_proposal=0.7)
    blank = np.full_like(IMAGE, 0.45)
    with pytest.raises(Exception, match="Reshape"):
        runner(model)(images=blank)
    result = nms_onnx.inspect(model)
    assert runner(result.model)(images=blank)["num_dets"].item() == 0
    assert_same_rows(detections(result), stacked(runner(model)(images=IMAGE)))
