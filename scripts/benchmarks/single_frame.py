"""Time a 1280x720 frame to boxes on one thread, against the best that the owner of a .pt file can export.

    pip install ultralytics openvino nncf
    python -m scripts.benchmarks.single_frame ZOO [yolo11n yolov8n] [--runs 40]

The peers are an export at the frame's own shape, with OpenCV before and after it, and Ultralytics' `predict` at
640x640. Times are CPU times. Whatever is calibrated gets the first 32 photos, and all are timed on later ones.
"""

import os

# NumPy and torch read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nms_onnx
from nms_onnx.core.timing import interleave
from scripts.benchmarks import peers
from scripts.benchmarks.harness import ULTRALYTICS_EXPORT, YOLO11N, list_photos, make_parser, print_header, print_row

FRAME, GIVEN = (1280, 720), 32
YOLOV8N = "models/yolov8n_fp32_640.onnx"
MODELS = {"yolo11n": (YOLO11N, ULTRALYTICS_EXPORT), "yolov8n": (YOLOV8N, YOLOV8N)}  # the file, and that of `predict`
PREDICT, FLOAT, FLOAT_OPENVINO, NNCF = (
    "Ultralytics' `predict`",
    "640x384 export",
    "640x384 export on OpenVINO",
    "NNCF's int8 of it on OpenVINO",
)


def list_ours(photos: list[Path]) -> dict[str, dict[str, Any]]:
    """The options of `append` for each of our rows. Those for OpenVINO run there, and the others in `Detector`."""
    frames = {"input": "image", "frame_format": "bgr"}
    openvino = {"target": "openvino", **frames, "frame": FRAME}
    return {
        "nms-onnx": frames,
        "`--cascade`": {**frames, "cascade": photos},
        "`--int8`": {**frames, "int8": photos},
        "`--target openvino`": openvino,
        "`--target openvino --int8`": {**openvino, "int8": photos},
        "the same, with OpenCV before it": {"target": "openvino", "size": peers.EXPORT_SIZE, "int8": photos},
    }


def open_contenders(zoo: Path, name: str, folder: Path) -> dict[str, peers.Predictor]:
    original, for_predict = MODELS[name]
    export = peers.export_at_640x384(zoo, folder, original)
    with redirect_stdout(sys.stderr):  # they print their progress
        quantised = peers.quantise_with_nncf(export, peers.read_bgr_frames(zoo, FRAME, GIVEN))
        calls = {PREDICT: peers.open_ultralytics(zoo / for_predict, threads=1)}
    calls[FLOAT] = peers.wrap_in_opencv(peers.run_on_onnxruntime(export))
    calls[FLOAT_OPENVINO] = peers.wrap_in_opencv(peers.run_on_openvino(export))
    calls[NNCF] = peers.wrap_in_opencv(peers.run_on_openvino(quantised))
    for number, (label, options) in enumerate(list_ours(list_photos(zoo, GIVEN)).items()):
        path = folder / f"{name}_{number}.onnx"
        nms_onnx.append(zoo / original, path, verify=False, **options)
        if options.get("target") == "openvino":
            calls[label] = peers.open_ours_on_openvino(path, takes_frames="input" in options)
        else:
            calls[label] = peers.open_ours(path, threads=1)
    return calls


def main() -> None:
    parser = make_parser(__doc__, MODELS)
    parser.add_argument("--runs", type=int, default=40, help="frames to time")
    arguments = parser.parse_args()
    frames = peers.read_bgr_frames(arguments.zoo, FRAME, GIVEN + arguments.runs)[GIVEN:]
    with TemporaryDirectory() as folder:
        contests = {name: open_contenders(arguments.zoo, name, Path(folder)) for name in arguments.parts}
    print_header("Model", "Run as", "ms", "Over `predict`", "Over the best float export", "Over NNCF", "Boxes", text=2)
    for name, calls in contests.items():
        timings = interleave(calls, frames, clock=time.process_time)  # OpenVINO may work on a thread of its own
        baselines = 1, max(timings[FLOAT].ratio, timings[FLOAT_OPENVINO].ratio), timings[NNCF].ratio
        for label, timing in timings.items():
            boxes = sum(len(calls[label](frame)) for frame in frames[:8])  # shows that the same work was timed
            speeds = (f"{timing.ratio / baseline:.2f}x" for baseline in baselines)
            print_row(name, label, f"{timing.median_ms:.1f}", *speeds, boxes)


if __name__ == "__main__":
    main()
