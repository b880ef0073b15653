"""Deciding which Head a model has. Where the file does not settle it, this refuses instead of guessing."""

from dataclasses import dataclass, replace
from typing import Any

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.heads.evidence import UNCLEAR, Structure, check_structure, check_values
from nms_onnx.heads.files import Form, HeadSource, is_preset, preset_forms, preset_names, read_forms
from nms_onnx.heads.fitting import Mismatch, Stage, assignments, describe_outputs, fill_in, level_boxes
from nms_onnx.heads.refusals import refuse_final_outputs, refuse_rounded_scores
from nms_onnx.heads.trace import Trace, trace
from nms_onnx.host.probe import Feeds, Probe
from nms_onnx.ir.topology import metadata_of
from nms_onnx.spec.head import Head, Preprocessing
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.tasks import TASKS

_WORDS = {
    "boxes": {"raw": "boxes come straight from convolutions", "decoded": "boxes are decoded in the graph"},
    "scores": {"raw": "scores are logits", "sigmoid": "scores pass a sigmoid", "softmax": "scores pass a softmax"},
    "anchors": {"one": "one box for each cell", "several": "several boxes for each cell"},
    "branches": {"joint": "one convolution makes box and classes", "split": "box and classes have separate branches"},
    "objectness": {
        "shared": "objectness shares the classes' convolution",
        "own": "objectness has its own convolution",
        "constant": "objectness is always 1",
    },
}


@dataclass(frozen=True)
class Finding:
    head: Head
    reasons: tuple[str, ...]
    settled: bool
    other_preprocessing: tuple[Preprocessing, ...] = ()
    preprocessing_given: bool = False  # by the user's own head file

    @property
    def preprocessings(self) -> tuple[Preprocessing, ...]:
        """The ways in which this family is known to take photos, likeliest first."""
        return tuple(filter(None, [self.head.preprocessing, *self.other_preprocessing]))


class UnknownHead(InputError):
    """The file does not say which head it has. `fitting` holds the presets that do not contradict it."""

    def __init__(self, message: str, fitting: list[Finding]) -> None:
        super().__init__(message)
        self.fitting = fitting


def recognise(probe: Probe, source: HeadSource | None = None, anchors: Any = None) -> Finding:
    """The model's head: `source` (a preset, a file or a dict) once it is checked, or the one that the file settles."""
    if source is None or is_preset(source):
        refuse_final_outputs(probe)  # a user's own description knows better
    traced = None if isinstance(source, Head) else trace(probe)  # whoever builds a Head has read the graph
    if source is None:
        if anchors is not None:
            raise InputError("--anchors changes a head's anchors. Name the head too, such as --head yolov5-raw.")
        finding = _identify(probe, traced)
    else:
        try:
            finding = _first_fit(read_forms(source, anchors), probe, traced)
        except Mismatch as mismatch:
            label = "the head" if isinstance(source, dict | Head) else f"--head {source}"
            advice = _advice(_fitting_presets(probe, traced))
            raise InputError(f"{label} does not fit {probe.host.label}. {mismatch}.\n{advice}") from mismatch
        finding = replace(finding, reasons=("given with --head", *finding.reasons), settled=True)
    return accepted(probe, finding)


def accepted(probe: Probe, finding: Finding) -> Finding:
    """`finding`, if the model can be used with it."""
    if "classes" in finding.head.fields:
        refuse_rounded_scores(probe, finding.head)
    boxes = sum(level_boxes(finding.head, finding.head.outputs[0], probe.runs[0]))
    limits.enforce("the number of classes", finding.head.scores.classes or 0, limits.MAX_CLASSES)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce(
        "batch x boxes x classes", probe.runs[0].batch * boxes * finding.head.width("classes"), limits.MAX_SCORES
    )
    return finding


def _identify(probe: Probe, traced: Trace | None) -> Finding:
    findings = _fitting_presets(probe, traced)
    settled = [finding for finding in findings if finding.settled]
    names = stored_names(metadata_of(probe.host.proto))
    if settled and names and len(names) not in (settled[0].head.scores.classes, settled[0].head.width("classes")):
        head = settled[0].head
        why = f"its metadata names {len(names)} classes, but as {head.name} it has {head.scores.classes}"
    elif len({_meaning(finding.head) for finding in settled}) == 1:
        # Presets that decode alike differ only in what they assume of the input; the more specific one has some.
        return max(settled, key=lambda finding: finding.head.preprocessing is not None)
    elif not findings:
        why = "no preset accounts for its outputs"
    elif traced is None:
        why = "its outputs do not come from plain convolutions, so only their shapes are known"
    elif findings[0].head.has_grid:
        why = "its boxes come straight from convolutions, and the file does not hold the grid or priors they refer to"
    else:
        why = "its boxes are decoded, but the file does not show in which form, or what its scores mean"
    raise UnknownHead(
        f"cannot tell how to decode {probe.host.label}: {why}. It returns {describe_outputs(probe, probe.outputs)}.\n"
        + _advice(findings),
        findings,
    )


