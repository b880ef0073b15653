"""The two failures that users see. Each message names the cause and the next step.

Messages are written with command-line flags. A Python caller reads them as keywords: `--max-det 5` as `max_det=5`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_VALUES = (
    "tensors?|image|packed|flat|cpu|gpu|npu|free|rgba?|bgra?|letterbox|top-left|stretch|greedy|soft|matrix|blend|none|"
    "iou|ios|diou|openvino|onnxruntime|train|val|valid|validation|test"
)
_PRESET = r"(?<=--head )(?!(?:does|cannot|and|or|is|that|too)\b)[\w./-]*\w"
# Quoted text is a command or a user's own words, and stays as it is. A value is a known word or holds a digit.
_OPTION = re.compile(
    r"""`[^`]*`|(?<!\w)'[^']*'|"[^"]*"|(?<![^\s(])--(?P<negated>no-)?(?P<name>[a-z][a-z0-9-]*)(?![\w/]|\.\w)"""
    rf"(?: (?P<value>(?:{_VALUES}|{_PRESET}|-?\d[\w.,]*\w|\d)(?![\w-])))?"
)
_SWITCHES = {"agnostic", "force", "multi_label", "runtime_thresholds", "trim_padding"}
# As bare words these would read as part of the sentence: "give photos with images".
_NOUNS = {
    *("anchors", "batch", "candidates", "data", "draw", "frame", "head", "images", "int8", "labels", "masks"),
    *("name", "names", "provider", "rounds", "shape", "size", "split", "tile"),
}
_keeps_flags = False


@contextmanager
def speaking_in_flags() -> Iterator[None]:
    """For the command line: messages stay as they were written."""
    global _keeps_flags
    before, _keeps_flags = _keeps_flags, True
    try:
        yield
    finally:
        _keeps_flags = before


def in_callers_words(message: str) -> str:
    return message if _keeps_flags else _OPTION.sub(_as_keyword, message)


def _as_keyword(match: re.Match[str]) -> str:
    if match["name"] is None:
        return match[0]
    keyword, value = match["name"].replace("-", "_"), match["value"]
    if match["negated"]:
        return f"{keyword}=False {value or ''}".rstrip()
    if keyword in _SWITCHES:
        return f"{keyword}=True {value or ''}".rstrip()
    if value is None:
        is_plain = keyword not in _NOUNS or match.string.startswith(" cannot be", match.end())
        return keyword if is_plain else f"`{keyword}`"
    return f"{keyword}={value}" if re.fullmatch(r"-?[\d.]+", value) else f'{keyword}="{value}"'


class _Failure(Exception):
    def __str__(self) -> str:
        return in_callers_words(super().__str__())


class InputError(_Failure, ValueError):
    """A file, model or option cannot be used. The command line exits with status 2."""


class VerificationError(_Failure, RuntimeError):
    """A model's results differ from what they should be. The command line exits with status 1."""


class FallbackWarning(UserWarning):
    """The model is right but slower than it could be, because a faster form of it did not verify."""


def expect(name: str, value: object, kinds: type | tuple[type, ...], words: str) -> None:
    """Refuse an argument of the wrong type, before it fails somewhere deeper."""
    if not isinstance(value, kinds):
        raise InputError(f"{name} must be {words}, not {type(value).__name__}.")
