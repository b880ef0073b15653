"""Trying the forms of one preset or head file on a model."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from nms_onnx.core.errors import InputError
from nms_onnx.importers.families import Form
from nms_onnx.importers.raw.assignment import assignments
from nms_onnx.importers.raw.evidence import (
    NOTHING_THERE,
    UNCLEAR,
    Structure,
    check_independence,
    check_structure,
    check_values,
    count_classes,
    unused_column,
)
from nms_onnx.importers.raw.fitting import fill_in, grid_fits
from nms_onnx.importers.raw.response import HeadResponse
from nms_onnx.importers.raw.shapes import Mismatch, Sample, Stage
from nms_onnx.ir.topology import metadata_of
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Field, Head, Preprocessing
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.tasks import TASKS

_WORDS = {
    "boxes": {"raw": "boxes are offsets from a grid", "decoded": "boxes are coordinates"},
    "scores": {"raw": "scores are logits", "sigmoid": "scores end in a sigmoid", "softmax": "scores end in a softmax"},
    "anchors": {
        "one": "each grid cell has one box",
        "several": "each grid cell has several anchors",
        "mixed": "two layers are joined, and then split by anchor",
    },
    "branches": {"joint": "one layer predicts box and class", "split": "separate layers predict box and class"},
    "objectness": {
        "shared": "the class layer predicts objectness too",
        "own": "objectness has its own layer",
        "constant": "objectness is always 1",
    },
    "unused": {"derived": "one column only sums up the classes", "own": "one column is something else"},
}


@dataclass(frozen=True)
class Finding:
    head: Head
    reasons: tuple[str, ...]
    settled: bool  # the file leaves no other way to decode it
    form: Form

    @property
    def preprocessings(self) -> tuple[Preprocessing, ...]:
        """The ways in which this family is known to take photos, likeliest first."""
        return tuple(filter(None, [self.head.preprocessing, *self.form.other_preprocessing]))

    @property
    def preprocessing_given(self) -> bool:
        """Whether the user's own head file states it."""
        return self.form.preprocessing_given

    def because(self, reason: str) -> "Finding":
        return dataclasses.replace(self, reasons=(*self.reasons, reason))


