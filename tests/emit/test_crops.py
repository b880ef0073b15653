"""--crops against OpenCV, and through every way of writing and using a model."""

from functools import cache, partial

import numpy as np
import onnx
import pytest
from PIL import Image

import nms_onnx
from nms_onnx import Detections, Detector, InputError
from nms_onnx.ir.topology import opset_of
from nms_onnx.reference.crops import cut_crop
from nms_onnx.reference.layouts import Final, lay_out
from nms_onnx.spec.crops import list_template
from nms_onnx.verification.crops import from_rows
from tests import builders, patches
from tests.support import cli, runner
from tests.videos import write_video

cv2 = pytest.importorskip("cv2")

SIZE = (48, 64)
IMAGE = {"input": "image", "pushdown": False, "trim_padding": False, "max_det": 20}
FRAME = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8), (3, 3), 0)
ARCFACE = np.array(list_template("arcface", (112, 112)))
network = partial(builders.yolov8, points=(5, 3))


@cache
def cutter(task, **options):
    """A function from a frame and one row to its crop, which the reference must give too."""
    result = nms_onnx.append(network(task=task), verify=False, **IMAGE | {"crops": SIZE} | options)
    run = None

    def cut(frame, box, points=None):
        nonlocal run
        box, points = np.float32(box), None if points is None else np.float32(np.c_[points, np.ones(5)])
        rows = lay_out(
            [Final(box[None], np.ones(1), np.zeros(1), None if points is None else points[None])], result.settings
        )
        rows = {name: rows[name] for name in ("det_scores", "det_boxes" if points is None else "det_keypoints")}
        run = run or runner(from_rows(result.loaded, rows).proto)
        (crop,) = run(image=frame[None], **rows)["det_crops"]
        if frame.ndim == 3:
            assert gap(crop, cut_crop(frame, box, points, result.settings)) <= 1
        return crop

    return cut


def gap(a, b):
    return np.abs(a.astype(int) - b).max()