def _advice(findings: list[Finding]) -> str:
    options = " or ".join(f"--head {finding.head.name}" for finding in findings)
    return f"{f'Try {options}, or describe' if options else 'Describe'} the head in a file: see docs/heads.md."


def _fitting_presets(probe: Probe, traced: Trace | None) -> list[Finding]:
    findings = []
    for name in preset_names():
        try:
            findings.append(_first_fit(preset_forms(name), probe, traced))
        except Mismatch:
            continue
    return findings


def _first_fit(forms: list[Form], probe: Probe, traced: Trace | None) -> Finding:
    values = traced.outputs if traced else probe.runs[0].values
    everything = {name: values[name] for name in probe.outputs}
    try:
        return _first_form(forms, probe, traced, everything)
    except Mismatch as mismatch:
        if not traced or not (repeats := traced.repeats):
            raise
        try:
            finding = _first_form(forms, probe, traced, {k: v for k, v in everything.items() if k not in repeats})
        except Mismatch:
            raise mismatch from None
    return replace(finding, reasons=(*finding.reasons, f"{len(repeats)} outputs only repeat its raw maps"))


def _first_form(forms: list[Form], probe: Probe, traced: Trace | None, sample: Feeds) -> Finding:
    mismatches = []
    for form in forms:
        findings = []
        try:
            for named in assignments(form.head, probe, sample):
                try:
                    findings.append(_checked(form, fill_in(named, probe, sample), probe, traced))
                except Mismatch as mismatch:
                    mismatches.append(mismatch)
        except Mismatch as mismatch:
            mismatches.append(mismatch)
        if len({_meaning(finding.head) for finding in findings}) > 1:
            raise Mismatch("outputs.names", "the outputs fit in more than one way, so name them")
        if findings:
            return replace(
                findings[0], other_preprocessing=form.other_preprocessing, preprocessing_given=form.preprocessing_given
            )
    raise max(mismatches, key=lambda mismatch: mismatch.stage)


def _meaning(head: Head) -> tuple[object, ...]:
    """Equal for heads that decode alike: a lone class and an objectness of the same power can trade places."""
    alike = head.width("classes") == 1 and head.scores.class_power == head.scores.objectness_power
    outputs = frozenset(
        (output.names, output.layout, ("classes",) if alike and output.fields == ("objectness",) else output.fields)
        for output in head.outputs
    )
    return outputs, head.boxes, head.scores, head.grid, head.keypoints


def _checked(form: Form, head: Head, probe: Probe, traced: Trace | None) -> Finding:
    structure = check_structure(head, probe, traced) if traced and "classes" in head.fields else None
    check_values(head, probe)
    if structure is None:
        return _by_metadata(form, head, probe)
    for trait, allowed in form.expect.items():
        if trait not in Structure._fields:
            raise InputError(f"expect.{trait} is not one of {', '.join(Structure._fields)}. See docs/heads.md.")
        if (seen := getattr(structure, trait)) not in (*allowed, UNCLEAR):
            raise Mismatch(
                f"expect.{trait}", f"in this model {_WORDS[trait].get(seen, 'there is none')}", Stage.EXPECTED
            )
    reasons = [_WORDS[trait][seen] for trait, seen in structure._asdict().items() if seen in _WORDS[trait]]
    confirmed = all(getattr(structure, trait) in allowed for trait, allowed in form.expect.items())
    return Finding(head, tuple(reasons), form.recognise and confirmed and structure.boxes != UNCLEAR)


def _by_metadata(form: Form, head: Head, probe: Probe) -> Finding:
    """With no trace, an exporter's own account of the task and the classes is the only evidence beyond shapes."""
    metadata = metadata_of(probe.host.proto)
    task, names = metadata.get("task"), stored_names(metadata)
    if task in TASKS and task != head.task.name:
        raise Mismatch("outputs.fields", f"the model's metadata gives the task as {task!r}", Stage.EXTRAS)
    if head.task.rotated and task is None and form.recognise:
        raise Mismatch("outputs.fields", "nothing in the model shows that its last column is an angle")
    if names and task and len(names) == head.scores.classes and not head.has_grid and len(head.outputs) == 1:
        return Finding(head, (f"its metadata gives the task {task!r} and {len(names)} class names",), form.recognise)
    return Finding(head, ("its shapes and value ranges fit",), False)
