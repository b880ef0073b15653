"""Taking a wide maximum from a narrower one, as SPPF does where SPP does not.

Before: MaxPool5(x), MaxPool9(x), MaxPool13(x)
After:  a = MaxPool5(x), b = MaxPool5(a), MaxPool5(b)
"""

from collections import defaultdict
from itertools import pairwise

from onnx import NodeProto

from nms_onnx.ir import topology
from nms_onnx.passes.rewrites.rewriter import Rewriter


def chain_pools(r: Rewriter) -> int:
    by_input: dict[str, dict[int, NodeProto]] = defaultdict(dict)
    for node in r.of_type("MaxPool"):
        if reach := _reach(node):
            by_input[node.input[0]][reach] = node
    groups = [pools for pools in by_input.values() if len(pools) > 1]
    for pools in groups:
        for narrow, wide in pairwise(sorted(pools)):
            more = wide - narrow
            r.set_input(pools[wide], 0, r.tensor(pools[narrow].output[0]))
            r.set_attributes(pools[wide], kernel_shape=[2 * more + 1] * 2, pads=[more] * 4)
    return len(groups)


def _reach(node: NodeProto) -> int:
    """How many cells it looks to each side, or 0 unless it is square and keeps the map's size."""
    options = topology.attributes(node)
    reach = options["kernel_shape"][0] // 2
    is_centred = options["kernel_shape"] == [2 * reach + 1] * 2 and options.get("pads") == [reach] * 4
    is_dense = set(options.get("strides", [1])) == set(options.get("dilations", [1])) == {1}
    return reach if is_centred and is_dense and len(node.output) == 1 else 0
