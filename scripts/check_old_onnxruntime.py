"""Check that saved models give the same results under an old ONNX Runtime, which gets a venv of its own.

    python scripts/check_old_onnxruntime.py ZOO [--version 1.20.1]

ZOO holds models/ and coco/. The exit status is 1 if a model fails or differs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import nms_onnx
from nms_onnx.media.photos import find_photos, read_photo
from nms_onnx.runtime.intake import intake_of

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import ZOO_HEADS, runner

CASES: list[tuple[str, dict[str, Any]]] = [
    ("yolo11n_fp32_640", {}),
    ("yolo11n_fp32_640", {"pushdown": False, "multi_label": True}),
    ("yolo11n_fp32_640", {"input": "image", "runtime_thresholds": True}),
    ("yolo11n_fp32_640", {"target": "gpu"}),
    ("yolo11n_fp32_640", {"target": "npu", "input": "image", "frame": "640x480"}),
    ("yolo11n-pose_fp32_640", {"layout": "packed"}),
    ("yolov8n-seg_fp32_640", {}),
    ("yolov8n_fp32_dynamic", {"layout": "flat"}),
    ("yolov5n_fp32_3heads", {}),
    ("yolox_nano_416", {"input": "image"}),
    ("picodet_s_320", {}),
    ("ultraface_rfb320_decoded", {}),
    ("yunet_n_dynamic", {}),
]
# All that the old environment runs: MODEL, then files of inputs, each of which it replaces with the outputs.
RUN_OLD = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession(sys.argv[1], options)
for path in sys.argv[2:]:
    values = session.run(None, dict(numpy.load(path)))
    numpy.savez(path, **{output.name: value for output, value in zip(session.get_outputs(), values)})
"""


def install(version: str, folder: Path) -> Path:
    venv.create(folder, with_pip=True)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", f"onnxruntime=={version}"], check=True)
    return python


def largest_difference(python: Path, original: Path, options: dict[str, Any], photos: list[Any], folder: Path) -> float:
    """Over every output. Raises RuntimeError with the old version's message if it cannot run the model."""
    path = folder / "model.onnx"
    record = nms_onnx.append(original, path, head=ZOO_HEADS.get(original.stem), verify=False, **options).record
    intake, current = intake_of(record, path), runner(path)
    inputs = {folder / f"{n}.npz": {intake.name: intake.prepare(photo)[0]} for n, photo in enumerate(photos)}
    for file, feeds in inputs.items():
        np.savez(file, **feeds)  # type: ignore[arg-type]
    done = subprocess.run([python, "-c", RUN_OLD, path, *inputs], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}")
    pairs = [(np.load(file)[name], new) for file, feeds in inputs.items() for name, new in current(**feeds).items()]
    if not any(new.any() for _, new in pairs):
        raise RuntimeError("nothing was detected, so nothing was compared")
    return float(np.max([np.abs(old - new).max(initial=0) if old.shape == new.shape else np.inf for old, new in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--version", default="1.20.1")
    arguments = parser.parse_args()
    photos = [read_photo(path) for path in find_photos(arguments.zoo / "coco")[:2]]
    photos.append(np.zeros_like(photos[0]))
    passed = True
    with tempfile.TemporaryDirectory() as name:
        python = install(arguments.version, Path(name, "venv"))
        print(f"| model | options | largest difference under {arguments.version} |\n|---|---|---|")
        for model, options in CASES:
            try:
                gap = largest_difference(
                    python, arguments.zoo / "models" / f"{model}.onnx", options, photos, Path(name)
                )
                same, verdict = gap <= 0.01, f"{gap:.2g}"
            except RuntimeError as error:
                same, verdict = False, str(error)
            passed &= same
            listed = ", ".join(f"{key}={value}" for key, value in options.items())
            print(f"| {model} | {listed} | {'' if same else 'FAILED: '}{verdict} |", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
