"""What every importer returns."""

from dataclasses import dataclass

from nms_onnx.importers.preprocessing.choice import Choice
from nms_onnx.importers.raw.matching import Finding
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.cascade import Cascade
from nms_onnx.spec.head import Head, Section
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.spec.names import Names
from nms_onnx.spec.record import NetworkInput
from nms_onnx.spec.settings import Settings
from nms_onnx.verification.original import Original


class Origin(Section, frozen=True):
    """What was so before nms-onnx made its own choices. A written model stores it, so that those can be made anew."""

    input: NetworkInput
    trim_padding: bool | None = None
    small_weights: bool = False  # the user's file stored them as bytes, so ours should too
    int8_size: tuple[int, int] | None = None  # at which `--int8` calibrated it, if it was given a size later


@dataclass(frozen=True)
class ImportedDetector:
    """Any detector file as a network with raw outputs. Nothing here shows which importer made it."""

    network: TracedModel  # its `notes` list what was changed
    head: Head  # what its outputs mean, and how photos are prepared for it
    finding: Finding  # the evidence for that head
    choice: Choice  # the evidence for its preprocessing
    settings: Settings  # the user's options over those that the file came with, with classes as numbers
    names: Names | None
    original: Original  # the user's file, to verify against
    origin: Origin
    kept: KeptSelection | None = None  # the file's own selection, where it stays inside the network
    is_int8: bool = False  # by `--int8`, or restated from another tool's static int8
    cascade: Cascade | None = None
