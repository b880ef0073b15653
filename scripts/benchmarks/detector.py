"""Measure `Detector`: its speed against Ultralytics, resizing, masks, import time and memory.

pip install ultralytics
python -m scripts.benchmarks.detector ZOO [speed resizing small masks finished import memory]
"""

import os

# NumPy and torch read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import shutil
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import nms_onnx
from nms_onnx import Detections, Detector
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import cpu_time, interleave
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import load
from nms_onnx.runtime.masks import Masks
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from scripts.benchmarks.harness import (
    RUN_CLI,
    ULTRALYTICS_EXPORT,
    call_in_new_process,
    list_photos,
    make_parser,
    print_header,
    print_row,
    read_frames,
    resident_megabytes,
    run_python,
)
from scripts.benchmarks.peers import export_at_640x384, open_ours, open_ultralytics, read_bgr_frames

MODEL = "yolo11n_fp32_640"
MASKS = 20
SMALLEST = ("blazeface_128", "fastestdet_352", "ultraface_rfb320_decoded", "yunet_n_dynamic")
SMALL_MODEL = "fastestdet_352"  # the memory runs are long, so they use the quickest detector of 80 classes


def write_model(zoo: Path, name: str, folder: Path, **options: Any) -> Path:
    output = folder / f"{name} {' '.join(f'{key}={value}' for key, value in options.items())}.onnx"
    if not output.exists():
        nms_onnx.append(zoo / "models" / f"{name}.onnx", output, verify=False, **options)
    return output


def speed(zoo: Path, folder: Path, runs: int) -> None:
    """From a BGR frame to boxes."""
    export = zoo / ULTRALYTICS_EXPORT
    image = {"`--input image`": write_model(zoo, MODEL, folder, input="image", frame_format="bgr")}
    others = {
        "`--input image --no-trim-padding`": write_model(
            zoo, MODEL, folder, input="image", frame_format="bgr", trim_padding=False
        ),
        "tensor input, `--trim-padding`": write_model(zoo, MODEL, folder, trim_padding=True),
    }
    contests = [
        ((1280, 720), 1, "640x640 with NMS", export, image | others),
        ((1280, 720), 2, "640x640 with NMS", export, image),
        ((1920, 1080), 1, "640x640 with NMS", export, image),
        ((720, 1280), 1, "640x640 with NMS", export, image),
        ((1280, 720), 1, "640x384", export_at_640x384(zoo, folder), image),
    ]
    labels = ("Frame", "Threads", "Ultralytics' export", "Detector")
    print_header(*labels, "Its `predict`, ms", "Ours, ms", "Speed", "Its boxes", "Ours", text=len(labels))
    for size, threads, peer_name, peer, models in contests:
        calls = {"peer": open_ultralytics(peer, threads)}
        calls |= {name: open_ours(path, threads) for name, path in models.items()}
        bgr = read_bgr_frames(zoo, size, runs)
        boxes = {name: sum(len(call(frame)) for frame in bgr[:8]) for name, call in calls.items()}
        theirs, *timings = interleave(calls, bgr).values()
        for timing in timings:
            times = f"{theirs.median_ms:.1f}", f"{timing.median_ms:.1f}", f"{timing.ratio:.2f}x"
            counts = boxes["peer"], boxes[timing.name]
            print_row(f"{size[0]}x{size[1]}", threads, peer_name, timing.name, *times, *counts)


def resizing(zoo: Path, folder: Path, runs: int) -> None:
    """From a frame to the network's input alone, with and without antialiasing."""
    calls: dict[str, Callable[[np.ndarray], object]] = {}
    for antialias, suffix in ((True, ""), (False, ", `--no-antialias`")):
        editor = Editor(load(write_model(zoo, MODEL, folder, input="image", antialias=antialias)).proto)
        editor.set_outputs(["images"])
        session = open_session(editor.finish().SerializeToString(), threads=1)
        calls[f"In the graph{suffix}"] = lambda frame, run=session.run: run(None, {"image": frame[None]})
        record = Detector(write_model(zoo, MODEL, folder, trim_padding=True, antialias=antialias)).record
        calls[f"In Detector{suffix}"] = make_preprocessor(record, MODEL).prepare
    print_header("Frame", *calls)
    for size in ((1280, 720), (1920, 1080), (3840, 2160), (7680, 4320)):
        timings = interleave(calls, read_frames(zoo, size, 1) * runs).values()
        print_row(f"{size[0]}x{size[1]}", *(f"{timing.median_ms:.1f} ms" for timing in timings))


