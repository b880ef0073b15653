"""A head file to start from: the model's own head where one fits, or else a proposal that fits its outputs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

import msgspec
import numpy as np
import tomli_w
from msgspec.structs import replace

from nms_onnx.importers.families import FORMAT, Form, Traits
from nms_onnx.importers.raw.evidence import sums_to_one
from nms_onnx.importers.raw.fitting import fill_counts, fill_in
from nms_onnx.importers.raw.geometry import find_grid
from nms_onnx.importers.raw.matching import Finding, Matcher
from nms_onnx.importers.raw.recognition import UnknownHead
from nms_onnx.importers.raw.response import measure_response
from nms_onnx.importers.raw.shapes import Mismatch, Sample, Stage, extent, map_stride
from nms_onnx.importers.signatures import find_family
from nms_onnx.ir.tracing import TracedModel
from nms_onnx.reference.decode import softmax
from nms_onnx.spec.head import DECODED, Boxes, Field, Grid, Head, Layout, Output, Prototypes, Scores

_NO_PREPROCESSING = "Add a [preprocessing] table to run the model on photos."
_ONLY_USUAL = "[preprocessing] is only the family's usual one. To make it binding, delete other_preprocessing."
_CONTENTS: tuple[tuple[Field, ...], ...] = (
    ("box",),
    ("classes",),
    ("objectness",),
    ("size",),
    ("position",),
    ("masks",),
    ("keypoints",),
    ("unused",),
    ("box", "objectness", "classes"),
    ("box", "keypoints"),
    ("box", "classes"),
    ("objectness", "box", "classes"),
    ("classes", "box"),
    ("box", "classes", "keypoints"),
    ("box", "objectness", "classes", "keypoints"),
    ("box", "objectness", "keypoints", "classes"),
    ("box", "classes", "masks"),
    ("box", "objectness", "classes", "masks"),
)
_BINS = (1, 17, 16, 11, 8)
_BOXES = (
    *(Boxes(coding, order, units) for coding in ("corners", "centre", "top-left") for order in ("xy", "yx")
      for units in ("pixels", "fractions")),
    *(Boxes("distances", bins=bins) for bins in _BINS[1:]),
    Boxes("exponential"),
    Boxes("distances"),
)  # fmt: skip
_SSD_BOXES = Boxes("exponential", variances=(0.1, 0.2))
_SCORES = (
    Scores(),
    *(Scores(activation=kind, background=end) for kind in ("none", "softmax") for end in ("first", "last")),
    Scores(activation="sigmoid"),
)
_MOST_SERIES, _MOST_TRIES = 6, 3000


def describe_found(traced: TracedModel, finding: Finding, status: str = "") -> tuple[str, str]:
    """The text of a head file for a model that was recognised, and a sentence on how far it can be trusted."""
    family = find_family(traced, finding)
    head = replace(finding.head, preprocessing=family.forms[0] if family.is_known else None)
    status = status or f"It describes the model as {head.name}."
    if not family.is_known:
        return _text(traced, head, [status, _NO_PREPROCESSING], {}), status
    if finding.preprocessing_given:
        return _text(traced, head, [status], {}), status
    # What a family usually takes must not pass for the user's own word.
    return _text(
        traced, head, [status, _ONLY_USUAL], {"other_preprocessing": msgspec.to_builtins(family.forms[1:])}
    ), status


def describe_unknown(unknown: UnknownHead) -> tuple[str, str]:
    """The same for a model that was not: its likeliest preset, or else a proposal that fits its outputs."""
    if not unknown.fitting:
        return _describe_proposal(unknown.network)
    finding, *others = unknown.fitting
    also = f", and so do {', '.join(other.head.name for other in others)}" if others else ""
    status = f"It is a guess: {finding.head.name} fits{also}. Check its grid and boxes against the training code."
    return describe_found(unknown.network, finding, status)


def _describe_proposal(traced: TracedModel) -> tuple[str, str]:
    head, objection = propose(Matcher(traced, measure_response(traced)))
    status = "It is a guess from the outputs' shapes and values. Check every key against the training code"
    if objection:
        status += f", starting with {objection}."
    elif head.boxes.variances == _SSD_BOXES.variances:
        counts = ", ".join(map(str, head.grid.per_cell))
        status += (
            f". Its levels have {counts} anchors in a cell. The model does not show their sizes: add grid.anchors."
        )
    elif head.has_grid:
        status += ", above all boxes.coding and the grid's offset and anchors, which the model does not show."
    else:
        status += "."
    return _text(traced, head, [status, _NO_PREPROCESSING], {}), status


def _text(traced: TracedModel, head: Head, comments: list[str], more: dict[str, Any]) -> str:
    used = {head.masks.prototypes, *(name for output in head.outputs for name in output.names)}
    comments = [*comments, "docs/heads.md explains each key. The model's outputs:"]
    for name in traced.outputs:
        comments.append(f"  {name!a} {list(traced.shape(name))}{'' if name in used else ', left out below'}")
    heading = "".join(f"# {line.encode('unicode_escape').decode()}\n" for line in comments)
    keys = {key: value for key, value in msgspec.to_builtins(head).items() if value != {}}
    return f"{heading}\n{tomli_w.dumps({'format': FORMAT, **more, **keys})}"


class Proposal(NamedTuple):
    head: Head
    objection: Mismatch | None  # what the model still contradicts


def propose(matcher: Matcher) -> Proposal:
    series, prototypes = _series(matcher)
    blank = Head((replace(series[0], fields=("box", "classes")),), Boxes("corners"))
    best = Proposal(blank, Mismatch("outputs", "no arrangement of boxes and classes that we tried fits them"))
    for head in islice(_candidates(matcher, series, prototypes), _MOST_TRIES):
        try:
            head = fill_in(head, matcher.traced, matcher.sample)
            return Proposal(_check(matcher, head), None)
        except Mismatch as mismatch:
            if best.objection and _nearness(mismatch) > _nearness(best.objection):
                best = Proposal(head, mismatch)
    return best


def _nearness(mismatch: Mismatch) -> int:
    """Offsets whose grid is unknown are nearer the truth than the same values read as coordinates."""
    return Stage.COLUMNS if (mismatch.key, mismatch.stage) == ("boxes.coding", Stage.BOXES) else mismatch.stage


def _check(matcher: Matcher, head: Head) -> Head:
    if "objectness" not in head.fields:
        return matcher.check(Form(head), head).head
    with suppress(Mismatch):  # only models with anchors predict objectness in the layer of their classes
        return matcher.check(Form(head, Traits(expect={"anchors": ["several"]})), head).head
    return matcher.check(Form(head, Traits(expect={"objectness": ["own", "constant"]})), head).head


def _candidates(matcher: Matcher, series: list[Output], prototypes: str | None) -> Iterator[Head]:
    """Heads that account for every column."""
    widths = [[extent(each, matcher.traced.shape(name))[1] for name in each.names] for each in series]
    counts = dict.fromkeys(
        [
            (3,) if series[0].is_map else (1,),
            (1,),
            (3,),
            tuple(max(1, width // 4) for width in widths[0]),
            (2,),
            (4,),
            (6,),
            (9,),
        ]
    )
    for loosely, per_cell, bins in product((False, True), counts, _BINS):
        anchors = per_cell[0] if series[0].is_map else 1
        for contents in product(*(_contents(levels[0] / anchors, bins) for levels in widths)):
            fields = [field for each in contents for field in each]
            if _is_loose(contents) != loosely or ("masks" in fields and not prototypes):
                continue
            outputs = tuple(replace(each, fields=own) for each, own in zip(series, contents, strict=True))
            masks = Prototypes(prototypes=prototypes if "masks" in fields else None)
            with suppress(ValueError):  # a field is missing, or there twice
                head = Head(outputs, Boxes("distances", bins=bins), grid=Grid(per_cell=per_cell), masks=masks)
                for scored in _scorings(matcher, head):
                    yield from _with_own_grid(matcher, scored)
                    yield from _codings(scored)


def _is_loose(contents: tuple[tuple[Field, ...], ...]) -> bool:
    """Any spare column can pass as unused or as a keypoint, so these arrangements are tried last."""
    return any(each == ("unused",) or ("keypoints" in each and len(each) > 1) for each in contents) or (
        ("objectness",) in contents and ("classes",) not in contents
    )


def _contents(width: float, bins: int) -> list[tuple[Field, ...]]:
    fixed = {"box": 4 * bins, "size": 2, "position": 2, "objectness": 1, "unused": 1}

    def fits(fields: tuple[Field, ...]) -> bool:
        least = sum(fixed.get(field, 1) for field in fields)
        return width == least if fixed.keys() >= set(fields) else width >= least

    return [fields for fields in _CONTENTS if fits(fields)]


def _scorings(matcher: Matcher, head: Head) -> Iterator[Head]:
    for scores in _SCORES:
        with suppress(Mismatch):
            filled = fill_counts(replace(head, scores=scores), matcher.traced, matcher.sample)
            if _scores_agree(filled, matcher.sample) and (
                scores.activation != "softmax" or _background_wins(filled, matcher.real)
            ):
                yield filled


def _scores_agree(head: Head, sample: Sample) -> bool:
    """Whether the columns hold probabilities exactly where `head` says so."""
    if any(sample.bounded(head, field).all() for field in head.fields if field in ("keypoints", "masks")):
        return False
    has_background = sums_to_one(sample.few(head, "classes")) and "objectness" not in head.fields
    if head.scores.activation != "softmax" and has_background != (head.scores.background != "none"):
        return False
    scores = [field for field in head.fields if field in ("classes", "objectness")]
    return all((sample.bounded(head, field) == (head.scores.activation == "none")).all() for field in scores)


def _background_wins(head: Head, real: Sample) -> bool:
    """Whether the background's logit leads as it does after training with a softmax, on an image of noise."""
    logits = real.few(head, "classes")
    wins = softmax(logits)[:, 0 if head.scores.background == "first" else -1]
    stands_alone = head.place("classes").output.fields == ("classes",)
    return stands_alone and bool(np.median(wins) > 0.8 and np.median(logits.max(axis=1)) > 0)


