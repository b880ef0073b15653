"""The entry point: from a file that returns final detections to an ordinary detector and its options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from nms_onnx.base import limits
from nms_onnx.base.errors import InputError, VerificationError
from nms_onnx.finished.assembling import OUTPUT_PREFIX
from nms_onnx.finished.checking import Agreement, agreement
from nms_onnx.finished.families import likely_preprocessing
from nms_onnx.finished.flow import Flow
from nms_onnx.finished.options import describe_habits, settings_for
from nms_onnx.finished.origins import OnlyShortens
from nms_onnx.finished.plugins import find_plugin, replace_indices, replace_plugin, without_plugin
from nms_onnx.finished.queries import read_queries
from nms_onnx.finished.readying import with_fixed_thresholds, with_unrounded_scores
from nms_onnx.finished.replacing import replace_selection
from nms_onnx.finished.results import Cut
from nms_onnx.finished.scores import images_scored
from nms_onnx.finished.trial import Trial, Unreadable
from nms_onnx.finished.wrapping import wrap_rows
from nms_onnx.heads.files import Form, HeadSource, is_preset, read_forms
from nms_onnx.heads.matching import Finding
from nms_onnx.host.inputs import describe_input, enforce_limits
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import run
from nms_onnx.ir.topology import metadata_of
from nms_onnx.media.photos import read_photo
from nms_onnx.passes.normalise import tidied
from nms_onnx.reference.decode import decode
from nms_onnx.reference.preprocess import preprocess
from nms_onnx.spec import record
from nms_onnx.spec.head import COMMON_PREPROCESSING, Preprocessing
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.spec.names import stored_names
from nms_onnx.spec.settings import Settings

_MOST_PHOTOS = 4


@dataclass(frozen=True)
class Reopened:
    host: Host  # the network without its selection or, where that must stay, with its rows in one table
    finding: Finding
    notes: list[str]
    _cut: Cut
    _trial: Trial

    @property
    def kept(self) -> KeptSelection | None:
        return self._cut.kept

    def settings_for(self, options: Mapping[str, Any]) -> Settings:
        """The user's `options` over the file's own. Raises InputError for one that this file cannot honour."""
        return settings_for(self._cut, options, self.host.label)

    def check(self, photos: Sequence[Any] = (), steps: Preprocessing | None = None) -> list[str]:
        """Compare with the original's own detections, and say how that went if there is anything to compare."""
        cut = self._cut
        if cut.agreed is None:
            return []
        result = (
            f"with the original's own options, {cut.agreed.same} of its {cut.agreed.total} detections from test scores"
        )
        if photos:
            agreed = self._on_photos(photos[:_MOST_PHOTOS], steps or COMMON_PREPROCESSING)
            if not agreed.holds:
                raise VerificationError(
                    f"verification failed: with the options of {self.host.label} itself, only {agreed.same} of "
                    f"{agreed.total} detections on the photos equal its own. Export it without its TopK or NMS."
                )
            result += f" and {agreed.same} of {agreed.total} from photos"
        return [f"{result} are the same"]

    def _on_photos(self, photos: Sequence[Any], steps: Preprocessing) -> Agreement:
        cut, trial, network, total = self._cut, self._trial, self._trial.network, Agreement()
        assert cut.read is not None
        sessions = [(host, host.session(optimise=False)) for host in (trial.host, self.host)]
        for photo in photos:
            values = trial.values | {network.name: trial.as_batch(preprocess(read_photo(photo), steps, network)[0])}
            theirs, raw = (
                run(host, session, {each.name: values[each.name] for each in session.get_inputs()})
                for host, session in sessions
            )
            ours = decode(cut.head, raw, network.size)
            total = total.plus(agreement(cut.read(theirs).distinct(), ours.boxes, ours.scores, cut.habits))
        return total


def reopen(
    found: Host, settings: Settings, head: HeadSource | None = None, class_count: int | None = None
) -> Reopened | None:
    """None for an ordinary detector, and for a file whose own outputs the user has described in `head`."""
    if record.KEY in metadata_of(found.proto):
        return None
    plugin, flow = find_plugin(found.proto), Flow(found.proto)
    if not (plugin or flow.choosers or flow.has_queries or flow.has_two_stages or found.proto.functions):
        return None
    described = _describes_original(head)
    if described and flow.choosers and not flow.suppressors:
        return None
    notes: list[str] = []
    try:
        host = without_plugin(found, plugin) if plugin else found
        host = with_unrounded_scores(with_fixed_thresholds(tidied(host, notes), notes), notes)
        network = describe_input(host.proto)
        if network.free_size and settings.fixed_size:
            network = replace(network, size=settings.fixed_size)
        enforce_limits(network)
        trial = Trial(host, network)
        if network.batch is None and images_scored(trial) > 1:
            trial = Trial(trial.host, network, min(images_scored(trial), limits.MAX_BATCH))
        class_count = class_count or len(stored_names(metadata_of(found.proto)) or ())
        cut = replace_plugin(trial, plugin) if plugin else _cut(trial, described, class_count)
    except Unreadable as error:
        raise InputError(
            f"cannot take over the final step of {found.label}: {error}. Export it without NMS."
        ) from error
    if cut is None:
        return None
    cut.editor.metadata.pop("end2end", None)  # it is about the outputs that are gone
    first, *others = likely_preprocessing(trial.flow, cut.head)
    name = "rows" if cut.kept else "detr" if trial.flow.has_queries else "dense"
    form = Form(replace(cut.head, name=name, preprocessing=first), other_preprocessing=tuple(others))
    finding = Finding(form.head, (describe_habits(cut),), True, form)
    return Reopened(found.with_proto(cut.editor.finish()), finding, [*notes, *cut.notes], cut, trial)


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
