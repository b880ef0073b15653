"""Running every kind of graph under another Python, and comparing its detections with this machine's."""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.core.sessions import open_session
from nms_onnx.runtime.media.photos import read_photo
from nms_onnx.runtime.preprocessor import make_preprocessor
from scripts.benchmarks.harness import DEMO, list_photos, make_parser, print_header, print_row

SHAPES = "demo"
YOLO = "models/yolo11n_fp32_640"
SEGMENT = "models/yolov8n-seg_fp32_640"
SMALL = {"size": 256}  # emulation is slow


class Case(NamedTuple):
    model: str
    options: dict[str, Any]


KINDS = [
    *(Case(SHAPES, {"method": method}) for method in ("greedy", "soft", "matrix", "blend", "none")),
    *(Case(SHAPES, {"method": method, "target": "gpu", "candidates": 256}) for method in ("greedy", "matrix", "blend")),
    Case(SHAPES, {"overlap": "ios", "multi_label": True, "layout": "flat"}),
    Case(SHAPES, {"overlap": "diou", "runtime_thresholds": True, "batch": "free", "size": "free"}),
    Case(SHAPES, {"int8": True}),
    Case(SHAPES, {"input": "image", "trim_padding": False, "antialias": False}),
    Case(SHAPES, {"input": "image"}),
    Case(SHAPES, {"input": "image", "tile": "480x480"}),
    Case(SHAPES, {"input": "image", "target": "gpu", "candidates": 256}),
    Case(SHAPES, {"input": "image", "target": "npu", "candidates": 256, "frame": "1280x720"}),
    Case(YOLO, SMALL),
    Case(YOLO, {"size": 416, "int8": True}),
    Case(YOLO, SMALL | {"input": "image", "method": "soft"}),
    Case(SEGMENT, SMALL | {"input": "image", "masks": 32}),
    Case(SEGMENT, SMALL | {"input": "image", "masks": 32, "tile": "480x480"}),
]
ALLOWED = 0.01, 1e-4, 0.001  # of boxes and keypoints in pixels, of scores, and the share of mask pixels that flip

# All that the other Python runs. It answers each file of inputs with a file of outputs.
_REMOTE = """
import pathlib, sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 4
for folder in map(pathlib.Path, sys.argv[1:]):
    try:
        session = onnxruntime.InferenceSession(str(folder / "model.onnx"), options)
        names = [output.name for output in session.get_outputs()]
        for path in folder.glob("*.in.npz"):
            values = session.run(None, dict(numpy.load(path)))
            numpy.savez(path.with_name(path.name.replace(".in.", ".out.")), **dict(zip(names, values)))
    except Exception as error:
        (folder / "error.txt").write_text(str(error))
"""


def make_venv(folder: Path, *wheels: str) -> Path:
    """The Python of a new venv that holds `wheels`, without what they depend on."""
    venv.create(folder)
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", "--no-deps"]
    subprocess.run([*pip, *wheels], check=True)
    return python


def make_case_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description)
    parser.add_argument("--only", default="", help="the cases whose model or options hold this text")
    return parser


def check(python: list[Any], cases: list[Case], arguments: argparse.Namespace) -> bool:
    """Print a table of how the command `python` differs, and return whether every case is within its tolerance."""
    cases = [case for case in cases if arguments.only in str(case)]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(len(cases))]
        expected = [_stage(case, arguments.zoo, folder) for case, folder in zip(cases, folders, strict=True)]
        subprocess.run([*python, "-I", "-c", _REMOTE, *folders], check=True)
        print_header("Model", "Options", "Detections", "Box (px)", "Score", "Mask pixels", "", text=2)
        verdicts = [_report(*each) for each in zip(cases, folders, expected, strict=True)]
    return bool(verdicts) and all(verdicts)


