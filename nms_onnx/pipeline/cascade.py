"""`append --cascade`: fit a cheap test for objects, and judge it on photos that it has not seen (docs/cascade.md)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nms_onnx.importers.detector import ImportedDetector
from nms_onnx.runtime.media.sources import Source

if TYPE_CHECKING:
    from nms_onnx.pipeline.results import Result


@dataclass(frozen=True)
class CascadeReport:
    def lines(self) -> list[str]:
        raise NotImplementedError


def add_cascade(
    detector: ImportedDetector, plain: "Result", photos: Sequence[Source]
) -> tuple[ImportedDetector, "Result"]:
    """The detector with a cascade, and the model of it that was judged against `plain`, which has none."""
    raise NotImplementedError
