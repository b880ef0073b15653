"""One run of a model over labelled photos, keeping the boxes that it has before overlaps are resolved."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nms_onnx.base.background import in_batches, map_ahead
from nms_onnx.base.sessions import open_session, run_session
from nms_onnx.ir.editor import Editor
from nms_onnx.measure.subjects import Subject
from nms_onnx.reference.selection import class_thresholds
from nms_onnx.runtime.detections import Detections
from nms_onnx.runtime.intake import Route, intake_of
from nms_onnx.runtime.sweep import fitting, read_ahead, sweep
from nms_onnx.spec.record import Record
from nms_onnx.verification.tapping import with_confidence

Shot = tuple[Path, np.ndarray]


class Sighting(NamedTuple):
    """One photo's candidates. `route` leads from the photo to the pixels that their boxes are in."""

    photo: Path
    size: tuple[int, int]
    candidates: Detections
    route: Route


def sightings(
    subject: Subject,
    photos: Sequence[Path],
    floor: float,
    unusable: Callable[[str], object],
    providers: Sequence[str] | str | None,
    threads: int | None,
) -> Iterator[Sighting]:
    """A model with tiles resolves overlaps twice, inside its loop and after it, so its final detections stand in."""
    lowered = with_confidence(subject.loaded.proto, subject.record, floor)
    if subject.record.settings.tile:
        for photo, pixels, found in sweep(subject.detector(lowered, providers, threads), photos, unusable):
            yield Sighting(photo, _size(pixels), Detections(found.boxes, found.scores, found.classes), Route())
        return
    editor, taps = Editor(lowered), subject.record.taps.candidates
    roles = [role for role in ("boxes", "scores", "classes", "mask") if role in taps]
    editor.set_outputs([taps[role] for role in roles])
    model = editor.finish().SerializeToString()
    session = open_session(model, providers=providers, threads=threads, data_folder=subject.loaded.data_folder)
    intake = intake_of(subject.record, subject.name)
    read = partial(_read_candidates, subject.record, floor)

    def run(shots: list[Shot]) -> list[Sighting]:
        found: list[Sighting] = []
        for _, group in groupby(shots, lambda shot: shot[1].shape if intake.settings.input == "image" else None):
            names, pixels = zip(*group, strict=True)
            inputs, routes = zip(*map(intake.prepare, pixels), strict=True)
            outputs = run_session(session, {intake.name: intake.stack(inputs)}, subject.name)
            found += map(Sighting, names, map(_size, pixels), read(dict(zip(roles, outputs, strict=True))), routes)
        return found

    shots = fitting(intake, subject.name, read_ahead(photos, unusable), unusable)
    for batch in map_ahead(run, in_batches(shots, intake.network.batch or 1)):
        yield from batch


def _read_candidates(record: Record, floor: float, tensors: Mapping[str, np.ndarray]) -> Iterator[Detections]:
    """Those of each image of a run. Rows are the boxes that `mask` [B,N] marks or, without it, all of them."""
    assert record.head and record.input
    boxes, images = tensors["boxes"], record.input.batch or 1
    counts = tensors["mask"].reshape(images, -1).sum(axis=1) if "mask" in tensors else [len(boxes) // images] * images
    scores = tensors["scores"].reshape(len(boxes), -1) if len(boxes) else np.zeros((0, 1))
    rows, columns = np.nonzero(scores > 0)
    classes = tensors["classes"].ravel()[rows].astype(int) if "classes" in tensors else columns
    found = Detections(boxes[rows], scores[rows, columns], classes)
    passing = (
        found.scores > class_thresholds(record.settings.at_confidence(floor), record.head.scores.classes or 1)[classes]
    )
    owners = np.searchsorted(np.cumsum(counts), rows, side="right")
    return (found[passing & (owners == image)] for image in range(images))


def _size(pixels: np.ndarray) -> tuple[int, int]:
    return pixels.shape[1], pixels.shape[0]
