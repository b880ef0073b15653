"""Weighing what the file, its weights and the user's photos say of each way to prepare photos."""

from collections.abc import Sequence

from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.heads.matching import Finding
from nms_onnx.host.probe import Probe
from nms_onnx.media.sources import Source
from nms_onnx.preprocessing.forms import as_flags
from nms_onnx.preprocessing.mirror import MirrorTest, Support, clearly_stronger
from nms_onnx.preprocessing.plausible import Candidate, Inspector
from nms_onnx.spec.head import Head, Preprocessing

_FEW_PHOTOS, _MANY_PHOTOS = 8, 32

Ranking = dict[Preprocessing, Support]  # strongest first


class Undecided(InputError):
    """The evidence does not settle how photos are prepared."""


def from_evidence(
    probe: Probe, finding: Finding, forms: list[Preprocessing], photos: Sequence[Source], keeps_channels: bool
) -> Candidate:
    """`forms` are the family's, likeliest first."""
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
        raise _refusal(probe, doubt, tried or forms, " Or give about 30 photos with --images, which often decides it.")
    if doubt:
        return _decided_by_photos(probe, finding.head, tried, photos, doubt)
    if len(tried) == 1:
        return candidates[0]
    ranking = _ranked(probe, finding.head, tried, photos, _FEW_PHOTOS)
    if next(iter(ranking)) != known[0] and len(photos) > _FEW_PHOTOS:
        ranking = _ranked(probe, finding.head, tried, photos, _MANY_PHOTOS)
    return _checked_by_photos(probe, candidates[0], known, ranking)


def _checked_by_photos(probe: Probe, usual: Candidate, known: list[Preprocessing], ranking: Ranking) -> Candidate:
    best, best_known = next(iter(ranking)), next(form for form in ranking if form in known)
    if clearly_stronger(ranking[best], ranking[best_known]):
        why = f"your photos give clearly weaker detections with its family's {best_known} than with another scaling"
        raise _refusal(probe, why, [best, best_known])
    if clearly_stronger(ranking[best_known], ranking[usual.form]):
        return Candidate(best_known, "the photos", (_account(best_known, ranking),))
    if ranking[usual.form].finds_objects:
        agreed = f"no other scaling does clearly better on {len(ranking[best].strength)} photos"
        return usual._replace(evidence=(*usual.evidence, agreed))
    return usual


def _decided_by_photos(
    probe: Probe, head: Head, forms: list[Preprocessing], photos: Sequence[Source], doubt: str
) -> Candidate:
    """A few photos rule out most forms, and more are run only for those that are left."""
    for count in sorted({min(count, len(photos)) for count in (_FEW_PHOTOS, _MANY_PHOTOS)}):
        ranking = _ranked(probe, head, forms, photos, count)
        best = next(iter(ranking))
        forms = [form for form in ranking if not clearly_stronger(ranking[best], ranking[form])]
        if ranking[best].finds_objects and len(forms) == 1:
            return Candidate(best, "the photos", (doubt, _account(best, ranking)))
    raise _refusal(probe, f"{doubt}, and your photos do not decide", forms)


def _ranked(probe: Probe, head: Head, forms: list[Preprocessing], photos: Sequence[Source], count: int) -> Ranking:
    measured = MirrorTest(probe, photos, count).support([replace(head, preprocessing=form) for form in forms])
    return dict(sorted(zip(forms, measured, strict=True), key=lambda each: -each[1].strength.mean()))


def _account(form: Preprocessing, ranking: Ranking) -> str:
    return f"{len(ranking[form].strength)} photos give their strongest detections as {form}"


def _refusal(probe: Probe, why: str, forms: Sequence[Preprocessing], other_way: str = "") -> Undecided:
    return Undecided(
        f"cannot tell how {probe.host.label} takes its pixels: {why}.\n"
        f"Give the values that it was trained with. Try {', or '.join(map(as_flags, forms))}.{other_way}"
    )
