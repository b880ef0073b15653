"""`--fixed-camera` must not miss what matters. The answers are the drawn shapes, or those of the whole frame."""

import io
from functools import cache

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

import nms_onnx
from nms_onnx import Detector
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.reference import iou
from nms_onnx.reference.matching import count_matches
from nms_onnx.spec.fixed_camera import VIEW, WINDOW
from nms_onnx.verification.tiles import expose_each_run
from tests import patches
from tests.support import DEMO, runner

SIZE = (640, 384)
WHOLE = [[0, 0, *SIZE]]
STILL = (540, 40, 600, 100)  # a disc that is in every frame


@cache
def written(**options):
    return nms_onnx.append(
        DEMO, input="image", verify=False, **{"fixed_camera": True, "size": 640, "pushdown": not options} | options
    ).model


@cache
def tapped(**options):
    editor = Editor(written(**options))
    expose_each_run(editor, [declare_value(WINDOW, onnx.TensorProto.INT64, [4])])
    return runner(editor.finish())


@cache
def plain():
    return runner(written(fixed_camera=False))


class Camera:
    """Passes the state back as a program in any language would, and notes where the network looked."""

    def __init__(self, **options):
        self.run = tapped(**options)
        self.state = np.zeros(written(**options).graph.output[-1].type.tensor_type.shape.dim[0].dim_value, np.float32)

    def __call__(self, frame, **feeds):
        self.outputs = self.run(image=frame[None], state=self.state, **feeds)
        self.state, self.windows = self.outputs["next_state"], self.outputs[f"each {WINDOW}"].reshape(-1, 4).tolist()
        return self.outputs["det_boxes"][0, self.outputs["det_scores"][0] > 0.5]


def draw(*discs, text=None):
    picture = Image.new("RGB", SIZE, (230, 225, 215))
    for box in (STILL, *discs):
        ImageDraw.Draw(picture).ellipse(box, (210, 60, 50))
    if text:
        ImageDraw.Draw(picture).text((8, 8), text, (0, 0, 0))
    return np.array(picture)


def assert_found(boxes, *discs):
    """Each disc is reported once and whole, and nothing else is."""
    assert len(boxes) == len(discs) + 1, boxes
    for disc in (STILL, *discs):
        assert iou(np.float32(disc), boxes).max() > 0.75, (disc, boxes)


def test_an_object_that_creeps_in_is_followed_without_a_refresh():
    camera, whole_runs = Camera(refresh=1000), 0
    for left in range(-60, 20):
        disc = (left, 200, left + 56, 256)
        boxes = camera(draw(disc))
        whole_runs += camera.windows == WHOLE
        if left >= 0:
            assert_found(boxes, disc)
    assert whole_runs == 1


def test_a_faint_change_adds_up_until_it_is_seen():
    camera, empty, full = Camera(refresh=1000), draw(), draw((100, 200, 160, 260))
    for share in np.linspace(0, 1, 60):  # under 3 levels a frame
        boxes = camera((empty * (1 - share) + full * share).astype(np.uint8))
    assert_found(boxes, (100, 200, 160, 260))


@pytest.mark.parametrize("disc", [(101, 203, 127, 229), (100, 100, 156, 156), (3, 325, 59, 381)])
def test_an_object_appears_at_once_stays_while_it_stops_and_goes_at_once(disc):
    camera = Camera()
    camera(draw())
    first = camera(draw(disc))
    assert_found(first, disc)
    assert len(camera.windows) == 1 and camera.windows != WHOLE
    for _ in range(5):
        assert np.array_equal(camera(draw(disc)), first)
        assert camera.windows == []
    assert_found(camera(draw()))
    assert camera.windows != WHOLE


def test_an_object_larger_than_the_change_is_looked_at_whole():
    camera, disc = Camera(), (100, 140, 210, 250)
    frame = draw(disc)
    camera(frame)
    frame[190:198, 108:116] = (170, 40, 40)
    assert_found(camera(frame), disc)
    ((left, top, right, bottom),) = camera.windows
    assert left < 100 - 16 and top < 140 - 16 and 210 + 16 < right < SIZE[0] and bottom > 250 + 16


def test_a_new_object_that_a_window_cuts_has_the_whole_frame_looked_at():
    """The state is given the disc's own blocks, as if it had come too faintly to be seen."""
    camera, disc, rows = Camera(), (90, 130, 210, 250), 301 * 6
    camera(draw(disc))
    blocks = camera.state[13:-rows].copy()
    camera(draw())
    camera.state[13:-rows] = blocks
    frame = draw(disc)
    frame[186:194, 98:106] = (170, 40, 40)
    assert_found(camera(frame), disc)
    assert len(camera.windows) == 2 and camera.windows[1:] == WHOLE


@pytest.mark.parametrize("left", range(130, 290, 22))
def test_an_object_between_two_changed_areas_is_reported_once(left):
    camera, between = Camera(), (left, 250, left + 70, 320)
    camera(draw(between))
    others = (36, 260, 88, 312), (392, 260, 444, 312)
    assert_found(camera(draw(between, *others)), between, *others)
    assert WHOLE[0] not in camera.windows


def with_noise(frame, step):
    return (frame * 0.8 + np.random.default_rng(step).normal(0, 6, frame.shape)).clip(0, 255).astype(np.uint8)


def with_key_frames(frame, step):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=95 if step % 4 else 70)
    return np.array(Image.open(file))


def with_clock(frame, step):
    return np.minimum(frame, draw(text=f"12:00:{step:02}"))


def with_dusk(frame, step):
    return (frame * (1 - step / 100)).astype(np.uint8)


