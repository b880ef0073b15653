"""From an analysed network to a finished, verified model."""

import warnings
from dataclasses import replace
from functools import partial

from msgspec import structs
from onnx import helper

from nms_onnx.base.errors import FallbackWarning, InputError, VerificationError, in_callers_words
from nms_onnx.graph.appended import append_nms
from nms_onnx.host.loading import Host
from nms_onnx.host.probe import Probe
from nms_onnx.ir.topology import metadata_of
from nms_onnx.own.recipe import RECIPE_KEY, recipe_text
from nms_onnx.passes.small_weights import with_small_weights
from nms_onnx.pipeline.analysis import Analysis
from nms_onnx.pipeline.request import Request
from nms_onnx.pipeline.results import Result
from nms_onnx.pushdown.plan import Plan, plain_plan, plan_pushdown
from nms_onnx.spec.record import KEY, Record, encode
from nms_onnx.spec.settings import Settings
from nms_onnx.spec.ultralytics import ultralytics_notes
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.verify import verify_appended


def finish(analysis: Analysis, request: Request, verify: bool) -> Result:
    """The model is built once. Only if its fast form fails verification is the plain one built too."""
    probe = analysis.probe
    if request.calibration:
        from nms_onnx.int8.quantise import in_int8  # ONNX Runtime's quantiser is slow to import

        int8 = in_int8(probe, analysis.head, analysis.settings, request.calibration, partial(_emitted, analysis))
        probe, result = int8.network, replace(int8.written, int8=int8.report)
    else:
        result = _emitted(analysis, probe, analysis.opened.is_int8)
    if not verify:
        return result
    try:
        return verified(result, analysis, probe, request)
    except VerificationError as error:
        if not (result.pushdown and result.pushdown.applied):
            raise
        plan = plain_plan(error)
    plain = replace(_emitted(analysis, probe, result.record.int8, plan), int8=result.int8)
    result = verified(plain, analysis, probe, request)
    message = f"the model is right, but slower than it could be. One speed-up was {plan.report.summary}"
    warnings.warn(message, FallbackWarning, stacklevel=4)  # the caller of `append`
    return result


def _emitted(analysis: Analysis, probe: Probe, int8: bool = False, plan: Plan | None = None) -> Result:
    plan = plan or plan_pushdown(probe, analysis.head, analysis.settings)
    model, record = append_nms(probe, analysis.head, analysis.settings, analysis.names, plan.make_reader, int8)
    record = structs.replace(record, kept=analysis.opened.kept)
    recipe = recipe_text(probe.host, probe.host.with_proto(model), record, analysis.origin)
    helper.set_model_props(model, metadata_of(model) | {KEY: encode(record), RECIPE_KEY: recipe})
    if analysis.origin.small_weights:
        model = with_small_weights(probe.host.with_proto(model).whole().proto)
    return as_result(analysis, probe.host.with_proto(model), record, plan)


def as_result(analysis: Analysis, host: Host, record: Record, plan: Plan) -> Result:
    return Result(
        host,
        record,
        reasons=analysis.reasons,
        preprocessing=analysis.choice,
        pushdown=plan.report,
        notes=tuple(map(in_callers_words, analysis.notes + ultralytics_notes(record))),
    )


def verified(result: Result, analysis: Analysis, probe: Probe, request: Request) -> Result:
    report = verify_appended(probe, result.host, result.record, request.photos, OnnxRuntime())
    _check_something_is_found(report, analysis, len(request.photos))
    if analysis.opened.reopened:
        report.notes += analysis.opened.reopened.check(request.photos, analysis.head.preprocessing)
    return replace(result, verification=report)


def _check_something_is_found(report: Verification, analysis: Analysis, photo_count: int) -> None:
    settings = analysis.settings
    if not photo_count or report.best_score > min(settings.conf, Settings().conf):
        return
    problem = (
        f"the {photo_count} photos give no detections (best score {report.best_score:.3f}) when prepared as "
        f"{analysis.head.preprocessing or 'RGB / 255'}"
    )
    if settings.input == "image":
        raise InputError(f"{problem}. Set --channels, --mean, --std and --fit as in training, or use other photos.")
    report.notes.append(problem)
