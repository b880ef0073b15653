"""Compare `nms-onnx eval` with Ultralytics' `val`: the same ONNX file, data set and settings.

    python -m scripts.benchmarks.evaluation ZOO [--peer-python PYTHON] [--tasks detect,segment,pose,obb] [--rounds 2]

PYTHON has `ultralytics` and `onnxruntime` installed. Boxes are scored against the zoo's COCO labels. The zoo has no
other labels, so masks, keypoints and rotated boxes are model-labelled: each model's detections in mirrored photos.
The exit status is 1 if an AP differs by more than 0.5. Masks are exempt: the two define them differently, as
docs/evaluating.md explains.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import nms_onnx
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.runtime.media.photos import read_photo
from scripts.benchmarks.harness import YOLO11N, list_photos, make_parser, print_header, print_row, run_python

MODELS = {
    "detect": (YOLO11N, "boxes"),
    "segment": ("models/yolov8n-seg_fp32_640.onnx", "masks"),
    "pose": ("models/yolo11n-pose_fp32_640.onnx", "keypoints"),
    "obb": ("found/yolo26n-obb_e2e.onnx", "rotated"),
}
OTHER_SIDE = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]  # COCO's keypoints, left for right
ALLOWED = 0.5

# Each program prints its APs and the seconds that it took after its imports.
OURS = """
import json, sys, time
from nms_onnx import evaluate
model, data, task, kind = sys.argv[1:]
start = time.perf_counter()
(result,) = evaluate(model, data=data, **({} if task == "obb" else {"iou": 0.7, "multi_label": True}))
own = result if kind == "boxes" else getattr(result, kind)
print(json.dumps([own.ap, own.ap50, time.perf_counter() - start]))
"""
THEIRS = """
import json, sys, time
from ultralytics import YOLO, utils
model, data, task, kind = sys.argv[1:]
(utils.USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would download one
start = time.perf_counter()
settings = {"conf": 0.001, "iou": 0.7, "max_det": 300, "rect": False, "overlap_mask": False}
result = YOLO(model, task=task).val(data=data, batch=1, plots=False, device="cpu", project=data + ".runs", **settings)
own = getattr(result, {"masks": "seg", "keypoints": "pose"}.get(kind, "box"))
print(json.dumps([100 * own.map, 100 * own.map50, time.perf_counter() - start]))
"""


def write_published_labels(zoo: Path, folder: Path) -> list[str]:
    data = open_data_set(zoo / "coco/images", zoo / "coco/instances.json", None, None)
    for photo in data.photos:
        size = Image.open(photo).size
        objects = data.objects(photo, size)
        centred = np.hstack([objects.boxes[:, :2] + objects.boxes[:, 2:] / 2, objects.boxes[:, 2:]]) / [*size, *size]
        np.savetxt(folder / "labels" / f"{photo.stem}.txt", np.column_stack([objects.categories, centred]), "%g")
        shutil.copy(photo, folder / "images")
    return [str(category) for category in data.categories]


def write_model_labels(model: Path, photos: list[np.ndarray], folder: Path) -> list[str]:
    detector = nms_onnx.Detector(nms_onnx.append(model, verify=False, conf=0.4).model)
    for number, pixels in enumerate(photos):
        Image.fromarray(pixels).save(folder / "images" / f"{number}.jpg", quality=95)
        found, size = detector(np.ascontiguousarray(pixels[:, ::-1])), pixels.shape[1::-1]
        rows = [[found.classes[row], *values] for row in range(len(found)) if (values := unmirror(found, row, size))]
        text = "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows)
        (folder / "labels" / f"{number}.txt").write_text(text)
    return list(detector.names)


def unmirror(found: nms_onnx.Detections, row: int, size: tuple[int, int]) -> list[float]:
    """The numbers of one label, or none for a shape that is cut off or too small."""

    def fractions(points: np.ndarray) -> np.ndarray:
        return np.column_stack([1 - points[:, 0] / size[0], points[:, 1] / size[1]])

    corners = fractions(found.corners[row])
    if found.rotated:
        return corners.ravel().tolist() if ((corners >= 0) & (corners <= 1)).all() else []
    if found.keypoints is not None:
        points = found.keypoints[row, OTHER_SIDE]
        marked = np.column_stack([fractions(points).clip(0, 1), np.where(points[:, 2] > 0.5, 2, 0)])
        return [*corners.mean(axis=0), *np.ptp(corners, axis=0), *marked.ravel()] if marked[:, 2].any() else []
    left, top, pixels = found.masks[row]
    lines = np.flatnonzero(pixels.any(axis=1))[::2]
    starts, ends = pixels[lines].argmax(axis=1), pixels.shape[1] - pixels[lines, ::-1].argmax(axis=1)
    outline = np.vstack([np.column_stack([starts, lines]), np.column_stack([ends, lines])[::-1]])
    return fractions(outline + np.array([left, top + 0.5])).ravel().tolist() if len(lines) > 2 else []


def write_data_set(zoo: Path, task: str, folder: Path) -> Path:
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    model = zoo / MODELS[task][0]
    if task == "detect":
        names = write_published_labels(zoo, folder)
    elif task == "obb":
        boats = Image.open(zoo / "found/boats.jpg").convert("RGB")
        names = write_model_labels(model, [np.asarray(boats.rotate(turn)) for turn in range(0, 360, 30)], folder)
    else:
        names = write_model_labels(model, list(map(read_photo, list_photos(zoo))), folder)
    keys = {"path": str(folder), "train": "images", "val": "images", "names": names}
    (folder / "data.yaml").write_text(json.dumps(keys | ({"kpt_shape": [17, 3]} if task == "pose" else {})))
    return folder / "data.yaml"


def run(python: str, program: str, folder: Path, *arguments: object) -> list[float]:
    """AP, AP50, seconds after the imports, and seconds in all."""
    done = run_python(program, *arguments, python=python, environment=os.environ | {"YOLO_CONFIG_DIR": str(folder)})
    return [*json.loads(done.output.splitlines()[-1]), done.seconds]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--tasks", default="detect")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print_header("AP of", "AP", "`val`", "AP50", "`val`", "Seconds", "`val`", "Speed", "Speed, imports aside")
    differences = []
    for task in options.tasks.split(","):
        with tempfile.TemporaryDirectory() as name:
            folder, (model, kind) = Path(name), MODELS[task]
            arguments = folder, options.zoo / model, write_data_set(options.zoo, task, folder / "set"), task, kind
            contenders = (sys.executable, OURS), (options.peer_python, THEIRS)
            rounds = [[run(*each, *arguments) for each in contenders] for _ in range(options.rounds)]
        ours, theirs = ([median(values) for values in zip(*own, strict=True)] for own in zip(*rounds, strict=True))
        figures = [f"{own[column]:.2f}" for column in (0, 1, 3) for own in (ours, theirs)]
        print_row(kind, *figures, *(f"{theirs[i] / ours[i]:.2f}x" for i in (3, 2)))
        differences.append(0 if kind == "masks" else abs(ours[0] - theirs[0]))
    sys.exit(max(differences) > ALLOWED)


if __name__ == "__main__":
    main()
