"""Time YOLO11n against Ultralytics' NMS export on OpenVINO, OpenCV and WASM, on 16:9 frames and one thread.

    pip install ".[runtimes]" && .ci/install-runtimes
    python scripts/benchmark_runtimes.py ZOO [--photos 16] [--only wasm]

ZOO holds models/, peers/ and coco/. Preparing a tensor, and sending an input to node, are not timed. So the model
that takes the frame itself is timed with its resizing, and the others without.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from engines import ENGINES, missing
from PIL import Image

import nms_onnx
from nms_onnx.core.timing import interleave
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.ir.running import Feeds
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor

MODEL, PEER = "models/yolo11n_fp32_640.onnx", "peers/yolo11n_ultralytics_nms.onnx"
VARIANTS: dict[str, dict[str, Any]] = {
    "640x640 tensor": {},
    "640x384 tensor": {"size": "640x384"},
    "`--input image`": {"input": "image"},
    "`--input image --frame 1280x720`": {"input": "image", "frame": "1280x720"},
}


class Entrant:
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


def prepared(entrants: dict[str, Entrant], photos: list[Path], boxes: dict[str, int]) -> Iterator[None]:
    """Hand each frame to the entrants, and add up what they find, which shows that the same work was timed."""
    for photo in photos:
        frame = np.array(Image.fromarray(read_photo(photo)).resize((1280, 720)))
        for entrant in entrants.values():
            entrant.prepare(frame)
        yield
        for name, entrant in entrants.items():
            boxes[name] += entrant.boxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--only", choices=ENGINES, action="append")
    arguments = parser.parse_args()
    chosen = arguments.only or list(ENGINES)
    for reason in filter(None, map(missing, chosen)):
        parser.error(reason)
    photos = find_photos(arguments.zoo / "coco")[: arguments.photos]
    ours = {}
    for name, options in VARIANTS.items():
        result = nms_onnx.append(arguments.zoo / MODEL, layout="packed", verify=False, **options)  # the peer's form
        ours[name] = result.loaded, make_preprocessor(result.record, MODEL)
    models = {"Ultralytics `nms=True`": (load(arguments.zoo / PEER), ours["640x640 tensor"][1]), **ours}

    print("| Runtime | Model | Time | Ratio | Boxes |\n|---|---|--:|--:|--:|")
    for engine in chosen:
        entrants = {name: Entrant(ENGINES[engine], *model) for name, model in models.items()}
        boxes = dict.fromkeys(entrants, 0)
        for name, timing in interleave(entrants, prepared(entrants, photos, boxes), warmup=2).items():
            runtime = entrants[name].engine.name
            print(
                f"| {runtime} | {name} | {timing.median_ms:.1f} ms | {timing.ratio:.2f} | {boxes[name]} |", flush=True
            )


if __name__ == "__main__":
    main()
