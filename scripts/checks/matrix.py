"""Run each main kind of file on each runtime, and print the share of detections that are ONNX Runtime's.

    pip install ".[runtimes]" && .ci/install-runtimes
    python -m scripts.checks.matrix ZOO [opencv ...] [--kind int8]

It prints the table of docs/targets.md. The exit status is 1 if a cell is worse than that page says.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nms_onnx
from nms_onnx.ir.loading import load_written
from nms_onnx.ir.running import Feeds, Runner
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.spec.fixed_camera import STATE_INPUT, STATE_OUTPUT
from nms_onnx.spec.record import Record
from nms_onnx.verification.agreement import ROUNDED, Closeness, find_same
from nms_onnx.verification.cases import make_case, stretch
from scripts.benchmarks.harness import YOLO11N, list_photos, make_parser, print_header, print_row
from scripts.checks.runtime_adapters import ENGINES, JavaScript, LiteRt, OrtFormat, Simulator, missing

SIZES = ((1280, 720), (640, 426), (1080, 1920))
_IMAGE = {"input": "image"}
KINDS: dict[str, dict[str, Any]] = {
    "float": {},
    "int8": _IMAGE,
    "float16": _IMAGE | {"float16": True},
    "image": _IMAGE,
    "YUV": _IMAGE | {"frame_format": "nv12", "rotate": 90},
    "tiles": _IMAGE | {"tile": 640},
    "fixed camera": _IMAGE | {"fixed_camera": True},
    "masks": _IMAGE | {"masks": 32},
}
_INT8 = Closeness(box=0.1, score=0.4)  # each runtime rounds its layers in its own way
_LEAST_SHARE, _LEAST_INT8_SHARE = 0.95, 0.8
_MARGIN = 1.2  # a detection this near the threshold may be on its other side


class Runtime(NamedTuple):
    needs: str  # for `missing`
    engine: Callable[[], Any]
    target: str = "cpu"
    fixes_frame: bool = False
    lacks: tuple[str, ...] = ()  # the kinds that are known to fail, for the reasons in docs/targets.md


_LOOPS = ("tiles", "fixed camera")
RUNTIMES = {
    "ort": Runtime("onnxruntime", OrtFormat),
    "wasm": Runtime("wasm", ENGINES["wasm"]),
    "node": Runtime("node", partial(JavaScript, "onnxruntime-node")),
    "openvino": Runtime("openvino", ENGINES["openvino"], "openvino"),
    "opencv": Runtime("opencv", ENGINES["opencv"], lacks=("fixed camera",)),
    "webgpu": Runtime("webgpu", partial(Simulator, "webgpu"), "gpu", True, ("float16",)),
    "qnn": Runtime("qnn", partial(Simulator, "qnn"), "npu", True),
    "onnx2tf2-npu": Runtime("litert", partial(LiteRt, 2), "npu", True),
    "onnx2tf2-cpu": Runtime("litert", partial(LiteRt, 2, xnnpack=False), "cpu", True, (*_LOOPS, "int8")),
    "onnx2tf1-npu": Runtime("litert", partial(LiteRt, 1), "npu", True, ("int8", "YUV")),
    "onnx2tf1-cpu": Runtime("litert", partial(LiteRt, 1), "cpu", True, (*_LOOPS, "int8", "masks")),
}


class Subject(NamedTuple):
    """What the files are made from."""

    detector: Path
    segmenter: Path | None
    photos: Sequence[Path]  # int8 is calibrated on all, and the first two are compared
    sizes: Sequence[tuple[int, int]] = SIZES
    options: dict[str, Any] = {}  # noqa: RUF012


class Cell(NamedTuple):
    text: str
    is_good: bool
    error: str = ""


def check_cell(runtime: Runtime, kind: str, subject: Subject, folder: Path) -> Cell:
    """The runtime gets a process of its own, since some crash."""
    options = KINDS[kind] | subject.options | {"target": runtime.target}
    options |= {"int8": subject.photos} if kind == "int8" else {}
    is_fixed, same = runtime.fixes_frame and "input" in options, []
    for sizes in [[size] for size in subject.sizes[:2]] if is_fixed else [subject.sizes]:
        frame = {"frame": sizes[0]} if is_fixed else {}
        path = folder / f"{kind} {runtime.target} {frame.get('frame')}.onnx"
        try:
            if not path.exists():
                original = subject.segmenter if kind == "masks" else subject.detector
                nms_onnx.append(original, path, verify=False, **options, **frame)
        except nms_onnx.InputError as error:
            return Cell("refused", kind in _LOOPS, str(error))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                same += pool.submit(compare, runtime.engine, path, subject.photos[:2], sizes).result()
            except Exception as error:  # the runtimes' errors share no base class
                return Cell("crashes" if isinstance(error, BrokenProcessPool) else "fails", False, str(error))
    share = sum(same) / max(len(same), 1)
    return Cell(f"{share:.0%}", share >= (_LEAST_INT8_SHARE if kind == "int8" else _LEAST_SHARE))


def compare(engine: Callable, path: Path, photos: Sequence[Path], sizes: Sequence[tuple[int, int]]) -> list[bool]:
    """For each detection of either runtime, whether the other has it too."""
    written, record = load_written(path)
    ours, engine = Runner(written, optimise=True), engine()
    same, states = [], [{}, {}]
    try:
        theirs = engine.open(written)
        for frame in _make_frames(photos, sizes, record):
            feeds = make_case("", [frame], written, record).feeds
            feeds |= {name: values * 0 for name, values in feeds.items() if name == STATE_INPUT}
            outputs = [run(feeds | state) for run, state in zip((ours, theirs), states, strict=True)]
            states = [{STATE_INPUT: x[STATE_OUTPUT].copy()} if STATE_OUTPUT in x else {} for x in outputs]
            same += [*_find_clear(*outputs, record), *_find_clear(*outputs[::-1], record)]
    except Exception as error:  # which may not survive the way back to the other process
        raise RuntimeError(str(error)) from None
    return same


def _make_frames(photos: Sequence[Path], sizes: Sequence[tuple[int, int]], record: Record) -> Iterator[np.ndarray]:
    """Upright frames, at each size: two photos, the second again, then with a piece of the first, and a blank."""
    for size in sizes:
        first, second = (stretch(read_photo(photo), record.settings.geometry.turn(size)) for photo in photos)
        changed, (height, width) = second.copy(), np.array(first.shape[:2]) // 2
        changed[height:, :width] = first[height:, :width]
        yield from (first, second, second, changed, np.full_like(changed, 114))


def _find_clear(ones: Feeds, others: Feeds, record: Record) -> Iterator[bool]:
    close = _INT8 if record.int8 else ROUNDED
    count = np.count_nonzero(ones["det_scores"][0] > record.settings.conf * _MARGIN)
    return find_same(ones, others, record, close, count)


def main() -> None:
    parser = make_parser(__doc__, RUNTIMES)
    parser.add_argument("--kind", choices=KINDS, action="append")
    arguments = parser.parse_args()
    runtimes, kinds = [RUNTIMES[name] for name in arguments.parts], arguments.kind or list(KINDS)
    for reason in filter(None, (missing(runtime.needs) for runtime in runtimes)):
        parser.error(reason)
    zoo, photos = arguments.zoo, list_photos(arguments.zoo, 32)
    models = zoo / YOLO11N, zoo / "models/yolov8n-seg_fp32_640.onnx"
    subject, is_as_documented = Subject(*models, [photos[0], *photos[2:]], options={"size": 320}), True
    print_header("Runtime", "Target", *kinds, text=2)
    with tempfile.TemporaryDirectory() as folder:
        for runtime in runtimes:
            cells = {kind: check_cell(runtime, kind, subject, Path(folder)) for kind in kinds}
            print_row(runtime.engine().name, f"`{runtime.target}`", *(cell.text for cell in cells.values()))
            for kind, cell in cells.items():
                if not (cell.is_good or kind in runtime.lacks):
                    is_as_documented = False
                    print(f"{kind}: {cell.text} {cell.error[-600:]}", file=sys.stderr)
    sys.exit(0 if is_as_documented else 1)


if __name__ == "__main__":
    main()
