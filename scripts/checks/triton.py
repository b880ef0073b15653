"""Check that a real Triton loads each kind of config that `nms-onnx triton` writes, and serves the right outputs.

    pip install ".[runtimes]"
    python -m scripts.checks.triton [FOLDER]

NVIDIA's nvidia-pytriton wheel holds the server, and gets a venv in FOLDER or a temporary one. It has no ONNX Runtime
back end, so triton_backend.py stands in for that. The configs are served unchanged, on 127.0.0.1 only.
"""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from onnx import ModelProto
from tritonclient.utils import np_to_triton_dtype

import nms_onnx
from nms_onnx.cli.demo.scenes import make_scene
from nms_onnx.core.sessions import open_session
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declare_value
from nms_onnx.ir.loading import load
from scripts.benchmarks.harness import DEMO, make_parser, print_header, print_row
from scripts.checks.other_python import make_venv

Feeds = dict[str, np.ndarray]


def cases() -> Iterator[tuple[str, Any, Feeds]]:
    """A name, a model, and what to send it."""
    frames = np.stack([np.asarray(make_scene(seed).image) for seed in range(2)])
    tensors = frames.transpose(0, 3, 1, 2).astype(np.float32) / 255
    one, conf = {"images": tensors[:1]}, np.array([0.6], np.float32)

    def appended(model: Any = DEMO, **options: Any) -> ModelProto:
        return nms_onnx.append(model, verify=False, **options).model

    yield "fixed_batch", appended(batch=1, target="gpu", candidates=128), one
    yield "packed", appended(batch="free", layout="packed"), {"images": tensors}
    yield "frames", appended(batch="free", input="image"), {"image": frames[:, :200]}
    yield "tiles", appended(input="image", tile="240x240", layout="flat"), {"image": frames[:1]}
    yield "thresholds", appended(runtime_thresholds=True), one | {"iou_threshold": conf}
    yield "soft", appended(runtime_thresholds=True, method="soft"), one | {"conf_threshold": conf}
    yield "masks", appended(with_masks(), batch="free", masks=16), {"images": tensors}
    yield "scalar", appended(with_gain(), batch=1), one | {"gain": np.ones(1, np.float32)}
    boxes = np.array([[[0, 0, 9, 9], [1, 0, 9, 9], [20, 20, 30, 30]]] * 2, np.float32)
    yield "standalone", nms_onnx.build(verify=False).model, {"boxes": boxes, "scores": np.full((2, 3, 1), conf)}


def with_gain() -> ModelProto:
    """The demo model with a scalar input, which multiplies its output."""
    editor = Editor(load(DEMO).proto)
    name = editor.outputs[0].name
    editor.replace(name, editor.detach(name) * editor.cut("gain", FLOAT, []))
    return editor.finish()


def with_masks() -> ModelProto:
    """The demo model as a segmentation model: its box is each detection's coefficients, and the image their basis."""
    editor = Editor(load(DEMO).proto)
    name = editor.outputs[0].name
    rows = editor.detach(name)
    editor.replace(name, editor.g.concat([rows, rows.slice(0, 3, 1) * 0.01], 1))
    editor.g.named(editor.tensor("images").apply("MaxPool", kernel_shape=[4, 4], strides=[4, 4]) - 0.6, "prototypes")
    editor.set_outputs([declare_value(name, FLOAT), declare_value("prototypes", FLOAT)])
    editor.metadata["task"] = "segment"
    return editor.finish()


def install(folder: Path) -> Path:
    """The server's own folder. Its Python back end was built for NumPy 1."""
    server = folder / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages/pytriton/tritonserver"
    if not server.exists():
        make_venv(folder, "nvidia-pytriton==0.7.0", "numpy<2", f"onnxruntime=={version('onnxruntime')}")
    stub = server / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    shutil.copy(stub, server / "backends" / "python")
    (server / "backends" / "onnxruntime").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("triton_backend.py"), server / "backends" / "onnxruntime" / "model.py")
    return server


@contextmanager
def serving(folder: Path, repository: Path) -> Iterator[triton.InferenceServerClient]:
    server = install(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {
        "model-repository": repository,
        "backend-directory": server / "backends",
        "model-control-mode": "explicit",
        "allow-http": False,
        "allow-metrics": False,
        "grpc-address": "127.0.0.1",
        "grpc-port": port,
    }
    command = [server / "bin" / "tritonserver", *(f"--{key}={value}" for key, value in options.items())]
    paths = {  # the back end takes its packages from the first Python on PATH
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
    }
    log = repository.with_name("triton.log")
    with log.open("w") as stream:
        process = subprocess.Popen(command, env=os.environ | paths, stdout=stream, stderr=stream)
    try:
        while "Started GRPCInferenceService" not in log.read_text():
            if process.poll() is not None:
                sys.exit(f"Triton did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield triton.InferenceServerClient(f"127.0.0.1:{port}", channel_args=[("grpc.enable_http_proxy", 0)])
    finally:
        process.terminate()
        process.wait()


def problem_with(client: triton.InferenceServerClient, folder: Path, feeds: Feeds) -> str | None:
    """How Triton's answer differs from the stored model's own."""
    inputs = [triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in feeds.items()]
    for each, values in zip(inputs, feeds.values(), strict=True):
        each.set_data_from_numpy(values)
    try:
        client.load_model(folder.name)
        answer = client.infer(folder.name, inputs)
        client.unload_model(folder.name)
    except triton.InferenceServerException as error:
        return str(error)
    session = open_session(folder / "1" / "model.onnx", threads=1)
    expected = dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
    if not any(values.any() for values in expected.values()):
        return "nothing was detected, so nothing was compared"
    different = [name for name, values in expected.items() if not np.array_equal(answer.as_numpy(name), values)]
    return f"{', '.join(different)} differs" if different else None


def main() -> None:
    parser = make_parser(__doc__, zoo=False)
    parser.add_argument("folder", type=Path, nargs="?")
    folder, problems = parser.parse_args().folder, []
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch, "repository")
        repository.mkdir()
        with serving((folder or Path(scratch, "server")).absolute(), repository) as client:
            print_header("Model", "Largest batch", f"Triton {client.get_server_metadata().version}", text=3)
            for name, model, feeds in cases():
                written = nms_onnx.write_triton_repository(model, repository, name=name)
                problems.append(problem_with(client, written.folder, feeds))
                print_row(name, written.max_batch, problems[-1] or "same")
    sys.exit(1 if any(problems) else 0)


if __name__ == "__main__":
    main()
