"""Which ways of scaling pixels a file allows, judged by its first nodes and its first weights."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.importers.preprocessing.scalings import Scaling, other_order, rescaled, usual_scalings
from nms_onnx.importers.preprocessing.stem import Prologue, Stem
from nms_onnx.ir.layers import first_convolution
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Preprocessing

# Training sizes a convolution's biases to its signal. In the trained detectors of docs/heads.md, the bias was 0.16
# to 3.3 spreads with the right scaling, below 0.03 with pixels that should have been scaled, and above 20 with pixels
# that should not.
_LEAST_BIAS, _MOST_BIAS = 0.05, 12.0
_SWAMPING_BIAS = 35.0  # decides alone, since a network with large weights keeps a usual spread
_NO_BIAS = 1e-4  # an untrained or bias-free convolution, which shows nothing
# Their spread was 0.17 to 17 with the right scaling, and above 15 or below 0.03 with those wrong ones.
_LEAST_SPREAD, _MOST_SPREAD = 0.05, 10.0
_NO_FAMILY = "it does not show which family it belongs to"


class Candidate(NamedTuple):
    form: Preprocessing
    source: str
    evidence: tuple[str, ...] = ()


class WeightCheck:
    """Judges scalings of pixels by what the graph does before its first convolution, and by that one's response."""

    def __init__(self, traced: TracedModel) -> None:
        first = first_convolution(traced)  # a network with none gives no evidence
        self._stem = None if first is None else Stem(traced, first)
        self.prologue = self._stem.prologue() if self._stem else None
        self._channels = traced.input.channels

    def objection(self, scaling: Scaling) -> str | None:
        """What the first convolution has against pixels that the caller scales so."""
        if self._stem is None or not self._stem.has_response or scaling.mean.size > self._channels:
            return None
        spread, bias = self._stem.response(scaling)
        if bias > _SWAMPING_BIAS or (bias > _MOST_BIAS and spread < _LEAST_SPREAD):
            return "far larger"
        if _NO_BIAS < bias < _LEAST_BIAS and spread > _MOST_SPREAD:
            return "far smaller"
        return None

    def allows(self, scaling: Scaling) -> bool:
        return self.objection(scaling) is None

    def candidates(
        self, forms: list[Preprocessing], is_known: bool, keeps_channels: bool
    ) -> tuple[list[Candidate], str | None]:
        """What a caller could feed a network that was trained with one of `forms`, likeliest first.

        The text is None where the first candidate can be trusted, and otherwise says why it cannot. The first form of
        a family that `is_known` is trusted unless the weights object. Any other must be the only one that they allow.
        """
        prologue, source, account = self.prologue, "the family", tuple[str, ...]()
        if prologue and prologue.scales:
            return self._behind(prologue, forms, is_known, keeps_channels)
        if prologue and prologue.swaps:
            forms = [_undo_prologue(form, prologue, keeps_channels) or form for form in forms]
            source, account = "the file", (f"the graph starts with {prologue}",)
        allowed, objection = [x for x in forms if self.allows(Scaling.of(x))], self.objection(Scaling.of(forms[0]))
        if is_known and not objection:
            agreed = ("its first convolution suits that scale",) if self._objects_to_any(forms[0]) else ()
            return [Candidate(form, source, (*account, *agreed)) for form in allowed], None
        why = f"its first convolution expects {objection} values than {forms[0]} gives" if objection else _NO_FAMILY
        is_clear = bool(allowed) and not self.other_forms(allowed[:1], like=allowed[0])
        evidence = (*account, "its first convolution suits no other scale")
        return [Candidate(form, "the weights", evidence) for form in allowed], None if is_clear else why

    def other_forms(self, known: list[Preprocessing], like: Preprocessing) -> list[Preprocessing]:
        """`like` with each usual scaling that the weights allow, and that none of `known` has."""
        return [
            rescaled(like, scaling)
            for scaling in usual_scalings(like.channels)
            if scaling.mean.size <= self._channels
            and not any(scaling.is_near(Scaling.of(form)) for form in known)
            and self.allows(scaling)
        ]

    def _objects_to_any(self, form: Preprocessing) -> bool:
        return not all(map(self.allows, usual_scalings(form.channels)[:2]))

    def _behind(
        self, prologue: Prologue, known: list[Preprocessing], is_known: bool, keeps_channels: bool
    ) -> tuple[list[Candidate], str | None]:
        """Either an exporter put those nodes before a network of the family, or they were there in training."""
        account = f"the graph starts with {prologue}"
        undone = [_undo_prologue(form, prologue, keeps_channels) for form in known]
        wrapped = [Candidate(x, "the file", (account,)) for x in undone if x and self.allows(Scaling.of(x))]
        trained = [Candidate(x, "the family", (account,)) for x in known if self.allows(Scaling.of(x))]
        likely = [each for each in wrapped if Scaling.of(each.form).is_usual]
        likely += [each for each in trained if _is_normalised(prologue, Scaling.of(each.form))]
        if likely or (wrapped and not trained):
            is_clear = is_known or len({(x.form.mean, x.form.std) for x in likely or wrapped}) == 1
            return likely or wrapped, None if is_clear else _NO_FAMILY
        return [*wrapped, *trained], f"{account}, which suits none of its family's ways"


def _undo_prologue(form: Preprocessing, prologue: Prologue, keeps_channels: bool) -> Preprocessing | None:
    """What the caller must do so that the network gets `form` after the prologue."""
    scaling = prologue.before(Scaling.of(form))
    if scaling.std.max() < 0.999 or scaling.std.max() > 1e6 or np.abs(scaling.mean).max() > 1e6:
        return None
    channels = other_order(form.channels) if prologue.swaps and not keeps_channels else form.channels
    usual = [each for each in (Scaling.of(form), *usual_scalings(channels)) if each.is_near(scaling)]
    return rescaled(replace(form, channels=channels), usual[0] if usual else scaling)


def _is_normalised(prologue: Prologue, given: Scaling) -> bool:
    """Whether the convolution then gets what a network might be trained on: a usual scaling, or one about a grey."""
    got = prologue.after(given)
    if got.is_usual:
        return True
    about_grey = prologue.shift.any() and ((got.mean > 50) & (got.mean < 200)).all()
    return bool(about_grey and (np.allclose(got.std, 1, rtol=0.02) or ((got.std > 50) & (got.std < 260)).all()))