def small_models(zoo: Path, folder: Path, runs: int) -> None:
    """The saved model with `--input image`, against OpenCV's averaging resize and then the original, with no NMS."""
    cv2.setNumThreads(1)
    sizes = (640, 480), (1280, 720), (1366, 768), (1920, 1080)
    print_header("Model", *(f"{width}x{height}" for width, height in sizes))
    for name in SMALLEST:
        path = write_model(zoo, name, folder, input="image")
        preprocessor, session = make_preprocessor(Detector(path).record, name), open_session(path, threads=1)
        calls = {
            "pair": partial(resize_and_run, open_session(zoo / f"models/{name}.onnx", threads=1), preprocessor),
            "ours": lambda frame, run=session.run: run(None, {"image": frame[None]}),
        }
        timings = [interleave(calls, read_frames(zoo, size, 8) * (runs // 4), clock=cpu_time)["ours"] for size in sizes]
        print_row(name, *(f"{timing.ratio:.2f}x ({timing.median_ms:.1f} ms)" for timing in timings))


def resize_and_run(session: Any, preprocessor: Preprocessor, frame: np.ndarray) -> object:
    """The same steps as the graph's, at the same size."""
    steps, placement = preprocessor.steps, preprocessor.placement_in_graph(frame)
    (left, top), (right, bottom) = placement.margin, np.subtract(placement.padded, placement.resized) - placement.margin
    small = cv2.resize(frame, placement.resized, interpolation=cv2.INTER_AREA)
    padded = cv2.copyMakeBorder(small, top, bottom, left, right, cv2.BORDER_CONSTANT, value=[steps.pad] * 3)
    if preprocessor.network.axes == "nhwc":
        tensor = (padded[None].astype(np.float32) - steps.mean[0]) / steps.std[0]
    else:
        mean = np.broadcast_to(steps.mean, 3).tolist()
        tensor = cv2.dnn.blobFromImage(padded, 1 / steps.std[0], mean=mean, swapRB=steps.channels == "bgr")
    return session.run(None, {session.get_inputs()[0].name: tensor})


def finished_masks(zoo: Path, folder: Path, runs: int) -> None:
    """What `--masks 64` adds for 20 detections, and how near its masks are to those from the prototypes."""
    options = {"input": "image", "conf": 0.01, "max_det": MASKS}
    plain, finished = (
        Detector(write_model(zoo, "yolov8n-seg_fp32_640", folder, masks=side, **options), threads=1)
        for side in (None, 64)
    )
    photos = [photo for photo in read_frames(zoo, (1280, 720), runs) if len(plain(photo)) == MASKS]
    overlaps = [
        np.count_nonzero(a.pixels & b.pixels) / np.count_nonzero(a.pixels | b.pixels)
        for photo in photos
        for a, b in zip(plain(photo).masks, finished(photo).masks, strict=True)
        if a.pixels.any()
    ]
    without, with_masks = interleave({"plain": plain, "finished": finished}, photos * 3).values()
    added = without.median_ms * (1 / with_masks.ratio - 1)
    print(f"--masks 64 adds {added:.1f} ms for {MASKS} detections; mean IoU {statistics.mean(overlaps):.3f}")


def masks(zoo: Path, folder: Path, runs: int) -> None:
    """The masks of the 20 best detections in 1920x1080 frames, at a threshold low enough to give that many."""
    detector = Detector(write_model(zoo, "yolov8n-seg_fp32_640", folder, input="image", conf=0.01), threads=1)
    found = [each[:MASKS] for each in detector(read_frames(zoo, (1920, 1080), runs)) if len(each) >= MASKS]
    (timing,) = interleave({"crops": lambda each: list(each.masks)}, found).values()
    overlaps = [overlap for each in found for overlap in overlaps_with_full_frame(each)]
    print(f"{MASKS} masks at 1080p, {len(found)} frames: median {timing.median_ms:.1f} ms, p95 {timing.p95_ms:.1f} ms")
    print(f"IoU with full-frame masks: mean {statistics.mean(overlaps):.5f}, lowest {min(overlaps):.5f}")


def overlaps_with_full_frame(found: Detections) -> list[float]:
    """The plain way: enlarge all the logits to the frame's scale with OpenCV, then cut to frame and box."""
    assert isinstance(found.masks, Masks)
    size, network, prototypes = found.masks.size, found.masks.network, found.masks.prototypes
    (placement,) = found.masks.placements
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
    seconds = [float(run_python(code).output) for _ in range(9)]
    print(f"from nms_onnx import Detector: median {statistics.median(seconds):.3f} s")


def memory(zoo: Path, folder: Path, runs: int) -> None:
    model = write_model(zoo, SMALL_MODEL, folder, input="image")
    sources = list_photos(zoo)
    for count in (len(sources), 1000):
        photos = folder / f"photos{count}"
        photos.mkdir()
        for number, source in enumerate(islice(cycle(sources), count)):
            shutil.copy(source, photos / f"{number}.jpg")
        outputs = ["--json", folder / "results.json", "--draw", folder / "drawn"]
        peak = run_python(RUN_CLI, "detect", model, photos, "--threads", 1, *outputs).peak_megabytes
        print(f"detect --json --draw on {count:,} photos: peak {peak:.0f} MB")
    sizes = call_in_new_process(shared_by_threads, zoo, model)
    changing = call_in_new_process(changing_sizes, zoo, write_model(zoo, MODEL, folder, input="image"))
    print("MB after each 100 of 500 frames of changing sizes:", *changing)
    print("MB after each 1,000 of 10,000 frames through one Detector from 4 threads:", *sizes)


def shared_by_threads(zoo: Path, model: Path) -> list[int]:
    detector, photos = Detector(model, threads=1), read_frames(zoo, (1280, 720), 10)
    expected = [found.boxes for found in detector(photos)]
    sizes = []
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            results = pool.map(detector, islice(cycle(photos), 1000))
            if not all(np.array_equal(found.boxes, boxes) for found, boxes in zip(results, cycle(expected))):
                raise RuntimeError("results differ between threads")
            sizes.append(round(resident_megabytes()))
    return sizes


def changing_sizes(zoo: Path, model: Path) -> list[int]:
    detector, (photo,) = Detector(model, threads=1), read_frames(zoo, (1920, 1920), 1)
    sizes = []
    for hundred in np.random.default_rng(0).integers(100, 1921, (5, 100, 2)):
        for width, height in hundred:
            detector(photo[:height, :width])
        sizes.append(round(resident_megabytes()))
    return sizes


def main() -> None:
    parts = {
        "speed": speed,
        "resizing": resizing,
        "small": small_models,
        "masks": masks,
        "finished": finished_masks,
        "import": import_time,
        "memory": memory,
    }
    parser = make_parser(__doc__, parts)
    parser.add_argument("--runs", type=int, default=40, help="frames to time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            parts[part](arguments.zoo, Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
