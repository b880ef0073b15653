"""Letting labels choose how a file is read: among the known anchor sets and ways of preparing photos."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.datasets.dataset import DataSet
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.preprocessing.choice import KEYS, choose_preprocessing
from nms_onnx.importers.preprocessing.scalings import rescaled, usual_scalings
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.request import Request
from nms_onnx.importers.signatures import find_family
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.measure.tuning.audition import Audition, Entrant
from nms_onnx.spec.head import COMMON_PREPROCESSING, Fit, Preprocessing
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import Settings

# The photos seen by the end of each round, and the share of the best fit that it takes to stay in.
_ROUNDS = ((3, 0.4), (8, 0.75), (24, 0.9), (64, 1.0))
_FEWEST_PHOTOS = 8
_HOPELESS = 0.03  # a sound detector has a fit of about 0.4


@dataclass(frozen=True)
class Reading:
    """One way to read a file, and how well it fits the labels."""

    head: str
    preprocessing: str
    fit: float  # F1 in points at the best threshold, as a mean over IoUs from 0.5 to 0.9, whatever the class
    photos: int


def choose_reading(found: LoadedModel, request: Request, data: DataSet) -> tuple[dict[str, Any], list[Reading]]:
    """Options of `append` for what the file leaves open, and the readings that were compared, best first."""
    try:
        detector = import_detector(found, dataclasses.replace(request, needs_preprocessing=False))
        traced, findings, unknown = detector.network, [detector.finding], None
    except UnknownHead as error:
        traced, findings, unknown = error.network, error.fitting, error
    entrants = [each for finding in findings for each in _entrants(traced, finding, request.over())]
    if unknown and not entrants:
        raise unknown
    if len(entrants) < 2 and not unknown:
        return {}, []
    given_names = request.names.for_classes(findings[0].head.scores.classes or 1) if request.names else None
    names = given_names or stored_names(found.metadata) or ()
    winner = _winner(Audition(traced, data, names), entrants)
    if not unknown and winner.head.preprocessing == _without_labels(traced, findings[0], request.over()):
        return {}, []
    if winner.fit < _HOPELESS:
        raise InputError(
            f"{traced.label} finds none of the labelled objects, however it is read. Check that the labels are of "
            "what it detects, or describe its outputs in a file: see docs/heads.md."
        )
    options = {"head": winner.head.name} if unknown else {}
    options |= {key: getattr(winner.head.preprocessing, key) for key in KEYS}
    ranking = sorted(entrants, key=lambda each: (-each.photos, -each.standing))
    return options, [
        Reading(each.head.name, str(each.head.preprocessing), 100 * each.fit, each.photos) for each in ranking
    ]


def _winner(audition: Audition, entrants: Sequence[Entrant]) -> Entrant:
    """Those that fall behind leave early, and all do once only one known form is left and it leads."""
    for count, share in _ROUNDS:
        audition.show(entrants, count)
        leader = max(entrants, key=lambda each: each.standing)
        entrants = [each for each in entrants if each.standing >= share * leader.standing]
        others = [each for each in entrants if each is not leader]
        open_question = any(each.is_known or not leader.is_known or each.fit > leader.fit for each in others)
        if count >= _FEWEST_PHOTOS and not open_question:
            break
    return leader


def _entrants(traced: TracedModel, finding: Finding, settings: Settings) -> Iterator[Entrant]:
    """The family's own forms, and the usual others. What the user gives holds in all of them."""
    known = list(find_family(traced, finding).forms)
    if chosen := _without_labels(traced, finding, settings):  # the weights or the graph may point to another form
        known.insert(0, chosen)
    bases = known[:1] or [replace(COMMON_PREPROCESSING, fit=fit) for fit in get_args(Fit)]
    others = [
        rescaled(replace(base, channels=channels), scaling)
        for base, channels in product(bases, ("rgb", "bgr")[: traced.input.channels])
        for scaling in usual_scalings(channels)
    ]
    seen: set[Preprocessing | None] = set()
    for form in known[:1] if finding.preprocessing_given else [*known, *others]:
        missing = {key: getattr(form, key) for key in KEYS if getattr(settings, key) is None}
        with suppress(InputError):  # such as scaled pixels for a uint8 input
            steps = choose_preprocessing(traced, finding, replace(settings, **missing)).preprocessing
            if steps not in seen:
                seen.add(steps)
                yield Entrant(replace(finding.head, preprocessing=steps), form in known)


def _without_labels(traced: TracedModel, finding: Finding, settings: Settings) -> Preprocessing | None:
    with suppress(InputError):
        return choose_preprocessing(traced, finding, settings).preprocessing
    return None
