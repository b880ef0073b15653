"""Cutting a model just before its TopK or NMS, so that ours can take its place."""

from dataclasses import dataclass

import numpy as np

from nms_onnx.finished.assembling import Part, as_rows, assemble, describe_extras
from nms_onnx.finished.boxes import box_form, in_pixels
from nms_onnx.finished.checking import on_planted_pairs
from nms_onnx.finished.feeding import feed_from_graph, find_size_inputs
from nms_onnx.finished.habits import Garden, Planted, find_habits
from nms_onnx.finished.hoisting import Hoister, Table, batched, find_tables
from nms_onnx.finished.results import Cut
from nms_onnx.finished.rows import (
    MARKS,
    Column,
    RowLayout,
    Rows,
    class_column,
    columns_beside,
    four_in_a_row,
    marked_scores,
)
from nms_onnx.finished.scores import DenseScores, dense_scores
from nms_onnx.finished.trial import Trial, Unreadable
from nms_onnx.host.probe import Feeds
from nms_onnx.ir.editor import Editor


class OnlyShortens(Exception):
    """The model picks its best boxes but returns all their scores, so it has an ordinary head with fewer rows."""


@dataclass(frozen=True)
class _Source:
    """Where a column of the outputs comes from."""

    table: int
    index: int


def replace_selection(trial: Trial) -> Cut:
    tables = find_tables(trial)
    plain = next((table for table in tables if table.values.shape[-1:] == (4,)), None)
    if plain is None:
        raise Unreadable("its boxes exist only for the rows that it picks")
    count = plain.values.shape[-2] if plain.values.ndim < 4 else plain.values.size // 4 // trial.batch
    swap = [1, 0, 3, 2] if box_form(plain.values.reshape(-1, 4)[:count]).order == "yx" else [0, 1, 2, 3]
    sizes = find_size_inputs(trial, lambda given: _rerun(plain, given).reshape(-1, 4)[:, swap])
    tables = [table._replace(values=_rerun(table, {})) for table in tables if count in table.values.shape]
    reading = _Reading(trial, dense_scores(trial, count), tables)

    editor = Editor(trial.host.proto, "dense")
    parts = reading.parts(editor)
    rotated = len(parts) > 1 and describe_extras(trial, parts[1].values).fields == ("angle",)
    form = box_form(parts[0].values, "centre" if rotated else None)
    head = assemble(trial, editor, parts, form, reading.scores, reading.used, reading.used.start + reading.shift)
    notes: list[str] = []
    feed_from_graph(trial, editor, sizes, notes)

    def read(outputs: Feeds) -> Rows:
        rows = reading.layout.read(outputs)
        if rotated or not len(rows.boxes):
            return rows
        return rows._replace(boxes=in_pixels(rows.boxes, form, trial.network.size))

    boxes = in_pixels(np.hstack([part.values for part in parts[: 1 + rotated]]), form, trial.network.size)
    classes = range(reading.used.start + reading.shift, reading.used.stop + reading.shift)
    garden = Garden(lambda planted: read(reading.respond(planted, reading.shift)), boxes, classes, reading.survivor)
    habits = find_habits(trial, garden)
    agreed = on_planted_pairs(garden, habits)
    if not agreed.holds:
        raise Unreadable(f"it keeps other boxes than plain NMS does ({agreed.same} of {agreed.total} are the same)")
    needs_nms = habits.iou is not None or reading.layout.label is None
    return Cut(editor, head, habits, notes, needs_nms, read, agreed)


def _rerun(table: Table, given: Feeds) -> np.ndarray:
    return next(iter(table.rerun(given).values()))


