"""Time files that came with final detections against what `append` makes of them, on one thread.

pip install ultralytics
python -m scripts.benchmarks.end2end ZOO [frames sessions]
"""

import os

# NumPy and torch read these when they are imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.runtime.media.photos import read_photo
from scripts.benchmarks.harness import (
    ULTRALYTICS_EXPORT,
    YOLO11N,
    compare_speed,
    list_photos,
    make_parser,
    print_speed_header,
)
from scripts.benchmarks.peers import open_ours, open_ultralytics, read_bgr_frames

END_TO_END = "found/yolo26n_e2e.onnx"
OTHERS = ("found/deimv2_atto.onnx", "found/yolox_with_nms.onnx", "found/ssd_mobilenet_with_nms.onnx")


def time_frames(zoo: Path, runs: int) -> None:
    """From a 1280x720 BGR frame to boxes."""
    result = nms_onnx.append(zoo / END_TO_END, input="image", frame_format="bgr", verify=False)
    calls = open_ultralytics(zoo / END_TO_END, threads=1), open_ours(result, threads=1)
    frames = read_bgr_frames(zoo, (1280, 720), runs)
    compare_speed("yolo26n_e2e, `--input image`, 1280x720", "Ultralytics' `predict`", *calls, frames)


def time_sessions(zoo: Path, runs: int) -> None:
    """One run of each file, on the same prepared tensor."""
    photos = list(map(read_photo, list_photos(zoo, runs)))
    for name in (END_TO_END, ULTRALYTICS_EXPORT, *OTHERS):
        compare(Path(name).stem, "the file as found", (zoo / name).read_bytes(), nms_onnx.inspect(zoo / name), photos)
    bare, replaced = (nms_onnx.inspect(zoo / name, conf=0.05) for name in (YOLO11N, ULTRALYTICS_EXPORT))
    what = f"{Path(ULTRALYTICS_EXPORT).stem}, `--conf 0.05`"
    compare(what, "`append` on the bare export", bare.model.SerializeToString(), replaced, photos)


def compare(what: str, against: str, theirs: bytes, ours: Any, photos: list[np.ndarray]) -> None:
    network = ours.record.input

    def call(model: bytes) -> Callable[[np.ndarray], object]:
        session = open_session(model, threads=1)
        sizes = {each.name: np.array([network.size]) for each in session.get_inputs() if each.name != network.name}
        return lambda tensor: session.run(None, {network.name: tensor, **sizes})

    tensors = [preprocess(photo, ours.head.preprocessing, network)[0] for photo in photos]
    compare_speed(what, against, call(theirs), call(ours.model.SerializeToString()), tensors)


def main() -> None:
    parts = {"frames": time_frames, "sessions": time_sessions}
    parser = make_parser(__doc__, parts)
    parser.add_argument("--runs", type=int, default=40, help="photos to time")
    arguments = parser.parse_args()
    print_speed_header()
    for part in arguments.parts:
        parts[part](arguments.zoo, arguments.runs)


if __name__ == "__main__":
    main()