def warp_box(frame, centre, sides, angle=0.0):
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * np.divide(sides, SIZE)
    matrix = np.c_[turn, np.subtract(centre, 0.5) - turn @ (np.subtract(SIZE, 1) / 2)]
    return cv2.warpAffine(frame, matrix, SIZE, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


@pytest.mark.parametrize("seed", range(6))
def test_boxes_are_cut_as_by_warp_affine(seed):
    random = np.random.default_rng(seed)
    centre, sides = random.uniform(0, (400, 300)) * (seed > 0), random.uniform(8, 38, 2)
    box, angle = np.r_[centre - sides / 2, centre + sides / 2], random.uniform(-3, 3)
    assert gap(cutter("detect", crop_margin=0.1)(FRAME, box), warp_box(FRAME, centre, sides * 1.2)) <= 1
    assert gap(cutter("obb")(FRAME, [*centre, *sides * 2, angle]), warp_box(FRAME, centre, sides * 2, angle)) <= 1
    assert gap(cutter("obb")(FRAME, [*centre, *sides * 2, -angle]), warp_box(FRAME, centre, sides * 2, angle)) > 20


@pytest.mark.parametrize("seed", range(4))
def test_faces_are_aligned_as_by_least_squares_and_warp_affine(seed):
    random = np.random.default_rng(seed)
    moving = cv2.getRotationMatrix2D((56, 56), random.uniform(-180, 180), random.uniform(0.3, 1.9))
    points = np.c_[ARCFACE, np.ones(5)] @ moving.T + random.uniform(0, 220, 2) + random.normal(0, 1, (5, 2))
    equations = [row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, x, y = np.linalg.lstsq(equations, ARCFACE.ravel(), rcond=None)[0]
    expected = cv2.warpAffine(FRAME, np.array([[a, -b, x], [b, a, y]]), (112, 112))
    assert gap(cutter("pose", crops=112, align="arcface")(FRAME, [0] * 4, points), expected) <= 1


@pytest.mark.parametrize("points", [np.full((5, 2), 50), ARCFACE * np.nan, ARCFACE * 1e12, ARCFACE + 5000])
def test_senseless_keypoints_give_black(points):
    assert not cutter("pose", crops=112, align="arcface")(FRAME, [0] * 4, points).any()


def test_shrinking_is_antialiased():
    expected = cv2.resize(FRAME[20:300, 190:400], SIZE, interpolation=cv2.INTER_AREA)
    assert gap(cutter("detect")(FRAME, [190, 20, 400, 300]), expected) <= 1
    stripes = np.zeros_like(FRAME)
    stripes[:, ::2] = 255
    for task, box in (("detect", [50, 20, 250, 280]), ("obb", [200, 150, 200, 200, 0.3])):
        assert cutter(task)(stripes, box).std() < 15
        assert cutter(task, antialias=False)(stripes, box).std() > 50


def test_yuv_is_converted_as_by_opencv_and_is_black_outside():
    buffer = cv2.cvtColor(FRAME // 2 + 64, cv2.COLOR_RGB2YUV_I420)
    upright = cv2.rotate(cv2.cvtColor(buffer, cv2.COLOR_YUV2RGB_I420), cv2.ROTATE_90_CLOCKWISE)
    crop = cutter("detect", frame_format="i420", rotate=90)(buffer, [280, 370, 320, 420])
    assert gap(crop, warp_box(upright, (300, 395), (40, 50))) <= 2
    assert not crop[:, 30:].any()


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("detect", {"layout": "flat", "batch": "free", "frame_format": "bgra", "runtime_thresholds": True}),
        ("obb", {"layout": "packed", "frame_format": "yuyv", "rotate": 270, "region": "0,0,0.7,1", "frame": "90x60"}),
        (
            "pose",
            {"layout": "packed", "align": "arcface", "frame_format": "nv21", "rotate": "free", "padded_rows": True},
        ),
        ("segment", {"frame_format": "i420", "padded_rows": True, "crop_margin": 0.5}),
    ],
)
def test_models_are_verified(task, options):
    """test_groups.py has crops with tiles and a fixed camera."""
    result = nms_onnx.append(network(task=task, opset=12), crops="12x16", **IMAGE | options)
    onnx.checker.check_model(result.model, full_check=True)
    assert "crops are within" in result.verification.checked[-1]
    assert opset_of(result.model) == (16 if task in ("obb", "pose") else 12)


@pytest.mark.parametrize("layout", ["tensors", "packed", "flat"])
def test_each_detection_of_a_batch_has_its_own_crop(layout):
    detector = Detector(patches.appended(input="image", crops="8x6", layout=layout), batch=3)
    results = detector([patches.photo(classes=[0]), patches.photo(classes=[]), patches.photo()])
    assert [found.crops.shape for found in results] == [(1, 6, 8, 3), (0, 6, 8, 3), (3, 6, 8, 3)]
    assert detector(patches.photo(classes=[])).crops.shape == (0, 6, 8, 3)
    for found in (*results, results[2][1:], Detections.join(results).suppress()):
        assert found.crops[:, 3, 4].argmax(axis=1).tolist() == found.classes.tolist()


def test_appending_again_keeps_crops_or_turns_them_off(tmp_path):
    write = partial(nms_onnx.append, verify=False)
    first = write(network(task="pose"), crops=16, crop_margin=0.2, align="2,2 9,2 6,6 3,9 9,9", **IMAGE)
    assert write(first).model.graph == first.model.graph
    assert write(first, crops="off").record == write(network(task="pose"), **IMAGE).record
    assert write(first, align="off").settings.align is write(first, input="tensor").settings.crops is None
    assert "det_crops" in nms_onnx.write_triton_repository(first, tmp_path).why_unbatched


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": "tensor"}, "cuts from the full-size frame"),
        ({"target": "gpu"}, "loops over the detections"),
        ({"crops": None, "align": "arcface"}, "applies to crops"),
        ({"crops": 1025}, "limit of 1,024"),
        ({"crops": 1024, "max_det": 400}, "past the limit"),
        ({"crop_margin": -0.1}, "from 0 to 2"),
        ({"align": "5,5 9,9"}, "2 points, but the model has 5"),
        ({"align": "0.3,0.4 0.7,0.4"}, "multiply fractions"),
        ({"align": "5,5 5,5"}, "one place"),
        ({"align": "facenet"}, "expected 'arcface'"),
        ({"align": "arcface", "task": "detect"}, "needs keypoints"),
    ],
)
def test_refusals(options, message):
    options = IMAGE | {"crops": 16, "task": "pose"} | options
    with pytest.raises(InputError, match=message):
        nms_onnx.inspect(network(task=options.pop("task")), **options)


def test_detect_saves_crops_and_replaces_only_its_own(tmp_path, capsys):
    model, photo = patches.saved(tmp_path / "m.onnx", input="image", crops="8x6"), tmp_path / "a.png"
    folder, video = tmp_path / "crops", tmp_path / "clip.mp4"
    Image.fromarray(patches.photo(classes=[0, 2])).save(photo)
    write_video(video, [patches.photo(classes=[0])] * 2)
    for _ in range(2):  # the second run finds the first one's crops among its photos
        assert cli(capsys, "detect", model, tmp_path, video, "--save-crops", folder).status == 0
    names = ["a.png_0_blue.png", "a.png_1_red.png", "clip.mp4_000000_0_red.png", "clip.mp4_000001_0_red.png"]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert np.array_equal(Image.open(folder / names[1]), Detector(model)(photo).crops[1])
    (folder / names[0]).write_text("mine")
    assert "would replace" in cli(capsys, "detect", model, photo, "--save-crops", folder).err
    assert (folder / names[0]).read_text() == "mine"
    assert "--crops" in cli(capsys, "detect", patches.saved(model), photo, "--save-crops", folder).err
