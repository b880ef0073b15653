"""Measuring a float network's tensors on photos, and choosing the range that each one's 256 steps cover."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from nms_onnx.core.console import track
from nms_onnx.core.errors import InputError, Message
from nms_onnx.ir import topology
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.inputs import other_feeds
from nms_onnx.ir.running import SubgraphRunner
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.pipeline.comparison import network_inputs, read_as_frame
from nms_onnx.pipeline.int8.choice import CLIPPERS, COPIERS, REARRANGERS
from nms_onnx.runtime.media.sources import Source
from nms_onnx.runtime.preprocessor import Preprocessor
from nms_onnx.spec.head import Preprocessing
from nms_onnx.spec.settings import Settings

_SILU_FLOOR = -6.0  # below it x * sigmoid(x) is within 0.015 of 0, so steps spent there are wasted


class Calibration(NamedTuple):
    ranges: dict[str, tuple[float, float]]
    channel_means: dict[str, np.ndarray]  # of each convolution's input


def calibrate(
    traced: TracedModel, nodes: Sequence[NodeProto], steps: Preprocessing, settings: Settings, photos: Sequence[Source]
) -> Calibration:
    """Ranges for what `nodes` read and write: the mean of each photo's extremes, which one outlier cannot stretch."""
    preprocessor = Preprocessor(traced.input, steps, Settings(antialias=settings.antialias))
    tensors = {name: None for node in nodes for name in (*node.input, *node.output) if name in traced.live}
    convolved = {node.input[0]: None for node in nodes if node.op_type == "Conv"}
    taps = [(name, kind) for name in tensors for kind in ("ReduceMin", "ReduceMax")]
    taps += [(name, "GlobalAveragePool") for name in convolved]
    frames = (read_as_frame(photo, settings) for photo in track(photos, "Calibrating"))
    means = _means(traced, taps, network_inputs(traced, steps, settings, frames))
    ranges = {name: (means[name, "ReduceMin"].item(), means[name, "ReduceMax"].item()) for name in tensors}
    if broken := [name for name, extremes in ranges.items() if not np.isfinite(extremes).all()]:
        raise InputError(
            f"{traced.label} gives NaN or infinity in {broken[0]!r} on these photos, which int8 cannot hold. "
            + Message("Check {--mean} and {--std}, or leave out {--int8}.")
        )
    if traced.input.name in ranges:  # black to white, so that no later photo is clipped
        black, white = (preprocessor.prepare(np.full((1, 1, 3), level, np.uint8))[0] for level in (0, 255))
        ranges[traced.input.name] = (float(black.min()), float(white.max()))
    ranges |= {node.output[0]: (0.0, 1.0) for node in nodes if node.op_type == "Sigmoid"}
    ranges |= {
        name: (max(ranges[name][0], _SILU_FLOOR), ranges[name][1]) for name in _silu_inputs(traced) & set(ranges)
    }
    _share_ranges(ranges, nodes, topology.readers(traced.proto.graph.node))
    return Calibration(ranges, {name: means[name, "GlobalAveragePool"][0].ravel() for name in convolved})


def _means(
    traced: TracedModel, taps: Sequence[tuple[str, str]], inputs: Iterable[np.ndarray]
) -> dict[tuple[str, str], np.ndarray]:
    """For each (tensor, operator), the operator's mean result. Only running sums are kept."""
    editor = Editor(traced.proto)
    labels = {(name, kind): editor.tensor(name).apply(kind).name for name, kind in taps}
    run = SubgraphRunner(traced, labels.values(), other_feeds(traced.proto, traced.input.batch or 1), editor)
    sums, count = dict.fromkeys(taps, np.zeros(())), 0
    for tensor in inputs:
        results = run({traced.input.name: tensor})
        sums = {tap: sums[tap] + results[label].astype(np.float64) for tap, label in labels.items()}
        count += 1
    return {tap: total / count for tap, total in sums.items()}


def _share_ranges(
    ranges: dict[str, tuple[float, float]], nodes: Sequence[NodeProto], readers: Mapping[str, list[NodeProto]]
) -> None:
    """One range for tensors that are copied into each other, where it costs one bit at most. Concat is then a copy."""
    groups = {name: frozenset([name]) for name in ranges}
    for node in nodes:
        if node.op_type in COPIERS:
            joined = frozenset().union(*(groups[name] for name in (*node.input, *node.output) if name in groups))
            groups |= dict.fromkeys(joined, joined)
    clipped = {node.output[0] for node in nodes if node.op_type in CLIPPERS}
    for group in set(groups.values()):
        low, high = min(ranges[name][0] for name in group), max(ranges[name][1] for name in group)
        ranges |= {name: (low, high) for name in group - clipped if 2 * np.ptp(ranges[name]) >= high - low}
    for node in reversed(nodes):
        if node.op_type == "Concat":  # what nothing else reads would only be rounded twice
            alone = [name for name in node.input if name in ranges and len(readers[name]) == 1]
            ranges |= dict.fromkeys(set(alone) - clipped, ranges[node.output[0]])


def _silu_inputs(traced: TracedModel) -> set[str]:
    """The tensors x that nothing reads but x * sigmoid(x), and those that are only rearranged into them."""
    readers = topology.readers(traced.proto.graph.node)
    found = set()
    for name, nodes in list(readers.items()):
        if [node.op_type for node in nodes] == ["Sigmoid", "Mul"] and readers[nodes[0].output[0]] == nodes[1:]:
            found.add(name)
            source = traced.made_by.get(name)
            while source is not None and source.op_type in REARRANGERS and len(readers[source.input[0]]) == 1:
                found.add(source.input[0])
                source = traced.made_by.get(source.input[0])
    return found
