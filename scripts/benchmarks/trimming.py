"""Measure what trimming the padding does to each trained model's detections, for the table in docs/image-input.md.

    python -m scripts.benchmarks.trimming ZOO [--only blazeface] [--photos 128]

Each photo is cut to 16:9, 9:16 and 32:9, at its start, its middle and its end. The control is the padded model on the
middle crops, shifted by 4 of the network's pixels. It shows how many detections cross the threshold by chance.
"""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.datasets.dataset import DataSet, Objects
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.overlaps import BOXES, overlaps_of
from nms_onnx.pipeline.trimming import count_sure
from nms_onnx.runtime.media.photos import read_photo
from scripts.benchmarks.harness import HEADS, list_photos, make_parser, print_header, print_row

IMAGENET_RGB = {"channels": "rgb", "mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375)}
IMAGENET_BGR = {"channels": "bgr", "mean": IMAGENET_RGB["mean"][::-1], "std": IMAGENET_RGB["std"][::-1]}
# The zoo's padded models whose objects its photos hold, with the options that they need.
MODELS: dict[str, dict[str, Any]] = {
    **{f"models/{name}_fp32_640": {} for name in ("yolo11n", "yolov8n", "yolov8n-seg", "yolov5n", "yolo11n-pose")},
    **{f"models/{name}": {} for name in ("yolo11n-face_qdq_640", "yolov10n_int8dyn_e2e", "yolox_nano_416")},
    **{f"models/{name}": {} for name in ("nanodet_m_320", "yunet_n_dynamic", "retinaface_mnet025", "blazeface_128")},
    **{f"found/{name}": {} for name in ("yolo26n_e2e", "yolov5lite_320", "scrfd_2.5g", "centerface", "palm_192")},
    **{f"found/{name}": {} for name in ("blazeface_full_192", "blazeface_back_256")},
    "found/yolox_nano_legacy": IMAGENET_RGB,
    "found/rtmdet_nano_person": IMAGENET_BGR | {"size": 320, "fit": "top-left", "pad": 114},
}
SHAPES = {"16:9": 16 / 9, "9:16": 9 / 16, "32:9": 32 / 9}
POSITIONS, MIDDLE = (0, 0.5, 1), 0.5
CONF, SHIFT = 0.05, 4
MOST_OVER_CONTROL, MOST_AP_DROP = 2, 1  # times the share that the control drops, and points


def find_window(size: tuple[int, int], aspect: float, position: float) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of the largest crop of that `aspect`, at `position` from 0 to 1 along the photo."""
    width, height = min(size[0], round(size[1] * aspect)), min(size[1], round(size[0] / aspect))
    left, top = round((size[0] - width) * position), round((size[1] - height) * position)
    return left, top, left + width, top + height


def crop_labels(objects: Objects, left: int, top: int, right: int, bottom: int) -> Objects:
    """An object that has less than half of its box in the crop counts neither as found nor as missed."""
    starts = objects.boxes[:, :2] - [left, top]
    starts, ends = np.clip([starts, starts + objects.boxes[:, 2:]], 0, [right - left, bottom - top])
    areas = (ends - starts).prod(axis=1)
    crowds = objects.crowds | (areas < objects.boxes[:, 2:].prod(axis=1) / 2)
    cropped = objects._replace(boxes=np.hstack([starts, ends - starts]), areas=areas, crowds=crowds)
    return cropped.take(np.flatnonzero(areas))


def detect_shifted(padded: Detector, crop: np.ndarray) -> Detections:
    """Detect with padding added before the crop's shorter side, so that only its place in the input changes."""
    steps = padded.record.head.preprocessing
    added = SHIFT * (2 if steps.fit == "letterbox" else 1) * max(crop.shape[:2]) / max(padded.record.input.size)
    x, y = (0, round(added)) if crop.shape[1] > crop.shape[0] else (round(added), 0)
    found = padded(np.pad(crop, ((y, 0), (x, 0), (0, 0)), constant_values=steps.pad))
    return Detections((found.boxes - [x, y, x, y]).clip(0), found.scores, found.classes)


def measure(padded: Detector, trimmed: Detector, data: DataSet) -> list[str]:
    """The cells of one model's row."""
    is_labelled = padded.record.head.scores.classes == len(data.categories)
    sure, ap_changes, control = [], [], []
    for aspect in SHAPES.values():
        pairs, scorers = [], [Scorer(BOXES, len(data.categories)) for _ in range(2 * is_labelled)]
        for photo, position in product(data.photos, POSITIONS):
            pixels = read_photo(photo)
            size = pixels.shape[1], pixels.shape[0]
            left, top, right, bottom = window = find_window(size, aspect, position)
            crop, objects = pixels[top:bottom, left:right], crop_labels(data.objects(photo, size), *window)
            pairs.append((padded(crop), trimmed(crop)))
            for scorer, found in zip(scorers, pairs[-1], strict=False):
                scorer.add(found, objects, overlaps_of(BOXES, found, objects))
            if position == MIDDLE:
                control.append((pairs[-1][0], detect_shifted(padded, crop)))
        sure.append(count_sure(pairs))
        ap_changes += np.diff([summarise(scorer.table()).ap for scorer in scorers]).tolist()
    by_chance, *kept = (each.both / max(1, each.padded) for each in (count_sure(control), *sure))
    loses = 1 - min(kept) > MOST_OVER_CONTROL * (1 - by_chance) or min(ap_changes, default=0) < -MOST_AP_DROP
    shapes = (f"{share:.0%} ({each.padded}, {each.trimmed})" for share, each in zip(kept, sure, strict=True))
    return [f"{by_chance:.0%}", *shapes, ", ".join(f"{x:+.1f}" for x in ap_changes), "yes" if loses else "no"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", default="", help="the models whose name holds this text")
    parser.add_argument("--photos", type=int, default=128)
    arguments = parser.parse_args()
    zoo = arguments.zoo
    data = open_data_set(list_photos(zoo, arguments.photos), zoo / "coco/instances.json", None, None)
    print_header("Model", "Shifted", *SHAPES, "Change in AP", "Loss")
    for name in (name for name in MODELS if arguments.only in name):
        options = MODELS[name] | {"head": HEADS.get(Path(name).name), "input": "image", "conf": CONF, "verify": False}
        results = (nms_onnx.append(zoo / f"{name}.onnx", trim_padding=trims, **options) for trims in (False, True))
        print_row(Path(name).name, *measure(*(Detector(result, threads=1) for result in results), data))


if __name__ == "__main__":
    main()
