"""Measure `Detector` on one thread: its speed against Ultralytics, its overhead, masks, import time and memory.

    pip install ultralytics
    python scripts/benchmark_detector.py ZOO [speed masks import memory]

ZOO holds models/, peers/yolo11n_ultralytics_nms.onnx and coco/images/.
"""

import os

# NumPy, torch and Ultralytics read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")

import argparse
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import onnxruntime as ort
import psutil

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.base.timing import interleave
from nms_onnx.media.photos import find_photos, read_photo
from nms_onnx.reference.preprocess import place

MASKS = 20
SMALL_MODEL = "fastestdet_352"  # the memory runs are long, so they use the quickest detector of 80 classes


def frames(zoo: Path, size: tuple[int, int], count: int) -> list[np.ndarray]:
    return [cv2.resize(read_photo(photo), size) for photo in find_photos(zoo / "coco/images")[:count]]


def appended(zoo: Path, name: str, folder: Path, **options: object) -> Path:
    output = folder / f"{name}_{options.get('input', 'tensor')}.onnx"
    nms_onnx.append(zoo / "models" / f"{name}.onnx", output, **options)
    return output


def speed(zoo: Path, folder: Path, runs: int) -> None:
    """From a 1280x720 frame to boxes. Each side gets the frame in its own channel order."""
    from ultralytics import YOLO

    rgb = frames(zoo, (1280, 720), runs)
    pairs = [(frame, np.ascontiguousarray(frame[..., ::-1])) for frame in rgb]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    path = zoo / "peers/yolo11n_ultralytics_nms.onnx"
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    peer = YOLO(path, task="detect")
    with mock.patch("onnxruntime.InferenceSession", return_value=session) as opened:  # it has no option for threads
        peer.predict(pairs[0][1], device="cpu", verbose=False)
    opened.assert_called_once()
    limit_threads()
    image, tensor = (
        Detector(appended(zoo, "yolo11n_fp32_640", folder, input=kind), threads=1) for kind in ("image", "tensor")
    )
    calls = {
        "Ultralytics predict": lambda pair: peer.predict(pair[1], device="cpu", verbose=False)[0].boxes,
        "Detector, --input image": lambda pair: image(pair[0]),
        "Detector, --input tensor": lambda pair: tensor(pair[0]),
    }
    for name, timing in interleave(calls, pairs).items():
        boxes = sum(len(calls[name](pair)) for pair in pairs[:10])
        print(f"{name:<26}{timing.median_ms:7.1f} ms  {timing.ratio:.2f}x  ({boxes} boxes in the first 10 frames)")
    for name, detector in (("image", image), ("tensor", tensor)):
        print(f"Added to the session's run, --input {name}: {overhead(detector, rgb):.3f} ms")


def limit_threads() -> None:
    import torch

    torch.set_num_threads(1)
    cv2.setNumThreads(1)


def overhead(detector: Detector, photos: list[np.ndarray]) -> float:
    """The median time of a call outside its session's run. Both come from the same call, so drift cancels."""
    run, inside, outside = detector.session.run, [], []

    def timed_run(*arguments: object) -> object:
        start = time.perf_counter()
        outputs = run(*arguments)
        inside.append(time.perf_counter() - start)
        return outputs

    with mock.patch.object(detector.session, "run", timed_run):
        for photo in photos:
            start = time.perf_counter()
            detector(photo)
            outside.append(time.perf_counter() - start - inside[-1])
    return 1000 * statistics.median(outside)


def masks(zoo: Path, folder: Path, runs: int) -> None:
    """The masks of the 20 best detections in 1920x1080 frames, at a threshold low enough to give that many."""
    detector = Detector(appended(zoo, "yolov8n-seg_fp32_640", folder, input="image", conf=0.01), threads=1)
    found = [each[:MASKS] for each in detector(frames(zoo, (1920, 1080), runs)) if len(each) >= MASKS]
    (timing,) = interleave({"crops": lambda each: list(each.masks)}, found).values()
    overlaps = [overlap for each in found for overlap in overlaps_with_full_frame(each)]
    print(f"{MASKS} masks at 1080p, {len(found)} frames: median {timing.median_ms:.1f} ms, p95 {timing.p95_ms:.1f} ms")
    print(f"IoU with full-frame masks: mean {statistics.mean(overlaps):.5f}, lowest {min(overlaps):.5f}")


def overlaps_with_full_frame(found: Detections) -> list[float]:
    """The plain way: enlarge all the logits to the frame's scale with OpenCV, then cut to frame and box."""
    assert found.masks
    size, network, prototypes = found.masks.size, found.masks.network, found.masks.prototypes
    placement = place(size, network, "letterbox")
    padded, (left, top) = (np.rint(pair * placement.scale).astype(int) for pair in (network, placement.margin))
    x, y = np.arange(size[0]) + 0.5, np.arange(size[1])[:, None] + 0.5
    overlaps = []
    for (x1, y1, x2, y2), weights, ours in zip(found.boxes, found.masks.coefficients, found.masks.full(), strict=True):
        logits = cv2.resize(np.tensordot(weights, prototypes, 1), padded)[top : top + size[1], left : left + size[0]]
        plain = (logits > 0) & ((x >= x1) & (x < x2)) & ((y >= y1) & (y < y2))
        if union := np.count_nonzero(plain | ours):
            overlaps.append(np.count_nonzero(plain & ours) / union)
    return overlaps


def import_time(zoo: Path, folder: Path, runs: int) -> None:
    code = "import time; t = time.perf_counter(); from nms_onnx import Detector; print(time.perf_counter() - t)"
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(9)]
    print(f"from nms_onnx import Detector: median {statistics.median(seconds):.3f} s")


def memory(zoo: Path, folder: Path, runs: int) -> None:
    model = appended(zoo, SMALL_MODEL, folder, input="image")
    sources = find_photos(zoo / "coco/images")
    for count in (len(sources), 1000):
        photos = folder / f"photos{count}"
        photos.mkdir()
        for number, source in enumerate(islice(cycle(sources), count)):
            shutil.copy(source, photos / f"{number}.jpg")
        outputs = ["--json", folder / "results.json", "--draw", folder / "drawn"]
        peak = peak_megabytes([sys.executable, "-m", "nms_onnx", "detect", model, photos, "--threads", "1", *outputs])
        print(f"detect --json --draw on {count:,} photos: peak {peak:.0f} MB")
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # a process that has run nothing else
        sizes = pool.apply(shared_by_threads, (zoo, model))
    print("MB after each 1,000 of 10,000 frames through one Detector from 4 threads:", *sizes)


def peak_megabytes(command: list[object]) -> float:
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak / 1e6


def shared_by_threads(zoo: Path, model: Path) -> list[int]:
    detector, photos = Detector(model, threads=1), frames(zoo, (1280, 720), 10)
    expected = [found.boxes for found in detector(photos)]
    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            results = pool.map(detector, islice(cycle(photos), 1000))
            if not all(np.array_equal(found.boxes, boxes) for found, boxes in zip(results, cycle(expected))):
                raise RuntimeError("results differ between threads")
            sizes.append(round(psutil.Process().memory_info().rss / 1e6))
    return sizes


def main() -> None:
    parts = {"speed": speed, "masks": masks, "import": import_time, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--runs", type=int, default=60, help="frames to time")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or parts:
            parts[part](arguments.zoo, Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
