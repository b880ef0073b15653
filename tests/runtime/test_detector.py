import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import Detections, Detector, InputError
from tests import patches
from tests.support import ROOT


def detector(conf=None, iou=None, **options):
    return Detector(patches.appended(**options), threads=1, conf=conf, iou=iou)


def slack(width, height):
    """The network sees edges to within one of its own pixels."""
    return 1.1 * max(width / patches.WIDTH, height / patches.HEIGHT, 1)


def assert_right(found, width, height, steps=1):
    assert found.labels == ["blue", "red", "green"]
    np.testing.assert_allclose(found.scores, [0.9, 0.6, 0.4], atol=0.01)
    np.testing.assert_allclose(found.boxes, patches.true_boxes(width, height), atol=steps * slack(width, height))
    assert ((found.boxes >= 0) & (found.boxes <= [width, height] * 2)).all()


@pytest.mark.parametrize("kind", ["tensor", "image"])
@pytest.mark.parametrize("fit", ["letterbox", "top-left", "stretch"])
def test_boxes_come_back_in_the_photos_pixels(kind, fit):
    detect = detector(input=kind, fit=fit)
    for size in [(192, 128), (333, 97), (211, 479), (41, 29), (3840, 2160)]:
        assert_right(detect(patches.photo(*size)), *size)
    dot = detect(np.uint8([[[0, 200, 0]]]))
    assert dot.labels == ["green"]
    np.testing.assert_allclose(dot.boxes, [[0, 0, 1, 1]], atol=1e-5)


@pytest.mark.parametrize("host_batch", ["batch", 1, 2])
@pytest.mark.parametrize("kind", ["tensor", "image"])
@pytest.mark.parametrize("layout", ["tensors", "packed", "flat"])
def test_each_photo_of_a_list_gets_its_own_detections(layout, kind, host_batch):
    model = patches.appended(layout=layout, input=kind, host_batch=host_batch)
    detect = Detector(model, threads=1, batch=3 if host_batch == "batch" else None)
    photos = [patches.photo(classes=[]), patches.photo(), patches.photo(300, 100), patches.photo(classes=[1])]
    empty, usual, wide, green, last = detect([*photos, patches.photo()])
    assert (empty.boxes.shape, green.labels) == ((0, 4), ["green"])
    assert_right(usual, 192, 128)
    assert_right(wide, 300, 100)
    assert_right(last, 192, 128)
    assert detect([]) == []


def test_every_kind_of_photo_gives_the_same(tmp_path):
    detect, pixels = detector(input="image"), patches.photo()
    Image.fromarray(pixels).save(tmp_path / "a.png")
    from_opencv = np.ascontiguousarray(pixels[..., ::-1])[..., ::-1]
    rgba = np.dstack([pixels, np.full(pixels.shape[:2], 255, np.uint8)])
    for photo in (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(pixels), from_opencv, rgba):
        assert_right(detect(photo), 192, 128)
    assert [len(found) for found in detect(np.stack([pixels, pixels * 0]))] == [3, 0]
    assert len(detect(pixels[..., 0])) == 0
    with pytest.raises(InputError, match="not NoneType"):
        detect(None)


@pytest.mark.parametrize("frame_format", ["bgr", "rgba", "bgra"])
def test_arrays_are_rgb_whatever_the_model_takes(frame_format):
    assert_right(detector(input="image", frame_format=frame_format)(patches.photo()), 192, 128)


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_photos_are_fitted_into_a_fixed_frame(fit):
    detect = detector(task="segment", input="image", frame=(300, 170), fit=fit)
    for size in [(300, 170), (400, 400), (700, 300)]:
        found = detect(patches.photo(*size))
        assert_right(found, *size, steps=1.5)
        assert_masks_fit(found, patches.photo(*size))


def assert_masks_fit(found, pixels):
    ours, true = found.masks.full(), pixels.transpose(2, 0, 1)[patches.CLASSES] > 0
    assert ((ours & true).sum(axis=(1, 2)) / (ours | true).sum(axis=(1, 2)) > 0.85).all()


