"""What `nms-onnx tune --faster` and `--ms` print."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nms_onnx.cli import terminal
from nms_onnx.cli.shared import as_flags

if TYPE_CHECKING:
    from nms_onnx.evaluation.budget.report import BudgetTuning, TradeOff
    from nms_onnx.evaluation.budget.scoring import Figure

_SHOWN_CLASSES = 5
_LEGENDS = {
    "AP": "Changes are in points of AP.",
    "agreement": "With no labels, models are compared with the original. A size's change is the percentage of the "
    "original's\ndetections that are missed, and some always are, since scores near the threshold cross it.",
}


def print_trade_offs(tuning: "BudgetTuning", model: Path) -> None:
    sizes = [figure.name for figure in tuning.rows[0].by_size]
    header = ("", "size", "form", "ms", "speed", "fits", tuning.measure, "change", *sizes)
    original = ["", "original", "", f"{tuning.original_ms:.1f}", "1.00x", "", f"{tuning.original_accuracy:.1f}"]
    rows = [[str(number), *_list_cells(row)] for number, row in enumerate(tuning.rows, 1)]
    terminal.print_table(header, [original + [""] * (1 + len(sizes)), *rows], text_columns=3)
    terminal.say(f"\n{_LEGENDS[tuning.measure]}\n~ marks a change that these {tuning.photos:,} photos cannot show.\n")
    for number, row in enumerate(tuning.rows, 1):
        output = tuning.path if number == tuning.best + 1 and tuning.path else f"{model.stem}_{number}.onnx"
        command = ["nms-onnx", "append", str(model), *as_flags(row.options), "-o", str(output)]
        terminal.say(f"{number:<{len(str(len(rows)))}}  {terminal.visible(shlex.join(command))}")
    terminal.say()
    terminal.print_facts(_list_facts(tuning))


def _list_cells(row: "TradeOff") -> list[str]:
    speed = [f"{row.ms:.1f}", f"{row.ratio:.2f}x", "yes" if row.meets_budget else "no"]
    overall = _format_change(row.accuracy) + f" +/- {row.accuracy.margin:.1f}" * bool(row.accuracy.margin)
    accuracy = [f"{row.accuracy.value:.1f}", overall, *map(_format_change, row.by_size)]
    return [f"{row.size[0]}x{row.size[1]}", row.form, *speed, *accuracy]


def _format_change(figure: "Figure") -> str:
    return f"{figure.change:+.1f}" if figure.is_clear else "~"


def _list_facts(tuning: "BudgetTuning") -> Iterator[tuple[str, object]]:
    best = tuning.rows[tuning.best]
    times = f"{best.ms:.2f} ms against a budget of {tuning.budget_ms:.2f} ms, {best.ratio:.2f}x the original's speed"
    yield "Best" if best.meets_budget else "Closest", f"row {tuning.best + 1}: {times}"
    if tuning.ties:
        rows = ", ".join(str(number + 1) for number in tuning.ties)
        yield "Best", f"the photos cannot tell its accuracy from that of row{'s' * (len(tuning.ties) > 1)} {rows}"
    for label, figures in (("By size", best.by_size), ("By class", best.by_class)):
        losses = sorted((each for each in figures if each.is_clear and each.change < 0), key=lambda x: x.change)
        for each in losses[:_SHOWN_CLASSES]:
            yield label, _describe_loss(each, tuning.measure)
        if len(losses) > _SHOWN_CLASSES:
            yield label, f"and {len(losses) - _SHOWN_CLASSES} more, which --json lists"
        if not losses:
            yield label, "no loss is past its margin of error" if figures else "too few objects to tell"
    yield from (("Note", note) for note in tuning.notes)
    if tuning.path:
        yield "Saved", f"{tuning.path}, verified. Time it on the real device with `nms-onnx bench`"
    elif best.meets_budget:
        yield "Next", f"save it with command {tuning.best + 1}, or give `tune` -o OUT"


def _describe_loss(figure: "Figure", measure: str) -> str:
    if measure == "AP":
        return f"{figure.name}: AP falls from {figure.value - figure.change:.1f} to {figure.value:.1f}"
    return f"{figure.name}: misses {-figure.change:.0f}% of what the original finds"
