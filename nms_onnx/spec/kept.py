"""A model's own selection, where it stays inside the network: what it has dropped, no option can bring back."""

from collections.abc import Collection

from nms_onnx.core.errors import InputError, Message
from nms_onnx.spec.head import Section
from nms_onnx.spec.settings import Settings


class KeptSelection(Section, frozen=True):
    """None where it has no such rule, or does not show it."""

    because: str  # why it could not be replaced
    conf: float | None = None
    iou: float | None = None
    max_det: int | None = None

    def refuse_beyond(self, settings: Settings, given: Collection[str], label: object) -> None:
        """`given` names the options that the user gave."""
        if problem := self._problem(settings, given):
            raise InputError(
                Message(
                    "{} keeps its own selection, since {}. {}, or export the model again.", label, self.because, problem
                )
            )

    def _problem(self, settings: Settings, given: Collection[str]) -> str | None:
        if self.conf is not None and min([settings.conf, *settings.class_conf.values()]) < self.conf:
            return Message(
                "That drops scores below {:g}. Give {--conf} and {--class-conf} no lower than that", self.conf
            )
        if self.iou is not None and "iou" in given and settings.iou > self.iou:
            return Message(
                "That drops boxes that overlap by more than {:g}. Give {--iou} no higher than that", self.iou
            )
        if self.max_det is not None and "max_det" in given and settings.max_det > self.max_det and not settings.tile:
            return Message("That returns {} rows at most. Give {--max-det} no higher than that", self.max_det)
        if self.iou is not None and settings.method not in ("greedy", "none"):
            return Message(
                "That has dropped the boxes which {--method=} works with. Leave out {--method}", settings.method
            )
        if self.iou is not None and settings.device.needs_constant_shapes:
            return Message("That has no constant shapes. Leave out {--target=}", settings.target)
        if settings.multi_label:
            return Message("That decides which classes a box gets. Leave out {--multi-label True}")
        return None
