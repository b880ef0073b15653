"""One pass over the network that gives each tensor a view where a rule applies. Rules match structure, not names."""

from contextlib import suppress

from onnx import NodeProto

from nms_onnx.emit.pushdown.rules import RULES
from nms_onnx.emit.pushdown.steps import Steps
from nms_onnx.emit.pushdown.views import NoRule
from nms_onnx.ir import topology
from nms_onnx.ir.tracing import TracedModel


def walk(traced: TracedModel) -> Steps:
    steps = Steps(traced)
    for node in traced.proto.graph.node:
        # The rule for DequantizeLinear looks past the integers that it reads.
        if traced.live.isdisjoint(node.output) or node.op_type == "QuantizeLinear":
            continue
        try:
            if node.domain not in topology.STANDARD_DOMAINS or node.op_type not in RULES:
                raise NoRule(f"there is no rule for {node.op_type}")
            steps.views.update(zip(node.output, RULES[node.op_type](steps, node), strict=True))
        except NoRule as refusal:
            steps.refusals.update(dict.fromkeys(node.output, _reason(steps, node, refusal)))
            if node.op_type == "Conv":  # its output is a map even where it has no rule
                with suppress(NoRule):
                    steps.as_map(node.output[0])
    return steps


def _reason(steps: Steps, node: NodeProto, refusal: NoRule) -> str:
    if node.op_type not in RULES:
        return str(refusal)
    earlier = [steps.refusals[name] for name in node.input if name in steps.refusals]
    if earlier and node.op_type != "Conv":  # a node that merely follows a refused one has the same story to tell
        return earlier[0]
    return f"{node.op_type}: {refusal}"
