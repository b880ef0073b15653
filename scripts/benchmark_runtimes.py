"""Time YOLO11n with our NMS against Ultralytics' NMS export on OpenVINO, OpenCV and WASM, interleaved on one thread.

    pip install ".[runtimes]" && .ci/install-runtimes
    python scripts/benchmark_runtimes.py ZOO [--photos 40] [--only wasm]

ZOO holds models/, peers/ and coco/. Preparing a photo, and sending it to node, are not timed.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

import nms_onnx
from nms_onnx.base.timing import interleave
from nms_onnx.host.loading import load
from nms_onnx.host.probe import Feeds
from nms_onnx.media.photos import find_photos, read_photo
from nms_onnx.runtime.intake import Intake, intake_of
from nms_onnx.verification.runtimes import Runner

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.runtimes.engines import ENGINES, Wasm, missing

MODEL, PEER = "models/yolo11n_fp32_640.onnx", "peers/yolo11n_ultralytics_nms.onnx"


def inputs(engine: Any, intake: Intake, photos: list[Path]) -> Iterator[Feeds]:
    for photo in photos:
        feeds = {intake.name: intake.prepare(read_photo(photo))[0]}
        if isinstance(engine, Wasm):
            engine.stage(feeds)
        yield feeds


def recording(run: Runner, results: list[np.ndarray]) -> Any:
    """`run`, keeping its one output, so that what was timed can be compared."""
    return lambda feeds: results.extend(run(feeds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--photos", type=int, default=40)
    parser.add_argument("--only", choices=ENGINES, action="append")
    arguments = parser.parse_args()
    chosen = arguments.only or list(ENGINES)
    for reason in filter(None, map(missing, chosen)):
        parser.error(reason)
    photos = find_photos(arguments.zoo / "coco")[: arguments.photos]
    result = nms_onnx.append(arguments.zoo / MODEL, layout="packed")  # the form that the peer has
    models = {"peer": load(arguments.zoo / PEER), "ours": load(result.model)}

    print("| Runtime | Ultralytics `nms=True` | nms-onnx | Ratio | Photos with the same boxes |\n|---|--:|--:|--:|--:|")
    for name in chosen:
        engine = ENGINES[name]()
        found: dict[str, list[np.ndarray]] = {key: [] for key in models}
        calls = {key: recording(engine.open(model), found[key]) for key, model in models.items()}
        peer, ours = interleave(calls, inputs(engine, intake_of(result.record, MODEL), photos)).values()
        pairs = zip(*(each[-len(photos) :] for each in found.values()), strict=True)  # past the warm-up
        same = sum(np.allclose(theirs, mine, atol=0.01) for theirs, mine in pairs)
        print(
            f"| {engine.name} | {peer.median_ms:.1f} ms | {ours.median_ms:.1f} ms | {ours.ratio:.2f} "
            f"| {same} of {len(photos)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
