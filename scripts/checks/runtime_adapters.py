"""Other runtimes on one thread, for the runtime matrix, the benchmarks and the tests.

An engine's `open` takes a loaded model and returns a function from inputs to outputs, both by name.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from nms_onnx import write_mobile
from nms_onnx.core.sessions import open_session
from nms_onnx.verification.runtimes import OpenVino
from scripts.benchmarks.harness import ROOT
from scripts.checks import simulators

CONSUMERS = ROOT / "tests" / "consumers"  # where npm installs onnxruntime-web
NODE_MODULES = CONSUMERS / "node_modules"
# Each pins its own NumPy and ONNX, so .ci/install-runtimes gives it an environment inside ours.
ONNX2TF = {major: Path(sys.prefix, f"onnx2tf{major}", "bin") for major in (1, 2)}
_SAMPLE_FILE = "calibration_image_sample_data_20x128x128x3_float32.npy"  # or onnx2tf 1 would download it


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


class LiteRt:
    """Converts each model with onnx2tf, by the recipe in docs/phones.md. The first input is its sample."""

    def __init__(self, major, xnnpack=True):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter = partial(Interpreter, num_threads=1, experimental_op_resolver_type=kernels)
        self._programs, code = ONNX2TF[major], "from importlib.metadata import version; print(version('onnx2tf'))"
        converter = subprocess.check_output([self._programs / "python", "-c", code], text=True).strip()
        self.name = f"LiteRT {version('ai-edge-litert')}{', no XNNPACK,' * (not xnnpack)} after onnx2tf {converter}"

    def open(self, model):
        names, interpreters = [output.name for output in model.proto.graph.output], []

        def run(feeds):
            if not interpreters:
                interpreters.append(self._interpreter(model_content=self._convert(model, feeds)))
                interpreters[0].allocate_tensors()
            (interpreter,) = interpreters
            if interpreter.get_signature_list():  # then its tensors have names, and may be in any order
                return interpreter.get_signature_runner()(**feeds)
            for tensor, values in zip(interpreter.get_input_details(), feeds.values(), strict=True):
                interpreter.set_tensor(tensor["index"], values)
            interpreter.invoke()
            outputs = zip(names, interpreter.get_output_details(), strict=True)
            return {name: interpreter.get_tensor(tensor["index"]) for name, tensor in outputs}

        return run

    def _convert(self, model, sample):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.onnx").write_bytes(model.proto.SerializeToString())
            np.save(Path(folder, _SAMPLE_FILE), np.zeros((20, 128, 128, 3), np.float32))
            command = [self._programs / "onnx2tf", "-i", "model.onnx", "-o", "converted", "-n", "-kat", *sample]
            for name, values in sample.items():
                np.save(Path(folder, f"{name}.npy"), values)
                command += ["-cind", name, f"{name}.npy"]
            path = f"{self._programs}{os.pathsep}{os.environ['PATH']}"  # it runs onnxsim by name
            done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True)
            converted = Path(folder, "converted", "model_float32.tflite")
            if not converted.exists():
                raise RuntimeError(f"onnx2tf failed: {(done.stdout + done.stderr)[-2000:]}")
            return converted.read_bytes()


class OrtFormat:
    """The file that `nms-onnx mobile` writes."""

    name = f"ONNX Runtime {version('onnxruntime')}, as .ort"

    def open(self, model):
        with tempfile.TemporaryDirectory() as folder:
            session = open_session(write_mobile(model.proto, folder).model.read_bytes(), threads=1)
        return lambda feeds: dict(zip(model.outputs, session.run(None, feeds), strict=True))


class Simulator:
    """ONNX Runtime's plugin for "webgpu" or "qnn"."""

    def __init__(self, plugin):
        package = simulators.PLUGINS[plugin].replace("_", "-")
        self._plugin, self.name = plugin, f"{package} {version(package)}, simulated"

    def open(self, model):
        return simulators.place(model.proto, self._plugin).run


class JavaScript:
    """A node process with the `package` onnxruntime-web or -node. It ends when this object or its own process does."""

    def __init__(self, package):
        pipe = subprocess.PIPE
        command = ["node", CONSUMERS / "run_models.mjs", package]
        self._node = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self._staged = None
        self.name = f"{package} {self._ask('version')}" + " (WASM)" * package.endswith("web")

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


ENGINES: dict = {
    "openvino": partial(OpenVino, threads=1),
    "opencv": OpenCv,
    "wasm": partial(JavaScript, "onnxruntime-web"),
}


def missing(name):
    """What to install for an engine, a simulator, a Python module or "chromium", or None if it is here."""
    if name in simulators.PLUGINS:
        return simulators.missing(name)
    if name == "chromium" and not shutil.which(name):
        return "chromium is not on PATH"
    if name == "litert":
        is_installed = all(map(Path.is_dir, ONNX2TF.values())) and find_spec("ai_edge_litert")
        return None if is_installed else "run .ci/install-runtimes for onnx2tf"
    if name in ("wasm", "node", "chromium"):
        return None if shutil.which("node") and NODE_MODULES.is_dir() else "run `npm install` in tests/consumers"
    found = find_spec("cv2" if name == "opencv" else name)
    return None if found else f"{name} is not installed: see the `runtimes` and `ray` extras"
