"""`nms-onnx tune`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nms_onnx.cli import shared, terminal
from nms_onnx.cli.models import Anchors, Force, HeadName, Names
from nms_onnx.cli.options import as_keywords, with_options
from nms_onnx.cli.shared import QUALITY_COLUMNS, Providers, Threads, allow_large_photos, format_quality, report_skipped
from nms_onnx.spec.options import flag
from nms_onnx.spec.settings import OPTIONS, Settings

if TYPE_CHECKING:
    from nms_onnx.evaluation.tuning.report import Tuning

_SHOWN_CONFIGS = 4


@with_options(key for key in OPTIONS if key not in ("conf", "class_conf"))
def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX detector, with or without NMS.")],
    data: shared.Data = None,
    split: shared.Split = None,
    images: shared.Images = None,
    labels: shared.Labels = None,
    precision: Annotated[
        float | None, typer.Option(metavar="0..1", help="Aim for this precision, with the best recall.")
    ] = None,
    recall: Annotated[
        float | None, typer.Option(metavar="0..1", help="Aim for this recall, with the best precision.")
    ] = None,
    output: Annotated[str | None, typer.Option("-o", "--output", metavar="OUT", help="Save the tuned model.")] = None,
    force: Force = False,
    draw: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw the curves.")] = None,
    head: HeadName = None,
    anchors: Anchors = None,
    names: Names = None,
    provider: Providers = None,
    threads: Threads = None,
    json: terminal.JsonFlag = False,
    **options: Any,
) -> None:
    """Choose --conf and --iou from labelled photos. It aims for the best F1, and tries each --method."""
    from nms_onnx.evaluation.tuning import api

    allow_large_photos()
    keywords: dict[str, Any] = as_keywords(options) | {"head": head, "anchors": anchors, "names": names}
    keywords |= {"precision": precision, "recall": recall, "output": output, "force": force, "draw": draw}
    tuning = api.tune(model, images, labels, data=data, split=split, providers=provider, threads=threads, **keywords)
    if json:
        terminal.print_json(tuning)
    else:
        _print(tuning, model)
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
    command = ["nms-onnx", "append", str(model), *_as_flags(_reset_class_thresholds(tuning))]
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
    words = _as_flags({key: value for key, value in options.items() if key != "class_conf" and value != usual.get(key)})
    own = len(options["class_conf"])
    return " ".join(words) + (f", and {own} by class" if own else "")


def _as_flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for key, value in options.items():
        if isinstance(value, bool):
            words.append(flag(key if value else f"no_{key}"))
        elif isinstance(value, Mapping):
            words += [flag(key), ",".join(f"{name}={conf:g}" for name, conf in value.items())] if value else []
        else:
            words += [flag(key), ",".join(f"{each:g}" for each in value) if isinstance(value, tuple) else str(value)]
    return words
