"""Writing hard-swish with the operator that runtimes merge into a convolution.

Before: x * Clip(x + 3, 0, 6) / 6, in either order
After:  x * HardSigmoid(x)
"""

import numpy as np
from onnx import NodeProto

from nms_onnx.passes.rewrites.matching import Matcher


def restate_hard_swish(m: Matcher) -> int:
    count = 0
    for clip in m.of_type("Clip"):
        shifted = m.maker(clip.input[0], "Add")
        if shifted is None or not (_holds(m, shifted, 1, 3) and _holds(m, clip, 1, 0) and _holds(m, clip, 2, 6)):
            continue
        x = m.tensor(shifted.input[0])
        gate = m.only_reader(clip.output[0], "Mul", "Div")
        gated = gate is not None and gate.op_type == "Mul" and x.name in gate.input
        last = m.only_reader(gate.output[0], "Mul", "Div") if gate is not None and gated else gate
        if last is not None and _holds(m, last, 1, 6 if last.op_type == "Div" else 1 / 6):
            share = x.apply("HardSigmoid", alpha=1 / 6, beta=0.5)
            m.replace(last.output[0], x * share if gated else share)
            count += 1
    return count


def _holds(m: Matcher, node: NodeProto, index: int, number: float) -> bool:
    value = m.stored(node.input[index]) if any(node.input[index : index + 1]) else None
    is_number = value is not None and value.size == 1 and value.ndim <= 1 and value.dtype.kind == "f"
    return is_number and bool(np.isclose(value, number, 1e-6, 0).all())
