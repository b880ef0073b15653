"""The importer of files that return final detections: after NMS, after a TopK, or for each query of a DETR."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace
from onnx import NodeProto

from nms_onnx.core.errors import Message
from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.importers.end2end.assembling import OUTPUT_PREFIX, Cut, describe_left_out
from nms_onnx.importers.end2end.dataflow import Dataflow
from nms_onnx.importers.end2end.plugins import read_indices, read_plugin
from nms_onnx.importers.end2end.preparation import prepare_for_experiments
from nms_onnx.importers.end2end.queries import read_queries
from nms_onnx.importers.end2end.replacing import OnlyShortens, replace_selection
from nms_onnx.importers.end2end.scores import run_tail
from nms_onnx.importers.end2end.tail import Tail, Unreadable, refusal
from nms_onnx.importers.end2end.wrapping import keep_selection
from nms_onnx.importers.families import Form, HeadSource, Traits, is_preset, read_forms
from nms_onnx.importers.raw.importer import import_raw
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.importers.request import Request
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Runner
from nms_onnx.passes.equality import check_same_outputs
from nms_onnx.passes.runner import PassResult, run_pass
from nms_onnx.reference.decode import decode
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import OFF, Settings, as_defaults, parse_settings
from nms_onnx.verification.original import Original, compare_rows

_LEAST_USEFUL_CONF = 0.1  # exporters copy 0.05, 0.025, 0.01 or 0.001 from the configuration that measures AP


def import_end_to_end(
    canonical: LoadedModel, original: Original, request: Request, plugin: NodeProto | None
) -> ImportedDetector | None:
    """None for a raw detector, and for a TopK whose own outputs the user has described in a head file.

    `plugin` is the TensorRT plugin that was cut off, if there was one.
    """
    flow, is_described = Dataflow(canonical), _describes_original(request.head)
    if not (plugin or flow.selection_nodes or flow.has_queries or flow.has_two_stages):
        return None
    if is_described and flow.selection_nodes and not (flow.suppressors or plugin):
        return None
    prepared = prepare_for_experiments(canonical)
    tail = run_tail(prepared, request.over().fixed_size)
    class_count = request.names.likely_count if request.names else len(stored_names(canonical.metadata) or ())
    try:
        cut = read_plugin(tail, plugin) if plugin else _cut(tail, canonical, is_described, class_count)
    except Unreadable as error:
        raise refusal(canonical.label, error) from error
    if cut is None:
        return None
    cut.editor.metadata.pop("end2end", None)  # it is about the outputs that are gone
    given = _list_changes(request.settings) | dict(request.options)
    dropped = [name for name in canonical.outputs if name not in prepared.outputs and cut.head.masks.cover != "box"]
    notes = [_describe_rules(cut), *_suggest_conf(cut, given), *describe_left_out(dropped), *cut.notes]
    result = PassResult(cut.editor.finish(), notes, removed_inputs=cut.removed_inputs)
    network = run_pass(
        prepared, lambda _: result, partial(_check_rows, tail, cut) if cut.rows is not None else check_same_outputs
    )

    settings = _settings_for(cut, given, canonical.label)
    original = dataclasses.replace(
        original,
        read=cut.read or original.read,
        unreadable=prepared.inexact or cut.unreadable,
        conf=cut.rules.conf,
        score_step=cut.score_step,
        caps_each_class=cut.rules.per_class is not None or len(tail.flow.suppressors) > tail.batch,
        gives_max_det=bool(cut.read and not request.settings and given.keys().isdisjoint({"max_det", "tile"})),
    )
    uses_head_file = request.anchors is not None or not (request.head is None or is_preset(request.head))
    finding = None if uses_head_file else _make_finding(tail, cut, request.head)
    imported = import_raw(network, original, request.over() if request.settings else settings, request, finding)
    return dataclasses.replace(imported, kept=cut.kept)


def _describes_original(head: HeadSource | None) -> bool:
    """Whether `head` is the user's own description of the file's outputs, and not of those that we give it."""
    if head is None or is_preset(head):
        return False
    names = [name for form in read_forms(head) for output in form.head.outputs for name in output.names]
    return not any(name.startswith(OUTPUT_PREFIX) for name in names)


def _cut(tail: Tail, whole: LoadedModel, is_described: bool, class_count: int) -> Cut | None:
    if tail.flow.has_two_stages:
        return keep_selection(tail, whole, "its second stage works on the boxes that its first NMS keeps", class_count)
    if not tail.flow.selection_nodes:
        return read_queries(tail, is_described) if tail.flow.has_queries else None
    try:
        return replace_selection(tail)
    except OnlyShortens:
        return read_indices(tail) if tail.flow.suppressors else None
    except Unreadable as error:
        why = error.args[0]
    try:
        return keep_selection(tail, whole, why, class_count)
    except Unreadable:
        if tail.flow.suppressors:
            raise
        return None  # a head file can still describe it


def _check_rows(tail: Tail, cut: Cut, before: LoadedModel, after: LoadedModel) -> None:
    """The new outputs must hold the rows that the file's own last step gave for the same picture."""
    assert cut.rows is not None
    compare_rows(cut.rows, decode(cut.head, Runner(after)(tail.values), tail.input.size), cut.score_step)


