"""Benchmarks, compatibility checks and tools. Run one from the repository root: `python -m scripts.FOLDER.NAME`."""

import os

# Ultralytics and ONNX Runtime read these when they are imported. With them, neither goes online.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", ORT_DISABLE_TELEMETRY="1")
