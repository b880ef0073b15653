"""Deciding which Head a model has. Where the file leaves more than one decoding, this refuses instead of guessing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message, Option, join_messages
from nms_onnx.importers.families import HeadSource, candidate_presets, is_preset, read_forms
from nms_onnx.importers.raw.matching import Finding, Matcher, decoding_key
from nms_onnx.importers.raw.other_tasks import refuse_other_tasks
from nms_onnx.importers.raw.response import measure_response
from nms_onnx.importers.raw.shapes import Mismatch, Stage, describe_outputs, level_boxes
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.repair import COARSE_STEP, shared_step
from nms_onnx.spec.head import Head


class UnknownHead(InputError):
    """The file does not say which head `network` has. `fitting` holds the presets that it allows, likeliest first."""

    def __init__(self, problem: str, advice: str, network: TracedModel, fitting: list[Finding]) -> None:
        super().__init__(problem, advice)
        self.network, self.fitting = network, fitting


def recognise(traced: TracedModel, source: HeadSource | None = None, anchors: Any = None) -> Finding:
    """The model's head: `source` once it is checked, or else the only one that the file allows."""
    if source is None or is_preset(source):
        refuse_other_tasks(traced)  # a user's own description knows better
    if source is None:
        return accept_finding(traced, _identify(Matcher(traced, measure_response(traced)), anchors))
    matcher = Matcher(
        traced, None if isinstance(source, Head) else measure_response(traced)
    )  # its builder has read the graph
    try:
        finding = matcher.first_fit(read_forms(source, anchors))
    except Mismatch as mismatch:
        label = "the head" if isinstance(source, Mapping | Head) else Option("head", str(source))
        next_step = _advice(_list_fitting_presets(matcher, anchors)[0], anchors is not None)
        raise InputError(Message("{} does not fit {}. {}.", label, traced.label, mismatch), next_step) from mismatch
    return accept_finding(
        traced, replace(finding, reasons=(Message("given with {--head}"), *finding.reasons), settled=True)
    )


def accept_finding(traced: TracedModel, finding: Finding) -> Finding:
    """`finding`, if the model can be used with it."""
    head, run = finding.head, traced.runs[0]
    _refuse_unscaled_integers(traced, head)
    if "classes" in head.fields:
        _refuse_rounded_scores(traced, head)
    boxes = sum(level_boxes(head, head.outputs[0], run))
    limits.enforce("the number of classes", head.scores.classes or 0, limits.MAX_CLASSES)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce("batch x boxes x classes", run.batch * boxes * head.width("classes"), limits.MAX_SCORES)
    return finding


def _identify(matcher: Matcher, anchors: Any) -> Finding:
    traced, names = matcher.traced, matcher.names
    findings, undecided = _list_fitting_presets(matcher, anchors)
    settled = [finding for finding in findings if finding.settled]
    if settled and names and len(names) not in (settled[0].head.scores.classes, settled[0].head.width("classes")):
        head = settled[0].head
        why = f"its metadata names {len(names)} classes, but as {head.name} it has {head.scores.classes}"
    elif len({decoding_key(finding.head) for finding in settled}) == 1:
        return settled[0]
    elif not findings and anchors is not None:
        why = Message(
            "with these {--anchors} it fits no family that we know. Check them, or leave them out if it uses none"
        )
    elif not findings:
        why = undecided or "its outputs fit no family that we know"
    elif matcher.response is None:
        why = "its outputs do not come from ordinary convolution layers, so only their shapes are known"
    elif findings[0].head.has_grid:
        why = "its boxes are offsets, and the file does not hold the formula that turns them into coordinates"
    else:
        why = "the file does not show what its boxes and scores mean"
    for finding in findings:
        accept_finding(traced, finding)  # better to say now that no choice would work
    outputs = describe_outputs(traced, traced.outputs)
    problem = Message("cannot tell how to decode {}: {}. It returns {}.", traced.label, why, outputs)
    raise UnknownHead(problem, _advice(findings, anchors is not None), traced, findings)


def _list_fitting_presets(matcher: Matcher, anchors: Any) -> tuple[list[Finding], str | None]:
    """Likeliest first; and what is left open, for a preset that fits but for that."""
    findings, undecided = [], None
    for forms in candidate_presets(anchors):
        try:
            findings.append(matcher.first_fit(forms))
        except Mismatch as mismatch:
            if mismatch.stage == Stage.UNDECIDED:
                undecided = undecided or Message("it is like {}, but check {}", forms[0].head.name, mismatch)
    distinct: dict[object, Finding] = {}  # given anchors make some presets the same
    for finding in sorted(findings, key=lambda finding: finding.form.traits.rarity):
        distinct.setdefault((decoding_key(finding.head), finding.head.preprocessing), finding)
    return list(distinct.values()), undecided


def _advice(findings: list[Finding], anchors_given: bool) -> str:
    """What to tell someone whose model was not recognised. Only presets that fit are ever suggested."""
    describe = "describe its outputs in a file, which `nms-onnx inspect MODEL --write-head head.toml` starts for you"
    if not findings:
        return f"To use it, {describe}. See docs/heads.md."
    presets = [(Option("head", finding.head.name), _family(finding)) for finding in findings]
    lines: list[str] = [Message("Try {}, if it is {}.", *presets[0])]
    if len(findings) > 1:
        lines = ["Try the one that it was trained as:", *(Message("  {}  for {}", *preset) for preset in presets)]
        lines.append(
            Message("Or give about 30 photos with {--images} and no {--head}, which often shows the right one.")
        )
    if not anchors_given and any(finding.head.grid.anchors for finding in findings):
        lines.append(Message("The file does not hold its anchors. If training used others, add them with {--anchors}."))
    return join_messages("\n", [*lines, f"Otherwise {describe}. See docs/heads.md."])


def _family(finding: Finding) -> str:
    about = finding.form.traits.about
    return f"{about}, with anchors {anchors_text(finding.head)}" if finding.head.grid.anchors else about


def anchors_text(head: Head) -> str:
    """The anchors as --anchors takes them."""
    return " / ".join(" ".join(f"{width:g}x{height:g}" for width, height in level) for level in head.grid.anchors)


def _refuse_unscaled_integers(traced: TracedModel, head: Head) -> None:
    for name in (name for output in head.outputs if output.fields != ("class_id",) for name in output.names):
        if traced.types.get(name) in (TensorProto.INT8, TensorProto.UINT8):
            raise InputError(
                f"the output {name!r} of {traced.label} holds quantised integers, without the scale that they need.",
                "Export it with float outputs, so that it ends in DequantizeLinear.",
            )


def _refuse_rounded_scores(traced: TracedModel, head: Head) -> None:
    step = max(shared_step(traced, name) for name in head.place("classes").output.names)
    if step > COARSE_STEP and head.scores.activation == "none":
        raise InputError(
            f"the scores of {traced.label} cannot be recovered: quantisation rounds them to steps of {step:.3g}, "
            "and they exist nowhere unrounded. Run `nms-onnx append --int8 PHOTOS` on the float model instead."
        )
