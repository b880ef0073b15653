"""`tune`: choosing a model's settings by the user's photos."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.budget.api import Budget, tune_for_time
from nms_onnx.evaluation.budget.report import BudgetTuning
from nms_onnx.evaluation.class_map import map_classes
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.datasets.labels import Images, open_data_set
from nms_onnx.evaluation.gates import check_limit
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
from nms_onnx.runtime.media.sources import file_of
from nms_onnx.spec.keywords import AppendOptions
from nms_onnx.spec.names import NamesSource, spell_class
from nms_onnx.spec.settings import read_options

_LEVELS = [percent / 100 for percent in range(1, 100)]
_LEAST_MS = 1e-6


def tune(
    model: Model,
    images: Images | None = None,
    labels: PathLike | None = None,
    *,
    data: PathLike | None = None,
    split: str | None = None,
    precision: float | None = None,
    recall: float | None = None,
    faster: float | None = None,
    ms: float | None = None,
    output: PathLike | None = None,
    draw: PathLike | None = None,
    force: bool = False,
    head: HeadSource | None = None,
    anchors: Any = None,
    names: NamesSource | None = None,
    providers: Sequence[str] | str | None = None,
    threads: int | None = None,
    **options: Unpack[AppendOptions],
) -> Tuning | BudgetTuning:
    """Choose the settings of `model` that suit your photos best, which are given as for `evaluate`.

    By default it chooses the thresholds and the NMS method, for the best F1 or, given a wanted `precision` or
    `recall` from 0 to 1, for the most of the other. It then returns a Tuning.

    Given a time budget, as `faster` times the model's speed or as `ms` for a photo, it chooses the size, int8 and a
    cascade instead, and needs no labels. It then returns a BudgetTuning, or raises LimitExceeded if nothing is fast
    enough.

    `options` are those of `append`, and any that is given stays. The tuned model is saved to `output`, and a chart
    to `draw`.
    """
    goal, budget = _parse_goal(precision, recall), _parse_budget(faster, ms)
    if budget and goal != Goal():
        raise InputError(Message("tune for time first, and then tune that model for {--precision} or {--recall}."))
    if not budget and read_options(options).keys() & {"conf", "class_conf"}:
        raise InputError(Message("`tune` chooses {--conf} and {--class-conf} itself. Leave them out."))
    images = list(images) if isinstance(images, Iterator) else images  # they are read more than once
    if budget and images is None and data is None:
        raise InputError(Message("give photos or a video to try models on, with {--images} or {--data}."))
    has_labels = not budget or (labels, data, split) != (None, None, None)
    if has_labels:
        import_mask_api()
    data_set, found = open_data_set(images, labels, data, split) if has_labels else None, load(model)
    request = read_request(options, None, head, anchors, names, None if data_set else images)
    inputs = [*request.files, *(data_set.files() if data_set else map(file_of, request.photos))]
    if output is not None:
        check_destination(found, output, inputs, force)
    if draw is not None:
        check_chart_path(Path(draw), output, [*found.files, *inputs])
    given, device = drop_unset(head=head, anchors=anchors, names=names, **options), Device(providers, threads)
    if budget:
        return tune_for_time(found, images, data_set, given, budget, device, output, draw, force)
    assert data_set
    record, configs = stored_record(found), list[ScoredConfig]()
    if record is None:
        config, configs = choose_config(found, request, data_set)
        given = config | given
    name = found.label
    opened = EvalModel(name, found, record) if record and not given else append_in_memory(name, model, given)
    tuning = _search(opened, data_set, request.options, goal, device)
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


def _parse_budget(faster: float | None, ms: float | None) -> Budget | None:
    if faster is not None and ms is not None:
        raise InputError(Message("give {--faster} or {--ms}, not both."))
    check_limit("faster", faster, 1, "a factor of 1 or more, such as 3")
    check_limit("ms", ms, _LEAST_MS, "milliseconds for a photo, such as 30")
    return Budget(faster, ms) if faster or ms else None


def _search(model: EvalModel, data: DataSet, fixed: Mapping[str, Any], goal: Goal, device: Device) -> Tuning:
    own, (classes,) = model.record.settings, map_classes([model], data)
    batches, skipped = collect_candidates(model, classes, data, min(_LEVELS[0], own.conf), device)
    levels = np.array([level for level in _LEVELS if can_take(model, {"conf": level})])
    search = ThresholdSearch(batches, classes, own, list_nms_options(model, fixed), levels, goal)

    def score(options: Mapping[str, Any]) -> ScoredOptions:
        class_conf = {spell_class(key, model.record.names): conf for key, conf in options["class_conf"].items()}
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
