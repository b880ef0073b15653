"""Time YOLO11n against Ultralytics' NMS export on OpenVINO, OpenCV and WASM, on 16:9 frames and one thread.

    pip install ".[runtimes]" && .ci/install-runtimes
    python -m scripts.benchmarks.runtimes ZOO [--photos 16] [--only wasm]

Preparing a tensor, and sending an input to node, are not timed. So the model
that takes the frame itself is timed with its resizing, and the others without.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import nms_onnx
from nms_onnx.core.timing import interleave
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.ir.running import Feeds
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from scripts.benchmarks.harness import ULTRALYTICS_EXPORT, YOLO11N, make_parser, print_header, print_row, read_frames
from scripts.checks.runtime_adapters import ENGINES, missing

VARIANTS: dict[str, dict[str, Any]] = {
    "640x640 tensor": {},
    "640x384 tensor": {"size": "640x384"},
    "`--input image`": {"input": "image"},
    "`--input image --frame 1280x720`": {"input": "image", "frame": "1280x720"},
}


class TimedModel:
    """One model in an engine of its own, so that its input can be sent ahead."""

    def __init__(self, engine: Callable[[], Any], model: LoadedModel, preprocessor: Preprocessor) -> None:
        self.engine, self.preprocessor = engine(), preprocessor
        self.run = self.engine.open(model)
        self.feeds: Feeds = {}
        self.boxes = 0

    def prepare(self, frame: np.ndarray) -> None:
        self.feeds = {self.preprocessor.name: self.preprocessor.prepare(frame)[0]}
        if hasattr(self.engine, "stage"):
            self.engine.stage(self.feeds)

    def __call__(self, _: object) -> None:
        (rows,) = self.run(self.feeds).values()
        self.boxes = np.count_nonzero(rows[..., 4])


def feed_frames(timed: dict[str, TimedModel], frames: list[np.ndarray], boxes: dict[str, int]) -> Iterator[None]:
    """Hand each frame to the models, and add up what they find, which shows that the same work was timed."""
    for frame in frames:
        for model in timed.values():
            model.prepare(frame)
        yield
        for name, model in timed.items():
            boxes[name] += model.boxes


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--only", choices=ENGINES, action="append")
    arguments = parser.parse_args()
    chosen = arguments.only or list(ENGINES)
    for reason in filter(None, map(missing, chosen)):
        parser.error(reason)
    frames = read_frames(arguments.zoo, (1280, 720), arguments.photos)
    ours = {}
    for name, options in VARIANTS.items():
        result = nms_onnx.append(arguments.zoo / YOLO11N, layout="packed", verify=False, **options)  # the peer's form
        ours[name] = result.loaded, make_preprocessor(result.record, YOLO11N)
    models = {"Ultralytics `nms=True`": (load(arguments.zoo / ULTRALYTICS_EXPORT), ours["640x640 tensor"][1]), **ours}

    print_header("Runtime", "Model", "Time, ms", "Speed", "Boxes", text=2)
    for engine in chosen:
        timed = {name: TimedModel(ENGINES[engine], *model) for name, model in models.items()}
        boxes = dict.fromkeys(timed, 0)
        for name, timing in interleave(timed, feed_frames(timed, frames, boxes), warmup=2).items():
            print_row(timed[name].engine.name, name, f"{timing.median_ms:.1f}", f"{timing.ratio:.2f}x", boxes[name])


if __name__ == "__main__":
    main()