def _with_own_grid(matcher: Matcher, head: Head) -> Iterator[Head]:
    """`head` as an SSD, if its boxes are raw and have several anchors for each cell."""
    grid = find_grid(head, matcher.traced, matcher.response) if matcher.response and head.boxes.bins == 1 else None
    if grid and max(grid.per_cell) > 1 and head.place("classes").output != head.place(head.parts("box")[0]).output:
        yield replace(head, boxes=_SSD_BOXES, grid=grid)
        yield replace(head, boxes=_SSD_BOXES, grid=replace(grid, anchor_order="first"))


def _codings(head: Head) -> Iterator[Head]:
    for boxes in (each for each in _BOXES if each.bins == head.boxes.bins):
        if boxes.coding in DECODED and not head.outputs[0].is_map:
            yield replace(head, boxes=boxes, grid=Grid())
        else:
            yield replace(head, boxes=boxes)
            yield replace(head, boxes=boxes, grid=replace(head.grid, anchor_order="first"))


def _series(matcher: Matcher) -> tuple[list[Output], str | None]:
    """The outputs by kind, the narrowest first, and a map that stands alone and so may hold mask prototypes."""
    traced = matcher.traced
    names = [name for name in traced.outputs if not (matcher.response and name in matcher.response.repeats)]
    levels: dict[int, list[Output]] = defaultdict(list)
    for name in names:
        output = Output(("unused",), _layout(traced, name, names), names=(name,))
        levels[extent(output, traced.shape(name))[0] if 0 not in traced.shape(name) else 0].append(output)
    usual = Counter(sorted(map(len, levels.values()), reverse=True)).most_common(1)[0][0]
    kept = [levels[size] for size in sorted(levels, reverse=True) if len(levels[size]) == usual]
    layout = Counter(level[0].layout for level in reversed(kept)).most_common(1)[0][0]
    kept = [level for level in kept if level[0].layout == layout]

    def kind(output: Output) -> tuple[int, bool]:
        return extent(output, traced.shape(output.names[0]))[1], matcher.sample.all_bounded(output.names[0])

    series = [
        replace(same[0], names=tuple(each.names[0] for each in same), per_level=len(same) > 1 or same[0].is_map)
        for same in zip(*(sorted(level, key=kind) for level in kept), strict=True)
    ]
    used = {name for output in series for name in output.names}
    maps = [name for name in names if name not in used and _layout(traced, name, names) == "map"]
    return series[:_MOST_SERIES], maps[0] if maps else None


def _layout(traced: TracedModel, name: str, names: list[str]) -> Layout:
    shape = traced.shape(name)
    if len(shape) == 4:
        return "map" if map_stride(traced, *shape[2:]) else "map-last" if map_stride(traced, *shape[1:3]) else "rows"
    if len(shape) == 3:  # there are more boxes than values for each
        alike = [traced.shape(each) for each in names if len(traced.shape(each)) == 3]
        return "rows" if max(each[1] for each in alike) >= max(each[2] for each in alike) else "columns"
    return "flat" if len(shape) == 1 or (len(shape) == 2 and shape[0] == traced.runs[0].batch) else "rows"
