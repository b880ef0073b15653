"""Which sizes and forms of a model to try for a time budget."""

from collections.abc import Callable, Mapping, Sequence
from math import lcm, log, prod
from typing import Any

from nms_onnx.core.console import progress_bar
from nms_onnx.core.errors import InputError, Message, VerificationError
from nms_onnx.evaluation.budget.trials import Trial
from nms_onnx.pipeline.api import Conversion
from nms_onnx.spec.record import Record

Size = tuple[int, int]
Runner = Callable[[dict[str, Any], Size], tuple[Trial, Conversion]]

_USUAL_STRIDE = 32
_SMALLEST_SHARE = 1 / 4  # of each side. Little is found below it
_SMALLEST_SIDE = 64
_USUAL_GROWTH, _LEAST_GROWTH = 0.7, 0.4  # time grows as this power of the area, since some work is the same at any size


def list_sizes(record: Record) -> list[Size]:
    """Return the model's own network size and the smaller ones of its shape, largest first."""
    assert record.input and record.head
    own = record.input.whole_size or record.input.size
    step, longest = lcm(_USUAL_STRIDE, record.input.stride or 1, *record.head.grid.strides), max(own)
    sides = range((longest - 1) // step * step, int(max(_SMALLEST_SIDE, _SMALLEST_SHARE * longest)) - 1, -step)

    def scale(side: int, new_longest: int) -> int:
        return step * max(1, round(side * new_longest / longest / step))

    return [own, *((scale(own[0], side), scale(own[1], side)) for side in sides)]


def spell_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


class BudgetSearch:
    """Finds, for each form of a model, the largest of `sizes` at which it has the speed `wanted` over the original."""

    def __init__(self, run: Runner, sizes: Sequence[Size], wanted: float) -> None:
        self._run, self._sizes, self.wanted = run, list(sizes), wanted
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.best_conversion: Conversion | None = None  # no other model is kept in memory

    def search(self, options: Mapping[str, Any], photos: Any, record: Record) -> None:
        """Try the model as it is, then in int8, and then in float with a cascade."""
        with progress_bar("Trying float, int8 and a cascade") as show:
            show(0, 3)
            self._search_form(options, self._sizes[0])
            show(1, 3)
            in_float = self.find_best()
            if not (record.int8 or record.cascade):
                once = {"int8_size": spell_size(self._sizes[0])} if self.trials[0].is_resizable else {}
                self._try_form("int8", {**options, "int8": photos, **once}, self._sizes[0])
            show(2, 3)
            if not (record.int8 or record.cascade):
                self._try_cascade(in_float, photos)

    def find_best(self) -> Trial:
        """Return the most accurate usable trial that is fast enough, or else the fastest. Speed decides a tie."""
        usable = [trial for trial in self.trials if trial.is_usable] or self.trials[:1]
        fast = [trial for trial in usable if trial.ratio >= self.wanted]
        if not fast:
            return max(usable, key=lambda trial: trial.ratio)
        return max(fast, key=lambda trial: (trial.scores[0, 0], trial.ratio))

    def _try_cascade(self, plain: Trial, photos: Any) -> None:
        """A cascade keeps the detections, so it is worth having where it lets a model be larger, or fast enough."""
        first = self._sizes[max(0, self._sizes.index(plain.size) - (plain.ratio >= self.wanted))]
        self._try_form("a cascade", plain.options | {"cascade": photos}, first, plain.size)

    def _try_form(self, name: str, options: Mapping[str, Any], first: Size, smallest: Size | None = None) -> None:
        """If the model cannot take this form, a note says why."""
        try:
            self._search_form(options, first, smallest)
        except (InputError, VerificationError) as error:
            self.notes.append(Message("{} was left out: {}", name, error.problem))

    def _search_form(self, options: Mapping[str, Any], first: Size, smallest: Size | None = None) -> None:
        """Each timing rules out the sizes on one side of it, and suggests which of the others to try next."""
        untried = [size for size in self._sizes if smallest is None or size == first or prod(size) > prod(smallest)]
        size = first
        while untried:
            try:
                trial, conversion = self._run({**options, "size": spell_size(size)}, size)
            except InputError as error:
                if size == first:
                    raise
                form = self.trials[-1].form
                self.notes.append(Message("{} was not tried at {}: {}", form, spell_size(size), error.problem))
                return
            is_outdone = any(other.size == size and other.ratio >= trial.ratio for other in self.trials)
            self.trials.append(trial)
            if self.find_best() is trial:
                self.best_conversion = conversion
            if is_outdone or not (trial.is_usable or trial.ratio >= self.wanted):
                return
            spare, place = trial.ratio / self.wanted, untried.index(size)
            guess, reach = (prod(size) * spare ** (1 / power) for power in (_USUAL_GROWTH, _LEAST_GROWTH))
            untried = [each for each in untried[:place] if prod(each) <= reach] if spare >= 1 else untried[place + 1 :]
            size = min(untried, key=lambda each: abs(log(prod(each) / guess)), default=size)
