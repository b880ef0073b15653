"""What `tune` returns for a time budget, and the chart of it."""

from dataclasses import dataclass
from math import floor
from pathlib import Path
from typing import Any

from nms_onnx.evaluation.budget.scoring import Figure
from nms_onnx.runtime.draw.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, Dot, Line, Panel, draw_panels, round_axis
from nms_onnx.runtime.draw.pictures import save_picture
from nms_onnx.runtime.media.sources import Source

_COLOURS = (BLUE, ORANGE, GREEN, PURPLE)


@dataclass(frozen=True)
class TradeOff:
    """One model that was written, timed and scored."""

    options: dict[str, Any]  # `append(model, **options)` gives this model
    size: tuple[int, int]  # of the network, before any padding is trimmed
    form: str  # "float", "float + cascade" or "int8"
    ms: float  # for one photo
    ratio: float  # its speed over the original's
    meets_budget: bool
    accuracy: Figure
    by_size: tuple[Figure, ...]  # these two leave out what the photos have too few objects of
    by_class: tuple[Figure, ...]


@dataclass(frozen=True)
class BudgetTuning:
    measure: str  # of accuracy: "AP", or "agreement" with the original
    original_ms: float
    original_accuracy: float
    budget_ms: float
    rows: tuple[TradeOff, ...]  # the slowest first
    best: int  # the index of the most accurate row that meets the budget, or else of the fastest
    ties: tuple[int, ...]  # other rows that meet the budget, and that the photos cannot tell from the best
    options: dict[str, Any]  # those of the best row
    photos: int
    notes: tuple[str, ...]
    skipped: tuple[str, ...]  # why each unusable photo was left out
    path: Path | None = None  # where the best model was saved


def save_trade_offs(path: Path, tuning: BudgetTuning, photo: Source) -> None:
    """Draw accuracy against speed. Only those who can read `photo`, one of the user's, can read the picture."""
    lines, dots = [], [Dot(GREY, 1, tuning.original_accuracy, "original")]
    for form, colour in zip(sorted({row.form for row in tuning.rows}), _COLOURS, strict=False):
        rows = {number: row for number, row in enumerate(tuning.rows) if row.form == form}
        lines.append(Line(form, colour, [x.ratio for x in rows.values()], [x.accuracy.value for x in rows.values()]))
        for number, row in rows.items():
            is_chosen = number == tuning.best and row.meets_budget
            dots.append(Dot(colour, row.ratio, row.accuracy.value, str(number + 1), row.accuracy.margin, is_chosen))
    values = [row.accuracy.value + sign * row.accuracy.margin for row in tuning.rows for sign in (-1, 1)]
    values.append(tuning.original_accuracy)
    y_range, wanted = round_axis(max(0, min(values)), min(100, max(values))), tuning.original_ms / tuning.budget_ms
    lines.append(Line("budget", GREY, [wanted, wanted], y_range))
    x_end = floor(2 * max(1, wanted, tuning.rows[-1].ratio) + 1) / 2
    panel = Panel("speed over the original's", tuning.measure, x_end, lines, dots, y_range)
    title = f"{tuning.photos:,} photos. Numbers are the table's rows, and the best is circled."
    save_picture(path, draw_panels([panel], title), photo)
