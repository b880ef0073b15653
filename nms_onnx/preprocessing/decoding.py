"""Letting photos choose among the decodings that a file leaves open."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from nms_onnx.base.errors import InputError
from nms_onnx.heads.matching import Finding
from nms_onnx.host.probe import Probe
from nms_onnx.media.sources import Source
from nms_onnx.preprocessing.choice import choose_preprocessing
from nms_onnx.preprocessing.mirror import MirrorTest, clearly_better
from nms_onnx.spec.head import Head
from nms_onnx.spec.settings import Settings

_PHOTO_COUNTS = (16, 128)  # anchor sets show only on objects at a photo's edge, which can take many


def choose_decoding(
    probe: Probe, fitting: Sequence[Finding], settings: Settings, photos: Sequence[Source]
) -> Finding | None:
    """The one that clearly beats every other on these photos, if there is one."""
    entrants: list[tuple[Finding, Head]] = []
    for finding in fitting:
        with suppress(InputError):  # the weights rule this family out
            if steps := choose_preprocessing(probe, finding, settings).preprocessing:
                entrants.append((finding, replace(finding.head, preprocessing=steps)))
    if len(fitting) < 2 or not entrants:  # one that fits only by its shapes has nothing to be compared with
        return None
    for count in sorted({min(count, len(photos)) for count in _PHOTO_COUNTS}):
        supports = MirrorTest(probe, photos, count).support([head for _, head in entrants])
        for (finding, _), support in zip(entrants, supports, strict=True):
            others = [other for other in supports if other is not support]
            if support.finds_objects and all(clearly_better(support, other) for other in others):
                rivals = ", ".join(each.head.name for each in fitting if each is not finding)
                return finding.because(f"your photos suit it better than {rivals}")
    return None
