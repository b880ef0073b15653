"""Time the two files that `split` writes, on one thread. On a device, post.onnx is all that the CPU runs.

    python -m scripts.benchmarks.split ZOO [--photos 32]

Each post.onnx gets its network's outputs for real photos.
"""

import tempfile
from pathlib import Path

import nms_onnx
from nms_onnx.core.sessions import open_session
from nms_onnx.core.timing import Timing, interleave
from nms_onnx.runtime.preprocessor import make_preprocessor
from scripts.benchmarks.harness import list_photos, make_parser, print_header, print_row, read_feeds

MODELS = [
    *("models/yolo11n_fp32_640", "models/yolo11n-pose_fp32_640", "models/yolov8n-seg_fp32_640"),
    *("models/yolov5n_fp32_640", "models/yolox_nano_416", "found/yolo26n_e2e"),
]


def time_halves(split: nms_onnx.Split, photos: list[Path]) -> dict[str, Timing]:
    """The halves take turns, so post.onnx meets cold caches, as it does behind an NPU."""
    preprocessor = make_preprocessor(split.whole.record, split.folder)
    network, post = (open_session(path, threads=1) for path in (split.network, split.post))

    def both_inputs(path: Path) -> tuple[dict, dict]:
        feeds = read_feeds(preprocessor, path)
        return feeds, dict(zip(split.between, network.run(None, feeds), strict=True))

    calls = {"network": lambda feeds: network.run(None, feeds[0]), "post": lambda feeds: post.run(None, feeds[1])}
    return interleave(calls, map(both_inputs, photos), warmup=2)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=32)
    parser.add_argument("--models", nargs="+", default=MODELS, help="paths in ZOO, without .onnx")
    arguments = parser.parse_args()
    photos = list_photos(arguments.zoo, arguments.photos)
    print_header("Model", "network.onnx on the CPU, ms", "post.onnx, ms", "Its 95th percentile")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            times = time_halves(nms_onnx.split(arguments.zoo / f"{name}.onnx", folder), photos)
        network, post = times["network"], times["post"]
        print_row(Path(name).name, f"{network.median_ms:.1f}", f"{post.median_ms:.2f}", f"{post.p95_ms:.2f}")


if __name__ == "__main__":
    main()
