"""A network's first convolution: what the graph does to the input before it, and how strongly it responds."""

from math import prod
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from nms_onnx.importers.preprocessing.scalings import Scaling
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import input_shape, other_feeds
from nms_onnx.ir.operators import SHAPE_READERS
from nms_onnx.ir.quantisation import FloatTwins
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.media.synthetic import generate_pictures

_BY_CHANNEL = ("BatchNormalization", "Cast", "Add", "Sub", "Mul", "Div")
_PICTURE_SIDE = 256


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
        mean, std = (self._ordered(values) for values in given)
        return Scaling(mean - self.shift * std / self.gain, std / self.gain)

    def before(self, wanted: Scaling) -> Scaling:
        """How the caller must scale pixels for the convolution to get them so."""
        return Scaling(self._ordered(wanted.mean + self.shift * wanted.std), self._ordered(wanted.std * self.gain))

    def _ordered(self, values: np.ndarray) -> np.ndarray:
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
        self._exit = floats.get(first.output[0], editor.tensor(self._scaled_output(first))).apply("Identity").name
        self._subgraph = SubgraphRunner(
            traced, [self._read, self._exit], other_feeds(traced.proto, traced.runs[0].batch), editor
        )
        (self._picture,) = generate_pictures(1, (_PICTURE_SIDE, _PICTURE_SIDE), like_photos=True)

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

    def _scaled_output(self, convolution: NodeProto) -> str:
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
