"""Choosing the size at which a network of free size is given its photos (docs/sizes.md)."""

from collections.abc import Sequence

from nms_onnx.importers.preprocessing.mirror import MirrorTest, Support, clearly_stronger
from nms_onnx.importers.preprocessing.ranking import rank_on_photos
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.runtime.media.sources import Source
from nms_onnx.spec.head import Head

Size = tuple[int, int]

_SIZES = ((320, 320), (640, 640))  # a larger one would make the model slower than its user expects
_PHOTOS = (8, 32)


def choose_size(traced: TracedModel, head: Head, photos: Sequence[Source]) -> Size:
    """The network's usual (width, height), unless `photos` give clearly stronger detections at another."""
    usual = traced.input.size

    def measure(sizes: list[Size], count: int) -> dict[Size, Support]:
        supports = {x: MirrorTest(traced.with_usual_size(x), photos).support([head], count)[head] for x in sizes}
        return dict(sorted(supports.items(), key=lambda each: -each[1].strength.mean()))

    counts = sorted({min(count, len(photos)) for count in _PHOTOS})
    for ranking in rank_on_photos(list(dict.fromkeys([usual, *_SIZES])), counts, measure):
        best = next(iter(ranking))
        if best == usual:
            break
    return best if clearly_stronger(ranking[best], ranking[usual]) else usual
