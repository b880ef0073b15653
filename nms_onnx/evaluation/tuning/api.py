"""`tune`: choosing a model's settings by labelled photos."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.class_map import map_classes
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.datasets.labels import Images, open_data_set
from nms_onnx.evaluation.models import Device, EvalModel, append_in_memory, drop_unset
from nms_onnx.evaluation.overlaps import import_mask_api
from nms_onnx.evaluation.tuning.candidates import collect_candidates
from nms_onnx.evaluation.tuning.config_search import choose_config
from nms_onnx.evaluation.tuning.nms_options import can_take, get_nms_options, list_nms_options
from nms_onnx.evaluation.tuning.report import ScoredConfig, ScoredOptions, Tuning, check_chart_path, save_chart
from nms_onnx.evaluation.tuning.threshold_search import FOLDS, Goal, ThresholdSearch
from nms_onnx.importers.families import HeadSource
from nms_onnx.importers.request import read_request
from nms_onnx.ir.loading import Model, load, stored_record
from nms_onnx.ir.saving import check_destination
from nms_onnx.pipeline.api import append
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.names import NamesSource

_LEVELS = [percent / 100 for percent in range(1, 100)]


def tune(
    model: Model,
    images: Images | None = None,
    labels: PathLike | None = None,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    precision: float | None = None,
    recall: float | None = None,
    output: PathLike | None = None,
    draw: PathLike | None = None,
    force: bool = False,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    providers: Sequence[str] | str | None = None,
    threads: int | None = None,
    **options: Unpack[AppendOptions],
) -> Tuning:
    """Choose the thresholds and NMS method that suit labelled photos best, from one run of `model` over them.

    It chooses for the best F1 or, given a wanted `precision` or `recall` from 0 to 1, for the most of the other.
    The photos are given as for `evaluate`. `options` are those of `append`, and any that is given stays. The tuned
    model is saved to `output`, and a picture of the curves to `draw`.
    """
    goal, request = _parse_goal(precision, recall), read_request(options, None, head, anchors, names)
    if request.options.keys() & {"conf", "class_conf"}:
        raise InputError(Message("`tune` chooses {--conf} and {--class-conf} itself. Leave them out."))
    import_mask_api()
    data_set, found = open_data_set(images, labels, data, split), load(model)
    if output is not None:
        check_destination(found, output, [*request.files, *data_set.files()], force)
    if draw is not None:
        check_chart_path(Path(draw), output, [*found.files, *request.files, *data_set.files()])
    given = drop_unset(head=head, anchors=anchors, names=names, **options)
    record, configs = stored_record(found), list[ScoredConfig]()
    if record is None:
        config, configs = choose_config(found, request, data_set)
        given = config | given
    name = found.label
    opened = EvalModel(name, found, record) if record and not given else append_in_memory(name, model, given)
    tuning = _search(opened, data_set, request.options, goal, Device(providers, threads))
    tuning = replace(tuning, options=given | tuning.options, readings=tuple(configs))
    if draw is not None:
        save_chart(Path(draw), tuning, next(filter(Path.exists, data_set.photos)))
    return tuning if output is None else replace(tuning, path=append(model, output, force=force, **tuning.options).path)


def _parse_goal(precision: float | None, recall: float | None) -> Goal:
    if precision is not None and recall is not None:
        raise InputError(
            Message("give {--precision} or {--recall}, not both: the other is then made as high as it can be.")
        )
    for name, wanted in (("precision", precision), ("recall", recall)):
        if wanted is not None and not (isinstance(wanted, Real) and 0 < wanted <= 1):
            raise InputError(
                Message("{} cannot be {!r}: expected a share above 0 and up to 1, such as 0.9.", Option(name), wanted)
            )
    return Goal(precision, recall)


def _search(model: EvalModel, data: DataSet, fixed: Mapping[str, Any], goal: Goal, device: Device) -> Tuning:
    own, (classes,) = model.record.settings, map_classes([model], data)
    batches, skipped = collect_candidates(model, classes, data, min(_LEVELS[0], own.conf), device)
    levels = np.array([level for level in _LEVELS if can_take(model, {"conf": level})])
    search = ThresholdSearch(batches, classes, own, list_nms_options(model, fixed), levels, goal)

    def score(options: Mapping[str, Any]) -> ScoredOptions:
        class_conf = {_spell_class(key, model.record.names): conf for key, conf in options["class_conf"].items()}
        return ScoredOptions({**options, "class_conf": class_conf}, search.count(options).quality())

    before = score({"conf": own.conf, "class_conf": own.class_conf, **get_nms_options(own)})
    tuned, held_out, notes = (
        score(search.find_best()),
        search.cross_validate(),
        [*data.notes, *classes.notes, *model.list_notes()],
    )
    if held_out is None:
        notes.append(f"with fewer than {FOLDS} photos none can be held out, so the gain may be chance.")
    elif goal == Goal() and (held_out.f1 or 0) <= (before.quality.f1 or 0):
        notes.append("tuning gained nothing on photos that were not used to choose, so the settings stay as they are.")
        tuned = before
    if own.tile:
        notes.append(Message("with {--tile}, only the confidence thresholds are tuned."))
    return Tuning(
        options=tuned.options,
        before=before,
        tuned=tuned,
        held_out=held_out,
        methods=tuple(map(score, search.find_best_of_each_method())),
        curves={"before": search.make_curve(before.options), "tuned": search.make_curve(tuned.options)},
        readings=(),
        photos=search.photo_count,
        folder=str(data.find_folder()),
        notes=tuple(notes),
        skipped=tuple(skipped),
    )


def _spell_class(number: str, names: Sequence[str] | None) -> str:
    """Return the name of a class if `--class-conf` could read it as nothing else, and otherwise its number."""
    name = names[int(number)] if names else ""
    plain = name[:1].isalpha() and name == name.strip() and not set(name) & set(",=")
    return name if names and plain and names.count(name) == 1 else f"#{number}"
