"""A detector's inputs: which one takes the image, in what form, and stand-ins for the others."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.topology import metadata_of
from nms_onnx.spec.record import NetworkInput

USUAL_SIZE = (640, 640)
_OTHER_CHANNELS = range(2, 17)  # such as colour with depth, or several bands
_IMAGE_TYPES: dict[int, Any] = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.UINT8: "uint8",
}


def required_inputs(model: ModelProto) -> list[ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def declared_shape(value: ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]


def describe_input(model: ModelProto, size: tuple[int, int] | None = None) -> NetworkInput:
    """The image input as it is declared. `size` (width, height) is the one to use where that is free."""
    value, axes = _image_input(model)
    dims = dict(zip(axes, declared_shape(value), strict=True))
    stated = size or exported_size(model)
    network = NetworkInput(
        name=value.name,
        axes=axes,
        dtype=_IMAGE_TYPES[value.type.tensor_type.elem_type],
        channels=dims["c"] or 3,
        batch=dims.get("n", 1),
        size=(dims["w"] or stated[0], dims["h"] or stated[1]),
        free_size=dims["w"] is None and dims["h"] is None,  # one free side is fixed too, so that tracing can run it
    )
    enforce_limits(network)
    return network


def enforce_limits(network: NetworkInput, size: tuple[int, int] | None = None, batch: int | None = None) -> None:
    """On `network`, with `size` and `batch` in place of its own where they are given."""
    (width, height), batch = size or network.size, batch or network.batch or 1
    limits.enforce("the input's longer side", max(width, height), limits.MAX_NETWORK_SIDE)
    limits.enforce("the batch", batch, limits.MAX_BATCH)
    limits.enforce("batch x height x width", batch * width * height, limits.MAX_NETWORK_PIXELS)


def has_free_side(model: ModelProto, network: NetworkInput) -> bool:
    dims = dict(zip(network.axes, declared_shape(_image_input(model)[0]), strict=True))
    return None in (dims["w"], dims["h"])


def input_shape(network: NetworkInput, batch: Any, size: tuple[Any, Any]) -> list[Any]:
    dims = {"n": batch, "c": network.channels, "w": size[0], "h": size[1]}
    return [dims[axis] for axis in network.axes]


def declare_input(editor: Editor, network: NetworkInput) -> None:
    """Declare the image input as `network` describes it. Axes that stay free keep their names."""
    value = next(value for value in editor.inputs if value.name == network.name)
    shape = input_shape(network, network.batch or "batch", ("width", "height") if network.free_size else network.size)
    for dim, wanted in zip(value.type.tensor_type.shape.dim, shape, strict=True):
        if isinstance(wanted, int):
            dim.dim_value = wanted
        elif dim.dim_param in ("", "?"):
            dim.dim_param = wanted


def declare_batch(editor: Editor, network: NetworkInput, names: list[str]) -> None:
    """Give the inputs `names` the batch axis that the image is declared with."""
    shapes = {value.name: value.type.tensor_type.shape for value in editor.inputs}
    for name in names:
        shapes[name].dim[0].CopyFrom(shapes[network.name].dim[0])


def forget_output_shapes(editor: Editor) -> None:
    """Declared shapes are often stale, and runtimes trust them. Tracing measures the real ones."""
    for output in editor.outputs:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")


def other_feeds(model: ModelProto, batch: int, *fed: str) -> dict[str, np.ndarray]:
    """Ones for each required input but those `fed`: by default the image, which is found from the inputs' shapes."""
    fed, feeds = fed or (_image_input(model)[0].name,), {}
    for value in required_inputs(model):
        if value.name not in fed:
            shape = [size or (batch if axis == 0 else 1) for axis, size in enumerate(declared_shape(value))]
            limits.enforce(f"the size of input {value.name!r}", prod(shape), limits.MAX_OTHER_INPUT_VALUES)
            if value.type.tensor_type.elem_type not in helper.get_all_tensor_dtypes():
                raise InputError(f"the input {value.name!r} is not a tensor. Export the model without it.")
            feeds[value.name] = np.ones(shape, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))
    return feeds


def _image_input(model: ModelProto) -> tuple[ValueInfoProto, Any]:
    inputs = required_inputs(model)
    images = [(value, axes) for value in inputs if (axes := _image_axes(value))]
    images = images or [(value, axes) for value in inputs if (axes := _image_axes(value, _OTHER_CHANNELS))]
    images = [image for image in images if len(image[1]) == 4] or images
    if len(images) != 1:
        found = ", ".join(
            f"{value.name!r} {[size or '?' for size in declared_shape(value)]}".replace("'?'", "?") for value in inputs
        )
        raise InputError(
            f"a detector has one image input (float32, float16 or uint8, with its channels first or last), "
            f"but this model has {len(images)} among its inputs: {found}. Export it with a single image input."
        )
    return images[0]


def _image_axes(value: ValueInfoProto, counts: Sequence[int | None] = (3, 1, None)) -> str | None:
    shape = declared_shape(value)
    if value.type.tensor_type.elem_type not in _IMAGE_TYPES or len(shape) not in (3, 4):
        return None
    for channels in counts:
        most = max(3, channels or _OTHER_CHANNELS[-1])  # an axis of no more than this may be the channels
        for axes, (held, *sides) in (("chw", shape[-3:]), ("hwc", shape[:-4:-1])):
            if held == channels and all(side is None or side > most for side in sides):
                return "n" * (len(shape) - 3) + axes
    return None


def stated_size(model: ModelProto) -> tuple[int, int] | None:
    """The (width, height) that the exporter's metadata gives."""
    match = re.fullmatch(r"\[([1-9]\d{1,3}), ?([1-9]\d{1,3})\]", metadata_of(model).get("imgsz", ""))
    return (int(match[2]), int(match[1])) if match else None


def exported_size(model: ModelProto) -> tuple[int, int]:
    return stated_size(model) or USUAL_SIZE
