"""Time networks before and after the exact rewrites, and a freed network against one that was exported free.

    pip install ".[runtimes]" && .ci/install-runtimes
    python scripts/benchmark_rewrites.py ZOO [--only wasm]

ZOO holds models/. Each figure is the speed over the network as found, on one thread and without NMS. "Plain layout" is
ONNX Runtime without its blocked layout, as it runs on most ARM processors.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from nms_onnx.passes.canonicalise import canonicalise, prepare_network

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime as ort
from engines import ENGINES, missing

from nms_onnx.cli.demo import run
from nms_onnx.core.timing import interleave
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.speed import optimise
from nms_onnx.spec.settings import Settings

ROUNDS = {"yolo11n_fp32_640": 7, "yolox_nano_416": 15, "nanodet_m_320": 21, "yunet_n_dynamic": 11, "blazeface_128": 150}


class OrtEngine:
    def __init__(self, *disabled: str) -> None:
        self._disabled = disabled

    def open(self, host: LoadedModel) -> Callable[..., Any]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        session = ort.InferenceSession(host.proto.SerializeToString(), options, disabled_optimizers=self._disabled)
        return partial(run, host, session)


def with_one_value_out(traced: TracedModel) -> LoadedModel:
    """So that sending the outputs back from node is not what gets timed."""
    editor = Editor(traced.proto)
    editor.set_outputs([editor.tensor(name).reshape(-1).slice(0, 1, 0).name for name in traced.outputs])
    for output, name in zip(editor.outputs, traced.outputs, strict=True):
        output.type.tensor_type.elem_type = traced.types[name]
    return traced.with_proto(editor.finish())


def ratio(engine: Any, before: TracedModel, after: TracedModel, size: tuple[int, int], rounds: int) -> float:
    feeds = noise_feeds(before, before.input, 1, size)
    if hasattr(engine, "stage"):
        engine.stage(feeds)
    calls = {"before": engine.open(with_one_value_out(before)), "after": engine.open(with_one_value_out(after))}
    return interleave(calls, [feeds] * rounds, warmup=2)["after"].ratio


def main() -> None:
    engines = {"onnxruntime": OrtEngine, "plain layout": partial(OrtEngine, "NchwcTransformer"), **ENGINES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--only", choices=engines, action="append")
    arguments = parser.parse_args()
    chosen = arguments.only or list(engines)
    for reason in filter(None, map(missing, ENGINES.keys() & chosen)):
        parser.error(reason)

    def probed(name: str, **options: Any) -> TracedModel:
        return prepare_network(
            canonicalise(load(arguments.zoo / "models" / f"{name}.onnx"), False), Settings(**options)
        )

    rows = {}
    for name, rounds in ROUNDS.items():
        found = probed(name)
        rows[f"{name}, rewritten"] = found, optimise(found, Settings()), found.input.size, rounds
    freed = probed("yolov8n_fp32_640", size="free", batch="free")
    rows["yolov8n at 640x384: freed, over the dynamic export"] = probed("yolov8n_fp32_dynamic"), freed, (640, 384), 7

    opened = [engines[name]() for name in chosen]
    print(f"| Network | {' | '.join(chosen)} |\n|---|{'--:|' * len(chosen)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{ratio(engine, *row):.2f}' for engine in opened)} |", flush=True)


if __name__ == "__main__":
    main()
