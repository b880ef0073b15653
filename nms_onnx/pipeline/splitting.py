"""`split`: a plain network for an NPU's compiler, and a small model that finishes its outputs on the CPU."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace
from onnx import ModelProto

from nms_onnx.base.errors import InputError, expect
from nms_onnx.base.files import PathLike, atomic_writer, make_folder
from nms_onnx.graph.appended import append_nms
from nms_onnx.heads.files import HeadSource
from nms_onnx.heads.trace import tail
from nms_onnx.host.loading import Host, Model, load
from nms_onnx.host.probe import Probe
from nms_onnx.host.saving import check_destination
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declared
from nms_onnx.ir.joining import joined
from nms_onnx.passes.sizing import resized
from nms_onnx.passes.small_weights import with_small_weights
from nms_onnx.pipeline.analysis import Analysis, analyse
from nms_onnx.pipeline.finishing import as_result, verified
from nms_onnx.pipeline.opening import open_detector
from nms_onnx.pipeline.request import Photos, Request, read_request
from nms_onnx.pipeline.results import Result
from nms_onnx.pushdown.plan import plan_pushdown
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.names import NamesSource
from nms_onnx.spec.options import flag
from nms_onnx.spec.pairs import NETWORK_FILE, PAIR_KEY, POST_FILE
from nms_onnx.spec.record import KEY
from nms_onnx.spec.settings import SPLIT_OPTIONS


@dataclass(frozen=True)
class Split:
    """The two files that `split` wrote. Pass `folder` wherever a model is taken."""

    folder: Path
    network: Path
    post: Path
    between: dict[str, list[int]]  # the network's outputs, with their shapes
    whole: Result  # the two as one model, which is what was verified


def split(
    model: Model,
    output: PathLike,
    *,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    images: Photos | None = None,
    force: bool = False,
    **options: Unpack[AppendOptions],
) -> Split:
    """Write network.onnx, which has fixed shapes and ends at the last convolutions, and post.onnx in `output`."""
    expect("output", output, (str, os.PathLike), "the path of a folder")
    request, found = read_request(options, None, head, anchors, names, images), load(model)
    if unusable := sorted(request.options.keys() - set(SPLIT_OPTIONS)):
        raise InputError(
            f"{flag(unusable[0])} does not apply to `split`, whose network takes a prepared tensor and whose "
            "second half runs on the CPU. Leave it out; --size gives the network the shape of your frames."
        )
    if KEY in topology.metadata_of(found.proto):
        raise InputError(f"nms-onnx wrote {found.label}, so it is no plain network any more. Split its original.")
    if found.data_folder:
        raise InputError(f"`split` takes models of up to 2 GB, and {found.label} is larger. Use `nms-onnx append`.")
    paths = Path(output, NETWORK_FILE), Path(output, POST_FILE)
    for path in filter(os.path.exists, paths):
        check_destination(found, path, request.files, force)
    analysis = _fixed(found, request)
    network, post, whole = _halves(analysis)
    whole = verified(whole, analysis, analysis.probe, request)
    make_folder(output)
    with atomic_writer(paths[0], found.files) as first, atomic_writer(paths[1], found.files) as second:
        first.write(network.SerializeToString())
        first.flush()  # a full disk must show before either file is replaced
        second.write(post.SerializeToString())
    between = {value.name: list(analysis.probe.shape(value.name)) for value in network.graph.output}
    return Split(Path(output), *paths, between, whole)


def _fixed(found: Host, request: Request) -> Analysis:
    """Our rewrites suit CPUs, so the network keeps its own layers."""
    opened = open_detector(found, request)
    plain = replace(opened.settings, pushdown=False, trim_padding=False)
    if "free" in (plain.size, plain.batch):
        raise InputError("`split` writes a network of fixed shape. Give --size and --batch as numbers.")
    analysis = analyse(dataclasses.replace(opened, settings=plain), request)
    network = analysis.probe.network
    probe = resized(analysis.probe, analysis.notes, network.size, network.batch or 1)
    settings = replace(analysis.settings, pushdown=opened.settings.pushdown)
    return dataclasses.replace(analysis, probe=probe, settings=settings)


def _halves(analysis: Analysis) -> tuple[ModelProto, ModelProto, Result]:
    probe, head, settings = analysis.probe, analysis.head, analysis.settings
    last = _last_convolutions(probe)
    plan = plan_pushdown(probe, head, settings, untouched=topology.upstream(probe.made_by, last))
    model, record = append_nms(probe, head, settings, analysis.names, plan.make_reader)
    post = Editor(model)
    for name, value in probe.runs[0].values.items():
        if name not in probe.live and name in post.made_by:  # such as a grid, computed from an inner map's shape
            post.replace(name, value)
    read = [name for name in last if name in post.made_by]
    for name in read:
        post.cut(name, probe.types.get(name) or FLOAT, probe.shape(name))
    network = Editor(probe.host.proto)
    network.set_outputs(declared(name, probe.types.get(name) or FLOAT, probe.shape(name)) for name in read)
    network.metadata = {}
    first, second = network.finish(drop_unused_inputs=True), post.finish(drop_unused_inputs=True)
    if analysis.origin.small_weights:
        first = with_small_weights(first)
    whole = as_result(analysis, probe.host.with_proto(joined(first, second)), record, plan)
    digest = hashlib.sha256(first.SerializeToString()).hexdigest()[:16]
    for half in (first, second):
        half.metadata_props.add(key=PAIR_KEY, value=digest)
    return first, second, whole


def _last_convolutions(probe: Probe) -> list[str]:
    last, nodes = tail(probe)
    has_attention = any(node.op_type in ("MatMul", "Einsum") and probe.live.issuperset(node.input) for node in nodes)
    selects = any(node.op_type in ("TopK", "NonMaxSuppression") for node in nodes)
    if has_attention or selects or not last or any(probe.network.name in node.input for node in nodes):
        raise InputError(
            f"{probe.host.label} does much of its work after its last convolutions, so there is no plain network to "
            "cut off. Use `nms-onnx append --target npu`."
        )
    return last
