"""Opening ONNX Runtime sessions, with its failures turned into messages."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from types import NoneType
from typing import Any

import onnxruntime as ort

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, RunError, expect
from nms_onnx.core.files import PathLike
from nms_onnx.core.out_of_memory import raise_if_out_of_memory

CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_OTHERS = "Others come with other builds, such as onnxruntime-gpu for CUDA."


def check_model_file(path: PathLike) -> None:
    """Name the usual reasons why a file is no ONNX model, which a parser's error would not."""
    try:
        with Path(path).open("rb") as stream:
            start = stream.read(4096)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}. Check the path.") from error
    if not start:
        raise InputError(f"{path} is empty. Export or download the model again.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull` to fetch it.")
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        raise InputError(f"{path} is a PyTorch checkpoint or a zip archive, not ONNX.", _export_advice(path, start))
    if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"{path} is compressed, as with gzip. Unpack it, and give the .onnx file.")
    if start[4:8] == b"TFL3":
        source, target = (shlex.quote(str(each)) for each in (path, Path(path).with_suffix(".onnx")))
        command = f"pip install tensorflow tf2onnx && python -m tf2onnx.convert --tflite {source} --output {target}"
        raise InputError(f"{path} is a TensorFlow Lite model.", f"Convert it to ONNX first:\n  {command}")


def is_ort_format(model: object) -> bool:
    """Whether a path, or a file's bytes, is a model in ONNX Runtime's own .ort format."""
    if isinstance(model, str | os.PathLike) and os.path.isfile(model):  # noqa: PTH113  (this one never raises)
        with suppress(OSError), Path(model).open("rb") as stream:
            model = stream.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"


def _export_advice(path: PathLike, start: bytes) -> str:
    """The command that exports a checkpoint, whose first bytes name the module of its model. It is never unpickled."""
    file = shlex.quote(str(path))
    commands = {
        b"ultralytics.nn": f"with Ultralytics:\n  yolo export model={file} format=onnx",
        b"yolov6.models": f"in YOLOv6's folder:\n  python deploy/ONNX/export_onnx.py --weights {file} --device cpu",
        b"models.yolo": f"in the folder of YOLOv5 or v9:\n  python export.py --weights {file} --include onnx\n"
        f"or in that of YOLOv7:\n  python export.py --weights {file} --grid",
    }
    other = f"with torch.onnx.export in the code that trained it, or {commands[b'ultralytics.nn']}"
    return "Export it first, " + next((command for module, command in commands.items() if module in start), other)


def open_session(
    model: PathLike | bytes,
    *,
    providers: Sequence[str] | str | None = None,
    threads: int | None = None,
    optimise: bool = True,
    data_folder: Path | None = None,
    keep_memory: bool = True,
    weights: Mapping[str, Any] | None = None,
    exact_int8: bool = False,
    label: object = None,
) -> ort.InferenceSession:
    """A session on exactly the providers asked for. `data_folder` holds the external data of a model given as bytes.

    Its threads sleep as soon as a run ends, which leaves the cores to other work.
    Without `keep_memory` it gives back each tensor's memory after its last use, which does the same for memory.
    `weights` holds the arrays of tensors that the model marks as external, and must outlive the session.
    With `exact_int8`, an x86 CPU without VNNI uses slower int8 kernels whose sums cannot saturate.
    """
    wanted = providers_named(providers)
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if threads is not None:
        if not isinstance(threads, Integral) or not 1 <= threads <= limits.MAX_THREADS:
            raise InputError(f"threads must be between 1 and {limits.MAX_THREADS}, not {threads!r}.")
        options.intra_op_num_threads = threads
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not keep_memory:
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        if not optimise:
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # a Shape runs at once, and holds nothing up
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if exact_int8:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if data_folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(data_folder))
    values = [ort.OrtValue.ortvalue_from_numpy(array) for array in (weights or {}).values()]
    if weights:
        options.add_external_initializers(list(weights), values)
    if not isinstance(model, bytes):
        check_model_file(model)
    # Left alone, it goes by the file's extension.
    options.add_session_config_entry("session.load_model_format", "ORT" if is_ort_format(model) else "ONNX")
    try:
        source = model if isinstance(model, bytes) else str(model)
        session = ort.InferenceSession(source, options, providers=wanted, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class
        label = label or ("the model" if isinstance(model, bytes) else model)
        raise RunError(
            f"ONNX Runtime {ort.__version__} cannot load {label}: {reason(error)}",
            "Check that the file is complete, and export it with standard operators only.",
        ) from error
    if missing := [name for name in wanted if name not in session.get_providers()]:
        raise InputError(f"{missing[0]} did not start. Check that its drivers and libraries are installed.")
    return session


def run_session(session: ort.InferenceSession, feeds: Mapping[str, Any], label: object) -> list[Any]:
    """Every output of one run. `label` names the model in errors."""
    try:
        return session.run(None, feeds)
    except Exception as error:
        raise RunError(f"{label} failed on this input: {reason(error)}", "Check the input's type and size.") from error


def reason(error: Exception) -> str:
    """ONNX Runtime's message, without its status code and source locations. Raises MemoryError if that is the cause."""
    raise_if_out_of_memory(error)
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)? ", "", text).strip()[:600]


def providers_named(names: Sequence[str] | str | None) -> list[str]:
    """ONNX Runtime's own names for one provider or several. None stands for the CPU."""
    expect("providers", names, (str, Sequence, NoneType), "a name such as 'cuda', or a list of names")
    return [provider_named(name) for name in ([names] if isinstance(names, str) else names or [CPU])]


def provider_named(name: str) -> str:
    expect("a provider", name, str, "a name such as 'cuda'")
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise InputError(f"this ONNX Runtime has no provider {name!r}. It has {', '.join(available)}. {_OTHERS}")
