"""Doing the next pieces of work on other threads while the caller uses the last, in order and in flat memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from threading import Condition, Thread
from time import monotonic
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")

_LONGEST_HOLD = 1.0  # seconds, after which `take_newest` stops waiting for a newer item


def map_ahead(work: Callable[[Item], Made], items: Iterable[Item], threads: int = 1) -> Generator[Made, None, None]:
    """`map(work, items)`, with `threads` at work on the results that come next.

    If `items` fails, the results of those that it gave come before the error, as they would from `map`.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Made]] = deque()
    failures: list[Exception] = []
    try:
        for item in _until_failure(items, failures):
            pending.append(pool.submit(work, item))
            while pending and (len(pending) > threads or pending[0].done()):  # a camera's next item may be far off
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
    if failures:
        raise failures[0]


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size`, and then the rest, which also comes before any error from `items`."""
    failures: list[Exception] = []
    batch = []
    for item in _until_failure(items, failures):
        batch.append(item)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield batch
    if failures:
        raise failures[0]


def iterate_in_thread(items: Generator[Item, None, None], timeout: float | None) -> Generator[Item, None, None]:
    """Yield `items`, each made on another thread when it is asked for, so that Ctrl-C can end a wait in native code.

    Raises TimeoutError if one takes over `timeout` seconds. Nothing waits for the thread after that or after Ctrl-C,
    not even the program's exit. It closes `items` once it is free.
    """
    requests: SimpleQueue[Future[Item] | None] = SimpleQueue()

    def serve() -> None:
        with closing(items):
            while request := requests.get():
                try:
                    request.set_result(next(items))
                except BaseException as error:
                    request.set_exception(error)

    Thread(target=serve, daemon=True).start()
    try:
        while True:
            requests.put(request := Future[Item]())
            if isinstance(request.exception(timeout), StopIteration):
                return
            yield request.result()
    finally:
        requests.put(None)


def take_newest(
    items: Generator[Item, None, None], count: int, hold: Callable[[Item], float]
) -> Generator[list[Item], None, None]:
    """Go through `items` on another thread, and yield the newest 1 to `count` that came since the last request.

    Older ones are dropped. `hold` gives the seconds for which to wait in case a newer item follows this one. The last
    item is always yielded, and then any error is raised. Once this generator is closed, the thread closes `items` as
    soon as it is free. Nothing waits for that.
    """
    newest, changed, ended = deque[Item](maxlen=count), Condition(), False
    failures: list[Exception] = []

    def collect() -> None:
        nonlocal ended
        with closing(items):
            for item in _until_failure(items, failures):
                with changed:
                    if ended:
                        return
                    newest.append(item)
                    changed.notify()
        with changed:
            ended = True
            changed.notify()

    Thread(target=collect, daemon=True).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: newest or ended)
                if not newest:
                    break
                deadline = monotonic() + _LONGEST_HOLD
                while monotonic() < deadline and (seconds := hold(newest[-1])) and changed.wait(seconds):
                    pass
                taken = list(newest)
                newest.clear()
            yield taken
    finally:
        ended = True
    if failures:
        raise failures[0]


def _until_failure(items: Iterable[Item], failures: list[Exception]) -> Iterator[Item]:
    try:
        yield from items
    except Exception as error:
        failures.append(error)
