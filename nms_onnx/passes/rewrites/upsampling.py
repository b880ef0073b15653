"""Convolving a map before it is enlarged, instead of after.

Before: Conv1x1(Concat(Resize(small), large))
After:  Resize(Conv1x1(small)) + Conv1x1(large)

Resizing treats each channel alike and is linear, so it commutes with a convolution that only mixes channels.
"""

from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.ir.builder import Tensor
from nms_onnx.passes.rewrites.rewriter import Convolution, Rewriter, along_channels


def convolve_before_enlarging(r: Rewriter) -> int:
    count = 0
    for concat in filter(along_channels, r.of_type("Concat")):
        place = next((place for place, name in enumerate(concat.input) if _is_enlarged(r, name)), None)
        if place is None or len(concat.input) < 2 or not all(map(r.traced.shape, concat.input)):
            continue
        readers = r.readers(concat.output[0])
        convs = [conv for conv in map(r.convolution, readers) if conv is not None and conv.is_pointwise]
        if convs and len(convs) == len(readers):
            for conv in convs:
                r.replace(conv.node.output[0], _in_two_parts(r, conv, concat, place))
            count += 1
    return count


def _is_enlarged(r: Rewriter, name: str) -> bool:
    node = r.maker(name, "Resize")
    if node is None:
        return False
    before, after, options = r.traced.shape(node.input[0]), r.traced.shape(name), topology.attributes(node)
    return (
        len(before) == len(after) == 4
        and before[:2] == after[:2]
        and after[2] * after[3] >= 3 * before[2] * before[3]
        and "axes" not in options
        and options.get("coordinate_transformation_mode") != b"tf_crop_and_resize"
    )


def _in_two_parts(r: Rewriter, conv: Convolution, concat: NodeProto, place: int) -> Tensor:
    widths = [r.traced.shape(name)[1] for name in concat.input]
    enlarged = range(sum(widths[:place]), sum(widths[: place + 1]))
    others = [channel for channel in range(sum(widths)) if channel not in enlarged]
    large = r.g.concat([r.tensor(name) for index, name in enumerate(concat.input) if index != place], 1)
    resize = r.made_by[concat.input[place]]
    small = r.convolve(conv, r.tensor(resize.input[0]), conv.weights[:, enlarged], None)
    return r.convolve(conv, large, conv.weights[:, others], conv.bias) + _resize(r, resize, small, len(conv.weights))


def _resize(r: Rewriter, resize: NodeProto, x: Tensor, channels: int) -> Tensor:
    arguments = [r.tensor(name) for name in resize.input[1:]]
    if any(resize.input[3:]):  # the sizes hold the number of channels too
        arguments[2] = arguments[2] * [1, 0, 1, 1] + [0, channels, 0, 0]
    return r.like(resize, x, *arguments)
