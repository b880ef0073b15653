"""Time networks before and after the exact rewrites, and a freed network against one that was exported free.

    pip install ".[runtimes]" && .ci/install-runtimes
    python -m scripts.benchmarks.rewrites ZOO [--only wasm]

Each figure is the speed over the network as found, on one thread and without NMS. "Plain layout" is
ONNX Runtime without its blocked layout, as it runs on most ARM processors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime as ort

from nms_onnx.core.sessions import run_session
from nms_onnx.core.timing import interleave
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel, load
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.canonicalise import apply_size, canonicalise, prepare_network
from nms_onnx.passes.speed import optimise
from nms_onnx.spec.settings import Settings
from scripts.benchmarks.harness import make_parser, print_header, print_row
from scripts.checks.runtime_adapters import ENGINES, missing

ROUNDS = {"yolo11n_fp32_640": 7, "yolox_nano_416": 15, "nanodet_m_320": 21, "yunet_n_dynamic": 11, "blazeface_128": 150}


class OrtEngine:
    def __init__(self, *disabled: str) -> None:
        self._disabled = disabled

    def open(self, model: LoadedModel) -> Callable[..., Any]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        session = ort.InferenceSession(model.proto.SerializeToString(), options, disabled_optimizers=self._disabled)
        return partial(run_session, session, label=model.label)


def with_one_value_out(traced: TracedModel) -> LoadedModel:
    """So that sending the outputs back from node is not what gets timed."""
    editor = Editor(traced.proto)
    editor.set_outputs([editor.tensor(name).reshape(-1).slice(0, 1, 0).name for name in traced.outputs])
    for output, name in zip(editor.outputs, traced.outputs, strict=True):
        output.type.tensor_type.elem_type = traced.types[name]
    return traced.with_proto(editor.finish())


def measure_speed(engine: Any, before: TracedModel, after: TracedModel, size: tuple[int, int], rounds: int) -> float:
    feeds = noise_feeds(before, before.input, 1, size)
    if hasattr(engine, "stage"):
        engine.stage(feeds)
    calls = {"before": engine.open(with_one_value_out(before)), "after": engine.open(with_one_value_out(after))}
    return interleave(calls, [feeds] * rounds, warmup=2)["after"].ratio


def main() -> None:
    engines = {"onnxruntime": OrtEngine, "plain layout": partial(OrtEngine, "NchwcTransformer"), **ENGINES}
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=engines, action="append")
    arguments = parser.parse_args()
    chosen = arguments.only or list(engines)
    for reason in filter(None, map(missing, ENGINES.keys() & chosen)):
        parser.error(reason)

    def trace(name: str, **options: Any) -> TracedModel:
        network, settings = canonicalise(load(arguments.zoo / "models" / f"{name}.onnx"), False), Settings(**options)
        return apply_size(prepare_network(network, settings), settings)

    rows = {}
    for name, rounds in ROUNDS.items():
        found = trace(name)
        rows[f"{name}, rewritten"] = found, optimise(found, Settings()), found.input.size, rounds
    freed = trace("yolov8n_fp32_640", size="free", batch="free")
    rows["yolov8n at 640x384: freed, over the dynamic export"] = trace("yolov8n_fp32_dynamic"), freed, (640, 384), 7

    opened = [engines[name]() for name in chosen]
    print_header("Network", *chosen)
    for name, row in rows.items():
        print_row(name, *(f"{measure_speed(engine, *row):.2f}" for engine in opened))


if __name__ == "__main__":
    main()
