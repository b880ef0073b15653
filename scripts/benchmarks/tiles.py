"""Measure `--tile` with YOLO11n on mosaics of COCO photos: AP and speed against SAHI, and memory for an 8K frame.

    pip install ultralytics sahi
    python -m scripts.benchmarks.tiles ZOO [grid rows memory]

Both sides run the same ONNX weights on one thread, with tiles of 640 pixels that
overlap by 0.2 and the whole frame, at confidence 0.05.
"""

import os

# NumPy and torch read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.core.timing import interleave
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.overlaps import BOXES, overlaps_of
from nms_onnx.runtime.media.photos import read_photo
from scripts.benchmarks.harness import YOLO11N, make_parser, print_header, print_row, run_python
from scripts.benchmarks.peers import BLANK, supply_session

CONF, TILE = 0.05, 640
DETECT_IN_8K = """
import sys, numpy as np
from nms_onnx import Detector
from nms_onnx.runtime.media.photos import read_photo
Detector(sys.argv[1], threads=1)(np.tile(read_photo(sys.argv[2])[:360, :480], (12, 16, 1)))
"""
Spot = tuple[int, int, int, float]  # a photo's frame, left, top and scale


def in_grid(photos: list[dict[str, Any]]) -> Iterator[Spot]:
    """Five frames of 6 x 4 cells, each 640x540."""
    for number, photo in enumerate(photos[:120]):
        frame, cell = divmod(number, 24)
        yield frame, cell % 6 * 640, cell // 6 * 540, min(640 / photo["width"], 540 / photo["height"])


def in_rows(photos: list[dict[str, Any]]) -> Iterator[Spot]:
    """Rows of four heights with no gaps, so that no seam follows a photo's edge and some objects outgrow a tile."""
    heights, row, left = (420, 750, 330, 500), 0, 0
    for photo in photos:
        if left + photo["width"] * heights[row % 4] / photo["height"] > 3000:
            row, left = row + 1, 0
        scale = heights[row % 4] / photo["height"]
        yield row // 4, left, sum(heights[: row % 4]), scale
        left += round(photo["width"] * scale)


LAYOUTS = {"grid": (in_grid, (3840, 2160)), "rows": (in_rows, (3000, 2000))}


def write_mosaics(zoo: Path, layout: str, folder: Path) -> None:
    labels, (arrange, size) = json.loads((zoo / "coco/instances.json").read_text()), LAYOUTS[layout]
    frames: dict[int, Image.Image] = {}
    boxes = []
    for entry, (number, left, top, scale) in zip(labels["images"], arrange(labels["images"]), strict=False):
        photo = Image.fromarray(read_photo(zoo / "coco/images" / entry["file_name"]))
        frame = frames.setdefault(number, Image.new("RGB", size, (114, 114, 114)))
        frame.paste(photo.resize((round(photo.width * scale), round(photo.height * scale))), (left, top))
        for box in labels["annotations"]:
            if box["image_id"] == entry["id"]:
                moved = (np.multiply(box["bbox"], scale) + np.array([left, top, 0, 0])).tolist()
                boxes.append(box | {"image_id": number, "bbox": moved, "area": moved[2] * moved[3]})
    folder.mkdir()
    for number, frame in frames.items():
        frame.save(folder / f"{number}.jpg", quality=95)
    images = [{"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]} for number in frames]
    (folder / "instances.json").write_text(json.dumps(labels | {"images": images, "annotations": boxes}))


def open_sahi(model: Path) -> Callable[[np.ndarray], Detections]:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    logging.getLogger("sahi").setLevel(logging.ERROR)  # it says for each frame that it merges by NMS
    with supply_session(model, threads=1):
        peer = AutoDetectionModel.from_pretrained("ultralytics", str(model), confidence_threshold=CONF, device="cpu")
        peer.perform_inference(BLANK)

    def detect(frame: np.ndarray) -> Detections:
        result = get_sliced_prediction(frame, peer, slice_height=TILE, slice_width=TILE, verbose=0)
        found = sorted(result.object_prediction_list, key=lambda each: -each.score.value)
        boxes = np.array([each.bbox.to_xyxy() for each in found])
        return Detections(boxes, np.array([x.score.value for x in found]), np.array([x.category.id for x in found]))

    return detect


def record_results(detect: Callable[[np.ndarray], Detections], found: list[Detections]) -> Callable[[np.ndarray], None]:
    return lambda frame: found.append(detect(frame))


def compare(zoo: Path, layout: str, folder: Path, detectors: dict[str, Callable[[np.ndarray], Detections]]) -> None:
    write_mosaics(zoo, layout, folder / layout)
    data = open_data_set(folder / layout, folder / layout / "instances.json", None, None)
    results: dict[str, list[Detections]] = {name: [] for name in detectors}
    calls = {name: record_results(detect, results[name]) for name, detect in detectors.items()}
    for name, timing in interleave(calls, map(read_photo, data.photos), warmup=0).items():
        scorer = Scorer(BOXES, len(data.categories))
        for path, found in zip(data.photos, results[name], strict=True):
            objects = data.objects(path, LAYOUTS[layout][1])
            scorer.add(found, objects, overlaps_of(BOXES, found, objects))
        ap = summarise(scorer.table()).ap
        print_row(layout, name, f"{ap:.1f}", f"{timing.median_ms:.0f}", f"{timing.ratio:.2f}x")


def main() -> None:
    arguments = make_parser(__doc__, [*LAYOUTS, "memory"]).parse_args()
    zoo, parts = arguments.zoo, arguments.parts
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiled = nms_onnx.append(zoo / YOLO11N, folder / "tiled.onnx", input="image", tile=TILE, conf=CONF, verify=False)
        if layouts := [part for part in parts if part in LAYOUTS]:
            whole = nms_onnx.append(zoo / YOLO11N, input="image", conf=CONF, verify=False)
            ours = {"`--tile 640`": Detector(tiled, threads=1), "no tiles": Detector(whole, threads=1)}
            detectors = {"SAHI": open_sahi(zoo / YOLO11N), **ours}
            print_header("Mosaics", "Run by", "AP", "Time a frame, ms", "Speed", text=2)
            for layout in layouts:
                compare(zoo, layout, folder, detectors)
        if "memory" in parts:
            peak = run_python(DETECT_IN_8K, tiled.path, zoo / "coco/images/000000000139.jpg").peak_megabytes
            print(f"\nPeak memory for a 7680x4320 frame, which is itself 100 MB: {peak:.0f} MB")


if __name__ == "__main__":
    main()