@pytest.mark.parametrize("disturb", [with_noise, with_key_frames, with_clock, with_dusk])
def test_a_disturbance_hides_nothing_and_costs_little(disturb):
    camera, area = Camera(), 0
    for step in range(16):
        discs = [(200, 200, 260, 260)] * (5 < step < 11)
        boxes = camera(disturb(draw(*discs), step))
        assert_found(boxes[boxes[:, 0] > 64], *discs)  # this small network can take the clock for a shape
        area += sum((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in camera.windows)
    assert area < 16 * np.prod(SIZE) / 3


@pytest.mark.parametrize("change", [lambda x: 255 - x, lambda x: x // 2, lambda x: x[:, :-2], np.rot90])
def test_a_cut_new_light_or_another_shape_gives_the_whole_frames_outputs(change):
    camera, frame = Camera(), draw((200, 200, 260, 260))
    camera(frame)
    camera(changed := change(frame).copy())
    for name, expected in plain()(image=changed[None]).items():
        np.testing.assert_allclose(camera.outputs[name], expected, atol=1e-3)


def test_another_rotation_region_or_threshold_starts_afresh_though_the_picture_is_the_same():
    camera = Camera(rotate="free", region="free", runtime_thresholds=True)
    feeds, frame = {"rotation": np.array([0]), "region": np.float32([0, 0, 0.5, 1])}, np.zeros((64, 64, 3), np.uint8)
    changes = {"rotation": [180], "region": [0.5, 0, 1, 1], "conf_threshold": [0.1], "iou_threshold": [0.1]}
    camera(frame, **feeds)
    for name, value in changes.items():
        camera(frame, **feeds)
        assert not camera.windows
        feeds[name] = np.array(value, np.int64 if name == "rotation" else np.float32)
        camera(frame, **feeds)
        assert camera.windows, name


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1e30, 1, 0])
@pytest.mark.parametrize("part", [np.s_[:], np.s_[10:], np.s_[11:12], np.s_[13:], np.s_[13:-1806], np.s_[-1800:]])
def test_a_state_of_junk_starts_afresh(junk, part):
    camera, disc = Camera(), (200, 200, 260, 260)
    camera(draw(disc))
    camera.state[part] = junk
    assert_found(camera(draw(disc)), disc)
    assert camera.windows == WHOLE and np.isfinite(camera.state).all()


@pytest.mark.parametrize("refresh", [1, 4])
def test_no_result_is_older_than_the_refresh(refresh):
    camera = Camera(refresh=refresh)
    for step in range(9):
        camera(draw((100 + 3 * step, 200, 160 + 3 * step, 260)))
        assert (camera.windows == WHOLE) == (step % refresh == 0)


def test_what_a_full_list_left_out_comes_in_when_there_is_room():
    camera, discs = Camera(max_det=1), [(100, 200, 160, 260), (300, 200, 360, 260)]
    frame = draw(*discs)
    for _ in range(3):
        ((left, top, right, bottom),) = camera(frame).astype(int)
        frame[top - 4 : bottom + 4, left - 4 : right + 4] = frame[0, 0]
    assert not len(camera(frame))


@pytest.mark.parametrize("seed", range(3))
def test_wandering_objects_are_found_as_in_the_whole_frame(seed):
    random, stream = np.random.default_rng(seed), Detector(written().SerializeToString(), threads=1).stream()
    whole, corners = Detector(written(fixed_camera=False).SerializeToString(), threads=1), np.c_[40:500:110, [200] * 5]
    for _ in range(12):
        corners[random.integers(5)] += random.integers(-12, 13, 2)
        frame = draw(*((x, y, x + 50, y + 50) for x, y in corners.tolist()))
        got, expected = stream(frame, conf=0.5), whole(frame, conf=0.5)
        assert count_matches(expected, got) == len(got) == len(expected) == 6


@pytest.mark.parametrize("task", ["detect", "pose", "obb", "segment"])
def test_a_network_of_one_size_skips_whole_frames_and_keeps_every_output(task):
    options = {"input": "image", "trim_padding": False} | ({"masks": 8} if task == "segment" else {})
    fixed, whole = (runner(patches.appended(task, fixed_camera=each, **options)) for each in (True, False))
    state = Detector(patches.appended(task, fixed_camera=True, **options)).session.get_inputs()[-1].shape
    outputs = {"next_state": np.zeros(state, np.float32)}
    for classes in ([0, 1, 2], [0, 1, 2], [0, 2], [0, 2], []):
        image = patches.photo(classes=classes)[None]
        outputs, expected = fixed(image=image, state=outputs["next_state"]), whole(image=image)
        assert outputs["num_dets"] == len(classes)
        for name in outputs.keys() - {"next_state"}:
            np.testing.assert_allclose(outputs[name], expected[name], atol=1e-4)


def test_only_the_tiles_that_changed_are_run_and_the_results_are_those_of_all():
    editor = Editor(written(tile=320, size=320, refresh=5))
    expose_each_run(editor, [declare_value(VIEW, onnx.TensorProto.INT64, [])])
    run, every = runner(editor.finish()), runner(written(tile=320, size=320, fixed_camera=False))
    outputs, views = {"next_state": np.full(editor.outputs[4].type.tensor_type.shape.dim[0].dim_value, np.nan, "f")}, []
    for discs in ([], [], [(4, 4, 44, 44)], [(4, 4, 44, 44), (290, 200, 350, 260)], [(290, 200, 350, 260)], []):
        image = draw(*discs)[None]
        outputs = run(image=image, state=outputs["next_state"])
        views.append(outputs[f"each {VIEW}"].tolist())
        for name, expected in every(image=image).items():
            np.testing.assert_allclose(outputs[name], expected, atol=1e-3)
    assert views == [[*range(7)], [], [0, 1], [0, 1, 2, 4, 5], [0, 1], [*range(7)]]
