"""`tune`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from msgspec import structs

from nms_onnx.base.errors import InputError, in_callers_words
from nms_onnx.base.files import PathLike
from nms_onnx.datasets.dataset import DataSet
from nms_onnx.datasets.labels import Images, open_data_set
from nms_onnx.heads.files import HeadSource
from nms_onnx.host.loading import Model, load, stored_record
from nms_onnx.host.saving import check_destination
from nms_onnx.measure.counting import Quality
from nms_onnx.measure.labelled import ClassMap, check_scored, class_maps, class_notes, photo_labels
from nms_onnx.measure.overlaps import measures_for, scoring_library
from nms_onnx.measure.subjects import Subject, appended, given_options
from nms_onnx.measure.tuning.candidates import sightings
from nms_onnx.measure.tuning.chart import check_chart_path, save_chart
from nms_onnx.measure.tuning.pool import Pool
from nms_onnx.measure.tuning.readings import Reading, choose_reading
from nms_onnx.measure.tuning.report import Tried, Tuning
from nms_onnx.measure.tuning.rules import allows, rule_of, rules_to_try
from nms_onnx.measure.tuning.search import PARTS, Goal
from nms_onnx.measure.tuning.sweeping import Sweep
from nms_onnx.pipeline.api import append
from nms_onnx.pipeline.opening import open_detector
from nms_onnx.pipeline.request import read_request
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
    """The thresholds and method that suit labelled photos best, from one run of `model` over them.

    It chooses for the best F1 or, given a wanted `precision` or `recall` from 0 to 1, for the most of the other.
    The photos are given as for `evaluate`. `options` are those of `append`, and any that is given stays. The tuned
    model is saved to `output`, and a picture of the curves to `draw`.
    """
    goal, request = _goal(precision, recall), read_request(options, None, head, anchors, names)
    if request.options.keys() & {"conf", "class_conf"}:
        raise InputError("`tune` chooses --conf and --class-conf itself. Leave them out.")
    scoring_library()
    data_set, found = open_data_set(images, labels, data, split), load(model)
    if output is not None:
        check_destination(found, output, [*request.files, *data_set.files()], force)
    if draw is not None:
        check_chart_path(Path(draw), output, [*found.files, *request.files, *data_set.files()])
    given = given_options(head=head, anchors=anchors, names=names, **options)
    record, readings = stored_record(found), list[Reading]()
    if record is None:
        reading, readings = choose_reading(open_detector(found, request), request, data_set)
        given = reading | given
    subject = Subject(found.label, found, record) if record and not given else appended(found.label, model, given)
    (classes,) = class_maps([subject], data_set)
    pool, skipped = gather(subject, classes, data_set, providers, threads)
    levels = np.array([level for level in _LEVELS if allows(subject, {"conf": level})])
    sweep = Sweep(pool, classes, subject.record.settings, rules_to_try(subject, request.options), levels, goal)
    notes = [*data_set.notes, *class_notes(subject, classes, data_set)]
    before, tuned, held_out = _decide(subject, pool, sweep, notes)
    tuning = Tuning(
        options=given | tuned.options,
        before=before,
        tuned=tuned,
        held_out=held_out,
        methods=tuple(_tried(subject, pool, sweep.options(pick)) for pick in sweep.best_of_each_method()),
        curves={"before": sweep.curve(before.options), "tuned": sweep.curve(tuned.options)},
        readings=tuple(readings),
        photos=pool.photo_count,
        folder=str(data_set.find_folder()),
        notes=tuple(map(in_callers_words, notes)),
        skipped=tuple(skipped),
    )
    if draw is not None:
        save_chart(Path(draw), tuning, next(filter(Path.exists, data_set.photos)))
    return tuning if output is None else replace(tuning, path=append(model, output, force=force, **tuning.options).path)


def _goal(precision: float | None, recall: float | None) -> Goal:
    if precision is not None and recall is not None:
        raise InputError("give --precision or --recall, not both: the other is then made as high as it can be.")
    for name, wanted in (("precision", precision), ("recall", recall)):
        if wanted is not None and not (isinstance(wanted, Real) and 0 < wanted <= 1):
            raise InputError(f"--{name} cannot be {wanted!r}: expected a share above 0 and up to 1, such as 0.9.")
    return Goal(precision, recall)


def gather(
    subject: Subject, classes: ClassMap, data: DataSet, providers: Sequence[str] | str | None, threads: int | None
) -> tuple[Pool, list[str]]:
    """Run the model, and return its candidates with the reasons why photos were left out."""
    scenes, skipped, floor = [], list[str](), min(_LEVELS[0], subject.record.settings.conf)
    for sighting in sightings(subject, data.photos, floor, skipped.append, providers, threads):
        objects = photo_labels(data, classes, sighting.photo, sighting.size, skipped.append)
        if objects is not None:
            scenes.append((sighting, objects))
    check_scored(len(scenes), sum(int((~objects.crowds).sum()) for _, objects in scenes), skipped)
    is_final = bool(subject.record.settings.tile)
    return Pool(scenes, classes, measures_for(subject.head, data)[0], is_final), skipped


def _decide(subject: Subject, pool: Pool, sweep: Sweep, notes: list[str]) -> tuple[Tried, Tried, Quality | None]:
    """The settings before and after, and the figures on held-out photos."""
    own = subject.record.settings
    before = _tried(subject, pool, {"conf": own.conf, "class_conf": own.class_conf, **rule_of(own)})
    tuned, held_out = _tried(subject, pool, sweep.options(sweep.best())), sweep.held_out()
    if held_out is None:
        notes.append(f"with fewer than {PARTS} photos none can be held out, so the gain may be chance.")
    elif sweep.goal == Goal() and (held_out.f1 or 0) <= (before.quality.f1 or 0):
        notes.append("tuning gained nothing on photos that were not used to choose, so the settings stay as they are.")
        tuned = before
    if own.tile:
        notes.append("with --tile, only the confidence thresholds are tuned.")
    return before, tuned, held_out


def _tried(subject: Subject, pool: Pool, options: Mapping[str, Any]) -> Tried:
    quality = pool.tally(structs.replace(subject.record.settings, **options)).quality()
    return Tried({**options, "class_conf": _by_name(options["class_conf"], subject.record.names)}, quality)


def _by_name(class_conf: Mapping[str, float], names: Sequence[str] | None) -> dict[str, float]:
    """Classes by their names, where those can mean nothing else."""

    def spelled(number: str) -> str:
        name = names[int(number)] if names else ""
        plain = name[:1].isalpha() and name == name.strip() and not set(name) & set(",=")
        return name if names and plain and names.count(name) == 1 else f"#{number}"

    return {spelled(number): conf for number, conf in class_conf.items()}
