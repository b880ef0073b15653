"""`nms-onnx tune`."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import shared, terminal
from nms_onnx.cli.models import Anchors, Force, HeadName, Names
from nms_onnx.cli.options import as_keywords, with_options
from nms_onnx.cli.shared import (
    QUALITY_COLUMNS,
    Providers,
    Threads,
    allow_large_photos,
    as_flags,
    format_quality,
    report_skipped,
)
from nms_onnx.cli.tune_budget import print_trade_offs
from nms_onnx.spec.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from nms_onnx.evaluation.tuning.report import Tuning

_SHOWN_CONFIGS = 4


@with_options(OPTIONS)
def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX detector, with or without NMS.")],
    data: shared.Data = None,
    split: shared.Split = None,
    images: Annotated[
        Path | None,
        typer.Option(metavar="PHOTOS", help="Instead of --data: photos. A time budget takes a video too."),
    ] = None,
    labels: shared.Labels = None,
    precision: Annotated[
        float | None, typer.Option(metavar="0..1", help="Aim for this precision, with the best recall.")
    ] = None,
    recall: Annotated[
        float | None, typer.Option(metavar="0..1", help="Aim for this recall, with the best precision.")
    ] = None,
    faster: Annotated[
        float | None, typer.Option(metavar="X", help="Instead, find the best model that is this many times as fast.")
    ] = None,
    ms: Annotated[
        float | None,
        typer.Option("--ms", metavar="MS", help="Or the best that takes this long on this CPU."),
    ] = None,
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="OUT", help="Save the tuned model.")] = None,
    force: Force = False,
    draw: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw a chart of the choices.")] = None,
    head: HeadName = None,
    anchors: Anchors = None,
    names: Names = None,
    provider: Providers = None,
    threads: Threads = None,
    json: terminal.JsonFlag = False,
    **options: Any,
) -> None:
    """Choose thresholds, or the best model for a time budget.

    With labels, it chooses --conf, --iou and --method for the best F1. With --faster or --ms, it chooses --size, --int8
    and --cascade instead, and labels are optional.
    """
    from nms_onnx.evaluation.tuning import api

    allow_large_photos()
    keywords: dict[str, Any] = as_keywords(options) | {"head": head, "anchors": anchors, "names": names}
    keywords |= {"precision": precision, "recall": recall, "output": output, "force": force, "draw": draw}
    keywords |= {"data": data, "split": split, "faster": faster, "ms": ms}
    show: Callable[[Any], None] = partial(print_trade_offs if faster or ms else _print, model=model)
    show = terminal.print_json if json else show
    with shared.print_before_failing(show):
        tuning = api.tune(model, images, labels, providers=provider, threads=threads, **keywords)
    show(tuning)
    report_skipped(tuning.skipped)


def _print(tuning: "Tuning", model: Path) -> None:
    named = {"before": tuning.before, "tuned": tuning.tuned}
    rows = [[name, _summarise_options(each.options), *format_quality(each.quality)] for name, each in named.items()]
    if tuning.held_out:
        what = "tuned on the other photos" + (", and not kept" if tuning.tuned == tuning.before else "")
        rows.append(["held out", what, *format_quality(tuning.held_out)])
    terminal.print_table((f"{tuning.photos:,} photos", "settings", *QUALITY_COLUMNS), rows, text_columns=2)
    if len(tuning.methods) > 1:
        terminal.say()
        rows = [[_summarise_options(each.options), *format_quality(each.quality)] for each in tuning.methods]
        terminal.print_table(("the best of each method", *QUALITY_COLUMNS), rows)
    if tuning.readings:
        terminal.say(
            f"\nThe file leaves open how it is read. Of {len(tuning.readings)} ways, these fit the labels best:"
        )
        rows = [[each.head, each.preprocessing, f"{each.fit:.1f}", str(each.photos)] for each in tuning.readings]
        terminal.print_table(("family", "photos prepared as", "fit", "photos"), rows[:_SHOWN_CONFIGS], text_columns=2)
    shared.print_notes(tuning.folder, {"": tuning.notes})
    command = ["nms-onnx", "append", str(model), *as_flags(_reset_class_thresholds(tuning))]
    if tuning.path:
        terminal.say(terminal.visible(f"Wrote {tuning.path}, as this command would:"))
        command += ["-o", str(tuning.path)]
    else:
        terminal.say("Save the tuned model with -o OUT, or with:")
    terminal.say(terminal.visible(shlex.join(command)))


def _reset_class_thresholds(tuning: "Tuning") -> dict[str, Any]:
    """No flag removes a class's stored threshold, so set any that is no longer needed to the shared one."""
    earlier = dict.fromkeys(tuning.before.options["class_conf"], tuning.options["conf"])
    return tuning.options | {"class_conf": earlier | tuning.options["class_conf"]}


def _summarise_options(options: Mapping[str, Any]) -> str:
    """Return the options as flags, without --method, --overlap and --agnostic where those have their defaults."""
    usual = {key: getattr(Settings(), key) for key in ("method", "overlap", "agnostic", "class_conf")}
    words = as_flags({key: value for key, value in options.items() if key != "class_conf" and value != usual.get(key)})
    own = len(options["class_conf"])
    return " ".join(words) + (f", and {own} by class" if own else "")
