"""Everything printed goes through here, so that users' text stays text: no markup, no terminal escapes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

from nms_onnx.core.console import escape_controls
from nms_onnx.core.errors import with_flags

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def visible(text: object) -> str:
    """Return `text` as one harmless line, with its options as flags."""
    return escape_controls(with_flags(text))


def say(text: str = "") -> None:
    print(_lines(text))


def complain(text: str) -> None:
    print(_lines(text), file=sys.stderr)


def print_json(report: Any) -> None:
    """Print dataclasses, structs and plain values as JSON."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(report, enc_hook=with_flags), indent=2))


def print_facts(facts: Iterable[tuple[str, object]]) -> None:
    """Print labelled lines. A label is left out where it repeats the one above."""
    previous = None
    for label, text in facts:
        print(f"{'' if label == previous else label:<14}{visible(text)}")
        previous = label


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Print aligned columns: the first `text_columns` to the left, the rest to the right."""
    from rich.cells import cell_len

    table = [[visible(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [cell + gaps[i] if i < text_columns else gaps[i] + cell for i, cell in enumerate(row)]
        print("  ".join(cells).rstrip())


def _lines(text: str) -> str:
    return "\n".join(map(visible, with_flags(text).split("\n")))
