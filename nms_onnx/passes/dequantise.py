"""Computing an int8 network in float. `small_weights` stores its weights as int8 again once the model is complete."""

from math import prod

import numpy as np
from onnx import TensorProto

from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.host.loading import ONE_FILE_BYTES
from nms_onnx.host.probe import Probe, probe_feeds, run
from nms_onnx.host.quantised import result_of
from nms_onnx.ir.editor import Editor
from nms_onnx.passes.dynamic_int8 import unround_dynamic
from nms_onnx.passes.runner import Rewritten, run_pass
from nms_onnx.passes.static_int8 import unround_static
from nms_onnx.spec.settings import Settings

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# Of a layer's result, by root mean square. Rounding to 8 bits cost the layers of six public files 0.15 at most.
_LARGEST_ERROR = 0.3


def dequantise(probe: Probe, settings: Settings, notes: list[str]) -> Probe:
    """The network as `--dequantise` asks. By default only dynamic int8 changes, which a CPU runs slower than float."""
    if settings.dequantise:
        return in_float(probe, notes)
    if settings.dequantise is None and settings.device.tuned_for_cpu_kernels:
        try:
            return run_pass(probe, _dynamic_in_float, notes, same_layers)
        except (InputError, VerificationError) as error:
            notes.append(f"left the dynamic int8 as it is: {error}")
    return probe


def in_float(probe: Probe, notes: list[str]) -> Probe:
    """The network without dynamic or static int8."""
    probe = run_pass(probe, _dynamic_in_float, notes, same_layers)
    return run_pass(probe, _static_in_float, notes, same_layers)


def _dynamic_in_float(probe: Probe) -> Rewritten | None:
    if not any(node.op_type == "DynamicQuantizeLinear" for node in probe.made_by.values()):
        return None
    editor = _editor(probe)
    count = unround_dynamic(editor, probe)
    note = f"computes {count} dynamic int8 layers in float, which is faster on a CPU; --no-dequantise keeps them"
    return Rewritten(editor.finish(), [note]) if count else None


def _static_in_float(probe: Probe) -> Rewritten | None:
    if not any(node.op_type.startswith(("QLinear", "DequantizeLinear")) for node in probe.made_by.values()):
        return None
    editor = _editor(probe)
    if not unround_static(editor, probe):
        return None
    return Rewritten(editor.finish(), ["computes the static int8 network in float"])


def _editor(probe: Probe) -> Editor:
    float_bytes = 4 * sum(prod(tensor.dims) for tensor in probe.weights.values())
    if probe.host.data_folder or float_bytes > ONE_FILE_BYTES:
        raise InputError(f"in float, the weights of {probe.host.label} would pass the limit of 2 GB.")
    return Editor(probe.host.proto, "float")


def same_layers(before: Probe, after: Probe) -> None:
    """Each convolution and matrix product must give the int8 network's result, but for rounding.

    Rounding errors add up from layer to layer, so each layer of `after` starts from the values of `before`.
    """
    fused = {node.output[0]: node for node in before.made_by.values() if node.op_type == "QLinearConv"}
    layers = [name for name, node in after.made_by.items() if node.op_type in _PRODUCTS and name in after.live]
    witness, subject = Editor(before.host.proto), Editor(after.host.proto)
    sources, errors = {}, {}
    for name in layers:
        integers = name.removesuffix(" (float)")
        if integers in fused:
            sources[name] = witness.g.op("DequantizeLinear", *map(witness.tensor, result_of(fused[integers]))).name
        elif name in before.made_by:
            sources[name] = name
        else:
            continue
        computed = subject.detach(name)
        given = subject.cut(name, after.types.get(name, TensorProto.FLOAT))
        if integers in fused:  # its result was clipped as well as rounded
            computed = computed.apply("Max", given.apply("ReduceMin")).apply("Min", given.apply("ReduceMax"))
        errors[name] = ((computed - given).apply("ReduceL2") / given.apply("ReduceL2")).name
    if not errors:
        return
    witness.set_outputs(sources.values())
    subject.set_outputs(errors.values())
    feeds = probe_feeds(before.host, before.network, before.runs[0].batch, before.runs[0].size)
    expected = _results(before, witness, feeds)
    found = _results(after, subject, feeds | {name: expected[source] for name, source in sources.items()})
    for name, error in errors.items():
        if found[error].item() > _LARGEST_ERROR:
            raise VerificationError(
                f"in float, the layer {name!r} differs from its int8 form by {found[error].item():.0%}, "
                "which is more than rounding explains."
            )


def _results(probe: Probe, editor: Editor, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    host = probe.host.with_proto(editor.finish())
    return run(host, host.session(optimise=False), feeds)