def _make_finding(tail: Tail, cut: Cut, preset: HeadSource | None) -> Finding:
    """The file shows what its outputs mean, so a preset that the user names only says how it takes photos."""
    name = "final rows" if cut.kept else "detr" if tail.flow.has_queries else "boxes and scores"
    form = Form(replace(cut.head, name=name), Traits(shared_ending=True), needs_nms=cut.needs_nms)
    if preset is not None and not (named := read_forms(preset)[0]).traits.shared_ending:
        is_plain = cut.needs_nms and not (cut.head.task.has_keypoints or cut.head.task.rotated)
        usual, *others = (
            steps if is_plain else replace(steps, may_trim=None)
            for steps in filter(None, [named.head.preprocessing, *named.other_preprocessing])
        )
        form = Form(replace(form.head, preprocessing=usual), other_preprocessing=tuple(others))
    return Finding(form.head, ("its last step shows which values are boxes, scores and classes",), True, form)


def _list_changes(settings: Settings | None) -> dict[str, Any]:
    usual = as_defaults(Settings())
    return {key: value for key, value in as_defaults(settings or Settings()).items() if value != usual[key]}


def _settings_for(cut: Cut, given: Mapping[str, Any], label: str) -> Settings:
    """The options `given`, over the file's own. Raises InputError for one that this file cannot honour."""
    defaults = cut.rules.options
    if given.get("tile", OFF) != OFF:  # the file's cap is for one tile, and an object may lie in two
        defaults.pop("max_det", None)
    elif not cut.needs_nms:
        defaults["method"] = "none"
    settings = parse_settings(given, defaults)
    if cut.kept:
        cut.kept.refuse_beyond(settings, given, label)
    return settings


def _describe_rules(cut: Cut) -> str:
    """What the file did, and what becomes of that."""
    own = cut.rules
    limited = {"confidence": own.conf, "IoU": own.iou, "at most": own.max_det}
    parts = [f"{words} {value:g}" for words, value in limited.items() if value is not None]
    parts += ["across classes"] * own.agnostic
    listed = f" ({', '.join(parts)})" if parts else ""
    if cut.kept:
        return f"left its own selection{listed} inside, since " + cut.kept.because
    if own.iou is not None:
        is_capped = own.per_class and own.per_class < (own.max_det or Settings().max_det)
        lifted = f", without its cap of {own.per_class} for each class" if is_capped else ""
        return f"replaced its own NMS{listed}{lifted}"
    if cut.needs_nms:
        return f"replaced its TopK{listed}, which only shortens a list that still needs NMS"
    return Message("took it as a model that needs no NMS; {--iou} adds one, against duplicates")


def _suggest_conf(cut: Cut, given: Mapping[str, Any]) -> list[str]:
    if "conf" in given or cut.rules.conf is None or cut.rules.conf >= _LEAST_USEFUL_CONF:
        return []
    advice = "kept its confidence of {:g}, a setting for evaluation that passes many wrong boxes; try {--conf=}"
    return [Message(advice, cut.rules.conf, Settings().conf)]
