"""Check that Ultralytics gets Detector's results from each packed model, unless `append` said that it would not.

    pip install ultralytics
    python -m scripts.checks.ultralytics ZOO [--photos 4] [--only pose]

The exit status is 1 if a model differs unannounced, or a warning was needless.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ultralytics
from PIL import Image, ImageOps

import nms_onnx
from scripts.benchmarks.harness import list_photos, make_parser, print_header, print_row

CASES: list[tuple[str, dict[str, Any]]] = [
    ("models/yolo11n_fp32_640", {}),
    ("models/yolo11n_fp32_640", {"target": "gpu", "batch": "free"}),
    ("models/yolo11n_fp32_640", {"batch": "free", "size": "320x192"}),
    ("models/yolo11n_fp32_640", {"batch": 2}),
    ("models/yolo11n_fp32_640", {"trim_padding": True, "method": "soft"}),
    ("models/yolo11n_fp32_640", {"input": "image"}),
    ("models/yolo11n-pose_fp32_640", {"batch": "free"}),
    ("models/yolov8n-seg_fp32_640", {}),
    ("models/yolov8n-seg_fp32_640", {"masks": 32, "batch": "free"}),
    ("models/yolov8n_fp32_dynamic", {"runtime_thresholds": True}),
    ("models/yolov5n_fp16_640", {}),
    ("models/yolox_nano_416", {}),
    ("found/yolo26n_e2e", {"batch": "free"}),
    ("found/yolo26n-obb_e2e", {}),
]
ALLOWED = {"box (px)": 0.05, "score": 1e-3, "keypoint (px)": 0.05, "mask (1 - IoU)": 0.1}


def read_fitted(path: Path, size: tuple[int, int]) -> np.ndarray:
    """A photo at the network's own size, so that the two programs' ways of resizing play no part."""
    return np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), size))


def differences(ours: nms_onnx.Detections, theirs: Any) -> list[float]:
    """The largest difference of each kind in ALLOWED, for one photo."""
    found = theirs.boxes if theirs.obb is None else theirs.obb
    if [theirs.names[int(number)] for number in found.cls] != list(ours.labels):
        return [np.inf] * len(ALLOWED)
    if not len(ours):
        return [0.0] * len(ALLOWED)
    boxes = found.xyxy if theirs.obb is None else found.xywhr
    gaps = [np.abs(boxes.numpy() - ours.boxes).max(), np.abs(found.conf.numpy() - ours.scores).max(), 0.0, 0.0]
    if theirs.keypoints is not None:
        inside = ours.keypoints[..., :2].clip(0, theirs.orig_shape[::-1])
        gaps[2] = np.abs(theirs.keypoints.xy.numpy() - inside).max()
    if theirs.masks is not None:
        first, second = theirs.masks.data.numpy() > 0, ours.masks.full()
        gaps[3] = 1 - (first & second).sum() / (first | second).sum()
    return gaps


def compare(result: Any, paths: list[Path]) -> tuple[bool, str]:
    """Whether Ultralytics agrees with Detector, and by how much it differs."""
    photos = [read_fitted(path, result.record.input.size) for path in paths]
    detector = nms_onnx.Detector(result.path, threads=1)
    expected = [detector(photo) for photo in photos]
    if not any(map(len, expected)):
        sys.exit(f"{result.loaded.label} finds nothing in these photos, so there is nothing to compare.")
    model = ultralytics.YOLO(result.path)  # with no task given, so that it must come from the metadata
    try:
        found = [model.predict(np.ascontiguousarray(photo[..., ::-1]))[0] for photo in photos]
        model.predict(np.zeros((90, 200, 3), np.uint8))  # a blank frame of another shape
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return False, f"fails with {type(error).__name__}"
    gaps = np.max([differences(*pair) for pair in zip(expected, found, strict=True)], axis=0)
    counts = f"{sum(map(len, found))} of {sum(map(len, expected))} detections"
    sizes = [f"{name} {gap:.2g}" for name, gap in zip(ALLOWED, gaps, strict=True) if 0 < gap < np.inf]
    return bool((gaps <= list(ALLOWED.values())).all()), ", ".join([counts, *sizes])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=4)
    parser.add_argument("--only", default="", help="the cases whose model or options hold this text")
    arguments = parser.parse_args()
    photos = [*list_photos(arguments.zoo, arguments.photos), arguments.zoo / "found" / "boats.jpg"]
    print_header("Model", "Options", "Warned", f"Under Ultralytics {ultralytics.__version__}", "", text=5)
    passed = True
    for name, options in (case for case in CASES if arguments.only in str(case)):
        with tempfile.TemporaryDirectory() as folder:
            original, packed = arguments.zoo / f"{name}.onnx", Path(folder, "out.onnx")
            result = nms_onnx.append(original, packed, layout="packed", verify=False, **options)
            works, outcome = compare(result, photos)
        warned = any(note.startswith("Ultralytics cannot") for note in result.notes)
        passed &= works != warned
        verdict = "as stated" if works != warned else "WRONG"
        print_row(original.stem, options or "", "yes" if warned else "", outcome, verdict)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
