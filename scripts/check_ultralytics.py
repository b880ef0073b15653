"""Check that Ultralytics loads packed models, and gets from them what its own NMS gets from the originals.

    pip install ultralytics
    python scripts/check_ultralytics.py ZOO [--photos 12]

ZOO holds models/ and coco/. The exit status is 1 if any result differs.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", ORT_DISABLE_TELEMETRY="1")

import numpy as np
import ultralytics

import nms_onnx
from nms_onnx.media.photos import find_photos

MODELS = {"detect": "yolo11n_fp32_640", "pose": "yolo11n-pose_fp32_640", "segment": "yolov8n-seg_fp32_640"}
THRESHOLDS: dict[str, Any] = {"conf": 0.25, "iou": 0.45}
ALLOWED = {"box (px)": 0.01, "score": 1e-4, "keypoint": 0.01, "mask (share of pixels)": 1e-4}


def predictions(model: Path, task: str, photos: list[Path]) -> list[Any]:
    detector = ultralytics.YOLO(model)  # with no task given, so that it must come from the metadata
    results = [detector.predict(photo, **THRESHOLDS)[0] for photo in [*photos, np.zeros((480, 640, 3), np.uint8)]]
    if detector.task != task:
        sys.exit(f"Ultralytics takes {model.name} for a {detector.task} model, not {task}.")
    return results


def differences(ours: Any, theirs: Any) -> list[float]:
    """The largest difference of each kind in ALLOWED, for one photo."""
    if ours.names != theirs.names or ours.boxes.cls.tolist() != theirs.boxes.cls.tolist():
        return [np.inf] * len(ALLOWED)
    if not len(theirs):
        return [0.0] * len(ALLOWED)
    return [
        float((ours.boxes.xyxy - theirs.boxes.xyxy).abs().max()),
        float((ours.boxes.conf - theirs.boxes.conf).abs().max()),
        float((ours.keypoints.data - theirs.keypoints.data).abs().max()) if theirs.keypoints else 0.0,
        float((ours.masks.data != theirs.masks.data).float().mean((1, 2)).max()) if theirs.masks else 0.0,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--photos", type=int, default=12)
    arguments = parser.parse_args()
    photos, passed = find_photos(arguments.zoo / "coco")[: arguments.photos], True
    print(f"Largest differences under Ultralytics {ultralytics.__version__}, on {len(photos)} photos and a blank one\n")
    print(f"| task | target | detections | {' | '.join(ALLOWED)} | |\n|---|---|{'--:|' * (len(ALLOWED) + 1)}---|")
    for task, name in MODELS.items():
        original = arguments.zoo / "models" / f"{name}.onnx"
        expected = predictions(original, task, photos)
        count = sum(map(len, expected))
        for target in ("cpu", "gpu"):
            with tempfile.TemporaryDirectory() as folder:
                packed = Path(folder, "out.onnx")
                nms_onnx.append(original, packed, layout="packed", target=target, **THRESHOLDS)
                pairs = zip(predictions(packed, task, photos), expected, strict=True)
            largest = np.max([differences(*pair) for pair in pairs], axis=0)
            same = count > 0 and bool((largest <= list(ALLOWED.values())).all())
            passed &= same
            cells = " | ".join(f"{value:.2g}" for value in largest)
            print(f"| {task} | {target} | {count} | {cells} | {'same' if same else 'DIFFERENT'} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
