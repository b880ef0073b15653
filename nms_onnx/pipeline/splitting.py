"""`split`: a plain network for an NPU's compiler, and a small model that finishes its outputs on the CPU."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace
from onnx import ModelProto

from nms_onnx.core.errors import InputError, Message, expect
from nms_onnx.core.files import PathLike, atomic_writer, make_folder
from nms_onnx.emit.appended import append_nms
from nms_onnx.emit.pushdown.plan import plan_pushdown
from nms_onnx.importers.api import import_detector
from nms_onnx.importers.config import read_configured_request
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.families import HeadSource
from nms_onnx.importers.raw.recognition import recognise
from nms_onnx.importers.request import Photos, Request
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT
from nms_onnx.ir.editor import Editor, declare_value, join_models
from nms_onnx.ir.layers import has_attention, last_convolutions
from nms_onnx.ir.loading import LoadedModel, Model, load
from nms_onnx.ir.operators import NMS
from nms_onnx.ir.saving import check_destination
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.passes.sizing import resize_network
from nms_onnx.passes.small_weights import store_as_bytes
from nms_onnx.pipeline.emission import as_result, verify_result
from nms_onnx.pipeline.preparation import refuse_unusable_options
from nms_onnx.pipeline.results import Result
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.names import NamesSource
from nms_onnx.spec.record import KEY, NETWORK_FILE, PAIR_KEY, POST_FILE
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
    config: PathLike | None = None,
    force: bool = False,
    **options: Unpack[AppendOptions],
) -> Split:
    """Write network.onnx, which has fixed shapes and ends at the last convolutions, and post.onnx in `output`."""
    expect("output", output, (str, os.PathLike), "the path of a folder")
    request = read_configured_request(config, options, head=head, anchors=anchors, names=names, images=images)
    found = load(model)
    request.refuse_all_but(
        SPLIT_OPTIONS,
        Message(
            "does not apply to `split`, whose network takes a prepared tensor and whose second half runs on the CPU. "
            "Leave it out; {--size} gives the network the shape of your frames"
        ),
    )
    if KEY in found.metadata:
        raise InputError(f"nms-onnx wrote {found.label}, so it is no plain network any more. Split its original.")
    if found.data_folder:
        raise InputError(f"`split` takes models of up to 2 GB, and {found.label} is larger. Use `nms-onnx append`.")
    paths = Path(output, NETWORK_FILE), Path(output, POST_FILE)
    for path in filter(os.path.exists, paths):
        check_destination(found, path, request.files, force)
    detector = _import_fixed(found, request)
    network, post, whole = _cut_in_two(detector)
    whole = verify_result(whole, detector, request.photos)
    make_folder(output)
    with atomic_writer(paths[0], found.files) as first, atomic_writer(paths[1], found.files) as second:
        first.write(network.SerializeToString())
        first.flush()  # a full disk must show before either file is replaced
        second.write(post.SerializeToString())
    between = {value.name: list(detector.network.shape(value.name)) for value in network.graph.output}
    return Split(Path(output), *paths, between, whole)


def _import_fixed(found: LoadedModel, request: Request) -> ImportedDetector:
    """Our rewrites suit CPUs, so the network keeps its own layers."""
    if "free" in (request.options.get("size"), request.options.get("batch")):
        raise InputError(Message("`split` writes a network of fixed shape. Give {--size} and {--batch} as numbers."))
    detector = import_detector(found, request)
    refuse_unusable_options(detector, request)
    network, settings = detector.network, replace(detector.settings, trim_padding=False)
    network = resize_network(network, network.input.size, settings.fixed_batch or network.input.batch or 1)
    return dataclasses.replace(
        detector, network=network, head=recognise(network, detector.head).head, settings=settings
    )


def _cut_in_two(detector: ImportedDetector) -> tuple[ModelProto, ModelProto, Result]:
    traced, head, settings = detector.network, detector.head, detector.settings
    last = _find_cut(traced)
    plan = plan_pushdown(traced, head, settings, untouched=topology.upstream(traced.made_by, last))
    model, record = append_nms(traced, head, settings, detector.names, plan.make_reader)
    post = Editor(model)
    for name, value in traced.runs[0].values.items():
        if name not in traced.live and name in post.made_by:  # such as a grid, computed from an inner map's shape
            post.replace(name, value)
    read = [name for name in last if name in post.made_by]
    for name in read:
        post.cut(name, traced.types.get(name) or FLOAT, traced.shape(name))
    network = Editor(traced.proto)
    network.set_outputs(declare_value(name, traced.types.get(name) or FLOAT, traced.shape(name)) for name in read)
    network.metadata = {}
    first, second = network.finish(drop_unused_inputs=True), post.finish(drop_unused_inputs=True)
    if detector.origin.small_weights:
        first = store_as_bytes(first)
    whole = as_result(detector, traced.with_proto(join_models(first, second)), record, plan)
    digest = hashlib.sha256(first.SerializeToString()).hexdigest()[:16]
    for half in (first, second):
        half.metadata_props.add(key=PAIR_KEY, value=digest)
    return first, second, whole


def _find_cut(traced: TracedModel) -> list[str]:
    last, nodes = last_convolutions(traced)
    selects = any(node.op_type in ("TopK", NMS) for node in nodes)
    if has_attention(traced, nodes) or selects or not last or any(traced.input.name in node.input for node in nodes):
        raise InputError(
            f"{traced.label} does much of its work after its last convolutions, so there is no plain network to "
            "cut off. Use `nms-onnx append --target npu`."
        )
    return last