@pytest.mark.parametrize("kind", ["tensor", "image"])
@pytest.mark.parametrize("layout", ["tensors", "packed"])
def test_keypoints_masks_and_angles(layout, kind):
    photos = [patches.photo(300, 300, classes=[]), patches.photo(300, 300)]
    true = patches.true_boxes(300, 300)

    def run(task):
        empty, found = Detector(patches.appended(task=task, layout=layout, input=kind), threads=1, batch=2)(photos)
        assert len(empty) == 0
        return found

    np.testing.assert_allclose(run("pose").keypoints, true.reshape(3, 2, 2), atol=slack(300, 300))
    assert_masks_fit(run("segment"), photos[1])
    rotated = run("obb")
    centres_and_sizes = np.hstack([(true[:, :2] + true[:, 2:]) / 2, true[:, 2:] - true[:, :2]])
    np.testing.assert_allclose(rotated.boxes[:, :4], centres_and_sizes, atol=slack(300, 300))
    assert (rotated.boxes[:, 4].tolist(), rotated.classes.tolist()) == ([patches.ANGLE] * 3, patches.CLASSES)


@pytest.mark.parametrize("target", ["gpu", "npu"])
def test_inexact_is_passed_on_for_each_photo(target):
    model = patches.appended(target=target, candidates=3, host_batch=2)
    few, many = Detector(model, threads=1)([patches.photo(classes=[0]), patches.photo()])
    assert (few.inexact, many.inexact) == (False, True)


@pytest.mark.parametrize("runtime_thresholds", [False, True])
@pytest.mark.parametrize("class_conf", [None, "blue=0.95", "green=0.1", "red=0.55"])
def test_a_threshold_gives_what_append_would_or_is_refused(runtime_thresholds, class_conf):
    pixels, refused = patches.photo(), []
    for conf, iou in [(0.25, 0.45), (0.5, None), (0.7, None), (0.1, None), (None, 0.95)]:
        model = patches.appended(runtime_thresholds=runtime_thresholds, class_conf=class_conf)
        try:
            found = Detector(model, threads=1, conf=conf, iou=iou)(pixels)
        except InputError as error:
            assert "runtime_thresholds" in str(error)
            refused.append(conf or iou)
        else:
            expected = Detector(patches.appended(conf=conf, iou=iou, class_conf=class_conf), threads=1)(pixels)
            np.testing.assert_array_equal(found.scores, expected.scores)
    too_high = {"green=0.1": [0.5, 0.7], "red=0.55": [0.7]}.get(class_conf, [])
    assert refused == ([] if runtime_thresholds else [*too_high, 0.1, 0.95])


def test_thresholds_hold_for_one_call():
    pixels = patches.photo()
    free = detector(conf=0.5, runtime_thresholds=True)
    assert [len(free(pixels, **given)) for given in ({"conf": 0.1}, {"iou": 0.95}, {})] == [3, 4, 2]
    fixed = detector()
    assert [len(found) for found in fixed([pixels, pixels], conf=0.7)] + [len(fixed(pixels))] == [1, 1, 3]
    with pytest.raises(InputError, match="can only be raised"):
        fixed(pixels, conf=0.1)


def test_the_cap_is_reported_unless_a_higher_threshold_ends_the_list_first():
    detect, pixels = detector(max_det=2), patches.photo()
    assert [detect(pixels, conf=conf).capped for conf in (None, 0.5, 0.7)] == [True, True, False]
    assert not detect(patches.photo(classes=[0])).capped


