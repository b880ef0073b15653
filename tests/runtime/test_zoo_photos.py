"""Real detectors on real photos: the graph's own preprocessing against OpenCV's."""

import json

import numpy as np
import pytest

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.overlaps import BOXES, overlaps_of
from nms_onnx.reference import iou
from nms_onnx.runtime.media.photos import read_photo

cv2 = pytest.importorskip("cv2")

# A centred letterbox, a top-left letterbox and two that stretch.
MODELS = {
    "nanodet_m_320": "nanodet",
    "yolox_nano_416": "yolox",
    "fastestdet_352": "fastestdet",
    "picodet_s_320": "picodet",
}
pytestmark = pytest.mark.parametrize(("name", "head"), MODELS.items())


def detector(zoo, name, head, **options):
    return Detector(nms_onnx.append(zoo / f"models/{name}.onnx", head=head, verify=False, **options).model, threads=1)


def with_opencv(tensor_model, photo):
    steps, network = tensor_model.record.head.preprocessing, tensor_model.record.input
    source, full = np.array(photo.shape[1::-1]), np.array(network.size)
    size = full if steps.fit == "stretch" else np.rint(source * (full / source).min()).astype(int)
    left, top = (full - size) // 2 if steps.fit == "letterbox" else (0, 0)
    canvas = np.full((*full[::-1], 3), steps.pad, np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = cv2.resize(photo, size)
    tensor = (canvas[..., :: -1 if steps.channels == "bgr" else 1] - np.float32(steps.mean)) / np.float32(steps.std)
    (found,) = tensor_model.run({network.name: tensor.transpose(2, 0, 1)[None]})
    corners = ((found.boxes.reshape(-1, 2, 2) - (left, top)) * source / size).clip(0, source)
    return Detections(corners.reshape(-1, 4), found.scores, found.classes)


def test_image_input_keeps_the_ap_of_opencv_preprocessing(zoo, name, head):
    data = open_data_set(zoo / "coco/images", zoo / "coco/instances.json", None, None)
    tensor, image = (
        detector(zoo, name, head, input=kind, conf=0.01, trim_padding=False) for kind in ("tensor", "image")
    )
    scorers = [Scorer(BOXES, len(data.categories)) for _ in range(2)]
    for path in data.photos:
        photo = read_photo(path)
        objects = data.objects(path, photo.shape[1::-1])
        for scorer, found in zip(scorers, (with_opencv(tensor, photo), image(photo)), strict=True):
            scorer.add(found, objects, overlaps_of(BOXES, found, objects))
    expected, actual = (summarise(scorer.table()).ap for scorer in scorers)
    print(f"{name}: AP {expected:.2f} with OpenCV, {actual:.2f} with --input image")
    assert expected > 15
    assert abs(actual - expected) < 0.3


@pytest.mark.parametrize("kind", ["tensor", "image"])
def test_boxes_are_right_at_any_size(zoo, name, head, kind):
    detect, file = detector(zoo, name, head, input=kind), "000000000785.jpg"
    photo, best = read_photo(zoo / "coco/images" / file), json.loads((zoo / "expected.json").read_text())[name][file][0]
    for width, height in [(640, 425), (333, 221), (1001, 667), (7680, 4320)]:
        found = detect(cv2.resize(photo, (width, height)))
        expected = np.multiply(best[:4], [width / photo.shape[1], height / photo.shape[0]] * 2)
        assert iou(expected, found.boxes[found.classes == best[5]]).max() > 0.85
    dot = detect(photo[:1, :1]).boxes
    assert ((dot >= 0) & (dot <= 1)).all()
