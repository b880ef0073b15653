"""Reading class names from the files that people keep them in, and writing them as a labels file.

The readers return (number, name) pairs, and raise ValueError for a file that they cannot read.
"""

import ast
import csv
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import Any

import yaml

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message
from nms_onnx.spec.record import Record

Pairs = list[tuple[int, str]]

_COMMENT = re.compile(r"(#|//)(\s|#|[^\W\d])")
_LIST_KEYS = ("names", "id2label", "label2id", "categories", "classes", "labels", "class_names")
_HEADING = re.compile(r"(class_?)?(names|labels|classes)\s*[:=]", re.I)
_NUMBER_TITLE = re.compile(r"((class|category|label)[ _]?)?(id|index|idx|number|no|#)|class", re.I)
_NAME_TITLE = re.compile(r"((class|category|label|display)[ _]?)?name|label|class|category", re.I)
_NUMBER_FIRST = re.compile(
    r"""(?i:class ?(?=\d+ ?:)|[\["'(])?(?P<number>\d{1,9})(\.0(?=[,;\t]))?["']?"""
    r"(?P<gap>\s*[-=]>\s*|\s*[:,;=)\]|\t\uff1a\uff0c\u3001]\s*|\.(?!\d)\s*|\s+[-\u2013\u2014]\s+|\s+)(?P<name>\S.*)"
)
_NUMBER_LAST = re.compile(r"(?P<name>.*?\S)(?P<gap>\s?[:,;=\t\uff1a]\s*|\s[-\u2013\u2014]\s|\s)(?P<number>\d{1,9}),?")
_DECORATION = re.compile(r"\s+# .*|[,;\t]\s*#[0-9a-fA-F]{6}$")  # a comment, or a colour to draw the class in
_LONGEST_NUMBERED_LINE = 500
_LINE_BREAK_OR_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")  # a line can hold a tab


def format_names(record: Record) -> str:
    """Return the text of a labels file, whose line i, counted from 0, names the class that the model returns as i.

    Classes without names are given their numbers. Raises InputError for a name that one line cannot hold.
    """
    if record.names is None and record.head is None:
        raise InputError(Message("the model has no class names. Run `nms-onnx build` again with {--names}."))
    names = record.names or [str(number) for number in range(record.class_count)]
    for number, name in enumerate(names):
        if not name.strip() or _LINE_BREAK_OR_CONTROL.search(name):
            template = (
                "class {} is named {!r}, and a line of a labels file cannot be blank or hold a line break or control "
                "character. Run `nms-onnx append` on the model again, and give other names with {--names}."
            )
            raise InputError(Message(template, number, name[:80]))
    return "".join(f"{name}\n" for name in names)


def parse_file(text: str, suffix: str) -> Any:
    """A list, or a mapping that `as_pairs` reads."""
    if suffix == ".json":
        return json.loads(text)
    if suffix in (".yaml", ".yml") or re.search(r"^(path|train): |^nc: \d+\s*$", text, re.M):
        entries = len(re.findall(r"^[ \t]*(?:- |\d+ ?:)", text, re.M)) or text.count(",") + 1
        limits.enforce("the number of class names", entries, limits.MAX_CLASSES)  # the parser is slow
        return yaml.load(text, yaml.BaseLoader)  # every value stays text: `no` is a name, not False
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not all(map(_COMMENT.match, lines)):
        lines = [line for line in lines if not _COMMENT.match(line)]
    if lines and re.match(r"item\s*:?\s*(\{|$)", lines[0]) and "{" in text:
        limits.enforce("the number of class names", len(re.findall(r"\bitem\s*:?\s*\{", text)), limits.MAX_CLASSES)
        return _label_map("\n".join(lines))
    literal = re.fullmatch(r"(?:\w+\s*[:=]\s*)?([\[{(].*[\]})])[;,]?", "\n".join(lines), re.S)
    if literal and re.search("[\"':,]", literal[1]):
        entries = literal[1][:-1].rstrip(", \n").count(",") + 1
        limits.enforce("the number of class names", entries, limits.MAX_CLASSES)
        return parse_literal(literal[1])
    return _table(lines) or _lines(lines[1:] if lines and _HEADING.fullmatch(lines[0]) else lines)


