"""How `tune` spends its time, and how `eval` grows with the number of labelled photos.

    python -m scripts.benchmarks.labels ZOO [--photos 1000,4000] [--models yolo11n_fp32_640,yolox_nano_416]

The large data sets are links to a few generated scenes, 50 to a folder, under names that repeat in every folder.
"""

import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import nms_onnx
from nms_onnx.cli.demo.scenes import NAMES, make_scene
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.tuning import api
from scripts.benchmarks.harness import DEMO, make_parser, print_header, print_row, run_python

SCENES, SIDE = 50, 128
EVALUATE = """
import json, sys
from nms_onnx import evaluate
(result,) = evaluate(sys.argv[1], **json.loads(sys.argv[2]), threads=1)
print(result.ap)
"""


def time_tuning(zoo: Path, name: str) -> None:
    """The run ends when `collect_candidates` returns, and all that follows is the search."""
    model, marks, collect = nms_onnx.append(zoo / f"models/{name}.onnx", verify=False), [], api.collect_candidates

    def time_collection(*arguments: object) -> object:
        marks.append(time.perf_counter())
        result = collect(*arguments)
        marks.append(time.perf_counter())
        return result

    with mock.patch.object(api, "collect_candidates", time_collection):
        tuning = api.tune(model, zoo / "coco/images", zoo / "coco/instances.json", threads=1)
    run, search = marks[1] - marks[0], time.perf_counter() - marks[1]
    figures = (f"{each.f1:.1f}" for each in (tuning.before.quality, tuning.tuned.quality, tuning.held_out))
    print_row(name, f"{run:.2f}", f"{search:.2f}", f"{search / run:.0%}", *figures)


def write_data_set(folder: Path, photos: int) -> None:
    """The same labels as YOLO files beside the photos, and as COCO JSON."""
    scenes = [make_scene(seed, SIDE) for seed in range(SCENES)]
    boxes = [np.hstack([each.boxes[:, :2], each.boxes[:, 2:] - each.boxes[:, :2]]).astype(float) for each in scenes]
    for number, (scene, own) in enumerate(zip(scenes, boxes, strict=True)):
        scene.image.save(folder / f"{number}.jpg")
        centred = np.hstack([own[:, :2] + own[:, 2:] / 2, own[:, 2:]]) / SIDE
        np.savetxt(folder / f"{number}.txt", np.column_stack([scene.classes, centred]), "%g")
    coco: dict[str, list] = {"images": [], "annotations": []}
    for photo in range(photos):
        camera, number = divmod(photo, SCENES)
        home = folder / "photos" / f"camera{camera}"
        home.mkdir(parents=True, exist_ok=True)
        for name in (f"{number}.jpg", f"{number}.txt"):
            (home / name).symlink_to(folder / name)
        coco["images"].append({"id": photo, "file_name": f"camera{camera}/{number}.jpg"})
        for category, box in zip(scenes[number].classes.tolist(), boxes[number].tolist(), strict=True):
            coco["annotations"].append({"image_id": photo, "category_id": category, "bbox": box})
    coco["categories"] = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    (folder / "labels.json").write_text(json.dumps(coco))
    (folder / "data.yaml").write_text(json.dumps({"val": "photos", "names": NAMES}))


def time_evaluation(photos: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data_set(folder, photos)
        nms_onnx.append(DEMO, folder / "model.onnx", size=SIDE, verify=False)
        kinds = {
            "YOLO": {"images": None, "labels": None, "data": f"{folder}/data.yaml"},
            "COCO": {"images": f"{folder}/photos", "labels": f"{folder}/labels.json", "data": None},
        }
        for kind, given in kinds.items():
            start = time.perf_counter()
            open_data_set(**given, split=None)
            finding = time.perf_counter() - start
            done = run_python(EVALUATE, folder / "model.onnx", json.dumps(given))
            figures = f"{finding:.2f}", f"{done.seconds:.1f}", f"{done.peak_megabytes:.0f}", f"{float(done.output):.2f}"
            print_row(kind, f"{photos:,}", *figures)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", default="1000,4000")
    parser.add_argument("--models", default="yolo11n_fp32_640,yolox_nano_416")
    options = parser.parse_args()
    print_header("`tune`", "Run, s", "Search, s", "Share", "F1 before", "Tuned", "Held out")
    for name in filter(None, options.models.split(",")):
        time_tuning(options.zoo, name)
    print_header("`eval`", "Photos", "Finding labels, s", "In all, s", "Peak MB", "AP")
    for photos in filter(None, options.photos.split(",")):
        time_evaluation(int(photos))


if __name__ == "__main__":
    main()