def _stage(case: Case, zoo: Path, folder: Path) -> list[dict[str, np.ndarray]]:
    """Write the model and its inputs, and return this machine's outputs."""
    folder.mkdir()
    if case.model == SHAPES:
        original = DEMO
        photos = [folder / f"{seed}.bmp" for seed in range(16 if "int8" in case.options else 1)]
        height = 611 if case.options.get("input") == "image" else 947  # odd sizes need real interpolation
        for seed, path in enumerate(photos):
            make_scene(seed, zoom=3).image.crop((0, 0, 947, height)).save(path)
    else:
        original = zoo / f"{case.model}.onnx"
        first = zoo / ("found/boats.jpg" if "obb" in case.model else "coco/images/000000001000.jpg")
        photos = [first, *list_photos(zoo, 40)]
    options = case.options | ({"int8": photos} if "int8" in case.options else {})
    result = nms_onnx.append(original, folder / "model.onnx", verify=False, **options)
    preprocessor, session = make_preprocessor(result.record, original), open_session(folder / "model.onnx", threads=1)
    expected = []
    blank = np.full((97, 97, 3), (230, 230, 250), np.uint8)  # runtimes differ most on empty tensors
    for number, photo in enumerate([read_photo(photos[0]), blank, blank[:1]]):
        feeds = {preprocessor.name: preprocessor.prepare(photo)[0]}
        np.savez(folder / f"{number}.in.npz", **feeds)
        expected.append(dict(zip(result.outputs, session.run(None, feeds), strict=True)))
    return expected


def _report(case: Case, folder: Path, expected: list[dict[str, np.ndarray]]) -> bool:
    labels = Path(case.model).name, ", ".join(f"{key}={value}" for key, value in case.options.items())
    if (folder / "error.txt").exists():
        print_row(*labels, *[""] * 4, f"FAILED: {(folder / 'error.txt').read_text()[:300]}")
        return False
    theirs = [_Found.of(dict(np.load(folder / f"{number}.out.npz"))) for number in range(len(expected))]
    ours = [_Found.of(outputs) for outputs in expected]
    pairs = [*zip(ours, theirs, strict=True), *zip(theirs, ours, strict=True)]
    gaps = np.max([_gaps(*pair) for pair in pairs], axis=0)
    counts = [sum(len(each.scores) for each in side) for side in (theirs, ours)]
    same = counts[0] == counts[1] > 0 and bool((gaps <= ALLOWED).all())
    print_row(*labels, f"{counts[0]} of {counts[1]}", *(f"{gap:.2g}" for gap in gaps), "same" if same else "DIFFERENT")
    return same


class _Found(NamedTuple):
    points: np.ndarray  # [N,values]: the box, then any keypoints
    scores: np.ndarray
    classes: np.ndarray
    masks: np.ndarray

    @classmethod
    def of(cls, outputs: dict[str, np.ndarray]) -> "_Found":
        """The first image's detections, from the tensors or the flat layout."""
        if "detections" in outputs:
            rows = outputs["detections"]
            return cls(rows[:, 1:5], rows[:, 5], rows[:, 6], np.zeros((len(rows), 1), bool))
        count = outputs["num_dets"][0, 0]
        kept = {name: x[0].reshape(x.shape[1], -1)[:count] for name, x in outputs.items() if name.startswith("det_")}
        points = np.hstack([kept[name] for name in ("det_boxes", "det_keypoints") if name in kept])
        masks = kept.get("det_masks", np.zeros((count, 1)))
        return cls(points, kept["det_scores"][:, 0], kept["det_classes"][:, 0], masks > masks.max(initial=0) / 2)


def _gaps(first: _Found, second: _Found) -> np.ndarray:
    """How far the detections of `first` lie from their nearest in `second`. Equal scores may come in any order."""
    largest = np.zeros(3)
    for points, score, number, mask in zip(*first, strict=True):
        if number not in second.classes:
            return np.full(3, np.inf)
        distances = np.where(second.classes == number, np.abs(second.points - points).max(1), np.inf)
        match = distances.argmin()
        gaps = distances[match], abs(second.scores[match] - score), (second.masks[match] != mask).mean()
        largest = np.maximum(largest, gaps)
    return largest
