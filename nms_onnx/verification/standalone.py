"""Verifying a model from `build` against its own inputs."""

from collections.abc import Iterator

from nms_onnx.ir.loading import LoadedModel
from nms_onnx.reference.decode import Decoded
from nms_onnx.spec.record import Record
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.candidates import FLOAT32
from nms_onnx.verification.cases import Case
from nms_onnx.verification.checking import Checker, located
from nms_onnx.verification.report import Verification
from nms_onnx.verification.runtimes import OnnxRuntime
from nms_onnx.verification.samples import generated_boxes

_MOST_CASES = 40  # with room for only a few boxes, it takes some tries until two of them overlap


def verify_standalone(model: LoadedModel, record: Record, shape: tuple[int, int, int] | None) -> Verification:
    runtime = OnnxRuntime()
    report = Verification(runtime.name, "generated boxes", FLOAT32.name)
    checker = Checker(model, record, runtime, FLOAT32, report)
    for case in _cases(record, shape, checker):
        truth = [Decoded(boxes, scores, None) for boxes, scores in zip(*case.feeds.values(), strict=True)]
        with located(f"verification failed on {case.label}"):
            checker.check(case, checker.run(case, record.settings), truth, None)
    return checker.conclude()


def _cases(record: Record, shape: tuple[int, int, int] | None, checker: Checker) -> Iterator[Case]:
    settings = record.settings
    classes = max([len(record.names or ()), *(number + 2 for number in settings.mentioned_classes), 3])
    shapes = [shape] if shape else [(3, 200, classes), (1, 1000, 1), (2, 0, 2)]

    def case(sizes: tuple[int, int, int], seed: int, scored: int | None = None) -> Case:
        label = f"generated boxes of shape {list(sizes)}"
        return Case(label, generated_boxes(*sizes, seed, scored, 3 * settings.max_det), sizes[0], blank=not sizes[1])

    for seed, sizes in enumerate(shapes):
        yield case(sizes, seed)
    # A model with a cap flags what overflows it, and that is not compared. So give it fewer boxes too.
    for seed in range(len(shapes), _MOST_CASES):
        fewer = max(settings.candidates >> seed % 3, 1) if settings.device.caps_candidates else None
        if checker.is_exercised or (checker.report.detections and not _could_suppress(settings, shapes[0])):
            return
        yield case(shapes[0], seed, fewer)


def _could_suppress(settings: Settings, shape: tuple[int, int, int]) -> bool:
    """Whether there is room for a second box, which would show it."""
    return min(settings.max_det, settings.candidates, shape[1]) > 1
