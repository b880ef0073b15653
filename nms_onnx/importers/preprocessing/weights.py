"""Which ways of scaling pixels a file allows, judged by its first nodes and by how its first convolution responds."""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from onnx import NodeProto

from nms_onnx.importers.preprocessing.scalings import Scaling, apply_scaling, other_order, usual_scalings
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import input_shape, other_feeds
from nms_onnx.ir.layers import first_convolution
from nms_onnx.ir.operators import SHAPE_READERS
from nms_onnx.ir.quantisation import FloatTwins
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.media.synthetic import generate_pictures
from nms_onnx.spec.head import Preprocessing

_BY_CHANNEL = ("BatchNormalization", "Cast", "Add", "Sub", "Mul", "Div")
_PICTURE_SIDE = 256
# Training sizes a convolution's biases to its signal. In the trained detectors of docs/heads.md, the bias was 0.16
# to 3.3 spreads with the right scaling, below 0.03 with pixels that should have been scaled, and above 20 with pixels
# that should not.
_LEAST_BIAS, _MOST_BIAS = 0.05, 12.0
_SWAMPING_BIAS = 35.0  # decides alone, since a network with large weights keeps a usual spread
_NO_BIAS = 1e-4  # an untrained or bias-free convolution, which shows nothing
# Their spread was 0.17 to 17 with the right scaling, and above 15 or below 0.03 with those wrong ones.
_LEAST_SPREAD, _MOST_SPREAD = 0.05, 10.0
_NO_FAMILY = "it does not show which family it belongs to"


class Prologue(NamedTuple):
    """What the convolution reads is input x gain + shift, by channel, after reversing the channels if `swaps`."""

    gain: np.ndarray
    shift: np.ndarray
    swaps: bool

    @property
    def scales(self) -> bool:
        return not (np.allclose(self.gain, 1, atol=2e-3) and np.allclose(self.shift, 0, atol=2e-3))

    def __str__(self) -> str:
        gain, shift = (",".join(dict.fromkeys(f"{value:.3g}" for value in each)) for each in (self.gain, self.shift))
        steps = [f"a scaling, input x {gain} + {shift}"] if self.scales else []
        return " and ".join([*steps, "a swap of red and blue"] if self.swaps else steps)

    def after(self, given: Scaling) -> Scaling:
        """What the convolution gets of pixels that the caller scales so."""
        mean, std = (self._order(values) for values in given)
        return Scaling(mean - self.shift * std / self.gain, std / self.gain)

    def before(self, wanted: Scaling) -> Scaling:
        """How the caller must scale pixels for the convolution to get them so."""
        return Scaling(self._order(wanted.mean + self.shift * wanted.std), self._order(wanted.std * self.gain))

    def _order(self, values: np.ndarray) -> np.ndarray:
        return values[::-1] if self.swaps else values


class Response(NamedTuple):
    """Of the convolution's typical channel, to a picture with a photo's statistics."""

    spread: float  # the standard deviation
    bias: float  # how many spreads its value for an input of zeros lies from 0


