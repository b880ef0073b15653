"""The runtimes that verification can run a model on."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime as ort

from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.out_of_memory import raise_if_out_of_memory
from nms_onnx.core.sessions import CPU, provider_named
from nms_onnx.ir import running, topology
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds

Runner = Callable[[Feeds], Feeds]

_TELEMETRY = "openvino_telemetry"


class OnnxRuntime:
    sweeps_frames = False  # the project's own tests do that for the CPU, and accelerators plan anew for each size

    def __init__(self, providers: Sequence[str] = ()) -> None:
        self._providers = [provider_named(name) for name in providers or [CPU]]
        listed = ", ".join(name.removesuffix("ExecutionProvider") for name in self._providers)
        self.name = f"ONNX Runtime {ort.__version__} ({listed})"
        self.full_precision = set(self._providers) == {CPU}  # accelerators round to TF32 or float16 by default
        self.orders_ties = self.full_precision  # by index, as the standard says

    def open(self, loaded: LoadedModel) -> Runner:
        return running.Runner(loaded, optimise=True, providers=self._providers)


class OpenVino:
    full_precision = True
    orders_ties = False  # its TopK is a heap sort
    sweeps_frames = True  # it rounds divisions its own way, which can show at some frame sizes only

    def __init__(self, threads: int | None = None) -> None:
        openvino = _import_openvino()
        self._core = openvino.Core()
        # Left alone, it computes in bfloat16 or float16 on CPUs that have them.
        self._options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads or 0}
        self.name = f"OpenVINO {openvino.__version__.partition('-')[0]} (CPU)"

    def open(self, loaded: LoadedModel) -> Runner:
        if loaded.data_folder:
            raise InputError(
                Message("{} is over 2 GB, which {--runtime openvino} does not take. Use the default.", loaded.label)
            )
        request_for = cache(partial(self._request, loaded))

        def run_request(feeds: Feeds) -> Feeds:
            try:
                results = request_for(frozenset(feeds)).infer(feeds, share_inputs=True)
            except Exception as error:  # OpenVINO's errors share no base class
                raise_if_out_of_memory(error)
                cause = " ".join(line for line in str(error).splitlines() if not line.startswith("Exception from"))
                raise InputError(
                    f"OpenVINO cannot run {loaded.label}: {cause.strip()[-400:]}\nUpgrade it, or see docs/targets.md."
                ) from error
            return {output.name: np.asarray(results[output.name]) for output in loaded.proto.graph.output}

        return run_request

    def _request(self, loaded: LoadedModel, fed: frozenset[str]) -> Any:
        """OpenVINO takes an input that has a default for a constant, so the inputs `fed` lose their defaults."""
        model = topology.copy_of(loaded.proto)
        for tensor in [tensor for tensor in model.graph.initializer if tensor.name in fed]:
            model.graph.initializer.remove(tensor)
        compiled = self._core.compile_model(self._core.read_model(model.SerializeToString()), "CPU", self._options)
        return compiled.create_infer_request()


def _import_openvino() -> Any:
    """The import alone reports usage to Intel, unless OpenVINO finds its telemetry package missing."""
    hidden = sys.modules.setdefault(_TELEMETRY, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError as error:
        raise InputError(Message("{--runtime openvino} needs OpenVINO. Run `pip install openvino`.")) from error
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    return openvino


Runtime = OnnxRuntime | OpenVino


def choose_runtime(name: str, providers: Sequence[str]) -> Runtime:
    if name.lower() == "onnxruntime":
        return OnnxRuntime(providers)
    if name.lower() != "openvino":
        raise InputError(Message("{--runtime} cannot be {!r}: expected 'onnxruntime' or 'openvino'.", name))
    if providers:
        raise InputError(
            Message("{--provider} chooses among ONNX Runtime's providers. Leave out {--runtime openvino}.")
        )
    return OpenVino()
