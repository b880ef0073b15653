"""Which of a model's outputs is which of a head's. Their names and their order play no part."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations
from math import prod

from msgspec.structs import replace

from nms_onnx.importers.raw.shapes import Mismatch, Sample, check_rank, describe_outputs, extent
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.spec.head import Head, Output

Series = tuple[str, ...]  # the same kind of tensor, from the finest level down


def assignments(head: Head, traced: TracedModel, sample: Sample, names: list[str]) -> Iterator[Head]:
    """`head` with output names, in each way that is worth checking. `names` are the outputs to account for."""
    named = [name for output in head.outputs for name in output.names]
    for name in (*named, *filter(None, [head.masks.prototypes])):
        if name not in traced.outputs:
            key = "outputs.names" if name in named else "masks.prototypes"
            raise Mismatch(key, f"the model has no output {name!r}, only {describe_outputs(traced, traced.outputs)}")
    free = [name for name in names if name not in named]
    if head.task.has_masks:
        maps = [name for name in free if len(traced.shape(name)) == 4]
        prototypes = head.masks.prototypes or max(maps, key=lambda name: prod(traced.shape(name)[2:]), default=None)
        if prototypes not in maps:
            raise Mismatch("masks.prototypes", "the model has no output of shape [B,M,h,w]")
        free.remove(prototypes)
        head = replace(head, masks=replace(head.masks, prototypes=prototypes))
    blanks = [output for output in head.outputs if not output.names]
    if not blanks:
        yield head
        return
    for singles, levelled in _divisions(blanks, free, traced, sample):
        lists = {False: iter(singles), True: iter(levelled)}
        outputs = [out if out.names else replace(out, names=next(lists[out.per_level])) for out in head.outputs]
        yield replace(head, outputs=tuple(outputs))


def _divisions(
    blanks: list[Output], names: list[str], traced: TracedModel, sample: Sample
) -> Iterator[tuple[list[Series], tuple[Series, ...]]]:
    """Each way to share out `names`: to the blanks that are one tensor, and to those that have one for each level."""
    levelled = [output for output in blanks if output.per_level]
    singles = len(blanks) - len(levelled)
    if len({output.layout for output in levelled}) > 1 or (levelled and singles > 1):
        raise Mismatch("outputs.names", "outputs that differ this much in layout or per_level must be named")
    if not levelled and len(names) != singles:
        raise _miscount(singles, "", names, traced)
    found, failure = False, _miscount(len(blanks), "", names, traced)
    for chosen in permutations(names, singles):
        try:
            series = (
                _series(levelled, [name for name in names if name not in chosen], traced, sample) if levelled else []
            )
        except Mismatch as mismatch:
            failure = mismatch
            continue
        found = True
        for order in permutations(series):
            yield [(name,) for name in chosen], order
    if not found:
        raise failure


def _series(blanks: list[Output], names: list[str], traced: TracedModel, sample: Sample) -> list[Series]:
    if not names or len(names) % len(blanks):
        raise _miscount(len(blanks), " for each level", names, traced)
    levels: dict[int, list[str]] = defaultdict(list)
    for name in names:
        check_rank(blanks[0], name, traced)
        levels[extent(blanks[0], traced.shape(name))[0]].append(name)
    if {len(level) for level in levels.values()} != {len(blanks)}:
        raise _miscount(len(blanks), " for each level", names, traced)

    def kind(name: str) -> tuple[int, bool]:
        return extent(blanks[0], traced.shape(name))[1], sample.all_bounded(name)

    return list(zip(*(sorted(levels[size], key=kind) for size in sorted(levels, reverse=True)), strict=True))


def _miscount(count: int, each: str, names: list[str], traced: TracedModel) -> Mismatch:
    wanted = "1 output" if count == 1 else f"{count} outputs"
    return Mismatch("outputs", f"it describes {wanted}{each}, but the model has {describe_outputs(traced, names)}")
