"""What the scripts share: arguments, the zoo's files, timing, memory, other processes and Markdown tables.

The zoo is a folder of other people's models and photos: models/, found/, peers/ and coco/.
"""

import argparse
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nms_onnx.core.timing import Timing, interleave
from nms_onnx.runtime.media.photos import find_photos, read_photo
from nms_onnx.runtime.preprocessor import Preprocessor

ROOT = Path(__file__).parents[2]
DEMO = ROOT / "models" / "shapes.onnx"
YOLO11N, ULTRALYTICS_EXPORT = "models/yolo11n_fp32_640.onnx", "peers/yolo11n_ultralytics_nms.onnx"
HEADS = {  # the family of each of the zoo's detectors whose file does not tell it
    "nanodet_m_320": "nanodet",
    "picodet_s_320": "picodet",
    "retinaface_mnet025": "retinaface",
    "ultraface_rfb320_priors": "ultraface-priors",
    "yolov5lite_320": "yolov5-raw",
    "yolov5n_fp32_3heads": "yolov5-raw",
}
RUN_CLI = "from nms_onnx.cli import main; main()"  # for `run_python`
_STATUS = Path("/proc/self/status")  # getrusage would report the parent's peak, which a child inherits
_PRINT_STATUS_AT_EXIT = f"import atexit; atexit.register(lambda: print('\\0' + open('{_STATUS}').read()))\n"


def make_parser(description: str | None, parts: Collection[str] = (), zoo: bool = True) -> argparse.ArgumentParser:
    """A parser that takes the zoo, and then any of a script's `parts`, which default to all of them."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def read_part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(parts)}")
        return name

    if zoo:
        parser.add_argument("zoo", type=lambda text: Path(text).resolve(), help="holds models/, found/, peers/, coco/")
    if parts:
        parser.add_argument("parts", nargs="*", type=read_part, default=list(parts), help=", ".join(parts))
    return parser


def list_photos(zoo: Path, count: int | None = None) -> list[Path]:
    """The first `count` of the zoo's COCO photos, or all of them."""
    return find_photos(zoo / "coco/images")[:count]


def read_frames(zoo: Path, size: tuple[int, int], count: int) -> list[np.ndarray]:
    """The first `count` photos as RGB frames [H,W,3], stretched to `size` (width, height)."""
    return [np.array(Image.fromarray(read_photo(photo)).resize(size)) for photo in list_photos(zoo, count)]


def read_feeds(preprocessor: Preprocessor, photo: Path) -> dict[str, np.ndarray]:
    """A photo as a model's input, by name."""
    return {preprocessor.name: preprocessor.prepare(read_photo(photo))[0]}


def print_header(*names: str, text: int = 1) -> None:
    """Start a table. Its first `text` columns hold words, and the others numbers."""
    print(f"\n| {' | '.join(names)} |\n|{'---|' * text}{'--:|' * (len(names) - text)}")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_speed_header() -> None:
    print_header("Model", "Against", "Its time, ms", "Ours, ms", "Speed", text=2)


def print_speed(model: str, against: str, theirs: Timing, ours: Timing) -> None:
    """A row under `print_speed_header`. One of the two timings is the first of their interleaved run."""
    print_row(model, against, f"{theirs.median_ms:.2f}", f"{ours.median_ms:.2f}", f"{ours.ratio / theirs.ratio:.2f}x")


def compare_speed(model: str, against: str, theirs: Callable, ours: Callable, inputs: Iterable[Any]) -> None:
    """Time two calls in turns on each of `inputs`, and print their row."""
    print_speed(model, against, *interleave({"theirs": theirs, "ours": ours}, inputs).values())


class Run(NamedTuple):
    output: str
    seconds: float  # start-up included
    peak_megabytes: float


def run_python(
    code: str, *arguments: object, python: str = sys.executable, environment: Mapping[str, str] | None = None
) -> Run:
    """Run `code` in a fresh process of `python`, which may be a peer's. It needs Linux, which reports the memory."""
    start = time.perf_counter()
    command = [python, "-c", _PRINT_STATUS_AT_EXIT + code, *map(str, arguments)]
    output, _, status = subprocess.check_output(command, env=environment, text=True).rpartition("\0")
    return Run(output, time.perf_counter() - start, _read_megabytes(status, "VmHWM"))


def call_in_new_process(function: Callable, *arguments: object) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def resident_megabytes(process: int | str = "self") -> float:
    """The memory that a process, given by its number, holds now."""
    return _read_megabytes(Path(f"/proc/{process}/status").read_text(), "VmRSS")


def _read_megabytes(status: str, key: str) -> float:
    """A megabyte is 1,000,000 bytes, and what Linux calls kB is 1,024."""
    return int(status.partition(f"{key}:")[2].split()[0]) * 1024 / 1e6
