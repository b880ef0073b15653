"""Choosing how photos are prepared, from the file, its weights and the user's photos (docs/preprocessing.md)."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import asdict, replace

from nms_onnx.base.errors import InputError
from nms_onnx.heads.recognition import Finding
from nms_onnx.host.probe import Probe
from nms_onnx.media.sources import Source
from nms_onnx.preprocessing.forms import Scaling, as_flags, other_order
from nms_onnx.preprocessing.mirror import MirrorTest, Support, clearly_stronger
from nms_onnx.preprocessing.plausible import Candidate, Inspector
from nms_onnx.preprocessing.stem import Prologue
from nms_onnx.spec.head import Head, Preprocessing
from nms_onnx.spec.options import flag
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings

KEYS = ("channels", "mean", "std", "fit", "pad")  # those that are also options
_MOST_PHOTOS = 8
_MOST_PHOTOS_IN_DOUBT = 32


class _Undecided(InputError):
    """The evidence does not settle how photos are prepared."""


@dataclass(frozen=True)
class Choice:
    preprocessing: Preprocessing | None
    sources: dict[str, str] = field(default_factory=dict)  # by key: you, the file, the weights, the photos, the family
    evidence: tuple[str, ...] = ()


def choose_preprocessing(probe: Probe, finding: Finding, settings: Settings, photos: Sequence[Source] = ()) -> Choice:
    """What the user gives always wins. Raises InputError where the evidence contradicts every known form."""
    given = {key: getattr(settings, key) for key in KEYS if getattr(settings, key) is not None}
    usual = "the family" if finding.form.family_known else "common practice"
    sources = dict.fromkeys(KEYS, "you" if finding.preprocessing_given else usual)
    fixed = dict(given)
    if probe.network.dtype == "uint8":  # it cannot hold scaled pixels, so the network does that itself
        fixed = {"mean": (0,), "std": (1,)} | given
        sources |= {"mean": "the file", "std": "the file"}
    sources |= dict.fromkeys(given, "you")
    if not finding.preprocessings and not given and settings.input != "image":
        return Choice(None)
    forms = [_completed(form, fixed, finding.head, probe.network) for form in finding.preprocessings or [None]]
    if finding.preprocessing_given or not finding.preprocessings:
        return Choice(forms[0], sources)
    if fixed.keys() & {"mean", "std"}:
        prologue = Inspector(probe).prologue
        form = _likeliest_with(forms, finding.preprocessings, prologue)
        if prologue and prologue.swaps and "channels" not in given:
            return Choice(replace(form, channels=other_order(form.channels)), sources | {"channels": "the file"})
        return Choice(form, sources)
    try:
        candidate = _from_evidence(probe, finding, forms, photos, keeps_channels="channels" in given)
    except _Undecided:
        if finding.form.family_known or given or settings.input == "image":
            raise
        return Choice(None)  # the caller prepares the tensor, as it did for the original
    sources |= {"mean": candidate.source, "std": candidate.source}
    if candidate.form.channels != forms[0].channels:
        sources["channels"] = candidate.source
    return Choice(candidate.form, sources, candidate.evidence)


def _completed(
    form: Preprocessing | None, given: dict[str, object], head: Head, network: NetworkInput
) -> Preprocessing:
    steps = (asdict(form) if form else {}) | given
    if missing := [flag(key) for key in KEYS if key not in steps and key != "pad"]:
        raise InputError(
            f"nothing says how this model's photos are prepared. Give {', '.join(missing)} as it "
            "was trained, such as --channels rgb --mean 0 --std 255 --fit stretch."
        )
    try:
        result = msgspec.convert(steps, Preprocessing)
    except msgspec.ValidationError as error:
        raise InputError(f"cannot use --mean and --std: {error}.") from error
    if network.channels == 1 and max(len(result.mean), len(result.std)) > 1:
        if not given.keys() & {"mean", "std"} and form is not head.preprocessing:
            return replace(result, mean=result.mean[1:2], std=result.std[1:2])  # grey is mostly green
        raise InputError(f"{network.name!r} has one channel. Give --mean and --std as one number each.")
    if network.dtype == "uint8" and not (max(result.mean) <= 0 and (255 - min(result.mean)) / min(result.std) <= 255):
        raise InputError(f"{network.name!r} is uint8, which cannot hold {result}. Leave out --mean and --std.")
    if head.task.rotated and result.fit == "stretch":
        raise InputError("stretching does not map a rotated box back to a rectangle. Use --fit letterbox or top-left.")
    return result


def _likeliest_with(
    forms: list[Preprocessing], known: Sequence[Preprocessing], prologue: Prologue | None
) -> Preprocessing:
    """A settled scaling, with the channel order and fit of the known form that the network then gets, if any."""
    for form, original in zip(forms, known, strict=True):
        got = prologue.after(Scaling.of(form)) if prologue else Scaling.of(form)
        if got.is_near(Scaling.of(original)):
            return form
    return forms[0]


def _from_evidence(
    probe: Probe, finding: Finding, forms: list[Preprocessing], photos: Sequence[Source], keeps_channels: bool
) -> Candidate:
    inspector = Inspector(probe)
    candidates, doubt = inspector.candidates(forms, keeps_channels)
    if not (doubt or finding.form.family_known or candidates[0].source == "the file"):
        if len(candidates) > 1:
            doubt = "it does not show which family it belongs to"
        else:
            candidates = [candidates[0]._replace(source="the weights")]
    if not photos and not doubt:
        return candidates[0]
    known = list(dict.fromkeys(each.form for each in candidates))
    tried = [*known, *inspector.other_forms(known, like=(known or forms)[0])]
    if doubt and not (photos and tried):
        raise _refusal(probe, doubt, tried or forms, has_photos=bool(photos))
    if not doubt and len(tried) == 1:
        return candidates[0]
    if doubt:
        return _decided_by_photos(probe, finding.head, tried, photos, doubt)
    support = _ranked(MirrorTest(probe, photos, _MOST_PHOTOS), finding.head, tried)
    best, best_known = next(iter(support)), next(form for form in support if form in known)
    if clearly_stronger(support[best], support[best_known]):
        why = f"your photos give clearly weaker detections with its family's {best_known} than with another scaling"
        raise _refusal(probe, why, [best], has_photos=True)
    if clearly_stronger(support[best_known], support[known[0]]):
        return Candidate(best_known, "the photos", (_account(best_known, support[best_known]),))
    if support[known[0]].finds_objects:
        agreed = f"no other scaling does clearly better on {len(support[best].strength)} photos"
        return candidates[0]._replace(evidence=(*candidates[0].evidence, agreed))
    return candidates[0]


def _decided_by_photos(
    probe: Probe, head: Head, forms: list[Preprocessing], photos: Sequence[Source], doubt: str
) -> Candidate:
    """A few photos rule out most forms, and more are run only for those that are left."""
    for count in sorted({min(count, len(photos)) for count in (_MOST_PHOTOS, _MOST_PHOTOS_IN_DOUBT)}):
        support = _ranked(MirrorTest(probe, photos, count), head, forms)
        best = next(iter(support))
        forms = [form for form in support if not clearly_stronger(support[best], support[form])]
        if support[best].finds_objects and len(forms) == 1:
            return Candidate(best, "the photos", (doubt, _account(best, support[best])))
    raise _refusal(probe, f"{doubt}, and your photos do not decide", forms, has_photos=True)


def _ranked(test: MirrorTest, head: Head, forms: list[Preprocessing]) -> dict[Preprocessing, Support]:
    """Strongest first."""
    measured = test.support([replace(head, preprocessing=form) for form in forms])
    return dict(sorted(zip(forms, measured, strict=True), key=lambda each: -each[1].strength.mean()))


def _account(form: Preprocessing, support: Support) -> str:
    return f"{len(support.strength)} photos give their strongest detections as {form}"


def _refusal(probe: Probe, why: str, forms: Sequence[Preprocessing], has_photos: bool) -> InputError:
    photos = "" if has_photos else " Or give about 30 of your photos with --images, which often decides it."
    return _Undecided(
        f"cannot tell how {probe.host.label} takes its pixels: {why}.\n"
        f"Give the values that it was trained with. Try {', or '.join(map(as_flags, forms))}.{photos}"
    )