def parse_literal(text: str) -> Any:
    """A Python or JSON list or dict. It is parsed, never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, MemoryError) as error:
        with suppress(ValueError):
            return json.loads(text)
        raise ValueError("it looks like a list or dict, but is not a plain one with quoted names") from error


def as_pairs(value: Any) -> Pairs:
    if isinstance(value, Mapping):
        inner = [item for key, item in value.items() if str(key).lower() in _LIST_KEYS]
        value = next((item for item in inner if isinstance(item, list | tuple | Mapping)), value)
    if isinstance(value, Mapping):
        pairs = list(value.items())
        if _has_names_first(value):
            pairs = [(number, name) for name, number in pairs]
    elif isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value):
        pairs = [(item.get("id"), item.get("name")) for item in value]
    else:
        pairs = list(enumerate(value)) if isinstance(value, list | tuple) else []
    if not pairs or not all(_is_number(number) and isinstance(name, str | int) for number, name in pairs):
        raise ValueError("there is no list of names")
    return [(int(number), str(name).encode().decode()) for number, name in pairs]  # encoding refuses lone surrogates


def _has_names_first(mapping: Mapping[Any, Any]) -> bool:
    """Names can be numbers too, as in {"30": 0, "50": 1}. Then the side that counts from 0 holds the classes."""
    if not all(map(_is_number, mapping)):
        return True
    counting = {str(number) for number in range(len(mapping))}
    are_integers = all(isinstance(value, int) for value in mapping.values())
    return are_integers and set(map(str, mapping.values())) == counting != set(map(str, mapping))


def _is_number(value: Any) -> bool:
    return not isinstance(value, bool) and re.fullmatch(r"\s*[0-9]{1,9}\s*", str(value)) is not None


def _table(lines: list[str]) -> list[dict[str, str]] | None:
    """A spreadsheet whose first row titles a column of numbers and one of names, in any order and among others."""
    for delimiter in ",;\t" if lines and len(lines[0]) < _LONGEST_NUMBERED_LINE else "":
        titles = [title.strip("\"' ") for title in lines[0].split(delimiter)]
        numbers = [column for column, title in enumerate(titles) if _NUMBER_TITLE.fullmatch(title)]
        names = [column for column, title in enumerate(titles) if _NAME_TITLE.fullmatch(title)]
        for number, name in product(numbers, names):
            if number != name:
                rows = [row for row in csv.reader(lines[1:], delimiter=delimiter, skipinitialspace=True) if any(row)]
                if any(len(row) <= max(number, name) for row in rows):
                    raise ValueError(f"not every row has a {titles[number]!r} and a {titles[name]!r}")
                if all(_is_number(row[number].removesuffix(".0")) for row in rows):
                    return [{"id": row[number].removesuffix(".0"), "name": row[name].strip()} for row in rows]
    return None


def _lines(lines: list[str]) -> list[Any]:
    limits.enforce("the number of class names", len(lines), limits.MAX_CLASSES)
    lines = [_DECORATION.sub("", line) if len(line) < _LONGEST_NUMBERED_LINE else line for line in lines]
    if all(line.startswith(("- ", "* ")) for line in lines):
        lines = [line[2:].strip() for line in lines]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = [match for line in lines if len(line) < _LONGEST_NUMBERED_LINE and (match := pattern.fullmatch(line))]
        if 2 * len(matches) > len(lines) and _is_numbering(matches, at_start=pattern is _NUMBER_FIRST):
            if len(matches) < len(lines):
                odd = next(line for line in lines if not pattern.fullmatch(line[:_LONGEST_NUMBERED_LINE]))
                raise ValueError(f"most lines are numbered, but {odd[:40]!r} is not")
            return [{"id": match["number"], "name": name} for match, name in zip(matches, _names(matches), strict=True)]
    return _unquote(lines)


def _is_numbering(matches: list[re.Match[str]], at_start: bool) -> bool:
    """As opposed to names that hold a number, such as '30 km/h' or 'Boeing 737'."""
    numbers = sorted(int(match["number"]) for match in matches)
    if not any(match["gap"] == " " * len(match["gap"]) for match in matches):
        return True
    if numbers == list(range(len(numbers))) and at_start:
        return True
    if len(set(_names(matches))) < len(matches):
        return False
    if len(numbers) > 1 and numbers == list(range(1, len(numbers) + 1)):
        return True
    if numbers[0] <= 1 and numbers[-1] < 2 * len(numbers) + 2 and (at_start or numbers[0] == 0):
        return True
    if at_start and len(matches) > 1:
        raise ValueError(f"in {matches[0][0][:40]!r} the number could be the class's, or part of its name")
    return False


def _names(matches: list[re.Match[str]]) -> list[str]:
    return _unquote([match["name"] for match in matches])


def _unquote(names: list[str]) -> list[str]:
    """Without the quotes and commas of a list that was copied from code or a spreadsheet."""
    if len(names) > 1 and all(name.endswith((",", ";")) for name in names[:-1]):
        names = [name.rstrip(",;").strip() for name in names]
    return [name[1:-1] if re.fullmatch(r"""(["']).+\1""", name) else name for name in names]


def _label_map(text: str) -> list[dict[str, str | None]]:
    """TensorFlow's labelmap.pbtxt. Where `name` is a code, `display_name` holds the word."""
    entries = []
    for item in re.split(r"(?<![\w\"'])item\s*:?\s*\{", text)[1:]:
        own = re.sub(r"keypoints\s*:?\s*\{[^{}]*\}", "", item)
        found = re.findall(r"""\b(id|name|display_name)\s*:\s*("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\d+)""", own)
        fields = {key: str(parse_literal(value)) for key, value in found}
        entries.append({"id": fields.get("id"), "name": fields.get("display_name", fields.get("name"))})
    return entries
