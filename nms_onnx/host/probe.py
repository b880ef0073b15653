"""What running a model showed: its real shapes and constants. And the inputs to run it on."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace
from onnx import NodeProto, TensorProto

from nms_onnx.base.errors import InputError
from nms_onnx.base.sessions import CPU, reason
from nms_onnx.host.inputs import input_shape, other_feeds
from nms_onnx.host.loading import Host
from nms_onnx.ir import topology
from nms_onnx.spec.record import NetworkInput

Feeds = dict[str, np.ndarray]

_LARGE_INPUT_BYTES = 2**24


@dataclass(frozen=True)
class Run:
    batch: int
    size: tuple[int, int]
    shapes: dict[str, tuple[int, ...]]
    values: Feeds  # the outputs, and computed tensors that do not depend on the image's pixels


@dataclass(frozen=True)
class Probe:
    """One run for a fixed model; several, at different batches and sizes, for a free one."""

    host: Host
    network: NetworkInput
    runs: tuple[Run, ...]
    live: frozenset[str]  # tensors that depend on the inputs' values
    types: dict[str, int]
    stride: int | None = None  # the multiple that each side should be; known once the size has been free
    multiple: int = 1  # of a size that we freed: it is proved only for sides that are multiples of this
    spare_runs: tuple[Run, ...] = ()  # made only to compare with another network
    origin: Host | None = None  # an earlier network that computes the same outputs from the same inputs

    @property
    def reference(self) -> Host:
        """What to verify against: the file as found, or else the first network after the last change of results."""
        return self.origin or self.host

    @cached_property
    def made_by(self) -> dict[str, NodeProto]:
        return topology.producers(self.host.proto.graph.node)

    @cached_property
    def weights(self) -> dict[str, TensorProto]:
        return {tensor.name: tensor for tensor in self.host.proto.graph.initializer}

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.host.proto.graph.output]

    @property
    def other_inputs(self) -> list[str]:
        return [value.name for value in self.host.proto.graph.input if value.name != self.network.name]

    def follows_batch(self, name: str) -> bool:
        return all(each.shapes[name][:1] == (each.batch,) for each in self.runs)

    def with_usual_size(self, size: tuple[int, int]) -> "Probe":
        """For a network of free size: the size at which photos are given to it."""
        return dataclasses.replace(self, network=replace(self.network, size=size))

    def shape(self, name: str) -> tuple[int, ...]:
        """The tensor's shape in the first run."""
        return self.runs[0].shapes.get(name, ())

    def constant(self, name: str) -> np.ndarray | None:
        """The tensor's value, if no input can change it and it is at hand."""
        if name in self.weights:
            return self.host.array(self.weights[name])
        if name in self.live or name not in self.runs[0].values:
            return None
        first, *others = (run.values[name] for run in self.runs)
        return first if all(np.array_equal(first, other) for other in others) else None


def probe_feeds(host: Host, network: NetworkInput, batch: int, size: tuple[int, int]) -> Feeds:
    """Noise. Every batch starts with the same image. One of three or more repeats it, and then has a darker one."""
    noise = np.random.default_rng(0).random(input_shape(network, batch, size), np.float32)
    if batch > 2:
        noise[1] = noise[0]
        noise[2] /= 4
    image = (noise * 255 if network.dtype == "uint8" else noise).astype(network.dtype, copy=False)
    return {network.name: image, **other_feeds(host.proto, batch)}


def runner(host: Host, providers: list[str]) -> Callable[[Feeds], Feeds]:
    """Runs the model at full speed, and holds no working memory between runs."""
    session = host.session(providers=providers)

    def run_once(feeds: Feeds) -> Feeds:
        if providers != [CPU] or sum(values.nbytes for values in feeds.values()) < _LARGE_INPUT_BYTES:
            return run(host, session, feeds)
        # Fresh pages for each large tensor take longer than the arithmetic. An arena reuses them, and goes with its
        # session once no output lies in it.
        results = run(host, host.session(keep_memory=True), feeds)
        return {name: values.copy() for name, values in results.items()}

    return run_once


def run(host: Host, session: ort.InferenceSession, feeds: Feeds) -> Feeds:
    try:
        return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))
    except Exception as error:  # ONNX Runtime's errors share no base class
        shapes = ", ".join(str(list(value.shape)) for value in feeds.values())
        raise InputError(
            f"{host.label} does not run on an input of shape {shapes}: {reason(error)}\n"
            "If its size is declared free, give the size that it was exported at with --size. Or export it again."
        ) from error
