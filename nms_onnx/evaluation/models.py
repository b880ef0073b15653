"""Naming the models of a comparison, and opening any detector file as one that returns final detections."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from nms_onnx.core.errors import InputError, Message
from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.importers.roundtrip.importer import NetworkLost, strip_postprocessing
from nms_onnx.ir.loading import LoadedModel, Model, stored_record
from nms_onnx.ir.ort_format import OrtModel, load_runnable
from nms_onnx.passes.repair import recover_scores
from nms_onnx.pipeline.api import append
from nms_onnx.pipeline.results import Result
from nms_onnx.runtime.detector import Detector
from nms_onnx.runtime.preprocessor import make_preprocessor
from nms_onnx.spec.head import PHOTO_CHANNELS, Head
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import SELECTION_OPTIONS
from nms_onnx.verification.tapping import threshold_feeds, with_confidence

AS_FOUND: dict[str, Any] = dict.fromkeys(("dequantise", "pushdown", "trim_padding", "antialias"), False)

Models = Model | Iterable[Model] | Mapping[str, Model]


class Device(NamedTuple):
    providers: Sequence[str] | str | None = None
    threads: int | None = None


@dataclass(frozen=True)
class EvalModel:
    """A model that returns final detections: a file that nms-onnx wrote, or another with NMS added in memory."""

    name: str
    loaded: LoadedModel
    record: Record
    notes: tuple[str, ...] = ()

    @property
    def head(self) -> Head:
        assert self.record.head
        return self.record.head

    def list_notes(self) -> tuple[str, ...]:
        """Return what bears on reading its figures."""
        has_region = bool(self.record.settings.geometry.region)
        return *self.notes, *["it looks only in its region, so labels outside that count as missed."] * has_region

    @cached_property
    def can_be_rebuilt(self) -> bool:
        """In some files of the first release only the thresholds can be changed."""
        with suppress(NetworkLost):
            return bool(strip_postprocessing(self.loaded, self.record))
        return False

    def make_detector(self, device: Device, conf: float | None = None) -> Detector:
        """Return a Detector for this model, with its confidence threshold lowered to `conf` if that is given."""
        loaded, feeds = self.loaded, None
        if conf is not None and not isinstance(loaded, OrtModel):
            loaded = loaded.with_proto(with_confidence(loaded.proto, self.record, conf))
        elif conf is not None:
            if self.record.taps.conf not in loaded.weights:
                raise InputError(
                    f"the threshold of {self.name} cannot be lowered, which AP needs. Write it with `nms-onnx mobile`, "
                    "or give the .onnx file."
                )
            feeds = threshold_feeds(loaded.proto, self.record, conf)
        detector = Detector(loaded.to_bytes(), data_folder=loaded.data_folder, feeds=feeds, **device._asdict())
        detector.label = self.name
        return detector


def by_name(models: Models) -> dict[str, Model]:
    """Give each model a name: its key in a mapping, or else its path, with a number if it is given twice."""
    named: dict[str, Model] = {}
    if isinstance(models, Mapping):
        named.update(models)
    else:
        listed: list[Any] = (
            [models] if isinstance(models, str | bytes) or not isinstance(models, Iterable) else list(models)
        )
        for number, model in enumerate(listed, 1):
            name = str(model) if isinstance(model, str | os.PathLike) else f"model {number}"
            named[f"{name} ({number})" if name in named else name] = model
    if not named:
        raise InputError("there are no models to measure. Give at least one.")
    return named


def drop_unset(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def open_models(models: Mapping[str, Model], options: Mapping[str, Any]) -> list[EvalModel]:
    """`options` are `append`'s. Those that describe a network apply only to files that nms-onnx did not write."""
    loaded_models = {name: load_runnable(model) for name, model in models.items()}
    records = {name: record for name, loaded in loaded_models.items() if (record := stored_record(loaded))}
    for name, record in records.items():
        make_preprocessor(record, name)
    selection = {key: value for key, value in options.items() if key in SELECTION_OPTIONS}
    if len(records) == len(models):
        selection = dict(options)
    opened = []
    for name, loaded in loaded_models.items():
        if name not in records:
            model = _open_as_found(name, models[name], loaded, options, records)
            opened.append(replace(model, notes=(*model.notes, *_list_differences(loaded, model))))
        elif selection:
            opened.append(append_in_memory(name, models[name], selection))
        else:
            opened.append(EvalModel(name, loaded, records[name]))
    return opened


def append_in_memory(name: str, model: Model, options: Mapping[str, Any], *notes: str) -> EvalModel:
    return as_eval_model(name, append(model, verify=False, **options), *notes)


def as_eval_model(name: str, result: Result, *notes: str) -> EvalModel:
    if result.head.preprocessing is None and result.record.input and result.record.input.channels in PHOTO_CHANNELS:
        raise InputError(
            f"{name} does not show how its photos are prepared. "
            + Message(
                "Give {--channels}, {--mean}, {--std} and {--fit} as in training, or let `nms-onnx tune` find "
                "them from the labels."
            )
        )
    return EvalModel(name, result.loaded, result.record, notes)


def _open_as_found(
    name: str, model: Model, loaded: LoadedModel, options: Mapping[str, Any], ours: Mapping[str, Record]
) -> EvalModel:
    """Open a file that nms-onnx did not write. If it does not show how to read it, borrow the head of one of `ours`."""
    try:
        return append_in_memory(name, model, AS_FOUND | dict(options))
    except InputError:
        for other, record in ours.items() if "head" not in options else ():
            with suppress(InputError):
                names = stored_names(loaded.metadata) or record.network_names  # the other may have renamed a class
                borrowed = {"head": record.head, "names": names} | AS_FOUND | dict(options)
                return append_in_memory(name, model, borrowed, f"it is fed and decoded as {other} is.")
        raise


def _list_differences(found: LoadedModel, model: EvalModel) -> Iterator[str]:
    """Yield a note for each way in which the figures differ from those of the plain network."""
    if Dataflow(found).suppressors:
        yield f"it has NMS of its own, and is scored with it, at an IoU of {model.record.settings.iou:g}."
    repaired = recover_scores(found)
    if repaired.notes:
        yield f"it is scored as `append` repairs it, which may be far better than it is: {repaired.notes[0]}."
