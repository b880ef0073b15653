"""Writing to a terminal: a progress bar on standard error, and users' text without its control characters."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")

_SHOWN: list[Any] = []  # the display, while there is one: a bar that opens inside another joins it


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int | None], object]]:
    """A function to call with how many items are done, and of how many if that is known."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with ExitStack() as stack:
        if not _SHOWN:
            shown = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
            _SHOWN.append(stack.enter_context(shown))
            stack.callback(_SHOWN.clear)
        (bar,) = _SHOWN
        task = bar.add_task(description, total=None)
        stack.callback(bar.remove_task, task)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    with progress_bar(description) as show:
        for done, item in enumerate(items):
            show(done, len(items))
            yield item


def escape_controls(text: object) -> str:
    """`text` on one line, with control characters spelled out as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