class Matcher:
    """One model, and what has been measured of it so far."""

    def __init__(self, traced: TracedModel, response: HeadResponse | None) -> None:
        self.traced, self.response, self.real = traced, response, Sample(traced.runs[0].values)
        self.sample = response.outputs if response else self.real
        self.metadata = metadata_of(traced.proto)
        self.names = stored_names(self.metadata)

    def first_fit(self, forms: list[Form]) -> Finding:
        """The first of `forms` that fits. Otherwise this raises the Mismatch that came closest."""
        forms = sorted(forms, key=lambda form: form.head.task.name != self.metadata.get("task"))
        try:
            return self._first_form(forms, self.traced.outputs)
        except Mismatch as mismatch:
            repeats = self.response.repeats if self.response else ()
            if not repeats:
                raise
            try:
                finding = self._first_form(forms, [name for name in self.traced.outputs if name not in repeats])
            except Mismatch:
                raise mismatch from None
        return finding.because(f"{len(repeats)} outputs only repeat the same values undecoded")

    def _first_form(self, forms: list[Form], outputs: list[str]) -> Finding:
        mismatches = []
        for form in forms:
            findings = []
            try:
                for named in assignments(form.head, self.traced, self.sample, self._used(form, outputs)):
                    try:
                        findings.append(self.check(form, fill_in(named, self.traced, self.sample)))
                    except Mismatch as mismatch:
                        mismatches.append(mismatch)
            except Mismatch as mismatch:
                mismatches.append(mismatch)
            if findings:
                return self._only(findings)
            if any(mismatch.stage == Stage.UNDECIDED for mismatch in mismatches):
                break  # a later form would only be a guess
        raise max(mismatches, key=lambda mismatch: mismatch.stage)

    def _used(self, form: Form, outputs: list[str]) -> list[str]:
        if not form.traits.auxiliary_first:
            return outputs
        first, rest = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
        if sorted(map(self.traced.shape, first)) != sorted(map(self.traced.shape, rest)):
            raise Mismatch("auxiliary_first", "the model does not return each output twice")
        return rest

    def _only(self, findings: list[Finding]) -> Finding:
        """Outputs of one shape are told apart by their values on an image of noise."""
        for plausible in (self._sees_nothing, self._boxes_outsize_offsets):
            findings = [finding for finding in findings if len(findings) > 1 and plausible(finding.head)] or findings
        if len({decoding_key(finding.head) for finding in findings}) > 1:
            raise Mismatch("outputs.names", "the outputs fit in more than one way, so name them", Stage.UNDECIDED)
        return findings[0]

    def _sees_nothing(self, head: Head) -> bool:
        return head.scores.activation == "sigmoid" and self._mean(head, "classes") < NOTHING_THERE

    def _boxes_outsize_offsets(self, head: Head) -> bool:
        """A centre lies within its cell, on either side of the cell's point, and an object spans several cells."""
        return "size" in head.fields and abs(self._mean(head, "position")) < 0.6 < self._mean(head, "size")

    def _mean(self, head: Head, field: Field) -> float:
        return float(self.real.few(head, field).mean()) if field in head.fields else 0.0

    def check(self, form: Form, head: Head) -> Finding:
        """`head`, which is `form` filled in, if nothing in the model contradicts it."""
        if form.traits.input_size not in (None, self.traced.input.size):
            raise Mismatch("input_size", f"the model takes {self.traced.input.size}", Stage.ROWS)
        grid = form.traits.decoded_from
        if grid and not grid_fits(head, grid, self.traced):
            raise Mismatch("decoded_from", "the model has another number of boxes", Stage.ROWS)
        structure = None
        if not head.scores.classes:
            head, structure = count_classes(head, self.traced, self.response)
        elif self.response and "classes" in head.fields:
            structure = check_structure(head, self.traced, self.response)
        check_values(head, self.traced, self.real)
        finding = self._by_structure(form, head, structure) if structure else self._by_metadata(form, head)
        self._check_point_count(form, head)
        if form.traits.auxiliary_first:  # without one list of names for both, they may be two different tasks
            finding = dataclasses.replace(finding, settled=finding.settled and bool(self.names))
            finding = finding.because("its first outputs come from a branch that only helps training")
        if form.traits.untrained_lone_class and head.width("classes") == 1 and self._mean(head, "objectness") != 1:
            finding = dataclasses.replace(finding, head=_score_by_objectness(head))
            finding = finding.because("with one class, the score is the objectness alone")
        return finding

    def _check_point_count(self, form: Form, head: Head) -> None:
        """Logits do not show whether 12 values are four points with a visibility, or six without."""
        points, width = head.keypoints, head.width("keypoints")
        if points.activation == "none" or form.head.keypoints.count or not width or width % 6:
            return
        stated = self.metadata.get("kpt_shape", "").replace(" ", "")
        if stated != f"[{points.count},3]":
            problem = f"{width} values may be {width // 3} points with a visibility, or {width // 2} without"
            raise Mismatch("keypoints.count", problem, Stage.EXTRAS if stated else Stage.UNDECIDED)

    def _by_structure(self, form: Form, head: Head, structure: Structure) -> Finding:
        expect = form.traits.expect
        for trait, allowed in expect.items():
            if trait not in Structure._fields:
                raise InputError(f"expect.{trait} is not one of {', '.join(Structure._fields)}. See docs/heads.md.")
            if (seen := getattr(structure, trait)) not in (*allowed, UNCLEAR):
                problem = f"in this model {_WORDS[trait].get(seen, 'there is none')}"
                raise Mismatch(f"expect.{trait}", problem, Stage.EXPECTED)
        reasons = [_WORDS[trait][seen] for trait, seen in structure._asdict().items() if seen in _WORDS[trait]]
        confirmed = all(getattr(structure, trait) in allowed for trait, allowed in expect.items())
        return Finding(head, tuple(reasons), form.traits.recognise and confirmed and structure.boxes != UNCLEAR, form)

    def _by_metadata(self, form: Form, head: Head) -> Finding:
        """With no trace, an exporter's own account of the task and the classes is the only evidence beyond shapes."""
        check_independence(head, self.traced, self.real)
        if "unused" in form.traits.expect and unused_column(head, self.real) == "own":
            raise Mismatch("expect.unused", f"in this model {_WORDS['unused']['own']}", Stage.EXPECTED)
        task, names, recognise = self.metadata.get("task"), self.names, form.traits.recognise
        if task in TASKS and task != head.task.name:
            raise Mismatch("outputs.fields", f"the model's metadata gives the task as {task!r}", Stage.EXTRAS)
        if head.task.rotated and task is None and recognise:
            raise Mismatch("outputs.fields", "nothing in the model shows that its last column is an angle")
        if names and task and len(names) == head.scores.classes and not head.has_grid and len(head.outputs) == 1:
            return Finding(
                head, (f"its metadata gives the task {task!r} and {len(names)} class names",), recognise, form
            )
        return Finding(head, ("its shapes and value ranges fit",), False, form)


def _score_by_objectness(head: Head) -> Head:
    """YOLOv5 and v7 train no class column for one class. v7 leaves it near 0.5, which would halve every score."""
    renamed: dict[Field, Field] = {"objectness": "classes", "classes": "unused"}
    outputs = [replace(out, fields=tuple(renamed.get(field, field) for field in out.fields)) for out in head.outputs]
    return replace(head, outputs=tuple(outputs))


def decoding_key(head: Head) -> tuple[object, ...]:
    """Equal for heads that decode alike: a lone class and an objectness of the same power can trade places."""
    alike = head.width("classes") == 1 and head.scores.class_power == head.scores.objectness_power
    outputs = frozenset(
        (output.names, output.layout, ("classes",) if alike and output.fields == ("objectness",) else output.fields)
        for output in head.outputs
    )
    return outputs, head.boxes, head.scores, head.grid, head.keypoints
