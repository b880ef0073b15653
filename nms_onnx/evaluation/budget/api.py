"""From the options of `tune --faster` or `--ms` to its report and its model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from nms_onnx.core.console import progress_bar
from nms_onnx.core.errors import InputError, Message
from nms_onnx.core.files import PathLike
from nms_onnx.evaluation.budget.report import BudgetTuning, TradeOff, save_trade_offs
from nms_onnx.evaluation.budget.scoring import GROUPS, AgreementScoring, LabelScoring, Scoring, measure_margins
from nms_onnx.evaluation.budget.search import BudgetSearch, list_sizes, spell_size
from nms_onnx.evaluation.budget.trials import LEAST_KEPT, ModelWriter, Trial, TrialRunner
from nms_onnx.evaluation.datasets.dataset import DataSet
from nms_onnx.evaluation.gates import LimitExceeded
from nms_onnx.evaluation.models import AS_FOUND, Device, as_eval_model
from nms_onnx.importers.request import Photos, find_photos_of
from nms_onnx.ir.inputs import describe_input
from nms_onnx.ir.loading import LoadedModel, stored_record
from nms_onnx.pipeline.emission import verify_result
from nms_onnx.pipeline.results import Result
from nms_onnx.spec.settings import read_options

_UNUSABLE = f"a model with less than {LEAST_KEPT:.0%} of the original's accuracy does not count, however fast it is."


class Budget(NamedTuple):
    """One of the two is given."""

    faster: float | None
    ms: float | None


def tune_for_time(
    found: LoadedModel,
    images: Photos | None,
    data: DataSet | None,
    given: Mapping[str, Any],
    budget: Budget,
    device: Device,
    output: PathLike | None,
    draw: PathLike | None,
    force: bool,
) -> BudgetTuning:
    """`given` holds keywords of `append`, which stay as they are in every model that is tried."""
    images = data.find_folder() if data and images is None else images
    photos = data.photos if data else find_photos_of("images", images)
    if len(photos) < GROUPS:
        raise InputError(f"it takes {GROUPS} photos to tell models apart, but there are {len(photos)}. Give about 64.")
    size = read_options({"size": given.get("size")}).get("size")
    if size == "free":
        raise InputError(Message("a model's time follows its size, so {--size} cannot be free. Leave it out."))
    writer, options = ModelWriter(found), {"input": "image", **given, "images": images}
    plain = writer.write(_list_reference_options(found, options)).result
    reference = as_eval_model(found.label, plain)
    scoring = LabelScoring(reference, data, device) if data else AgreementScoring(reference, photos, device)
    runner = TrialRunner(writer, found, reference, scoring)
    wanted = runner.original_ms / budget.ms if budget.ms else budget.faster or 1
    search = BudgetSearch(runner.run, [size] if size else list_sizes(plain.record), wanted)
    search.search(options | _list_chosen_steps(plain), images, plain.record)
    tuning = _make_report(search, scoring, runner.original_ms)
    if draw is not None:
        save_trade_offs(Path(draw), tuning, next(iter(scoring.scored)))
    if not (best := tuning.rows[tuning.best]).meets_budget:
        problem = (
            f"nothing meets the budget of {tuning.budget_ms:.3g} ms, so no model was written. The closest is "
            f"{best.form} at {spell_size(best.size)}, with {best.ms:.3g} ms. Allow more time, or use a lighter model."
        )
        raise LimitExceeded.with_report(problem, tuning)
    if output is None:
        return tuning
    assert search.best_conversion
    detector, result = search.best_conversion
    with progress_bar("Verifying"):
        result = verify_result(result, detector, [photo for photo in photos if photo in scoring.scored])
    return replace(tuning, path=result.save(output, force=force).path)


def _list_reference_options(found: LoadedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those for the original at its own size, with the user's other options but none of our speed-ups."""
    if stored_record(found):
        return {**options, "size": None}
    return {**options, **AS_FOUND, "size": options.get("size") if describe_input(found.proto).free_size else None}


def _list_chosen_steps(result: Result) -> dict[str, Any]:
    """Return the preprocessing that the photos decided, so that it is not decided anew at each size."""
    sources = result.preprocessing.sources if result.preprocessing else {}
    return {key: getattr(result.head.preprocessing, key) for key, source in sources.items() if source == "the photos"}


def _make_report(search: BudgetSearch, scoring: Scoring, original_ms: float) -> BudgetTuning:
    trials, best = sorted(search.trials, key=lambda trial: trial.ratio), search.find_best()

    def make_row(trial: Trial) -> TradeOff:
        speed = original_ms / trial.ratio, trial.ratio, trial.is_usable and trial.ratio >= search.wanted
        return TradeOff(trial.options, trial.size, trial.form, *speed, *scoring.compare(trial.scores))

    def is_tie(trial: Trial) -> bool:
        gap, margin = best.scores[0, 0] - trial.scores[0, 0], measure_margins(best.scores, trial.scores)[0]
        return trial is not best and trial.is_usable and trial.ratio >= search.wanted and gap <= margin

    return BudgetTuning(
        measure=scoring.measure,
        original_ms=original_ms,
        original_accuracy=float(scoring.original[0, 0]),
        budget_ms=original_ms / search.wanted,
        rows=tuple(map(make_row, trials)),
        best=next(number for number, trial in enumerate(trials) if trial is best),
        ties=tuple(number for number, trial in enumerate(trials) if is_tie(trial)),
        options=best.options,
        photos=len(scoring.scored),
        notes=(*scoring.notes, *search.notes, *[_UNUSABLE] * any(not trial.is_usable for trial in trials)),
        skipped=tuple(dict.fromkeys(scoring.skipped)),
    )
