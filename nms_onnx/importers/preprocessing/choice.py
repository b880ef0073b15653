"""Choosing how photos are prepared, from the file, its weights and the user's photos (docs/preprocessing.md)."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from nms_onnx.core.errors import InputError, Message, Option, join_messages
from nms_onnx.importers.preprocessing.mirror import MirrorTest, Support, clearly_better, clearly_stronger
from nms_onnx.importers.preprocessing.ranking import rank_on_photos
from nms_onnx.importers.preprocessing.scalings import (
    ORDERS,
    Scaling,
    apply_scaling,
    as_options,
    other_order,
    usual_scalings,
)
from nms_onnx.importers.preprocessing.weights import Candidate, WeightCheck
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.signatures import Family, find_family
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import COMMON_PREPROCESSING, Fit, Head, Preprocessing
from nms_onnx.spec.settings import Settings

KEYS = ("channels", "mean", "std", "fit", "pad")  # those that are also options
_SCALING_PHOTOS = (8, 32)  # a few photos rule out most scalings, and more are run only for those that are left
_HEAD_PHOTOS = (16, 128)  # anchor sets show only on objects at a photo's edge, which can take many
_LEAST_PHOTOS_FOR_FIT = 16  # the channel order and the fit change the detections far less than the scaling does
_PLAIN = Preprocessing("rgb", (0,), (1,), "letterbox")
_FITS: tuple[Fit, ...] = ("letterbox", "stretch")  # to try where nothing is known. Rotated boxes allow only the first.

Ranking = dict[Preprocessing, Support]  # strongest first


@dataclass(frozen=True)
class Choice:
    preprocessing: Preprocessing | None
    sources: dict[str, str] = field(default_factory=dict)  # by key: you, the file, the weights, the photos, the family
    evidence: tuple[str, ...] = ()
    size_source: str | None = None  # of the size at which a network of free size runs, where no option gave it


class Undecided(InputError):
    """The evidence does not settle how photos are prepared."""


def choose_preprocessing(
    traced: TracedModel, finding: Finding, settings: Settings, photos: Sequence[Source] = (), stretches: bool = False
) -> Choice:
    """What the user gives always wins. Raises InputError where the rest is needed, and the evidence leaves it open.

    `stretches` says that the file itself stretched its input to the network's size.
    """
    given = {key: getattr(settings, key) for key in KEYS if getattr(settings, key) is not None}
    family, shown = find_family(traced, finding), dict[str, Any]()
    if traced.input.dtype == "uint8":  # it cannot hold scaled pixels, so the network does that itself
        shown |= {"mean": (0,), "std": (1,)}
    if stretches and not finding.preprocessing_given:
        shown["fit"] = "stretch"
    sources = dict.fromkeys(KEYS if family.forms else (), "you" if finding.preprocessing_given else "the family")
    sources |= dict.fromkeys(shown, "the file") | dict.fromkeys(given, "you")
    is_needed = bool(given) or settings.input == "image"  # otherwise the caller prepares a tensor, as it always did
    chooser = _Chooser(traced, finding.head, family, shown | given, sources, photos)
    if finding.preprocessing_given:
        return Choice(chooser.complete(family.forms[0]), sources)
    if not (family.forms or finding.form.traits.shared_ending):
        return Choice(chooser.complete(None), sources) if is_needed else Choice(None)
    try:
        return chooser.choose()
    except Undecided:
        # An ending that several families share only hints at one, so weights that contradict the hint leave it open.
        if is_needed or (family.is_known and not (chooser.suits_family or finding.form.traits.shared_ending)):
            raise
        return Choice(None)


def choose_head(
    traced: TracedModel, fitting: Sequence[Finding], settings: Settings, photos: Sequence[Source]
) -> Finding | None:
    """Among the families that a file fits, the one that clearly beats the others on these photos, if there is one."""
    findings = {}
    for finding in fitting:
        with suppress(Undecided):  # the weights rule this family out
            if steps := choose_preprocessing(traced, finding, settings).preprocessing:
                findings[replace(finding.head, preprocessing=steps)] = finding
    if len(fitting) < 2 or not findings:  # one that fits only by its shapes has nothing to be compared with
        return None
    for ranking in rank_on_photos(list(findings), _counts(_HEAD_PHOTOS, photos), MirrorTest(traced, photos).support):
        for head, support in ranking.items():
            if support.finds_objects and all(clearly_better(support, x) for x in ranking.values() if x is not support):
                rivals = ", ".join(each.head.name for each in fitting if each is not findings[head])
                return findings[head].because(f"your photos suit it better than {rivals}")
    return None


@dataclass
class _Chooser:
    traced: TracedModel
    head: Head
    family: Family
    fixed: dict[str, Any]  # the values that the user or the file has settled
    sources: dict[str, str]
    photos: Sequence[Source]
    suits_family: bool = False  # the weights allow one of the family's forms, if only a rarer one

    def choose(self) -> Choice:
        self._weights = WeightCheck(self.traced)
        bases = self.family.forms or [apply_scaling(_PLAIN, scaling) for scaling in usual_scalings("rgb")]
        forms, prologue = [self.complete(form) for form in bases], self._weights.prologue
        if self.fixed.keys() & {"mean", "std"}:
            alike = [x for x, base in zip(forms, bases, strict=True) if self._reaches_layers_as(x, Scaling.of(base))]
            if not (alike or self.family.is_known or self.fixed.keys() >= {"mean", "std"}):
                raise self._refusal("only one of its mean and std is given", forms[:1])
            candidate = Candidate((alike or forms)[0], "")
            if prologue and prologue.swaps and "channels" not in self.fixed:
                candidate = Candidate(replace(candidate.form, channels=other_order(candidate.form.channels)), "")
                self.sources["channels"] = "the file"
        else:
            candidate = self._choose_scaling(forms)
            self.sources |= dict.fromkeys(("mean", "std"), candidate.source)
            if candidate.form.channels != forms[0].channels:
                self.sources["channels"] = candidate.source
        if not self.family.is_known:
            candidate = self._choose_order_and_fit(candidate)
        return Choice(candidate.form, self.sources, candidate.evidence)

    def complete(self, form: Preprocessing | None) -> Preprocessing:
        """`form` with the settled values in it. Raises InputError if the network cannot take the result."""
        steps, network = (asdict(form) if form else {}) | self.fixed, self.traced.input
        if missing := [Option(key) for key in KEYS if key not in steps and key != "pad"]:
            raise InputError(
                Message(
                    "nothing says how this model's photos are prepared. Give {} as it was trained, such as {}.",
                    join_messages(", ", missing),
                    as_options(COMMON_PREPROCESSING, with_fit=True),
                )
            )
        try:
            result = msgspec.convert(steps, Preprocessing)
        except msgspec.ValidationError as error:
            raise InputError(Message("cannot use {--mean} and {--std}: {}.", error)) from error
        if network.channels == 1 and max(len(result.mean), len(result.std)) > 1:
            if not self.fixed.keys() & {"mean", "std"} and form is not self.head.preprocessing:
                return replace(result, mean=result.mean[1:2], std=result.std[1:2])  # grey is mostly green
            raise InputError(
                Message("{!r} has one channel. Give {--mean} and {--std} as one number each.", network.name)
            )
        if network.dtype == "uint8" and not (
            max(result.mean) <= 0 and (255 - min(result.mean)) / min(result.std) <= 255
        ):
            raise InputError(
                Message("{!r} is uint8, which cannot hold {}. Leave out {--mean} and {--std}.", network.name, result)
            )
        if self.head.task.rotated and result.fit == "stretch":
            raise InputError(
                Message("stretching does not map a rotated box back to a rectangle. Use {--fit letterbox} or top-left.")
            )
        return result

    def _reaches_layers_as(self, form: Preprocessing, scaling: Scaling) -> bool:
        """Whether the first convolution gets `scaling`, when photos are prepared as `form`."""
        prologue = self._weights.prologue
        return (prologue.after(Scaling.of(form)) if prologue else Scaling.of(form)).is_near(scaling)

    def _choose_scaling(self, forms: list[Preprocessing]) -> Candidate:
        candidates, doubt = self._weights.candidates(forms, self.family.is_known, "channels" in self.fixed)
        known = _distinct([each.form for each in candidates], "mean", "std")
        self.suits_family = bool(known) and not self._weights.allows(Scaling.of(forms[0])) and not self.photos
        tried = [*known, *self._weights.other_forms(known, like=(known or forms)[0])]
        if not doubt:
            return self._confirm(candidates[0], known, tried) if self.photos and len(tried) > 1 else candidates[0]
        if not (self.photos and tried):
            raise self._refusal(doubt, tried or forms)
        for ranking in self._rank(tried, _SCALING_PHOTOS):
            best, *others = ranking
            tried = [best, *(form for form in others if not clearly_stronger(ranking[best], ranking[form]))]
            if ranking[best].finds_objects and len(tried) == 1:
                return Candidate(best, "the photos", (doubt, _account(best, ranking)))
        raise self._refusal(f"{doubt}, and your photos do not decide", tried)

    def _confirm(self, usual: Candidate, known: list[Preprocessing], tried: list[Preprocessing]) -> Candidate:
        """The scaling that the file points to, unless the photos clearly speak against it."""
        for ranking in self._rank(tried, _SCALING_PHOTOS, keep=known):
            if next(iter(ranking)) == usual.form:
                break
        best, best_known = next(iter(ranking)), next(form for form in ranking if form in known)
        if clearly_stronger(ranking[best], ranking[best_known]):
            why = f"your photos give clearly weaker detections with its family's {best_known} than with another scaling"
            raise self._refusal(why, [best, best_known])
        if clearly_stronger(ranking[best_known], ranking[usual.form]):
            return Candidate(best_known, "the photos", (_account(best_known, ranking),))
        agreed = f"no other scaling does clearly better on {len(ranking[best].strength)} photos"
        return usual._replace(evidence=(*usual.evidence, agreed)) if ranking[usual.form].finds_objects else usual

    def _choose_order_and_fit(self, scaled: Candidate) -> Candidate:
        """With no known family: the channel order and fit that the scaling leaves possible, or the photos' choice."""
        form, prologue = scaled.form, self._weights.prologue
        alike = [each for each in self.family.forms if self._reaches_layers_as(form, Scaling.of(each))]
        if not alike:  # ImageNet's mean and std show the order of the channels
            named = [x for x in ORDERS if self._reaches_layers_as(form, usual_scalings(x)[-1])]
            orders = named if named and scaled.source != "the photos" else ORDERS[: self.traced.input.channels]
            alike = [replace(form, channels=x, fit=fit) for x in orders for fit in _FITS[: 2 - self.head.task.rotated]]
            self.sources.setdefault("channels", self.sources["mean"] if named else "the file")
        options = []
        for each in alike:
            channels = other_order(each.channels) if prologue and prologue.swaps else each.channels
            step = -1 if scaled.source == "the photos" and channels != form.channels else 1
            options.append(
                self.complete(replace(each, channels=channels, mean=form.mean[::step], std=form.std[::step]))
            )
        options = _distinct(options, "channels", "fit")
        if len(options) == 1:
            return scaled._replace(form=options[0])
        open_keys = [key for key in ("channels", "fit") if len({getattr(each, key) for each in options}) > 1]
        if len(self.photos) >= _LEAST_PHOTOS_FOR_FIT:
            (ranking,) = self._rank(options, _SCALING_PHOTOS[-1:])
            best = next(iter(ranking))
            if ranking[best].finds_objects:
                self.sources |= dict.fromkeys(open_keys, "the photos")
                return Candidate(best, scaled.source, (*scaled.evidence, _account(best, ranking)))
        why = f"it does not show which family it belongs to, so nothing gives its {' and '.join(open_keys)}"
        raise self._refusal(why, options)

    def _rank(
        self, forms: list[Preprocessing], counts: Sequence[int], keep: Sequence[Preprocessing] = ()
    ) -> Iterator[Ranking]:
        """Rankings on ever more photos. Forms that are clearly weaker than the best are dropped, unless in `keep`."""
        test = MirrorTest(self.traced, self.photos)

        def measure(forms: list[Preprocessing], count: int) -> dict[Preprocessing, Support]:
            heads = {replace(self.head, preprocessing=form): form for form in forms}
            return {heads[head]: support for head, support in test.support(list(heads), count).items()}

        def is_behind(form: Preprocessing, ranking: Ranking) -> bool:
            return form not in keep and clearly_stronger(next(iter(ranking.values())), ranking[form])

        return rank_on_photos(forms, _counts(counts, self.photos), measure, is_behind)

    def _refusal(self, why: str, forms: Sequence[Preprocessing]) -> Undecided:
        suggested = join_messages(", or ", (as_options(form, not self.family.is_known) for form in forms))
        other_way = Message(" Or give about 30 photos with {--images}, which often decides it.")
        return Undecided(
            Message("cannot tell how {} takes its pixels: {}.", self.traced.label, why),
            Message("Give the values that it was trained with. Try {}.{}", suggested, "" if self.photos else other_way),
        )


def _counts(wanted: Sequence[int], photos: Sequence[Source]) -> list[int]:
    return sorted({min(count, len(photos)) for count in wanted})


def _distinct(forms: Sequence[Preprocessing], *keys: str) -> list[Preprocessing]:
    """The first of `forms` with each combination of values for `keys`."""
    firsts: dict[tuple[object, ...], Preprocessing] = {}
    for form in forms:
        firsts.setdefault(tuple(getattr(form, key) for key in keys), form)
    return list(firsts.values())


def _account(form: Preprocessing, ranking: Ranking) -> str:
    return f"{len(ranking[form].strength)} photos give their strongest detections as {form}"
