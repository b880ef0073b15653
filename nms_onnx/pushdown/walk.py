"""One pass over the host that gives each tensor a view, wherever a rule applies. It matches structure, never names."""

from contextlib import suppress

from nms_onnx.host.probe import Probe
from nms_onnx.ir import topology
from nms_onnx.pushdown.rules import RULES
from nms_onnx.pushdown.steps import Steps
from nms_onnx.pushdown.views import NoRule


def walk(probe: Probe) -> Steps:
    steps = Steps(probe)
    for node in probe.host.proto.graph.node:
        if probe.live.isdisjoint(node.output):
            continue
        try:
            if node.domain not in topology.STANDARD_DOMAINS or node.op_type not in RULES:
                raise NoRule(f"there is no rule for {node.op_type}")
            steps.views.update(zip(node.output, RULES[node.op_type](steps, node), strict=True))
        except NoRule as refusal:
            # A node that merely follows a refused one has the same story to tell.
            earlier = [steps.refusals[name] for name in node.input if name in steps.refusals]
            follows = earlier and node.op_type in RULES and node.op_type != "Conv"
            own = str(refusal) if node.op_type not in RULES else f"{node.op_type}: {refusal}"
            steps.refusals.update(dict.fromkeys(node.output, earlier[0] if follows else own))
            if node.op_type == "Conv":  # its output is a map even where it has no rule
                with suppress(NoRule):
                    steps.as_map(node.output[0])
    return steps
