"""Computing an int8 network in float. `small_weights` stores its weights as int8 again once the model is complete."""

from math import prod

import numpy as np
from onnx import NodeProto, TensorProto

from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import ONE_FILE_BYTES
from nms_onnx.ir.operators import FLOAT_LAYERS, MOVERS
from nms_onnx.ir.quantisation import FloatTwins, real_values, result_of
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.topology import attributes
from nms_onnx.ir.tracing import TracedModel, noise_feeds
from nms_onnx.passes.rounded_grids import unround_coordinates
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.spec.settings import Settings

# Of a layer's result, by root mean square. Rounding to 8 bits cost the layers of six public files 0.15 at most.
_LARGEST_ERROR = 0.3
_INEXACT = "its int8 layers are computed in float, and were compared one by one"
_FLOAT_OPERATORS = {"ConvInteger": "Conv", "MatMulInteger": "MatMul"}


def dequantise(traced: TracedModel, settings: Settings) -> TracedModel:
    """The network as `--dequantise` asks. By default only dynamic int8 changes, which a CPU runs slower than float."""
    if settings.dequantise:
        return remove_int8(traced)
    if settings.dequantise is None and settings.device.tuned_for_cpu_kernels:
        try:
            return run_pass(traced, _remove_dynamic_int8, check_same_layers)
        except (InputError, VerificationError) as error:
            return traced.with_note(Message("left the dynamic int8 as it is: {}", error.problem))
    return traced


def remove_int8(traced: TracedModel) -> TracedModel:
    """The network computed in float, whether its int8 is dynamic or static."""
    traced = run_pass(traced, _remove_dynamic_int8, check_same_layers)
    return run_pass(unround_coordinates(traced), _remove_static_int8, check_same_layers)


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


def check_same_layers(before: TracedModel, after: TracedModel) -> None:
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


def replace_dynamic_layers(editor: Editor, traced: TracedModel) -> int:
    """Put each layer that ONNX Runtime's `quantize_dynamic` wrote into float, and return how many there were.

    Before: Cast(ConvInteger(DynamicQuantizeLinear(x), weights)) * (x's scale * the weights' scale) + bias
    After:  Conv(x, weights * their scale, bias), and likewise for MatMulInteger
    """
    read_by = topology.readers(traced.proto.graph.node)
    additions = {name: node for node in traced.proto.graph.node if node.op_type == "Add" for name in node.input}
    quantised = [name for name, node in traced.made_by.items() if node.op_type == "DynamicQuantizeLinear"]
    for name in quantised:  # which grows by the tensors that those integers are moved into
        quantised += [out for node in read_by[name] if node.op_type in MOVERS for out in node.output]
    nodes = [node for node in traced.proto.graph.node if not {node.output[0], *node.input[:1]}.isdisjoint(quantised)]
    floats, count = FloatTwins(editor, traced, nodes).floats, 0
    for node in traced.proto.graph.node:
        found = _find_scaled_product(traced, node)
        if found is None:
            continue
        product, scales = found
        inputs = [_operand(floats, traced, product, index, scales) for index in (0, 1)]
        if any(each is None for each in inputs):
            continue
        op_type, options, result = _FLOAT_OPERATORS[product.op_type], attributes(product), node.output[0]
        editor.replace(result, editor.g.op(op_type, *inputs, **options))
        if op_type == "Conv" and result in additions:
            bias = _bias(traced, additions[result], result)
            if bias is not None:
                editor.replace(additions[result].output[0], editor.g.op(op_type, *inputs, bias, **options))
        count += 1
    return count


def _made_by(traced: TracedModel, name: str, *op_types: str) -> NodeProto | None:
    node = traced.made_by.get(name)
    return node if node is not None and node.op_type in op_types else None


def _find_scaled_product(traced: TracedModel, node: NodeProto) -> tuple[NodeProto, list[str]] | None:
    """If `node` turns an integer product into floats: that product, and its operands' two scales."""
    if node.op_type != "Mul":
        return None
    for values, factor in (node.input, node.input[::-1]):
        cast, scales = _made_by(traced, values, "Cast"), _made_by(traced, factor, "Mul")
        if cast is not None and scales is not None:
            product = _made_by(traced, cast.input[0], *_FLOAT_OPERATORS)
            return None if product is None else (product, list(scales.input))
    return None


def _operand(
    floats: dict[str, Tensor], traced: TracedModel, product: NodeProto, index: int, scales: list[str]
) -> Tensor | np.ndarray | None:
    """The float tensor or weights behind one of the product's two inputs, or None if they are in an unknown form."""
    name = product.input[index]
    zero = product.input[index + 2] if index + 2 < len(product.input) else ""
    if name in traced.live:
        return floats.get(name)
    integers, offset = traced.constant(name), traced.constant(zero)
    constants = [value for value in map(traced.constant, scales) if value is not None]
    if integers is None or len(constants) != 1 or (zero and offset is None):
        return None
    # A scale for each channel of the result: a convolution's first axis, a left matrix's rows or a right one's columns.
    axis = 0 if product.op_type == "ConvInteger" else index - 2
    if constants[0].size not in (1, integers.shape[axis]):
        return None
    return real_values(integers, constants[0], offset, axis)


def _bias(traced: TracedModel, addition: NodeProto, result: str) -> np.ndarray | None:
    """What `addition` adds to the convolution's `result`, if that is one constant for each channel."""
    value = traced.constant(addition.input[1] if addition.input[0] == result else addition.input[0])
    shape = traced.shape(result)
    by_channel = (shape[1], *[1] * (len(shape) - 2))
    return value.ravel() if value is not None and value.shape in (by_channel, (1, *by_channel)) else None
