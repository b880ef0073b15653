"""Time files that came with final detections against what `append` makes of them, on one thread.

    pip install ultralytics
    python scripts/benchmark_finished.py ZOO [frames sessions]

ZOO holds found/, models/, peers/ and coco/images/.
"""

import os

# NumPy, torch and Ultralytics read these when they are imported.
os.environ.update(
    OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0"
)

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import interleave
from nms_onnx.reference.preprocess import preprocess, resize
from nms_onnx.runtime.media.photos import find_photos, read_photo

END_TO_END = "found/yolo26n_e2e.onnx"
WITH_NMS, BARE = "peers/yolo11n_ultralytics_nms.onnx", "models/yolo11n_fp32_640.onnx"
OTHERS = ("found/deimv2_atto.onnx", "found/yolox_with_nms.onnx", "found/ssd_mobilenet_with_nms.onnx")


def print_row(what: str, calls: dict[str, Callable[[Any], object]], inputs: list[Any]) -> None:
    theirs, ours = interleave(calls, inputs, warmup=2).values()
    print(f"| {what} | {theirs.name} | {theirs.median_ms:.1f} | {ours.median_ms:.1f} | {ours.ratio:.2f}x |", flush=True)


def frames(zoo: Path, photos: list[np.ndarray]) -> None:
    """From a 1280x720 frame to boxes. Each side gets the frame in its own channel order."""
    import cv2
    import torch
    from ultralytics import YOLO

    rgb = [resize(photo, (1280, 720)) for photo in photos]
    pairs = [(frame, np.ascontiguousarray(frame[..., ::-1])) for frame in rgb]
    peer = YOLO(zoo / END_TO_END, task="detect")
    with mock.patch("onnxruntime.InferenceSession", return_value=open_session(zoo / END_TO_END, threads=1)):
        peer.predict(pairs[0][1], device="cpu", verbose=False)  # it has no option for threads
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = nms_onnx.append(zoo / END_TO_END, Path(folder, "ours.onnx"), input="image", verify=False).path
        detector = nms_onnx.Detector(path, threads=1)
    calls = {
        "Ultralytics' `predict`": lambda pair: peer.predict(pair[1], device="cpu", verbose=False),
        "ours": lambda pair: detector(pair[0]),
    }
    print_row("yolo26n_e2e, `--input image`, 1280x720", calls, pairs)


def sessions(zoo: Path, photos: list[np.ndarray]) -> None:
    """One run of each file, on the same prepared tensor."""
    for name in (END_TO_END, WITH_NMS, *OTHERS):
        compare(Path(name).stem, "the file as found", (zoo / name).read_bytes(), nms_onnx.inspect(zoo / name), photos)
    bare, replaced = (nms_onnx.inspect(zoo / name, conf=0.05) for name in (BARE, WITH_NMS))
    what = f"{Path(WITH_NMS).stem}, `--conf 0.05`"
    compare(what, "`append` on the bare export", bare.model.SerializeToString(), replaced, photos)


def compare(what: str, against: str, theirs: bytes, ours: Any, photos: list[np.ndarray]) -> None:
    network = ours.record.input

    def call(model: bytes) -> Callable[[np.ndarray], object]:
        session = open_session(model, threads=1)
        sizes = {each.name: np.array([network.size]) for each in session.get_inputs() if each.name != network.name}
        return lambda tensor: session.run(None, {network.name: tensor, **sizes})

    tensors = [preprocess(photo, ours.head.preprocessing, network)[0] for photo in photos]
    print_row(what, {against: call(theirs), "ours": call(ours.model.SerializeToString())}, tensors)


def main() -> None:
    parts = {"frames": frames, "sessions": sessions}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--runs", type=int, default=40, help="photos to time")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    photos = [read_photo(path) for path in find_photos(arguments.zoo / "coco/images")[: arguments.runs]]
    print("| File | Against | Its ms | Our ms | Speed |\n|---|---|--:|--:|--:|")
    for part in arguments.parts or parts:
        parts[part](arguments.zoo, photos)


if __name__ == "__main__":
    main()