class Stem:
    """Runs the part of a network from its input to its first convolution."""

    def __init__(self, traced: TracedModel, first: NodeProto) -> None:
        self._traced, editor = traced, Editor(traced.proto)
        early = topology.upstream(traced.made_by, first.output)
        # A quantiser would clip inputs of another range than its own.
        floats = FloatTwins(editor, traced, [x for name, x in traced.made_by.items() if name in early]).floats
        self.has_response = first.op_type != "QLinearConv" or first.output[0] in floats
        self._read = floats.get(first.input[0], editor.tensor(first.input[0])).apply("Identity").name
        self._exit = floats.get(first.output[0], editor.tensor(self._find_scaled_output(first))).apply("Identity").name
        self._subgraph = SubgraphRunner(
            traced, [self._read, self._exit], other_feeds(traced.proto, traced.runs[0].batch), editor
        )
        self._picture = _generate_picture()

    def prologue(self) -> Prologue | None:
        """None where the graph does more than scale, shift and reverse the channels."""
        # Integers and float16 round small steps away, while a graph that takes 0..1 may clip large ones.
        return self._prologue(top=240) or self._prologue(top=1)

    def _prologue(self, top: float) -> Prologue | None:
        count = self._traced.input.channels
        colour = top * (np.arange(count) + 1) / (count + 1)
        nothing, *units, mixed = map(self._reads, [np.zeros(count), *(top * np.eye(count)), colour])
        matrix = (np.array(units) - nothing) / top  # [input channel, read channel]
        tolerance = 0.005 * top * np.abs(matrix).max()
        if len(nothing) % count or not np.allclose(colour @ matrix + nothing, mixed, rtol=0, atol=tolerance):
            return None
        for swaps in (False, True):
            block = matrix[::-1, :count] if swaps else matrix[:, :count]  # space-to-depth repeats the channels
            gain = np.diag(block)
            if (gain > 0).all() and np.allclose(block, np.diag(gain)):
                return Prologue(gain, nothing[:count], swaps)
        return None

    def response(self, scaling: Scaling) -> Response:
        width, height = self._traced.runs[0].size
        picture = self._picture[np.arange(height) % _PICTURE_SIDE][:, np.arange(width) % _PICTURE_SIDE]
        pixels = picture[..., : self._traced.input.channels]
        values = self._channels(self._run((pixels - scaling.mean) / scaling.std)[self._exit])
        at_zero = self._channels(self._run(np.zeros(1))[self._exit])[:, 0]
        spreads = values.std(axis=1)
        alive = spreads > 1e-3 * np.percentile(spreads, 90)  # training leaves some channels dead
        if not alive.any():
            return Response(0.0, 0.0)
        biases = np.abs(at_zero[alive]) / spreads[alive]
        return Response(float(np.median(spreads[alive])), float(np.median(biases)))

    def _reads(self, colour: np.ndarray) -> np.ndarray:
        """What the convolution reads at the centre of an input of one colour, by channel."""
        values = self._run(colour)[self._read][0]
        return values.reshape(len(values), -1)[:, prod(values.shape[1:]) // 2 + values.shape[-1] // 3].astype(float)

    def _run(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """`pixels` broadcast to [H,W,C]."""
        network, first = self._traced.input, self._traced.runs[0]
        image = np.broadcast_to(pixels, (*first.size[::-1], network.channels)).astype(network.dtype)
        image = image.transpose(2, 0, 1) if network.axes.endswith("chw") else image
        batch = np.ascontiguousarray(np.broadcast_to(image, input_shape(network, first.batch, first.size)))
        return self._subgraph({network.name: batch})

    @staticmethod
    def _channels(maps: np.ndarray) -> np.ndarray:
        """[C,n]: a sample of the first image's cells, away from the padded border."""
        inner = maps[0, :, 1:-1, 1:-1] if maps.ndim == 4 and min(maps.shape[2:]) > 2 else maps[0]
        values = inner.reshape(len(inner), -1)
        return np.nan_to_num(values[:, :: values.shape[1] // 8191 + 1].astype(float))

    def _find_scaled_output(self, convolution: NodeProto) -> str:
        """The convolution's output after the batch normalisation, scale or bias that belongs to it."""
        name, read_by = convolution.output[0], topology.readers(self._traced.proto.graph.node)
        while True:
            readers = [node for node in read_by[name] if node.op_type not in SHAPE_READERS]
            if len(readers) != 1 or readers[0].op_type not in _BY_CHANNEL:
                return name
            if any(
                prod(self._traced.shape(each)[-2:]) > 1 for each in readers[0].input[1:] if self._is_map(each, name)
            ):
                return name
            name = readers[0].output[0]

    def _is_map(self, operand: str, own: str) -> bool:
        return operand != own and len(self._traced.shape(operand)) > 1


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
            if not self.allows(Scaling.of(forms[0])):  # a simplifier may have merged a scaling into the weights
                forms = [*forms, replace(forms[0], mean=(0,), std=(1,))]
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
            apply_scaling(like, scaling)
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
    return apply_scaling(replace(form, channels=channels), usual[0] if usual else scaling)


def _is_normalised(prologue: Prologue, given: Scaling) -> bool:
    """Whether the convolution then gets what a network might be trained on: a usual scaling, or one about a grey."""
    got = prologue.after(given)
    if got.is_usual:
        return True
    about_grey = prologue.shift.any() and ((got.mean > 50) & (got.mean < 200)).all()
    return bool(about_grey and (np.allclose(got.std, 1, rtol=0.02) or ((got.std > 50) & (got.std < 260)).all()))


@cache
def _generate_picture() -> np.ndarray:
    return generate_pictures(1, (_PICTURE_SIDE, _PICTURE_SIDE), like_photos=True)[0]
