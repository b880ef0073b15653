"""`verify`: a saved model against the file that it was made from."""

from collections.abc import Sequence

from nms_onnx.base.errors import InputError
from nms_onnx.finished.opening import reopen
from nms_onnx.heads.recognition import recognise
from nms_onnx.host.loading import Model, load, load_written
from nms_onnx.host.parking import parked
from nms_onnx.passes.prepare import prepare
from nms_onnx.passes.sizing import resized_like
from nms_onnx.pipeline.request import Photos, find_photos_of
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime, choose_runtime
from nms_onnx.verification.verify import verify_appended


def verify(
    original: Model,
    appended: Model,
    *,
    images: Photos | None = None,
    runtime: str = "onnxruntime",
    providers: Sequence[str] | str = (),
) -> Verification:
    """Compare `appended` with the NumPy reference's handling of `original`. Raises VerificationError if they differ."""
    written, record = load_written(appended)
    engine = choose_runtime(runtime, [providers] if isinstance(providers, str) else providers)
    if record.head is None or record.input is None:
        raise InputError(f"{written.label} comes from `build`, which verifies as it writes. It has no original.")
    photos, host = find_photos_of("images", images), load(original)
    if not record.int8 and isinstance(engine, OnnxRuntime):  # the others need the weights inside the graph
        written, host = parked(written), parked(host)
    reopened = reopen(host, record.settings, record.head, record.head.scores.classes)
    probe = prepare(reopened.host if reopened else host, record.settings, [])
    try:
        probe = resized_like(probe, record.input)
        recognise(probe, record.head)
    except InputError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{written.label} was not made from {host.label}: {cause} Give its own original.") from error
    report = verify_appended(probe, written, record, photos, engine, same_network=not record.int8)
    if reopened:
        report.notes += reopened.check(photos, record.head.preprocessing)
    if record.int8:
        from nms_onnx.int8.quantise import check_agreement  # ONNX Runtime's quantiser is slow to import

        report.notes.append(check_agreement(probe, written, record, photos))
    return report
