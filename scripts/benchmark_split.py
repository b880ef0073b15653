"""Time the two files that `split` writes, on one thread. On a device, post.onnx is all that the CPU runs.

    python scripts/benchmark_split.py ZOO [--photos 32]

ZOO holds models/, found/ and coco/. Each post.onnx gets its network's outputs for real photos.
"""

import argparse
import tempfile
from pathlib import Path

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import Timing, interleave
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.preprocessor import make_preprocessor

MODELS = [
    *("models/yolo11n_fp32_640", "models/yolo11n-pose_fp32_640", "models/yolov8n-seg_fp32_640"),
    *("models/yolov5n_fp32_640", "models/yolox_nano_416", "found/yolo26n_e2e"),
]


def timed(split: nms_onnx.Split, photos: list[Path]) -> dict[str, Timing]:
    """The halves take turns, so post.onnx meets cold caches, as it does behind an NPU."""
    preprocessor = make_preprocessor(split.whole.record, split.folder)
    network, post = (open_session(path, threads=1) for path in (split.network, split.post))

    def both_inputs(path: Path) -> tuple[dict, dict]:
        feeds = {preprocessor.name: preprocessor.prepare(read_photo(path))[0]}
        return feeds, dict(zip(split.between, network.run(None, feeds), strict=True))

    calls = {"network": lambda feeds: network.run(None, feeds[0]), "post": lambda feeds: post.run(None, feeds[1])}
    return interleave(calls, map(both_inputs, photos), warmup=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--models", nargs="+", default=MODELS, help="paths in ZOO, without .onnx")
    arguments = parser.parse_args()
    photos = find_photos(arguments.zoo / "coco")[: arguments.photos]
    print("| Model | network.onnx on the CPU, ms | post.onnx, ms | Its 95th percentile |\n|---|--:|--:|--:|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            times = timed(nms_onnx.split(arguments.zoo / f"{name}.onnx", folder), photos)
        network, post = times["network"], times["post"]
        print(f"| {Path(name).name} | {network.median_ms:.1f} | {post.median_ms:.2f} | {post.p95_ms:.2f} |", flush=True)


if __name__ == "__main__":
    main()
