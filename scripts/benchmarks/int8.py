"""Measure `append --int8` on the zoo: speed on one thread, and AP on photos that it never saw.

    python -m scripts.benchmarks.int8 ZOO speed [MODEL...]          against the file as found, and against float
    python -m scripts.benchmarks.int8 ZOO dynamic                   from a dynamic int8 file
    python -m scripts.benchmarks.int8 ZOO release --release FOLDER  against that checkout's int8
    python -m scripts.benchmarks.int8 ZOO static                    static int8 files, on 1280x720 frames
    python -m scripts.benchmarks.int8 ZOO accuracy [MODEL...] [--splits 1,2,3,4] [--input image] [--target T] [--peer]

A split gives 32 of its photos to the quantiser, and measures on the others.
"""

import argparse
import logging
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, quantize_static

import nms_onnx
from nms_onnx import Detector
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.preprocessor import Preprocessor, make_preprocessor
from scripts.benchmarks.harness import (
    HEADS,
    compare_speed,
    list_photos,
    make_parser,
    print_header,
    print_row,
    print_speed,
    print_speed_header,
    read_feeds,
    read_frames,
)

GIVEN = 32
MODEL, DYNAMIC = "yolo11n_fp32_640", "yolov8n_int8dyn_opset11"
STATIC = ("yolov8n_qdq_320", "yolo11n-face_qdq_640")
COCO_CLASSES = 80


def path_of(zoo: Path, name: str) -> Path:
    return zoo / "models" / f"{name}.onnx"


def split_of(zoo: Path, number: int = 1) -> tuple[list[Path], list[Path]]:
    """The photos given to the quantiser, and the others."""
    photos = list_photos(zoo)
    given = photos[(number - 1) * GIVEN : number * GIVEN]
    return given, [photo for photo in photos if photo not in given]


def append_to(zoo: Path, name: str, **options: Any) -> Result:
    return nms_onnx.append(path_of(zoo, name), head=HEADS.get(name), verify=False, **options)


def compare_int8(name: str, others: dict[str, Any], options: argparse.Namespace) -> None:
    given, unseen = split_of(options.zoo)
    models = {"int8": append_to(options.zoo, name, int8=given).model, **others}
    ours, *timings = nms_onnx.bench(models, unseen, runs=options.runs)
    for label, other in zip(others, timings, strict=True):
        print_speed(name, label, other, ours)


def speed(options: argparse.Namespace) -> None:
    print_speed_header()
    for name in options.models or [MODEL]:
        others = {"the file as found": path_of(options.zoo, name), "`append`": append_to(options.zoo, name).model}
        compare_int8(name, others, options)


def dynamic(options: argparse.Namespace) -> None:
    print_speed_header()
    compare_int8(DYNAMIC, {"the file as found": path_of(options.zoo, DYNAMIC)}, options)


def release(options: argparse.Namespace) -> None:
    code = "import sys, nms_onnx; nms_onnx.append(sys.argv[1], sys.argv[2], int8=sys.argv[3:], verify=False)"
    with TemporaryDirectory() as folder:
        earlier = Path(folder, "earlier.onnx")
        arguments = [path_of(options.zoo, MODEL), earlier, *split_of(options.zoo)[0]]
        subprocess.run([sys.executable, "-c", code, *map(Path.resolve, arguments)], cwd=options.release, check=True)
        print_speed_header()
        compare_int8(MODEL, {"that release's `--int8`": earlier}, options)


def static(options: argparse.Namespace) -> None:
    """Each file as `append` writes it, against its layers and padding left as they are, and against float."""
    frames = read_frames(options.zoo, (1280, 720), options.runs)
    others = {"left as it is": {"dequantise": False, "trim_padding": False}, "`--dequantise`": {"dequantise": True}}
    print_speed_header()
    for name in options.models or STATIC:
        ours = Detector(append_to(options.zoo, name, input="image"), threads=1)
        for label, given in others.items():
            theirs = Detector(append_to(options.zoo, name, input="image", **given), threads=1)
            compare_speed(name, label, theirs, ours, frames)


class Feeder(CalibrationDataReader):
    def __init__(self, preprocessor: Preprocessor, photos: Sequence[Path]) -> None:
        self._feeds = (read_feeds(preprocessor, photo) for photo in photos)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def ultralytics_recipe(path: Path, photos: Sequence[Path]) -> onnx.ModelProto:
    """What Ultralytics 8.4.190 does for ONNX: ONNX Runtime's defaults, on the nodes that multiply matrices only.

    Those defaults are QDQ, min-max ranges, and int8 with one scale a tensor for weights and activations alike.
    """
    wanted = [node.name for node in onnx.load(path).graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    feeder = Feeder(make_preprocessor(nms_onnx.inspect(path).record, path), photos)
    with TemporaryDirectory() as folder:
        quantize_static(onnx.load(path), Path(folder, "int8.onnx"), feeder, nodes_to_quantize=wanted)
        return nms_onnx.append(Path(folder, "int8.onnx"), verify=False).model  # AP needs NMS


def accuracy(options: argparse.Namespace) -> None:
    print_header(
        "Model", "Split", "int8 convolutions", "Agreement", "Float MB", "int8 MB", "Float AP", "int8 AP", "Peer's AP"
    )
    for name in options.models or [MODEL]:
        plain = append_to(options.zoo, name, input=options.input)
        for number in map(int, options.splits.split(",")):
            given, unseen = split_of(options.zoo, number)
            ours = append_to(options.zoo, name, int8=given, input=options.input, target=options.target)
            models = {"float": plain.model, "int8": ours.model}
            if options.peer:
                models["peer"] = ultralytics_recipe(path_of(options.zoo, name), given)
            aps = dict.fromkeys(("float", "int8", "peer"), "")
            if plain.head.scores.classes == COCO_CLASSES:
                scored = nms_onnx.evaluate(models, unseen, options.zoo / "coco/instances.json", threads=1)
                aps |= {each.name: f"{each.ap:.1f}" for each in scored}
            report = ours.int8
            assert report is not None
            sizes = (f"{size / 1e6:.2f}" for size in (report.float_bytes, report.int8_bytes))
            share = f"{report.int8_convolutions} of {report.convolutions}"
            print_row(name, number, share, f"{report.held_back.percent}%", *sizes, *aps.values())


def main() -> None:
    tables = {table.__name__: table for table in (speed, dynamic, release, static, accuracy)}
    parser = make_parser(__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"default: {MODEL}")
    parser.add_argument("--runs", type=int, default=40, help="photos to time on")
    parser.add_argument("--release", type=Path, help="a checkout of an earlier nms-onnx")
    parser.add_argument("--splits", default="1", help="which to score, from 1 to 4, such as 1,2")
    parser.add_argument("--input", choices=("tensor", "image"), default="tensor", help="of the models to score")
    parser.add_argument("--target", default="cpu", help="of the int8 models to score, which ONNX Runtime runs")
    parser.add_argument("--peer", action="store_true", help="also score Ultralytics' int8 recipe")
    options = parser.parse_intermixed_args()
    if not set(options.splits.split(",")) <= set("1234"):
        parser.error("--splits takes numbers from 1 to 4, separated by commas")
    if options.table == "release" and not (options.release and (options.release / "nms_onnx").is_dir()):
        parser.error("give the checkout of an earlier nms-onnx with --release")
    logging.disable(logging.WARNING)  # quantize_static's advice
    tables[options.table](options)


if __name__ == "__main__":
    main()
