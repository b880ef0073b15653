"""The runtimes that verification can run a model on."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnxruntime as ort

from nms_onnx.errors import InputError
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Feeds, run

Run = Callable[[Feeds], Feeds]


class OnnxRuntime:
    def __init__(self, providers: Sequence[str] = ()) -> None:
        self._providers = list(providers)
        self.name = f"ONNX Runtime {ort.__version__} ({', '.join(providers) or 'CPU'})"
        self.full_precision = all(provider.lower().startswith("cpu") for provider in providers)

    def open(self, host: Host) -> Run:
        return partial(run, host, host.session(providers=self._providers))


class OpenVino:
    full_precision = True

    def __init__(self) -> None:
        try:
            import openvino
        except ImportError as error:
            raise InputError("--runtime openvino needs OpenVINO. Run `pip install openvino`.") from error
        self._core = openvino.Core()
        self.name = f"OpenVINO {openvino.__version__.partition('-')[0]} (CPU)"

    def open(self, host: Host) -> Run:
        if host.data_folder:
            raise InputError(f"{host.label} is over 2 GB, which --runtime openvino does not take. Use the default.")

        def attempt(step: Callable[[], object]) -> object:
            try:
                return step()
            except RuntimeError as error:
                raise InputError(f"OpenVINO cannot run {host.label}: {str(error).strip()[-400:]}") from error

        model = attempt(lambda: self._core.read_model(host.proto.SerializeToString()))
        compiled = attempt(lambda: self._core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}))

        def run_compiled(feeds: Feeds) -> Feeds:
            results = attempt(lambda: compiled(feeds))  # type: ignore[operator]
            return {out.name: np.array(results[out.name]) for out in host.proto.graph.output}  # type: ignore[index]

        return run_compiled


Runtime = OnnxRuntime | OpenVino


def choose_runtime(name: str, providers: Sequence[str]) -> Runtime:
    if name.lower() == "onnxruntime":
        return OnnxRuntime(providers)
    if name.lower() != "openvino":
        raise InputError(f"--runtime cannot be {name!r}: expected 'onnxruntime' or 'openvino'.")
    if providers:
        raise InputError("--provider chooses among ONNX Runtime's providers. Leave out --runtime openvino.")
    return OpenVino()
