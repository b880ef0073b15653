"""Which ways of scaling pixels a file allows, judged by its first nodes and its first weights."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.host.probe import Probe
from nms_onnx.preprocessing.forms import Scaling, other_order, rescaled, usual_scalings
from nms_onnx.preprocessing.stem import Prologue, Stem
from nms_onnx.spec.head import Preprocessing

# Training sizes a convolution's biases to its signal. In the trained detectors of docs/heads.md, the bias was 0.16
# to 3.3 spreads with the right scaling, below 0.03 with pixels that should have been scaled, and above 20 with pixels
# that should not.
_LEAST_BIAS, _MOST_BIAS = 0.05, 12.0
_TYPICAL_BIAS = 0.2
_SWAMPING_BIAS = 35.0  # decides alone, since a network with large weights keeps a usual spread
_NO_BIAS = 1e-4  # an untrained or bias-free convolution, which shows nothing
# Their spread was 0.17 to 17 with the right scaling, and above 15 or below 0.03 with those wrong ones.
_LEAST_SPREAD, _MOST_SPREAD = 0.05, 10.0


class Candidate(NamedTuple):
    form: Preprocessing
    source: str
    evidence: tuple[str, ...] = ()


class Inspector:
    def __init__(self, probe: Probe) -> None:
        self._stem: Stem | None = None
        self.prologue: Prologue | None = None
        with suppress(InputError):  # a network with no first convolution gives no evidence
            self._stem = Stem(probe)
            self.prologue = self._stem.prologue()
        self._channels = probe.network.channels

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

    def candidates(self, known: list[Preprocessing], keeps_channels: bool) -> tuple[list[Candidate], str | None]:
        """What a caller could feed a network of a family with these `known` forms, likeliest first.

        The text is None where the first candidate can be trusted, and otherwise says why it cannot.
        """
        prologue = self.prologue
        if prologue is not None and (prologue.scales or prologue.swaps):
            return self._behind(prologue, known, keeps_channels)
        allowed = [form for form in known if self.allows(Scaling.of(form))]
        if allowed[:1] == known[:1]:
            agreed = ("its first convolution suits that scale",) if self._objects_to_any(known[0]) else ()
            return [Candidate(form, "the family", agreed) for form in allowed], None
        objection = f"its first convolution expects {self.objection(Scaling.of(known[0]))} values than {known[0]} gives"
        is_clear = bool(allowed) and self._is_typical(Scaling.of(allowed[0]))
        return [Candidate(form, "the weights", (objection,)) for form in allowed], None if is_clear else objection

    def _is_typical(self, scaling: Scaling) -> bool:
        """Ruling out a family's usual form does not prove its rarer one, so that must suit the weights well."""
        assert self._stem is not None
        return self._stem.response(scaling).bias >= _TYPICAL_BIAS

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
        self, prologue: Prologue, known: list[Preprocessing], keeps_channels: bool
    ) -> tuple[list[Candidate], str | None]:
        """Either an exporter put those nodes before a network of the family, or they were there in training."""
        account = f"the graph starts with {prologue}"
        undone = [_undone(form, prologue, keeps_channels) for form in known]
        wrapped = [Candidate(x, "the file", (account,)) for x in undone if x and self.allows(Scaling.of(x))]
        trained = [Candidate(x, "the family", (account,)) for x in known if self.allows(Scaling.of(x))]
        likely = [each for each in wrapped if Scaling.of(each.form).is_usual or not prologue.scales]
        likely += [each for each in trained if _is_normalised(prologue, Scaling.of(each.form))]
        if likely or (wrapped and not trained):
            return likely or wrapped, None
        return [*wrapped, *trained], f"{account}, which suits none of its family's ways"


def _undone(form: Preprocessing, prologue: Prologue, keeps_channels: bool) -> Preprocessing | None:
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
