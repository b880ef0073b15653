"""Cutting a model just before its TopK or NMS, so that ours can take its place."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from nms_onnx.importers.end2end.assembling import Cut, Part, as_rows, assemble, describe_left_out
from nms_onnx.importers.end2end.boxes import box_form, in_pixels
from nms_onnx.importers.end2end.hoisting import Hoister, Table, find_batch_tensor, find_tables
from nms_onnx.importers.end2end.rows import (
    MARKS,
    Column,
    RowLayout,
    class_column,
    columns_beside,
    find_marked_scores,
    four_in_a_row,
)
from nms_onnx.importers.end2end.rules import Harness, Planted, check_rules, find_rules, repeats_boxes
from nms_onnx.importers.end2end.scores import DenseScores, dense_scores
from nms_onnx.importers.end2end.size_inputs import SizeInputs, feed_from_graph, find_size_inputs
from nms_onnx.importers.end2end.tail import Experiment, Tail, Unreadable
from nms_onnx.ir.editor import Editor
from nms_onnx.ir.operators import QUANTISERS
from nms_onnx.ir.running import Feeds
from nms_onnx.passes.repair import COARSE_STEP
from nms_onnx.verification.original import COMPARED_ROWS, best_first, relax_selection
from nms_onnx.verification.tapping import threshold_passing


def replace_selection(tail: Tail) -> Cut:
    tables, count, sizes = _tables_at_true_size(tail)
    scores = dense_scores(tail, count)
    origins = Origins(tail, scores, tables)
    editor, size = Editor(tail.loaded.proto, "dense"), tail.input.size
    parts = origins.parts(editor)
    form = box_form(parts[0].values, size, in_grid=not tail.flow.has_queries)
    head = assemble(tail, editor, parts, form, scores, origins.used, origins.classes.start)
    read = origins.layout.read_pixels
    boxes = in_pixels(np.hstack([part.values for part in parts]) if head.task.rotated else parts[0].values, form, size)
    harness = Harness(
        lambda planted: read(origins.respond(planted), head, size),
        boxes,
        origins.classes,
        origins.survivor,
        origins.most_rows,
    )
    rules = find_rules(tail, harness)
    check_rules(harness, rules)
    real = scores.read(tail)[:, origins.used]
    needs_nms = rules.iou is not None or (not tail.flow.has_queries and repeats_boxes(harness, real))

    relaxed = tail.editor()
    relax_selection(relaxed, tail.loaded, rules.conf, threshold_passing(real.max(axis=1), COMPARED_ROWS))
    rows = best_first(read(tail.experiment(tail.flow.outputs, editor=relaxed)({}), head, size))
    after_scores = tail.flow.downstream(scores.names)
    steps = [
        tail.number(x.input[1]) or 0 for x in tail.flow.tail if x.op_type in QUANTISERS and x.input[0] in after_scores
    ]
    notes, removed = feed_from_graph(tail, editor, sizes)
    notes = describe_left_out(origins.unread_outputs(with_extras=head.task.extra is not None)) + notes
    step = max((step for step in steps if step <= COARSE_STEP), default=0)
    return Cut(editor, head, rules, notes, removed, needs_nms, rows, read, score_step=step)


def _tables_at_true_size(tail: Tail) -> tuple[list[Table], int, SizeInputs]:
    """The tables with a row for each box, once any size input is fed rightly; the number of boxes; those inputs."""
    tables = find_tables(tail)
    boxes = next((table for table in tables if table.values.ndim > 1 and table.values.shape[-1] == 4), None)
    if boxes is None:
        raise Unreadable("its boxes exist only for the rows that it picks")
    count = boxes.values.shape[0] if boxes.values.ndim == 2 else boxes.values.size // 4 // tail.batch
    in_grid = not tail.flow.has_queries
    sizes = find_size_inputs(tail, lambda given: boxes.rerun(given).reshape(-1, 4)[:count], in_grid)
    return [table._replace(values=table.rerun({})) for table in tables if count in table.values.shape], count, sizes


class OnlyShortens(Exception):
    """The model picks its best boxes but returns all their scores, so it has an ordinary head with fewer rows."""


class _Origin(NamedTuple):
    table: int
    column: int


class Origins:
    """Of the scores' columns, those in `used` come out. The class that is returned is the column plus `shift`."""

    def __init__(self, tail: Tail, scores: DenseScores, tables: list[Table]) -> None:
        self.tail, self.scores, self._tables = tail, scores, tables
        self._experiment = tail.experiment(tail.flow.outputs, scores.names)
        self._values = [self._first_image(table) for table in tables]
        boxes = np.resize(np.random.default_rng(0).permutation(scores.boxes), len(MARKS))
        columns = np.resize([scores.classes // 2, scores.classes - 1, 0, min(1, scores.classes - 1)], len(MARKS))
        outputs = self._respond(list(zip(boxes, columns, MARKS, strict=True)))
        score = self._score_column(outputs)
        label = class_column(score, outputs)
        real = score.read(outputs) > 1e-6
        marks = np.abs(score.read(outputs)[real, None] - MARKS).argmin(axis=1)
        self.survivor = int(boxes[marks[0]])
        self._rows_for_marks = len(real)

        shifts = np.unique((label.read(outputs)[real] if label else 0) - columns[marks])
        first = 0 if self._comes_out(0, score) else 1
        stop = scores.classes if self._comes_out(-1, score) else scores.classes - 1
        if len(shifts) > 1 or first + shifts[0] < 0:
            raise Unreadable("its class numbers do not follow the columns of its scores")
        self.used, self.shift = range(first, stop), int(shifts[0])

        others = [column for column in columns_beside(score, outputs) if column != label]
        found = {column: self._origin(column.read(outputs)[real], boxes[marks]) for column in others}
        self._origins = {column: origin for column, origin in found.items() if origin}
        self.layout = RowLayout(score, label, four_in_a_row(list(self._origins)))
        self._filled = [column for column in others if column.read(outputs)[real].any()]

    @property
    def classes(self) -> range:
        return range(self.used.start + self.shift, self.used.stop + self.shift)

    def unread_outputs(self, with_extras: bool) -> list[str]:
        """Those with a column that we will not return."""
        read = self._origins if with_extras else self.layout.box
        return sorted({column.output for column in self._filled if column not in read})

    def respond(self, planted: Planted) -> Feeds:
        """The model's outputs for these scores, whose classes are numbered as it returns them."""
        return self._respond([(box, label - self.shift, score) for box, label, score in planted])

    def most_rows(self, crowd: Planted) -> tuple[int, bool]:
        """How many rows it returns for `crowd` if nothing is suppressed, and whether it pads a few to that number."""
        editor = self.tail.editor()
        relax_selection(editor, self.tail.loaded, None, 0.5)
        run = self.tail.experiment(self.tail.flow.outputs, self.scores.names, editor)
        outputs = self._respond([(box, label - self.shift, score) for box, label, score in crowd], run)
        rows = len(self.layout.score.read(outputs))
        is_padded = rows == self._rows_for_marks
        return rows // self.tail.batch if is_padded else len(self.layout.read(outputs)), is_padded

    def parts(self, editor: Editor) -> list[Part]:
        """The boxes and, if the model returns more for each, the rest."""
        extras = [column for column in self._origins if column not in self.layout.box]
        hoister = Hoister(self.tail, editor)
        return [self._part(hoister, columns) for columns in (list(self.layout.box), extras) if columns]

    def _respond(self, planted: Planted, run: Experiment | None = None) -> Feeds:
        values = np.zeros((self.scores.boxes, self.scores.classes), np.float32)
        for box, column, score in planted:
            values[box, column] = score
        return (run or self._experiment)(self.scores.feeds(self.tail, values))

    def _part(self, hoister: Hoister, columns: list[Column]) -> Part:
        origins = [self._origins[column] for column in columns]
        pieces = [
            self._piece(hoister, table, [origin.column for origin in run])
            for table, run in groupby(origins, lambda origin: origin.table)
        ]
        tensor = hoister.editor.g.concat([piece.tensor for piece in pieces], 2)
        return Part(tensor, np.hstack([piece.values for piece in pieces]))

    def _piece(self, hoister: Hoister, table: int, columns: list[int]) -> Part:
        values = self._values[table]
        tensor, shape = hoister.every_row(self._tables[table].name), self._tables[table].values.shape
        if tensor.name in self.tail.values:
            tensor = hoister.editor.tensor(find_batch_tensor(self.tail, tensor.name))
            shape = self.tail.shape(tensor.name)
        if np.prod(shape) != values.size * self.tail.batch:
            raise Unreadable("it treats each image of its batch apart")
        tensor = as_rows(self.tail, tensor, shape, self.scores.boxes)
        is_whole = columns == list(range(values.shape[1]))
        return Part(tensor if is_whole else tensor.take(columns, 2), values[:, columns])

    def _first_image(self, table: Table) -> np.ndarray:
        is_batch = table.values.shape[:2] == (self.tail.batch, self.scores.boxes)
        return (table.values[0] if is_batch else table.values).reshape(self.scores.boxes, -1)

    def _score_column(self, outputs: Feeds) -> Column:
        found = find_marked_scores(outputs)
        if not found:
            raise Unreadable("it changes its scores after it has picked the boxes")
        shape = outputs[found[0].output].shape
        is_table = found[0].width == 1 and len(shape) == 3 and self.scores.classes in shape[1:] and min(shape[1:]) > 1
        if is_table or len({column.output for column in found}) < len(found):
            raise OnlyShortens
        return found[0]

    def _comes_out(self, column: int, score: Column) -> bool:
        """A background column never does."""
        return bool((score.read(self._respond([(self.survivor, column, MARKS[0])])) > 0.5).any())

    def _origin(self, returned: np.ndarray, boxes: np.ndarray) -> _Origin | None:
        for table, values in enumerate(self._values):
            matches = np.flatnonzero(np.isclose(values[boxes], returned[:, None], rtol=1e-5, atol=1e-6).all(axis=0))
            if len(matches):
                return _Origin(table, int(matches[0]))
        return None
