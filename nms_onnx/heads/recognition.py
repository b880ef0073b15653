"""Deciding which Head a model has. Where the file does not settle it, this refuses instead of guessing."""

from dataclasses import dataclass
from typing import Any

from nms_onnx import limits
from nms_onnx.errors import InputError
from nms_onnx.heads.description import Head
from nms_onnx.heads.evidence import Structure, check_structure, check_values
from nms_onnx.heads.files import Form, HeadSource, preset_forms, preset_names, read_forms
from nms_onnx.heads.fitting import Mismatch, assignments, describe_outputs, fill_in, level_boxes
from nms_onnx.heads.names import stored_names
from nms_onnx.heads.trace import Trace, tail, trace
from nms_onnx.host.probe import Probe
from nms_onnx.host.topology import metadata_of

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


class UnknownHead(InputError):
    """The file does not say which head it has. `fitting` holds the presets that do not contradict it."""

    def __init__(self, message: str, fitting: list[Head]) -> None:
        super().__init__(message)
        self.fitting = fitting


@dataclass(frozen=True)
class Finding:
    head: Head
    reasons: tuple[str, ...]
    settled: bool


def recognise(probe: Probe, source: HeadSource | None = None, anchors: Any = None) -> Finding:
    """The model's head: `source` (a preset, a file or a dict) once it is checked, or the one that the file settles."""
    _refuse_final_outputs(probe)
    traced = trace(probe)
    if source is None:
        if anchors is not None:
            raise InputError("--anchors changes a head's anchors. Name the head too, such as --head yolov5-raw.")
        finding = _identify(probe, traced)
    else:
        try:
            finding = _first_fit(read_forms(source, anchors), probe, traced)
        except Mismatch as mismatch:
            label = "the head" if isinstance(source, dict) else f"--head {source}"
            advice = _advice(_fitting_presets(probe, traced))
            raise InputError(f"{label} does not fit {probe.host.label}. {mismatch}.\n{advice}") from mismatch
        finding = Finding(finding.head, ("given with --head", *finding.reasons), True)
    boxes = sum(level_boxes(finding.head, finding.head.outputs[0], probe.runs[0]))
    limits.enforce("the number of classes", finding.head.scores.classes or 0, limits.MAX_CLASSES)
    limits.enforce("the number of boxes", boxes, limits.MAX_BOXES)
    limits.enforce(
        "batch x boxes x classes", probe.runs[0].batch * boxes * finding.head.width("classes"), limits.MAX_SCORES
    )
    return finding


def _refuse_final_outputs(probe: Probe) -> None:
    label, (_, nodes) = probe.host.label, tail(probe)
    attends = any(
        "Attention" in node.op_type or (node.op_type in ("MatMul", "Einsum") and probe.live.issuperset(node.input))
        for node in nodes
    )
    shapes = [probe.shape(name) for name in probe.outputs]
    if all(len(shape) in (2, 4) and shape[0] == probe.runs[0].batch and set(shape[2:]) <= {1} for shape in shapes):
        raise InputError(
            f"{label} looks like a classifier, not a detector: it returns no boxes, only "
            f"{describe_outputs(probe, probe.outputs)}. Give a detection model."
        )
    if attends:
        why = "its outputs come from attention over queries, as in DETR, so each object appears once"
    elif any(node.op_type == "TopK" for node in nodes):
        why = "it already picks its final detections with TopK, as YOLOv10 and end-to-end YOLO26 do"
    elif metadata_of(probe.host.proto).get("end2end") == "True":
        why = "its metadata says that it is end-to-end"
    else:
        return
    raise InputError(f"{label} needs no NMS: {why}. Use it as it is, and filter its rows by score.")


def _identify(probe: Probe, traced: Trace | None) -> Finding:
    findings = _fitting_presets(probe, traced)
    settled = [finding for finding in findings if finding.settled]
    if len({_meaning(finding.head) for finding in settled}) == 1:
        # Presets that decode alike differ only in what they assume of the input; the more specific one has some.
        return max(settled, key=lambda finding: finding.head.preprocessing is not None)
    if not findings:
        why = "no preset accounts for its outputs"
    elif traced is None:
        why = "its outputs do not come from plain convolutions, so only their shapes are known"
    elif findings[0].head.has_grid:
        why = "its boxes come straight from convolutions, and the file does not hold the grid or priors they refer to"
    else:
        why = "its boxes are decoded, but the file does not show in which form"
    raise UnknownHead(
        f"cannot tell how to decode {probe.host.label}: {why}. It returns {describe_outputs(probe, probe.outputs)}.\n"
        + _advice(findings),
        [finding.head for finding in findings],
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
    sample = traced.outputs if traced else probe.runs[0].values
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
            return findings[0]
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
    structure = check_structure(head, probe, traced) if traced else None
    check_values(head, probe)
    if structure is None:
        return _by_metadata(form, head, probe)
    for trait, accepted in form.expect.items():
        if trait not in Structure._fields:
            raise InputError(f"expect.{trait} is not one of {', '.join(Structure._fields)}. See docs/heads.md.")
        if (seen := getattr(structure, trait)) not in accepted:
            raise Mismatch(f"expect.{trait}", f"in this model {_WORDS[trait].get(seen, f'it is {seen}')}", 10)
    reasons = [_WORDS[trait][seen] for trait, seen in structure._asdict().items() if seen in _WORDS[trait]]
    return Finding(head, tuple(reasons), form.recognise and structure.boxes != "unclear")


def _by_metadata(form: Form, head: Head, probe: Probe) -> Finding:
    """With no trace, an exporter's own account of the task and the classes is the only evidence beyond shapes."""
    metadata = metadata_of(probe.host.proto)
    task, names = metadata.get("task"), stored_names(metadata)
    if task in ("detect", "pose", "segment", "obb") and task != head.task:
        raise Mismatch("outputs.fields", f"the model's metadata gives the task as {task!r}", 3)
    if head.task == "obb" and task is None and form.recognise:
        raise Mismatch("outputs.fields", "nothing in the model shows that its last column is an angle")
    if names and task and len(names) == head.scores.classes and not head.has_grid and len(head.outputs) == 1:
        return Finding(head, (f"its metadata gives the task {task!r} and {len(names)} class names",), form.recognise)
    return Finding(head, ("its shapes and value ranges fit",), False)
