"""OpenVINO, OpenCV and onnxruntime-web on one thread, for the benchmarks and the tests.

An engine's `open` takes a loaded model and returns a function from inputs to outputs, both by name.
"""

import base64
import json
import shutil
import subprocess
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nms_onnx.verification.runtimes import OpenVino
from scripts.benchmarks.harness import ROOT

CONSUMERS = ROOT / "tests" / "consumers"  # where npm installs onnxruntime-web
NODE_MODULES = CONSUMERS / "node_modules"


class OpenCv:
    def __init__(self):
        import cv2

        cv2.setNumThreads(1)
        self._dnn, self.name = cv2.dnn, f"OpenCV {cv2.__version__}"

    def open(self, model):
        net = self._dnn.readNetFromONNX(np.frombuffer(model.proto.SerializeToString(), np.uint8))
        names = [output.name for output in model.proto.graph.output]

        def run(feeds):
            for name, values in feeds.items():
                net.setInput(values, name)
            return dict(zip(names, net.forward(names), strict=True))

        return run


class Wasm:
    """A node process, which ends when this object or its own process does."""

    def __init__(self):
        pipe = subprocess.PIPE
        self._node = subprocess.Popen(["node", CONSUMERS / "wasm.mjs"], stdin=pipe, stdout=pipe, text=True)
        self._staged = None
        self.name = f"onnxruntime-web {self._ask('version')} (WASM)"

    def __del__(self):
        self._node.communicate()

    def open(self, model):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(model.proto.SerializeToString())
            return partial(self._run, self._ask("open", str(path)))

    def stage(self, feeds):
        """Send inputs ahead, so that timing a run leaves their journey out."""
        if feeds is not self._staged:
            self._ask("feed", {name: _encode(values) for name, values in feeds.items()})
            self._staged = feeds

    def _run(self, session, feeds):
        self.stage(feeds)
        return {name: _decode(**tensor) for name, tensor in self._ask("run", session).items()}

    def _ask(self, command, argument=None):
        print(json.dumps([command, argument]), file=self._node.stdin, flush=True)
        answer = json.loads(self._node.stdout.readline() or '{"error": "node has stopped"}')
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["result"]


def _encode(values):
    return {"type": values.dtype.name, "dims": values.shape, "data": base64.b64encode(values.tobytes()).decode()}


def _decode(type, dims, data):
    return np.frombuffer(base64.b64decode(data), type).reshape(dims)


ENGINES: dict = {"openvino": partial(OpenVino, threads=1), "opencv": OpenCv, "wasm": Wasm}


def missing(name):
    """What to install for an engine, a Python module or "chromium", or None if it is here."""
    if name == "chromium" and not shutil.which(name):
        return "chromium is not on PATH"
    if name in ("wasm", "chromium"):
        return None if shutil.which("node") and NODE_MODULES.is_dir() else "run `npm install` in tests/consumers"
    found = find_spec("cv2" if name == "opencv" else name)
    return None if found else f"{name} is not installed: see the `runtimes` and `ray` extras"
