"""Computing an int8 network in float. `small_weights` stores its weights as int8 again once the model is complete."""

from math import prod

from onnx import TensorProto

from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import ONE_FILE_BYTES
from nms_onnx.ir.operators import FLOAT_LAYERS
from nms_onnx.ir.quantisation import FloatTwins, result_of
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.dynamic_int8 import replace_dynamic_layers
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.settings import Settings

# Of a layer's result, by root mean square. Rounding to 8 bits cost the layers of six public files 0.15 at most.
_LARGEST_ERROR = 0.3
_INEXACT = "its int8 layers are computed in float, and were compared one by one"


def dequantise(traced: TracedModel, settings: Settings) -> TracedModel:
    """The network as `--dequantise` asks. By default only dynamic int8 changes, which a CPU runs slower than float."""
    if settings.dequantise:
        return remove_int8(traced)
    if settings.dequantise is None and settings.device.tuned_for_cpu_kernels:
        try:
            return run_pass(traced, _remove_dynamic_int8, _check_same_layers)
        except (InputError, VerificationError) as error:
            return traced.with_note(Message("left the dynamic int8 as it is: {}", error.problem))
    return traced


def remove_int8(traced: TracedModel) -> TracedModel:
    """The network computed in float, whether its int8 is dynamic or static."""
    traced = run_pass(traced, _remove_dynamic_int8, _check_same_layers)
    return run_pass(traced, _remove_static_int8, _check_same_layers)


def _remove_dynamic_int8(traced: TracedModel) -> PassResult | None:
    if not any(node.op_type == "DynamicQuantizeLinear" for node in traced.made_by.values()):
        return None
    editor = _editor(traced)
    count = replace_dynamic_layers(editor, traced)
    note = Message(
        "computes {} dynamic int8 layers in float, which is faster on a CPU; {--no-dequantise} keeps them", count
    )
    return PassResult(editor.finish(), [note], inexact=_INEXACT) if count else None


def _remove_static_int8(traced: TracedModel) -> PassResult | None:
    if not any(node.op_type.startswith(("QLinear", "DequantizeLinear")) for node in traced.made_by.values()):
        return None
    editor = _editor(traced)
    if not FloatTwins(editor, traced, traced.proto.graph.node, keeps_clipping=True).replaced:
        return None
    return PassResult(editor.finish(), ["computes the static int8 network in float"], inexact=_INEXACT)


def _editor(traced: TracedModel) -> Editor:
    float_bytes = 4 * sum(prod(tensor.dims) for tensor in traced.weights.values())
    if traced.data_folder or float_bytes > ONE_FILE_BYTES:
        raise InputError(f"in float, the weights of {traced.label} would pass the limit of 2 GB.")
    return Editor(traced.proto, "float")


def _check_same_layers(before: TracedModel, after: TracedModel) -> None:
    """Each convolution and matrix product must give the int8 network's result, but for rounding.

    Rounding errors add up from layer to layer, so each layer of `after` starts from the values of `before`.
    """
    fused = {node.output[0]: node for node in before.made_by.values() if node.op_type == "QLinearConv"}
    layers = [name for name, node in after.made_by.items() if node.op_type in FLOAT_LAYERS and name in after.live]
    witness, subject = Editor(before.proto), Editor(after.proto)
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
    feeds = noise_feeds(before, before.input, before.runs[0].batch, before.runs[0].size)
    expected = SubgraphRunner(before, sources.values(), feeds, witness)()
    feeds |= {name: expected[source] for name, source in sources.items()}
    found = SubgraphRunner(after, errors.values(), feeds, subject)()
    for name, error in errors.items():
        if found[error].item() > _LARGEST_ERROR:
            raise VerificationError(
                f"in float, the layer {name!r} differs from its int8 form by {found[error].item():.0%}, "
                "which is more than rounding explains."
            )
