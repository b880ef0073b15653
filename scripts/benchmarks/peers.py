"""The peers and our own models, set up alike so that they can be timed in turns."""

import os
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from onnx import helper, save_model

from nms_onnx import Detector, Result
from nms_onnx.core.sessions import open_session
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.request import Request
from nms_onnx.ir.loading import load
from nms_onnx.ir.topology import metadata_of
from scripts.benchmarks.harness import YOLO11N, read_frames

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")  # or OpenVINO and NNCF report their use

EXPORT_SIZE = (640, 384)
BLANK = np.zeros((64, 64, 3), np.uint8)
Predictor = Callable[[np.ndarray], Sized]  # from a BGR frame to boxes
Network = Callable[[np.ndarray], Sequence[Any]]  # from a model's one input to its outputs


def read_bgr_frames(zoo: Path, size: tuple[int, int], count: int) -> list[np.ndarray]:
    return [np.ascontiguousarray(frame[..., ::-1]) for frame in read_frames(zoo, size, count)]


@contextmanager
def supply_session(model: Path, threads: int) -> Iterator[None]:
    """Ultralytics has no option for threads, so it is handed a session when it opens `model` inside this block."""
    with mock.patch("onnxruntime.InferenceSession", return_value=open_session(model, threads=threads)) as opened:
        yield
    opened.assert_called()


def open_ultralytics(model: Path, threads: int) -> Predictor:
    import cv2
    import torch
    from ultralytics import YOLO

    peer = YOLO(model, task="detect")
    with supply_session(model, threads):
        peer.predict(BLANK, device="cpu", verbose=False)
    torch.set_num_threads(threads)
    cv2.setNumThreads(threads)
    return lambda frame: peer.predict(frame, iou=0.45, device="cpu", verbose=False)[0].boxes


def open_ours(model: Path | Result, threads: int) -> Predictor:
    return Detector(model, threads=threads, channels="bgr")


def export_at_640x384(zoo: Path, folder: Path, name: str = YOLO11N) -> Path:
    """What someone with the .pt would get: the same network with the constants of that size, and nothing else."""
    model = import_detector(load(zoo / name), Request({"size": EXPORT_SIZE})).network.proto
    helper.set_model_props(model, metadata_of(model) | {"imgsz": "[384, 640]"})
    save_model(model, folder / "640x384.onnx")
    return folder / "640x384.onnx"


def run_on_onnxruntime(model: Path) -> Network:
    session = open_session(model, threads=1)
    name = session.get_inputs()[0].name
    return lambda values: session.run(None, {name: values})


def run_on_openvino(model: Any) -> Network:
    """`model` is a file or OpenVINO's own model. What is not int8 runs in float32, as on ONNX Runtime."""
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    request = openvino.compile_model(model, "CPU", options).create_infer_request()
    return lambda values: request.infer([values], share_inputs=True, share_outputs=True).to_tuple()


def quantise_with_nncf(export: Path, frames: Sequence[np.ndarray]) -> Any:
    """OpenVINO's model of `export` in int8, with the preset that NNCF advises for SiLU, and box decoding in float."""
    import nncf
    import openvino

    nncf.disable_logging()
    model = openvino.Core().read_model(export)
    names = [node.get_friendly_name() for node in model.get_ordered_ops()]
    head = next(name for name in names if "/dfl/" in name).partition("dfl/")[0]
    decoding = nncf.Scope(patterns=[f"^{head}(?!cv)"])  # all of the head but its two branches
    data = nncf.Dataset(frames, letterbox)
    preset = nncf.QuantizationPreset.MIXED
    return nncf.quantize(model, data, preset=preset, subset_size=len(frames), ignored_scope=decoding)


def letterbox(frame: np.ndarray) -> np.ndarray:
    """A 16:9 BGR frame as the export's input, float32 RGB [1,3,384,640]."""
    import cv2

    padded = cv2.copyMakeBorder(cv2.resize(frame, (640, 360)), 12, 12, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    return cv2.dnn.blobFromImage(padded, 1 / 255, swapRB=True)


def wrap_in_opencv(network: Network) -> Predictor:
    """An export at 640x384 with the code that its owner writes: OpenCV resizes before it, and does NMS after it."""
    import cv2

    cv2.setNumThreads(1)

    def predict(frame: np.ndarray) -> np.ndarray:
        columns = network(letterbox(frame))[0][0]  # [4 + classes,cells]
        rows = columns[:, columns[4:].max(axis=0) > 0.25].T
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2 - (0, 12), rows[:, 2:4]]) * (frame.shape[1] / 640)
        scores, classes = rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)
        return boxes[list(cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.25, 0.45))]

    return predict


def open_ours_on_openvino(model: Path, takes_frames: bool = True) -> Predictor:
    """`model` has the default layout. It takes BGR frames, or else OpenCV makes its 640x384 input."""
    network = run_on_openvino(model)

    def predict(frame: np.ndarray) -> np.ndarray:
        count, boxes, *_ = network(frame[None] if takes_frames else letterbox(frame))
        found = boxes[0, : count.item()]
        return found if takes_frames else (found - (0, 12, 0, 12)) * (frame.shape[1] / 640)

    return predict
