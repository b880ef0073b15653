"""The entry point: from a file that returns final detections to an ordinary detector and its options."""

from msgspec.structs import replace

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError
from nms_onnx.finished.assembling import OUTPUT_PREFIX
from nms_onnx.finished.cut import Cut
from nms_onnx.finished.families import Family, family_of
from nms_onnx.finished.nms_nodes import find_plugin, replace_indices, replace_plugin, without_plugin
from nms_onnx.finished.options import describe_rules
from nms_onnx.finished.origins import OnlyShortens
from nms_onnx.finished.probing.flow import Flow
from nms_onnx.finished.probing.scores import images_scored
from nms_onnx.finished.probing.trial import Trial, Unreadable
from nms_onnx.finished.queries import read_queries
from nms_onnx.finished.readying import readied
from nms_onnx.finished.reopened import Reopened
from nms_onnx.finished.replacing import replace_selection
from nms_onnx.finished.trimming import trimmed_with_care
from nms_onnx.finished.wrapping import wrap_rows
from nms_onnx.heads.files import HeadSource, is_preset, read_forms
from nms_onnx.heads.forms import Form
from nms_onnx.heads.matching import Finding
from nms_onnx.host.inputs import describe_input, enforce_limits
from nms_onnx.host.loading import Host
from nms_onnx.ir.topology import metadata_of
from nms_onnx.passes.normalise import tidied
from nms_onnx.spec import record
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import Settings


def reopen(
    found: Host, settings: Settings, head: HeadSource | None = None, class_count: int | None = None
) -> Reopened | None:
    """None for an ordinary detector, and for a TopK whose own outputs the user has described in `head`."""
    metadata, plugin, flow = metadata_of(found.proto), find_plugin(found.proto), Flow(found.proto)
    may_be_finished = plugin or flow.choosers or flow.has_queries or flow.has_two_stages or found.proto.functions
    if record.KEY in metadata or not may_be_finished:
        return None
    described = _describes_original(head)
    if described and flow.choosers and not (flow.suppressors or plugin):
        return None
    notes: list[str] = []
    try:
        trial = _trial(without_plugin(found, plugin) if plugin else found, settings, notes)
        class_count = class_count or len(stored_names(metadata) or ())
        cut = replace_plugin(trial, plugin) if plugin else _cut(trial, described, class_count)
    except Unreadable as error:
        raise InputError(
            f"cannot take over the last step of {found.label}: {error}. Export it without NMS or other post-processing."
        ) from error
    if cut is None:
        return None
    cut.editor.metadata.pop("end2end", None)  # it is about the outputs that are gone
    notes = [describe_rules(cut), *notes, *cut.notes]
    return Reopened(trial.host.with_proto(cut.editor.finish()), _finding(trial, cut, head), notes, cut, trial)


def _trial(found: Host, settings: Settings, notes: list[str]) -> Trial:
    host = readied(tidied(found, notes), notes)
    network = describe_input(host.proto)
    if network.free_size and settings.fixed_size:
        network = replace(network, size=settings.fixed_size)
    enforce_limits(network)
    trial = Trial(host, network)
    if network.batch is None and images_scored(trial) > 1:
        return Trial(host, network, min(images_scored(trial), limits.MAX_BATCH))
    return trial


def _finding(trial: Trial, cut: Cut, head: HeadSource | None) -> Finding:
    """The file shows what its outputs mean, so a preset that the user names only says how it takes photos."""
    preset = read_forms(head)[0] if head is not None and is_preset(head) else None
    if preset and preset.head.preprocessing:
        family = Family((preset.head.preprocessing, *preset.other_preprocessing))
    else:
        family = family_of(trial, cut.head)
    name = "final rows" if cut.kept else "detr" if trial.flow.has_queries else "boxes and scores"
    first, *others = (steps if cut.needs_nms else trimmed_with_care(steps, trial.host.proto) for steps in family.forms)
    named = replace(cut.head, name=name, preprocessing=first)
    form = Form(named, other_preprocessing=tuple(others), family_known=family.is_known)
    return Finding(form.head, ("its last step shows which values are boxes, scores and classes",), True, form)


def _cut(trial: Trial, described: bool, class_count: int | None) -> Cut | None:
    if trial.flow.has_two_stages:
        return wrap_rows(trial, "its second stage works on the boxes that its first NMS keeps", class_count)
    if not trial.flow.choosers:
        return read_queries(trial, described) if trial.flow.has_queries else None
    try:
        return replace_selection(trial)
    except OnlyShortens:
        return replace_indices(trial) if trial.flow.suppressors else None
    except Unreadable as error:
        why = str(error)
    try:
        return wrap_rows(trial, why, class_count)
    except Unreadable:
        if trial.flow.suppressors:
            raise
        return None  # a head file can still describe it


def _describes_original(head: HeadSource | None) -> bool:
    if head is None or is_preset(head):
        return False
    names = [name for form in read_forms(head) for output in form.head.outputs for name in output.names]
    return not any(name.startswith(OUTPUT_PREFIX) for name in names)