@pytest.mark.parametrize("options", [{}, {"input": "image"}, {"input": "image", "frame_format": "bgr"}])
def test_bgr_arrays_by_an_option(options, monkeypatch):
    detect, pixels = Detector(patches.appended(**options), threads=1, channels="bgr"), patches.photo()
    frame = np.ascontiguousarray(pixels[..., ::-1])
    fed, run = [], detect.session.run
    monkeypatch.setattr(detect.session, "run", lambda names, feeds: run(names, fed.append(feeds) or feeds))
    for photo in (frame, np.dstack([frame, np.full_like(frame[..., 0], 255)]), Image.fromarray(pixels)):
        assert_right(detect(photo), 192, 128)
    if "frame_format" in options:
        assert np.shares_memory(fed[0]["image"], frame)
    found = detect(frame)
    assert found.draw(frame, channels="bgr") == found.draw(pixels)


def test_a_long_list_keeps_its_order():
    detect, numbers = Detector(patches.appended(), threads=2), [number % 3 for number in range(60)]
    photos = [patches.photo(classes=[number]) for number in numbers]
    assert [found.classes.item() for found in detect(photos)] == numbers
    assert detect._pairing[1] == 2


class Camera(Sequence):
    """Every frame comes in the same array."""

    def __init__(self, numbers):
        self.numbers, self.buffer = numbers, patches.photo()

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        self.buffer[:] = patches.photo(classes=[self.numbers[index]])
        return self.buffer


@pytest.mark.parametrize("batch", [1, 4, 20])
@pytest.mark.parametrize("form", [iter, lambda camera: camera], ids=["iterator", "sequence"])
def test_the_caller_may_refill_one_array(form, batch):
    detect, numbers = Detector(patches.appended(input="image"), threads=1, batch=batch), [0, 1, 2] * 5
    assert [found.classes.item() for found in detect(form(Camera(numbers)))] == numbers


def test_feeds_and_detections_keep_the_values_that_they_were_given():
    gain, boxes = np.float32([0.5]), np.float32([[0, 0, 4, 4]])
    detect = Detector(patches.appended(scaled=True), threads=1, feeds={"gain": gain})
    found = Detections(boxes, [0.5], [0])
    gain[:] = boxes[:] = 0
    assert [len(each(patches.photo())) for each in (detect, pickle.loads(pickle.dumps(detect)))] == [2, 2]
    assert found.boxes.tolist() == [[0, 0, 4, 4]]


def test_threads_stop_spinning_when_a_run_ends():
    detect = Detector(patches.appended(), threads=4)
    for session in (detect.session, detect._pairing[0]):
        assert session.get_session_options().get_session_config_entry("session.force_spinning_stop") == "1"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_and_drop_a_detector_and_its_video(tmp_path):
    from tests.videos import write_video

    code = """
import gc, os, signal, sys
from nms_onnx import Detector
detector = Detector(sys.argv[1], threads=4)
video = detector.video(sys.argv[2])
frame, _ = next(video)
if not os.fork():
    signal.alarm(20)
    print(len(detector(frame.pixels)))
    del detector, video
    gc.collect()
    sys.exit()
print(os.wait()[1], len(list(video)))
"""
    files = patches.saved(tmp_path / "m.onnx"), write_video(tmp_path / "a.mp4", [patches.photo()] * 9)
    out = subprocess.check_output([sys.executable, "-c", code, *files], text=True, cwd=ROOT)
    assert out.split() == ["3", "0", "8"]


def test_a_file_that_changed_meanwhile_is_not_opened_again(tmp_path):
    detect = Detector(patches.saved(tmp_path / "m.onnx"), threads=2)
    os.utime(patches.saved(tmp_path / "m.onnx", max_det=1), ns=(1, 1))
    assert {len(found) for found in detect([patches.photo()] * 50)} == {3}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: Detector(None), "model must be a path"),
        (lambda model: Detector(model, feeds=[1]), "feeds must be a dict"),
        (lambda model: Detector(model, data_folder=3), "data_folder must be"),
        (lambda model: Detector(model, channels="hsv"), "channels cannot be"),
        (lambda model: Detector(model)({"image": 1}), "not dict"),
        (lambda model: Detector(model)([[[0, 0, 0]]]), "not list"),
        (lambda model: Detector(model)(patches.photo(), conf="high"), "conf cannot be"),
        (lambda model: Detector(model).run(patches.photo()), "dict with an array for 'images'"),
        (lambda model: list(Detector(model).video(0)), "a video is a path"),
    ],
)
def test_arguments_of_the_wrong_type_are_named(use, message):
    with pytest.raises(InputError, match=message):
        use(patches.appended())


