"""Keeping a model's own selection, where it cannot be replaced, and reading the rows that it returns."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from nms_onnx.core.errors import Message
from nms_onnx.importers.end2end.assembling import NO_EXTRAS, Cut, Extras, add_output, describe_extras, describe_left_out
from nms_onnx.importers.end2end.boxes import box_form, grid_order
from nms_onnx.importers.end2end.masks import add_box_masks
from nms_onnx.importers.end2end.rows import (
    MARKS,
    Column,
    RowLayout,
    class_column,
    columns_beside,
    find_marked_scores,
    four_in_a_row,
    likely_scores,
)
from nms_onnx.importers.end2end.rules import CROWD, OwnRules, least_score, own_cap, own_confidence, own_iou
from nms_onnx.importers.end2end.scores import as_fed, score_chains
from nms_onnx.importers.end2end.size_inputs import feed_from_graph, find_size_inputs
from nms_onnx.importers.end2end.tail import Experiment, Tail, Unreadable
from nms_onnx.ir import topology
from nms_onnx.ir.builder import FLOAT, Tensor
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.loading import LoadedModel
from nms_onnx.ir.running import Feeds
from nms_onnx.spec.head import Boxes, Head, Scores
from nms_onnx.spec.kept import KeptSelection
from nms_onnx.verification.original import best_first

_MOST_ROWS = 1000  # where the file shows no cap of its own


def keep_selection(tail: Tail, whole: LoadedModel, why: str, class_count: int | None) -> Cut:
    """`why` says why the selection stays. `class_count` is known from elsewhere, if at all.

    `whole` is the model with any layers that work on its final boxes.
    """
    planted, experiment, score_columns = _where_to_plant(tail)
    crowd = _crowd(tail, planted, MARKS)
    outputs = experiment(crowd)
    layout = _layout(score_columns, outputs)
    if not (layout.label or tail.flow.suppressors):
        raise Unreadable("its rows hold no class")

    def boxes_with(given: Feeds) -> np.ndarray:
        return layout.read(experiment(crowd | given)).boxes

    sizes = find_size_inputs(tail, boxes_with, in_grid=False)
    rows = layout.read(experiment(crowd))
    form = _form(tail, rows.boxes)

    def comes_through(score: float) -> bool:
        return bool(len(layout.read(experiment(_crowd(tail, planted, np.array([score])))).scores))

    conf = own_confidence(tail, comes_through) if planted else least_score(tail)
    slots = len(layout.score.read(outputs)) // tail.batch
    max_det = own_cap(tail, slots)
    classes = class_count or (_class_count(tail, layout, rows.classes) if layout.label else 1)
    classes = max(classes, int(rows.classes.max()) + 1)

    editor = Editor(tail.loaded.proto, "rows")
    extra = _extra_columns(layout, outputs)
    extras = _describe_extra_columns(tail, layout, extra, outputs, form) if extra else NO_EXTRAS
    count = max_det or max(_MOST_ROWS, slots)
    table = _table(tail, editor, layout, extra, count)
    output = add_output(editor, ("box", "objectness", "class_id", *extras.fields), table, "rows")
    editor.set_outputs([*output.names, *filter(None, [extras.masks.prototypes])])
    read = {column.output for column in (layout.score, layout.label, *layout.box) if column} | {extras.masks.prototypes}
    notes = describe_left_out(
        [name for name in tail.flow.outputs if name not in read and tail.size(name) != tail.batch]
    )
    more_notes, removed = feed_from_graph(tail, editor, sizes)
    rules = OwnRules(conf, own_iou(tail), max_det)
    head = Head((output,), form, scores=Scores(classes), keypoints=extras.keypoints, masks=extras.masks)
    head = add_box_masks(tail, whole, editor, head, layout, _crowd(tail, planted, MARKS, len(MARKS)), count)
    own_rows = best_first(layout.read_pixels(experiment({}), head, tail.input.size))
    kept = KeptSelection(why, conf, rules.iou, max_det)
    return Cut(editor, head, rules, notes + more_notes, removed, False, own_rows, layout.read_pixels, kept=kept)


def _where_to_plant(tail: Tail) -> tuple[list[str], Experiment, list[Column]]:
    """The tensors whose scores come out unchanged, if any; a way to run the model with them; where scores come out."""
    with suppress(Unreadable):
        names = [chain[-1] for chain in score_chains(tail)]
        experiment = tail.experiment(tail.flow.outputs, names)
        if names and (marked := find_marked_scores(experiment(_crowd(tail, names, MARKS)))):
            return names, experiment, marked
    experiment = tail.experiment(tail.flow.outputs)
    return [], experiment, likely_scores(experiment({}))


def _crowd(tail: Tail, names: list[str], scores: np.ndarray, count: int = CROWD) -> Feeds:
    """Values for the score tensors `names`, with `count` of them drawn from `scores` and the rest 0."""
    random, feeds = np.random.default_rng(0), {}
    for name in names:
        values = np.zeros(tail.size(name), np.float32)
        places = random.permutation(len(values))[: count // len(names)]
        values[places] = random.choice(scores, len(places))
        feeds[name] = as_fed(tail, name, values)
    return feeds


def _layout(scores: list[Column], outputs: Feeds) -> RowLayout:
    if not scores:
        raise Unreadable("on a test picture, nothing in its outputs shows which values are the scores")
    score = scores[0]
    label = class_column(score, outputs)
    real = score.read(outputs) > 0
    varying = [each for each in columns_beside(score, outputs) if each.width == 4 or each.read(outputs)[real].any()]
    return RowLayout(score, label, four_in_a_row([column for column in varying if column != label]))


def _extra_columns(layout: RowLayout, outputs: Feeds) -> list[Column]:
    """Those that follow the box in its own output, apart from the score and the class."""
    last = layout.box[-1]
    after = [Column(last.output, index, last.width) for index in range(last.index + 1, last.width)]
    after = [column for column in after if column not in (layout.score, layout.label)]
    return after if any(column.read(outputs).any() for column in after) else []


def _describe_extra_columns(tail: Tail, layout: RowLayout, extra: list[Column], outputs: Feeds, form: Boxes) -> Extras:
    values = np.stack([column.read(outputs) for column in (*layout.box, *extra)], axis=1)
    values = values[layout.score.read(outputs) > 0]
    extras = describe_extras(tail, values[:, 4:], values[:, :4], form)
    if not extras.fields:  # they may be part of the score
        raise Unreadable(f"nothing shows what the {len(extra)} other values in each of its rows mean")
    return extras


def _form(tail: Tail, boxes: np.ndarray) -> Boxes:
    """Final rows do not show whether x or y comes first, but the grid of boxes that they were picked from does."""
    form = box_form(boxes, tail.input.size, in_grid=False)
    for table in _tables_holding(tail, boxes):
        if order := grid_order(table, form):
            return replace(form, order=order)
    # A second stage moves its boxes off the grid. Each framework has its own input layout, units and order.
    channels_last = tail.input.axes.endswith("c")
    if channels_last != (form.units == "fractions") and not tail.flow.has_queries:
        raise Unreadable("nothing shows whether its boxes start with x or with y")
    return replace(form, order="yx" if channels_last and not tail.flow.has_queries else "xy")


def _tables_holding(tail: Tail, boxes: np.ndarray) -> Iterator[np.ndarray]:
    """The tensors [N,4] from before any choice that hold most of `boxes`, apart from those cut off at an edge."""
    whole = boxes[((boxes > boxes.min()) & (boxes < boxes.max(axis=0))).all(axis=1)][:20]
    for name in tail.values:
        if tail.holds_floats(name) and tail.shape(name)[-1:] == (4,) and name not in tail.flow.chosen:
            table = tail.values[name].reshape(-1, 4)[: tail.size(name) // 4 // tail.batch]
            held = [np.isclose(table, box, rtol=1e-4).all(axis=1).any() for box in whole]
            if 2 * sum(held) > len(held):
                yield table


def _class_count(tail: Tail, layout: RowLayout, seen: np.ndarray) -> int:
    """Enough for any class number, judged by what picks the class, or else by the widest layer of probabilities."""
    feeding = topology.upstream(tail.flow.made_by, [layout.score.output], stop=tail.flow.body)
    pickers = [node for node in tail.flow.tail if node.op_type == "ArgMax" and node.output[0] in feeding]
    if len(pickers) == 1:
        return tail.shape(pickers[0].input[0])[topology.attributes(pickers[0]).get("axis", 0)] + int(seen.min() > 0)
    counts = []
    for node in tail.flow.tail:
        shape = tail.shape(node.output[0])
        if node.op_type in ("Softmax", "Sigmoid") and node.output[0] in feeding and len(shape) > 1:
            width = shape[1] if len(shape) == 4 else shape[-1]
            may_count_from_one = node.op_type == "Sigmoid" and seen.min() > 0  # a softmax has a column for 0
            counts.append(width + 1 if may_count_from_one else width)
    if not counts:
        raise Unreadable(Message("nothing shows how many classes it has, unless {--names} lists them"))
    return max(counts)


def _table(tail: Tail, editor: Editor, layout: RowLayout, extra: list[Column], count: int) -> Tensor:
    """[B,count,w]: box, score, class and the `extra` columns, padded with zeros."""
    padded = tail.shape(layout.score.output)[:1] == (tail.batch,) and len(tail.shape(layout.score.output)) > 1
    if tail.batch > 1 and not padded:
        raise Unreadable("its rows come as a plain list, which can be read only with a batch of 1")

    def side_by_side(columns: Sequence[Column]) -> Tensor:
        name, axis = columns[0].output, int(padded)
        rank = len(tail.shape(name))
        longer = editor.tensor(name).cast(FLOAT).pad([0] * rank, [count if each == axis else 0 for each in range(rank)])
        rows = longer.slice(0, count, axis).reshape(-1, count, columns[0].width)
        return rows.take([column.index for column in columns], 2)

    scores = side_by_side([layout.score])
    parts = [side_by_side(layout.box), scores, side_by_side([layout.label]) if layout.label else scores * 0.0]
    return editor.g.concat([*parts, side_by_side(extra)] if extra else parts, 2)
