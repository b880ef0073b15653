"""The failures that users see, and their messages. Each message names the cause and the next step."""

from collections.abc import Iterable, Iterator
from string import Formatter
from typing import LiteralString, NamedTuple


class Option(NamedTuple):
    """An option that a message mentions, by its Python keyword, and perhaps a value to give it."""

    key: str
    value: object = None

    def as_flag(self) -> str:
        flag = ("--no-" if self.value is False else "--") + self.key.replace("_", "-")
        return flag if self.value is None or isinstance(self.value, bool) else f"{flag} {self._spell(',')}"

    def as_keyword(self) -> str:
        if self.value is None:
            return f"`{self.key}`"
        if isinstance(self.value, tuple) and len(self.value) > 1:
            return f"{self.key}=({self._spell(', ')})"
        return f'{self.key}="{self.value}"' if isinstance(self.value, str) else f"{self.key}={self._spell()}"

    def _spell(self, separator: str = "") -> str:
        return separator.join(f"{each:g}" for each in self.value) if isinstance(self.value, tuple) else str(self.value)


class Message(str):
    """Text that keeps its options as values. As a string it names Python keywords, and `with_flags` names flags.

    The template is filled in as by `str.format`. A field such as `{--conf}`, `{--input image}`, `{--force True}` or
    `{--no-verify}` is an option, and `{--target=}` is one that takes the next value. Users' own text goes in as a
    value, or is joined on with `+`, and so is never changed. An f-string would keep only the keywords.
    """

    parts: list[str | Option]

    def __new__(cls, template: LiteralString, *values: object) -> "Message":
        parts: list[str | Option] = []
        waiting, formatter = iter(values), Formatter()
        for text, field, style, conversion in formatter.parse(template):
            parts.append(text)
            if field is None:
                continue
            value = _read_option(field, waiting) if field else formatter.convert_field(next(waiting), conversion)
            value = value.args[0] if isinstance(value, Exception) and len(value.args) == 1 else value
            if isinstance(value, Message):
                parts += value.parts
            else:
                parts.append(value if isinstance(value, Option) else format(value, style or ""))
        parts = [part for part in parts if part]
        words = [part.as_keyword() if isinstance(part, Option) else part for part in parts]
        if parts and isinstance(parts[0], Option):  # as the subject of a sentence, a keyword needs no quotes
            words[0] = words[0].strip("`")
        message = super().__new__(cls, "".join(words))
        message.parts = parts
        return message

    def __add__(self, other: str) -> "Message":
        return Message("{}{}", self, other)

    def __radd__(self, other: str) -> "Message":
        return Message("{}{}", other, self)

    def __reduce__(self) -> tuple[object, ...]:
        return Message, ("{}" * len(self.parts), *self.parts)


def _read_option(field: str, values: Iterator[object]) -> Option:
    flag, _, word = field.removeprefix("--").partition(" ")
    if flag.endswith("="):
        return Option(flag[:-1].replace("-", "_"), next(values))
    if flag.startswith("no-"):
        return Option(flag.removeprefix("no-").replace("-", "_"), False)
    return Option(flag.replace("-", "_"), True if word == "True" else int(word) if word.isdecimal() else word or None)


def join_messages(separator: LiteralString, items: Iterable[object]) -> Message:
    """As `str.join`, for texts and options."""
    values = list(items)
    return Message(separator.join(["{}"] * len(values)), *values)


def with_flags(text: object) -> str:
    """A message, an error or anything else as text for the command line."""
    return "".join(x.as_flag() if isinstance(x, Option) else x for x in Message("{}", text).parts)


class _Failure(Exception):
    """`problem` leaves out the advice, so that another message can quote it and give its own."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(Message("{}\n{}", problem, advice) if advice else problem)
        self.problem = problem


class InputError(_Failure, ValueError):
    """A file, model or option cannot be used. The command line exits with status 2."""


class RunError(InputError):
    """The runtime cannot load a model, or cannot run it on the input given."""


class VerificationError(_Failure, RuntimeError):
    """A model's results differ from what they should be. The command line exits with status 1."""


class Disagreement(VerificationError):
    """With int8 or a cascade, a model finds other objects than without, which no change to its graph can mend."""


class FallbackWarning(UserWarning):
    """The model is right but slower than it could be, because a faster form of it did not verify."""

    LEAD = "the model is right, but slower than it could be. One speed-up was "


def expect(name: str, value: object, kinds: type | tuple[type, ...], words: str) -> None:
    """Refuse an argument of the wrong type, before it fails somewhere deeper."""
    if not isinstance(value, kinds):
        raise InputError(f"{name} must be {words}, not {type(value).__name__}.")
