"""Ultralytics and our own Detector, set up alike so that they can be timed in turns."""

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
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

BLANK = np.zeros((64, 64, 3), np.uint8)
Predictor = Callable[[np.ndarray], Sized]  # from a BGR frame to boxes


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


def export_at_640x384(zoo: Path, folder: Path) -> Path:
    """What someone with the .pt would get: the same network with the constants of that size, and nothing else."""
    model = import_detector(load(zoo / YOLO11N), Request({"size": (640, 384)})).network.proto
    helper.set_model_props(model, metadata_of(model) | {"imgsz": "[384, 640]"})
    save_model(model, folder / "640x384.onnx")
    return folder / "640x384.onnx"
