"""Measure `--tile` with YOLO11n on mosaics of COCO photos: AP and speed against SAHI, and memory for an 8K frame.

    pip install ultralytics sahi
    python scripts/benchmark_tiles.py ZOO [grid rows memory]

ZOO holds models/ and coco/. Both sides run the same ONNX weights on one thread, with tiles of 640 pixels that
overlap by 0.2 and the whole frame, at confidence 0.05.
"""

import os

# NumPy, torch and Ultralytics read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
os.environ["YOLO_VERBOSE"] = "False"

import argparse
import json
import logging
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnxruntime as ort
from PIL import Image

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.core.timing import interleave
from nms_onnx.evaluation.average_precision import Scorer, summarise
from nms_onnx.evaluation.datasets.labels import open_data_set
from nms_onnx.evaluation.overlaps import BOXES, overlaps_of
from nms_onnx.runtime.media.photos import read_photo

MODEL, CONF, TILE = "models/yolo11n_fp32_640.onnx", 0.05, 640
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


def sahi(model: Path) -> Callable[[np.ndarray], Detections]:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    logging.getLogger("sahi").setLevel(logging.ERROR)  # it says for each frame that it merges by NMS
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with mock.patch("onnxruntime.InferenceSession", return_value=session) as opened:  # it has no option for threads
        peer = AutoDetectionModel.from_pretrained("ultralytics", str(model), confidence_threshold=CONF, device="cpu")
        peer.perform_inference(np.zeros((64, 64, 3), np.uint8))
    opened.assert_called()

    def detect(frame: np.ndarray) -> Detections:
        result = get_sliced_prediction(frame, peer, slice_height=TILE, slice_width=TILE, verbose=0)
        found = sorted(result.object_prediction_list, key=lambda each: -each.score.value)
        boxes = np.array([each.bbox.to_xyxy() for each in found])
        return Detections(boxes, np.array([x.score.value for x in found]), np.array([x.category.id for x in found]))

    return detect


def recording(detect: Callable[[np.ndarray], Detections], found: list[Detections]) -> Callable[[np.ndarray], None]:
    return lambda frame: found.append(detect(frame))


def compare(zoo: Path, layout: str, folder: Path, detectors: dict[str, Callable[[np.ndarray], Detections]]) -> None:
    write_mosaics(zoo, layout, folder / layout)
    data = open_data_set(folder / layout, folder / layout / "instances.json", None, None)
    results: dict[str, list[Detections]] = {name: [] for name in detectors}
    calls = {name: recording(detect, results[name]) for name, detect in detectors.items()}
    for name, timing in interleave(calls, map(read_photo, data.photos), warmup=0).items():
        scorer = Scorer(BOXES, len(data.categories))
        for path, found in zip(data.photos, results[name], strict=True):
            objects = data.objects(path, LAYOUTS[layout][1])
            scorer.add(found, objects, overlaps_of(BOXES, found, objects))
        ap = summarise(scorer.table()).ap
        print(f"| {layout} | {name} | {ap:.1f} | {timing.median_ms:.0f} ms | {timing.ratio:.2f} |", flush=True)


def peak_megabytes(model: Path, photo: Path) -> float:
    """Of this process, which Linux tells, after one 8K frame."""
    Detector(model, threads=1)(np.tile(read_photo(photo)[:360, :480], (12, 16, 1)))
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", help="any of grid, rows and memory; all by default")
    arguments = parser.parse_args()
    zoo, parts = arguments.zoo, arguments.parts or [*LAYOUTS, "memory"]
    if unknown := set(parts) - {*LAYOUTS, "memory"}:
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiled = nms_onnx.append(zoo / MODEL, folder / "tiled.onnx", input="image", tile=TILE, conf=CONF, verify=False)
        if layouts := [part for part in parts if part in LAYOUTS]:
            whole = nms_onnx.append(zoo / MODEL, input="image", conf=CONF, verify=False)
            ours = {"`--tile 640`": Detector(tiled, threads=1), "no tiles": Detector(whole, threads=1)}
            detectors = {"SAHI": sahi(zoo / MODEL), **ours}
            print("| Mosaics | Run by | AP | Time a frame | Ratio |\n|---|---|--:|--:|--:|")
            for layout in layouts:
                compare(zoo, layout, folder, detectors)
        if "memory" in parts:
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process that has run nothing else
                peak = pool.apply(peak_megabytes, (folder / "tiled.onnx", zoo / "coco/images/000000000139.jpg"))
            print(f"\nPeak memory for a 7680x4320 frame, which is itself 100 MB: {peak:.0f} MB")


if __name__ == "__main__":
    main()
