"""Any detector file as something to run on photos."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnx import ModelProto

from nms_onnx.base.errors import InputError, Message
from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.importers.roundtrip.importer import NetworkLost, strip_postprocessing
from nms_onnx.ir.loading import LoadedModel, Model, load, stored_record
from nms_onnx.passes.repair import recover_scores
from nms_onnx.pipeline.api import append
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.intake import intake_of
from nms_onnx.spec.head import Head
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import SELECTION_OPTIONS

_AS_FOUND: dict[str, Any] = dict.fromkeys(("dequantise", "pushdown", "trim_padding", "antialias"), False)


@dataclass(frozen=True)
class Subject:
    """A model that returns final detections: a file that nms-onnx wrote, or another with NMS added in memory."""

    name: str
    loaded: LoadedModel
    record: Record
    notes: tuple[str, ...] = ()

    @property
    def head(self) -> Head:
        assert self.record.head
        return self.record.head

    @cached_property
    def can_be_rebuilt(self) -> bool:
        """In some files of the first release only the thresholds can be changed."""
        with suppress(NetworkLost):
            return bool(strip_postprocessing(self.loaded, self.record))
        return False

    def detector(self, proto: ModelProto, providers: Sequence[str] | str | None, threads: int | None) -> Detector:
        """Runs `proto`, which is this model or a changed copy."""
        model = proto.SerializeToString()
        detector = Detector(model, providers=providers, threads=threads, data_folder=self.loaded.data_folder)
        detector.label = self.name
        return detector


def given_options(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def open_subjects(models: Mapping[str, Model], options: Mapping[str, Any]) -> list[Subject]:
    """`options` are `append`'s. Those that describe a network apply only to files that nms-onnx did not write."""
    hosts = {name: load(model) for name, model in models.items()}
    records = {name: record for name, loaded in hosts.items() if (record := stored_record(loaded))}
    for name, record in records.items():
        intake_of(record, name)
    selection = {key: value for key, value in options.items() if key in SELECTION_OPTIONS}
    if len(records) == len(models):
        selection = dict(options)
    subjects = []
    for name, loaded in hosts.items():
        if name not in records:
            subject = _as_found(name, models[name], options, records)
            subjects.append(replace(subject, notes=(*subject.notes, *_departures(loaded, subject))))
        elif selection:
            subjects.append(appended(name, models[name], selection))
        else:
            subjects.append(Subject(name, loaded, records[name]))
    return subjects


def appended(name: str, model: Model, options: Mapping[str, Any], *notes: str) -> Subject:
    result = append(model, verify=False, **options)
    if result.head.preprocessing is None:
        raise InputError(
            Message(
                "{} does not show how its photos are prepared. Give {--channels}, {--mean}, {--std} and {--fit} as in "
                "training, or let `nms-onnx tune` find them from the labels.",
                name,
            )
        )
    return Subject(name, result.loaded, result.record, notes)


def _as_found(name: str, model: Model, options: Mapping[str, Any], ours: Mapping[str, Record]) -> Subject:
    """A file that does not say how to read it is read as a model beside it that was made from one like it."""
    try:
        return appended(name, model, _AS_FOUND | dict(options))
    except InputError:
        for other, record in ours.items() if "head" not in options else ():
            with suppress(InputError):
                borrowed = {"head": record.head, "names": record.names} | _AS_FOUND | dict(options)
                return appended(name, model, borrowed, f"it is fed and decoded as {other} is.")
        raise


def _departures(found: LoadedModel, subject: Subject) -> Iterator[str]:
    """Where the figures are not those of the file as it is."""
    if Dataflow(found).suppressors:
        yield f"it has NMS of its own, and is scored with it, at an IoU of {subject.record.settings.iou:g}."
    repaired = recover_scores(found)
    if repaired.notes:
        yield f"it is scored as `append` repairs it, which may be far better than it is: {repaired.notes[0]}."
