"""Comparing the speed of detectors, each on the input that it expects."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.base.files import PathLike
from nms_onnx.base.progress import track
from nms_onnx.base.sessions import open_session, run_session
from nms_onnx.base.timing import Timing, interleave
from nms_onnx.host.inputs import describe_input, other_feeds
from nms_onnx.host.loading import Host, Model, load
from nms_onnx.ir.topology import metadata_of
from nms_onnx.measure.naming import Models, by_name
from nms_onnx.media.photos import as_pixels, find_photos
from nms_onnx.pipeline.api import inspect
from nms_onnx.reference.preprocess import resize
from nms_onnx.runtime.intake import Intake, batch_size, intake_of
from nms_onnx.spec import record as metadata
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.settings import parse_settings
from nms_onnx.verification.samples import generated_photos

Feeds = dict[str, np.ndarray]

_GENERATED_COUNT, _GENERATED_SIZE = 4, (1280, 720)


class _Entrant(NamedTuple):
    session: ort.InferenceSession
    intake: Intake
    others: Feeds


def bench(
    models: Models,
    images: PathLike | Iterable[PathLike] | None = None,
    *,
    threads: int = 1,
    batch: int | None = None,
    runs: int = 50,
    size: int | str | tuple[int, int] | None = None,
    providers: Sequence[str] | None = None,
) -> list[Timing]:
    """Time one run of each of `models` on a batch of photos, `runs` times over. Ratios are speed over the first.

    Any ONNX detector will do. Reading and preprocessing the photos is not timed, unless the graph itself does it.
    `size` applies to models of free size.
    """
    if runs < 1:
        raise InputError(f"--runs cannot be {runs}: expected 1 or more.")
    photos = generated_photos(_GENERATED_COUNT, _GENERATED_SIZE) if images is None else find_photos(images)
    named = by_name(models)
    hosts = {name: load(model) for name, model in named.items()}
    intakes = _intakes(named, hosts, parse_settings({"size": size}).fixed_size)
    batch = batch if batch is not None else max(intake.network.batch or 1 for intake in intakes.values())
    entrants = {}
    for name, host in hosts.items():
        batch_size(intakes[name].network.batch, batch, name)
        session = open_session(
            host.proto.SerializeToString(),
            providers=providers,
            threads=threads,
            data_folder=host.data_folder,
            idle_spin=False,
        )
        others = other_feeds(host.proto, batch) if len(session.get_inputs()) > 1 else {}
        entrants[name] = _Entrant(session, intakes[name], others)
    calls = {name: partial(_run, name, entrant.session) for name, entrant in entrants.items()}
    return list(interleave(calls, _rounds(entrants, photos, batch, runs)).values())


def _run(name: str, session: ort.InferenceSession, feeds: Mapping[str, Feeds]) -> None:
    run_session(session, feeds[name], name)


def _intakes(models: Mapping[str, Model], hosts: Mapping[str, Host], size: tuple[int, int] | None) -> dict[str, Intake]:
    """Our models say how they take photos. The others follow their recognised head, or else one of ours."""
    stored = {name: metadata_of(host.proto) for name, host in hosts.items()}
    records = {name: metadata.read_record(keys, name) for name, keys in stored.items() if metadata.KEY in keys}
    ours = {}
    for name, record in records.items():
        if record.input and record.head and not record.head.preprocessing:
            ours[name] = Intake(record.input, COMMON_PREPROCESSING)
        else:
            ours[name] = intake_of(record, name)
    example = next(iter(ours.values()), None)
    intakes = {}
    for name, host in hosts.items():
        intake = ours.get(name) or Intake(
            describe_input(host.proto),
            _recognised_steps(models[name]) or (example.steps if example else COMMON_PREPROCESSING),
        )
        if intake.network.free_size and intake.settings.input == "tensor" and (size or example):
            intake = intake._replace(network=replace(intake.network, size=size or (example or intake).network.size))
        if size not in (None, intake.network.size):
            width, height = intake.network.size
            raise InputError(f"--size does not apply to {name}, whose size is fixed at {width}x{height}. Leave it out.")
        intakes[name] = intake
    return intakes


def _recognised_steps(model: Model) -> Preprocessing | None:
    with suppress(InputError):
        return inspect(model).head.preprocessing
    return None


def _rounds(
    entrants: Mapping[str, _Entrant], photos: Sequence[Path | np.ndarray], batch: int, runs: int
) -> Iterator[dict[str, Feeds]]:
    """Every model's feeds for one round after another, made as they are needed so that memory stays flat."""
    for number in track(range(runs), "Timing"):
        pixels = [as_pixels(photos[(number * batch + offset) % len(photos)]) for offset in range(batch)]
        yield {name: {each.intake.name: _input(each.intake, pixels), **each.others} for name, each in entrants.items()}


def _input(intake: Intake, photos: Sequence[np.ndarray]) -> np.ndarray:
    if intake.settings.input == "image":  # the frames of a batch share one size
        photos = [resize(photo, (photos[0].shape[1], photos[0].shape[0])) for photo in photos]
    return intake.stack([intake.prepare(photo)[0] for photo in photos])