def test_a_threshold_that_no_class_would_use_is_refused():
    with pytest.raises(InputError, match="no effect"):
        detector(conf=0.3, runtime_thresholds=True, classes="red", class_conf="red=0.5")


@pytest.mark.parametrize(
    "options",
    [{"conf": 25}, {"iou": float("nan")}, {"batch": 0}, {"batch": 3}, {"threads": 0}, {"providers": "abacus"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))[:-1]):
        Detector(patches.appended(host_batch=2), **options)


def test_further_inputs_need_values():
    model = patches.appended(scaled=True)
    with pytest.raises(InputError, match="'gain'"):
        Detector(model, threads=1)(patches.photo())
    assert Detector(model, threads=1, feeds={"gain": np.float32([0.5])})(patches.photo()).labels == ["blue", "red"]


def test_models_that_take_no_photos_say_so_and_still_run():
    with pytest.raises(InputError, match="not written by nms-onnx"):
        Detector(patches.bare())
    alone = Detector(nms_onnx.build(), threads=1)
    with pytest.raises(InputError, match="boxes and scores, not photos"):
        alone(patches.photo())
    boxes, scores = np.float32([[[0, 0, 9, 9], [0, 0, 9, 8]]] * 2), np.float32([[[0.5], [0.75]], [[0], [0]]])
    assert [found.scores.tolist() for found in alone.run({"boxes": boxes, "scores": scores})] == [[0.75], []]
    with pytest.raises(InputError, match="failed on this input"):
        alone.run({"boxes": boxes[0], "scores": scores})
    plain, pixels = detector(task="segment", preprocessing=False), patches.photo(patches.WIDTH, patches.HEIGHT)
    with pytest.raises(InputError, match="`channels`, `mean`, `std` and `fit`"):
        plain(pixels)
    (found,) = plain.run({"images": pixels.transpose(2, 0, 1)[None] / np.float32(255)})
    assert_right(found, patches.WIDTH, patches.HEIGHT)
    assert_masks_fit(found, pixels)


def test_threads_share_a_detector():
    detect, sizes = detector(input="image"), [(100 + 7 * i, 300 - 5 * i) for i in range(30)] * 4
    with ThreadPoolExecutor(4) as pool:
        for size, found in zip(sizes, pool.map(lambda size: detect(patches.photo(*size)), sizes), strict=True):
            assert_right(found, *size)


def test_a_pickle_keeps_the_options_and_outlasts_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patches.saved(tmp_path / "model.onnx", task="segment")
    stored = pickle.dumps(Detector("model.onnx", conf=0.5, threads=1))
    monkeypatch.chdir(tmp_path.parent)
    found = pickle.loads(pickle.dumps(pickle.loads(stored)(patches.photo())))
    assert (found.labels, found.masks.full().shape) == (["blue", "red"], (2, 128, 192))


def test_running_and_drawing_load_neither_onnx_nor_the_builder(tmp_path):
    code = """
import sys, numpy
from nms_onnx import Detector
photo = numpy.full((9, 9, 3), (200, 0, 0), "uint8")
Detector(sys.argv[1], threads=1)(photo).draw(photo)
print(*sys.modules)
"""
    loaded = subprocess.check_output(
        [sys.executable, "-c", code, patches.saved(tmp_path / "m.onnx")], text=True
    ).split()
    assert "nms_onnx.runtime.draw.drawing" in loaded
    assert not {"onnx", "nms_onnx.pipeline.api", "nms_onnx.emit", "nms_onnx.ir", "cv2", "torch", "typer"} & set(loaded)