class _Reading:
    """How the outputs' columns follow from the tables, seen by planting a few scores that can be told apart."""

    def __init__(self, trial: Trial, scores: DenseScores, tables: list[Table]) -> None:
        self.trial, self.scores, self.tables = trial, scores, tables
        self._experiment = trial.experiment(trial.flow.outputs, scores.names)
        self._values = [self._first_image(table) for table in tables]
        random = np.random.default_rng(0)
        boxes = np.resize(random.permutation(scores.boxes), len(MARKS))
        columns = np.resize([scores.classes // 2, scores.classes - 1, 0, min(1, scores.classes - 1)], len(MARKS))
        outputs = self.respond(list(zip(boxes, columns, MARKS, strict=True)))
        score = self._score_column(outputs)
        real = score.read(outputs) > 1e-6
        which = np.abs(score.read(outputs)[real, None] - MARKS).argmin(axis=1)
        label = class_column(score, outputs)

        shifts = np.unique((label.read(outputs)[real] if label else 0) - columns[which])
        if len(shifts) > 1:
            raise Unreadable("its class numbers do not follow the columns of its scores")
        self.shift, self.survivor = int(shifts[0]), int(boxes[which[0]])
        self.used = range(not self._is_class(0, score), scores.classes - (not self._is_class(-1, score)))
        if self.used.start + self.shift < 0:
            raise Unreadable("it returns negative class numbers")
        others = [column for column in columns_beside(score, outputs) if column != label]
        found = {column: self._source(column.read(outputs)[real], boxes[which]) for column in others}
        self.sources = {column: source for column, source in found.items() if source}
        self.layout = RowLayout(score, label, four_in_a_row(list(self.sources)))

    def respond(self, planted: Planted, shift: int = 0) -> Feeds:
        values = np.zeros((self.scores.boxes, self.scores.classes), np.float32)
        for box, label, score in planted:
            values[box, label - shift] = score
        return self._experiment(self.scores.feeds(self.trial, values))

    def parts(self, editor: Editor) -> list[Part]:
        """The boxes and, if the model returns more for each, the rest."""
        extras = [column for column in self.sources if column not in self.layout.box]
        hoister = Hoister(self.trial, editor)
        return [self._part(hoister, columns) for columns in (list(self.layout.box), extras) if columns]

    def _part(self, hoister: Hoister, columns: list[Column]) -> Part:
        sources = [self.sources[column] for column in columns]
        pieces = []
        for number in dict.fromkeys(source.table for source in sources):
            table, indices = self.tables[number], [source.index for source in sources if source.table == number]
            tensor, shape = hoister.every_row(table.name), table.values.shape
            if tensor.name in self.trial.values:
                tensor = hoister.editor.tensor(batched(self.trial, tensor.name))
                shape = self.trial.shape(tensor.name)
            if np.prod(shape) != self._values[number].size * self.trial.batch:
                raise Unreadable("it treats each image of its batch apart")
            tensor = as_rows(self.trial, tensor, shape, self.scores.boxes)
            whole = indices == list(range(self._values[number].shape[1]))
            pieces.append(Part(tensor if whole else tensor.take(indices, 2), self._values[number][:, indices]))
        tensor = hoister.editor.g.concat([piece.tensor for piece in pieces], 2)
        return Part(tensor, np.hstack([piece.values for piece in pieces]))

    def _first_image(self, table: Table) -> np.ndarray:
        is_batch = table.values.ndim > 1 and table.values.shape[:2] == (self.trial.batch, self.scores.boxes)
        return (table.values[0] if is_batch else table.values).reshape(self.scores.boxes, -1)

    def _score_column(self, outputs: Feeds) -> Column:
        found = marked_scores(outputs)
        if not found:
            raise Unreadable("it changes its scores after it has picked the boxes")
        flat = found[0].width == 1 and outputs[found[0].output].shape[-1:] == (self.scores.classes,)
        if len({column.output for column in found}) < len(found) or (
            flat and outputs[found[0].output].ndim > 2 and self.scores.classes > 1
        ):
            raise OnlyShortens
        return found[0]

    def _is_class(self, column: int, score: Column) -> bool:
        """A background column never comes out."""
        return bool((score.read(self.respond([(self.survivor, column, MARKS[0])])) > 0.5).any())

    def _source(self, returned: np.ndarray, boxes: np.ndarray) -> _Source | None:
        for number, values in enumerate(self._values):
            matches = np.flatnonzero(np.isclose(values[boxes], returned[:, None], rtol=1e-5, atol=1e-6).all(axis=0))
            if len(matches):
                return _Source(number, int(matches[0]))
        return None
