"""Computing narrow convolutions of the same map as one, as a face detector's last ones are.

Before: Conv1x1(x) for each of box, score and landmarks, each perhaps followed by a depthwise Conv
After:  one Conv1x1(x), one depthwise Conv, and a Slice for each

The arithmetic is the same. But the map is read once, and a blocked layout pads one result instead of each.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from nms_onnx.ir.builder import Tensor
from nms_onnx.passes.rewrites.rewriter import Convolution, Rewriter

_NARROW = 32  # channels, together. Wider convolutions fill their blocks, and the Slices would cost more.


def merge_siblings(m: Rewriter) -> int:
    families: dict[str, list[Convolution]] = defaultdict(list)
    for conv in map(m.convolution, m.of_type("Conv")):
        if conv is not None and conv.is_pointwise and _ends_branch(m, _depthwise_after(m, conv) or conv):
            families[conv.node.input[0]].append(conv)
    count = 0
    for source, convs in families.items():
        if len(convs) < 2 or sum(len(conv.weights) for conv in convs) > _NARROW:
            continue
        merged = _as_one(m, convs, m.tensor(source))
        followers = [each for conv in convs if (each := _depthwise_after(m, conv)) is not None]
        if len(followers) == len(convs) and len({_geometry(each) for each in followers}) == 1:
            convs = followers
            merged = _as_one(m, convs, merged, group=sum(len(conv.weights) for conv in convs))
        elif followers:
            continue
        start = 0
        for conv in convs:
            m.replace(conv.node.output[0], merged.slice(start, start + len(conv.weights), 1))
            start += len(conv.weights)
        count += 1
    return count


def _ends_branch(m: Rewriter, conv: Convolution) -> bool:
    """Whether the result leaves the blocked layout anyway, with no activation that a Slice would part it from."""
    return all(node.op_type in ("Transpose", "Reshape", "Shape") for node in m.readers(conv.node.output[0]))


def _depthwise_after(m: Rewriter, conv: Convolution) -> Convolution | None:
    after = m.convolution(m.only_reader(conv.node.output[0], "Conv"))
    return after if after is not None and after.groups == len(after.weights) == len(conv.weights) else None


def _geometry(conv: Convolution) -> str:
    return repr((conv.weights.shape[2:], sorted(item for item in conv.options.items() if item[0] != "group")))


def _as_one(m: Rewriter, convs: Sequence[Convolution], x: Tensor, **changed: int) -> Tensor:
    weights, bias = np.concatenate([conv.weights for conv in convs]), np.concatenate([conv.bias for conv in convs])
    return m.convolve(convs[0], x, weights, bias, **changed)
