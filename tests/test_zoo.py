"""Real detectors on real photos. These run when NMS_ONNX_ZOO names the zoo."""

import json

import numpy as np
import pytest

import nms_onnx
from nms_onnx.reference import confidence_filter, select
from nms_onnx.reference.decode import decode
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.photos import find_photos, read_photo
from tests.support import ZOO_HEADS, assert_proven, runner

YOLO_FLOAT = ["yolov8n_fp32_640", "yolov8n_fp32_dynamic", "yolo11n_fp32_640", "yolov5n_fp32_640"]
PUSHED = [*YOLO_FLOAT, "yolo11n-pose_fp32_640", "yolov8n-seg_fp32_640", "yolov5n_fp16_640", "yolov5n_fp32_3heads"]
QUANTISED = ["yolo11n-face_qdq_640", "yolov8n_int8dyn_opset11", "yolov8n_qdq_320"]
DETECTORS = sorted(
    {
        *PUSHED,
        *QUANTISED,
        *ZOO_HEADS,
        "blazeface_128",
        "yolox_nano_416",
        "fastestdet_352",
        "ultraface_rfb320_decoded",
        "yunet_n_dynamic",
    }
)


def path_of(zoo, name):
    return zoo / "models" / f"{name}.onnx"


@pytest.fixture(scope="module")
def coco(zoo):
    return find_photos(zoo / "coco" / "images")


@pytest.mark.parametrize("name", DETECTORS)
def test_verifies_on_photos(zoo, coco, name):
    result = nms_onnx.append(path_of(zoo, name), head=ZOO_HEADS.get(name), images=coco[:8])
    assert_proven(result, pushed=name in PUSHED)
    assert result.verification.detections_as_saved
    assert result.model.ByteSize() < 1.05 * path_of(zoo, name).stat().st_size + 30_000


def opencv_input(photo, steps, size):
    """The preprocessing that the expected values were made with, and the way back."""
    cv2 = pytest.importorskip("cv2")
    source = np.array(photo.shape[1::-1])
    resized = np.array(size) if steps.fit == "stretch" else np.rint(source * np.min(size / source)).astype(int)
    scale = resized / source
    left, top = (size - resized) // 2 if steps.fit == "letterbox" else (0, 0)
    canvas = np.full((size[1], size[0], 3), steps.pad, np.float32)
    canvas[top : top + resized[1], left : left + resized[0]] = cv2.resize(photo, resized.tolist())
    canvas = (canvas[..., :: -1 if steps.channels == "bgr" else 1] - steps.mean) / steps.std
    return canvas.transpose(2, 0, 1)[None], lambda boxes: ((boxes.reshape(-1, 2) - [left, top]) / scale).clip(0, source)


@pytest.mark.parametrize("name", [name for name in DETECTORS if name != "yolov8n_qdq_320"])  # it has none as found
def test_reproduces_the_expected_detections(zoo, name):
    expected = json.loads((zoo / "expected.json").read_text())[name]
    result = nms_onnx.inspect(path_of(zoo, name), head=ZOO_HEADS.get(name), conf=0.4, dequantise=False)
    run, network = runner(result.model), result.record.input
    pixels, score = (1.0, 0.003) if network.dtype == "float16" else (0.11, 0.0011)
    for file, rows in expected.items():
        tensor, to_source = opencv_input(
            read_photo(zoo / "coco/images" / file), result.head.preprocessing, network.size
        )
        outputs = run(**{network.name: tensor.astype(network.dtype)})
        rows, count = np.reshape(rows, (-1, 6)), outputs["num_dets"].item()
        assert count == len(rows), file
        ours = np.c_[to_source(outputs["det_boxes"][0, :count]).reshape(-1, 4), outputs["det_scores"][0, :count]]
        for row in rows:
            close = (np.abs(ours - row[:5]) <= [pixels] * 4 + [score]).all(axis=1)
            assert row[5] in outputs["det_classes"][0, :count][close], (file, row, ours)


def test_recovered_scores_agree_with_the_float_model(zoo):
    expected = json.loads((zoo / "expected.json").read_text())["yolov8n_fp32_640"]["000000000785.jpg"][0]
    found = nms_onnx.Detector(nms_onnx.inspect(path_of(zoo, "yolov8n_qdq_320")).model)(
        zoo / "coco/images/000000000785.jpg"
    )
    assert found.classes[0] == expected[5]
    assert found.scores[0] == pytest.approx(expected[4], abs=0.15)
    assert found.boxes[0].tolist() == pytest.approx(expected[:4], abs=20)  # int8, at half the size


def assert_equals_reference(result, original, appended, images):
    raw, outputs, settings = original(images=images), appended(images=images), result.record.settings
    for number, count in enumerate(outputs["num_dets"][:, 0]):
        boxes, scores, _ = decode(result.head, raw, images.shape[:1:-1], number)
        kept = select(boxes, confidence_filter(boxes, scores, settings), settings)
        assert outputs["det_classes"][number, :count].tolist() == kept.classes.tolist()
        np.testing.assert_allclose(outputs["det_boxes"][number, :count], boxes[kept.box_index], atol=2e-3)
        np.testing.assert_allclose(outputs["det_scores"][number, :count], kept.scores, atol=1e-5)
    return outputs["num_dets"].sum()


@pytest.mark.parametrize("name", YOLO_FLOAT)
def test_equals_the_reference_on_photos(zoo, coco, name):
    result = nms_onnx.inspect(path_of(zoo, name))
    runs = runner(path_of(zoo, name)), runner(result.model)
    step = 1 if name == "yolov8n_fp32_640" else 8
    tensors = (preprocess(read_photo(path), result.head.preprocessing, result.record.input)[0] for path in coco[::step])
    assert sum(assert_equals_reference(result, *runs, tensor) for tensor in tensors) > 400 / step
    assert assert_equals_reference(result, *runs, np.full((1, 3, 640, 640), 114 / 255, np.float32)) == 0


def test_the_dynamic_file_at_several_batches_and_sizes(zoo, coco):
    result = nms_onnx.inspect(path_of(zoo, "yolov8n_fp32_dynamic"), trim_padding=False)
    runs = runner(path_of(zoo, "yolov8n_fp32_dynamic")), runner(result.model)
    tensors = [preprocess(read_photo(path), result.head.preprocessing, result.record.input)[0] for path in coco[:3]]
    for batch in (1, 2, 3):
        for rows, columns in ((slice(None), slice(None)), (slice(160, 480), slice(96, 512))):
            assert assert_equals_reference(result, *runs, np.concatenate(tensors[:batch])[:, :, rows, columns].copy())


@pytest.mark.parametrize("name", ZOO_HEADS)
def test_unsettled_heads_are_refused_and_named(zoo, name):
    with pytest.raises(nms_onnx.InputError, match=f'head="{ZOO_HEADS[name]}"'):
        nms_onnx.inspect(path_of(zoo, name))


@pytest.mark.parametrize("name", ["picodet_s_320", "nanodet_m_320", "yunet_n_dynamic"])  # those with most candidates
def test_the_default_caps_are_enough(zoo, coco, name):
    result = nms_onnx.append(path_of(zoo, name), head=ZOO_HEADS.get(name), target="gpu", images=coco)
    assert result.verification.inexact == 0
