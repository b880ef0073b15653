"""Class names, from a model's metadata or a user's file, and options that refer to classes by name."""

import csv
import difflib
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from msgspec.structs import replace

from nms_onnx.core import limits
from nms_onnx.core.errors import InputError, Message, Option
from nms_onnx.core.files import PathLike, read_text
from nms_onnx.spec.groups import Group, Groups, split_group
from nms_onnx.spec.names_files import as_pairs, parse_file, parse_literal
from nms_onnx.spec.options import plain
from nms_onnx.spec.settings import BEFORE_MERGING, Settings

Names = tuple[str, ...]
NamesSource = PathLike | Sequence[str] | Mapping[int, str] | Mapping[str, int]

_NOT_CLASSES = ("background", "bg", "???", "unlabeled", "n/a")


class NumberedNames(NamedTuple):
    """Names by rising number. Which class each belongs to can depend on how many classes the model has."""

    by_number: dict[int, str]
    first_is_placeholder: bool = False

    @property
    def likely_count(self) -> int:
        has_gaps = max(self.by_number) - min(self.by_number) >= len(self.by_number)
        return max(self.by_number) + 1 if has_gaps else len(self.by_number)

    def for_classes(self, count: int, background: str = "none") -> Names | None:
        """A name for each class, not counting a `background` column, or None if the numbers cannot mean them."""
        names, first, last = tuple(self.by_number.values()), min(self.by_number), max(self.by_number)
        if len(names) == count:  # such as from 1, or COCO's 80 among 90
            return names
        if len(names) == count + 1 and (background != "none" or self.first_is_placeholder):
            return names[:-1] if background == "last" and not self.first_is_placeholder else names[1:]
        if last - first < len(names):
            return None
        if last == count and (first or background == "first" or self.first_is_placeholder):
            return tuple(self.by_number.get(number + 1, str(number)) for number in range(count))
        if last == count - 1 and background != "first":
            return tuple(self.by_number.get(number, str(number)) for number in range(count))
        return None

    def required_for(self, count: int, background: str = "none") -> Names:
        names = self.for_classes(count, background)
        if names is None:
            raise InputError(
                Message("{--names} gives {}, but the model has {} classes. Give one name for each.", self, count)
            )
        return names

    def __str__(self) -> str:
        first, last, count = min(self.by_number), max(self.by_number), len(self.by_number)
        if count == 1:
            return f"only the name {self.by_number[first][:40]!r}"
        return f"{count} names" + ("" if last == count - 1 else f", numbered from {first} to {last}")


def stored_names(metadata: Mapping[str, str]) -> Names | None:
    """The `names` that YOLO exporters store as a literal. It is parsed, never run."""
    try:
        numbered = _number_names(parse_literal(metadata.get("names", ""))).by_number
    except (ValueError, RecursionError):
        return None
    return tuple(numbered.values()) if max(numbered) == len(numbered) - 1 else None


def read_numbered_names(source: NamesSource) -> NumberedNames:
    """From a list, a dict either way round, or a file in any of the forms of docs/options.md."""
    label = str(source) if isinstance(source, str | os.PathLike) else "names"
    try:
        if isinstance(source, str | os.PathLike):
            return _number_names(parse_file(read_text(source, "names file"), Path(source).suffix.lower()))
        return _number_names(source if isinstance(source, Mapping | Sequence | set) else plain(source))
    except InputError:
        raise
    except (ValueError, csv.Error, yaml.YAMLError, RecursionError) as error:
        raise InputError(
            f"cannot read class names from {label}: {' '.join(str(error).split())}. "
            "Give one name to a line, a JSON list, or a data.yaml with `names`."
        ) from error


def read_names(source: NamesSource) -> Names:
    """For labels that refer to classes by number, which must then run from 0."""
    numbered = read_numbered_names(source)
    if max(numbered.by_number) != len(numbered.by_number) - 1:
        raise InputError(f"there are {numbered}. Number the classes 0, 1, 2 and so on.")
    return tuple(numbered.by_number.values())


def _number_names(value: Any) -> NumberedNames:
    pairs = sorted(as_pairs(value))
    limits.enforce("the number of class names", len(pairs), limits.MAX_CLASSES)
    number, times = Counter(number for number, _ in pairs).most_common(1)[0]
    if times > 1:
        raise ValueError(f"the number {number} is given to {times} names")
    first_number, first_name = pairs[0]
    is_placeholder = first_name.strip("_ ").lower() in _NOT_CLASSES or _is_parent_of_all(value, first_name)
    return NumberedNames(dict(pairs), first_number == 0 and is_placeholder)


def _is_parent_of_all(value: Any, name: str) -> bool:
    """Roboflow's COCO files begin with a category that is only the others' parent."""
    categories = value.get("categories") if isinstance(value, Mapping) else None
    if not isinstance(categories, list) or not all(isinstance(each, Mapping) for each in categories):
        return False
    return [each.get("supercategory") for each in categories].count(name) == len(categories) - 1 > 0


def number_classes(settings: Settings, names: Names | None, count: int | None) -> Settings:
    """`settings` with each class given by its number, for a network with `count` classes that have these `names`."""
    settings = replace(settings, group=_number_groups(settings.group, names, count))
    groups, own_names = settings.groups, names
    names, count = groups.merge_names(names, count), count and count - groups.removed

    def numbers(key: str, given: str) -> list[int]:
        if given.startswith(BEFORE_MERGING):
            return [_follow_merging(key, int(given.removeprefix(BEFORE_MERGING)), settings)]
        for group in groups.merged if given not in (names or ()) else ():
            if own_names and given in (own_names[member] for member in group.members):
                raise InputError(Message("{}: {!r} is merged into {!r}. Give that.", Option(key), given, group.name))
        return _find_class(key, given, names, count)

    wanted = () if settings.classes == ("all",) and "all" not in (names or ()) else settings.classes or ()
    classes = sorted({i for given in wanted for i in numbers("classes", given)})
    class_conf = {str(i): conf for given, conf in settings.class_conf.items() for i in numbers("class_conf", given)}
    return replace(settings, classes=tuple(map(str, classes)) if classes else None, class_conf=class_conf)


def _find_class(key: str, given: str, names: Names | None, count: int | None) -> list[int]:
    """The numbers of the classes that the word `given` means in the option `key`."""
    known = names or ()
    found = [i for i, name in enumerate(known) if name == given]
    found = found or [i for i, name in enumerate(known) if name.strip().casefold() == given.casefold()]
    if given.isascii() and given.isdecimal() and len(given) < 10 and int(given) < (count or limits.MAX_CLASSES):
        if found and found != [int(given)]:
            raise InputError(
                Message(
                    "{}: {!r} is both a class number and the name of class {}. Write #{} for the number, or #{} "
                    "for the name.",
                    Option(key),
                    given,
                    found[0],
                    given,
                    found[0],
                )
            )
        return [int(given)]
    number = given.removeprefix("#")
    if not found and number.isascii() and number.isdecimal() and len(number) < 10:
        found = [int(number)] if int(number) < (count or limits.MAX_CLASSES) else []
    if found:
        return found
    raise InputError(Message("{}: there is no class {!r}. {}", Option(key), given, _advice(given, known, count)))


def _number_groups(texts: Sequence[str], names: Names | None, count: int | None) -> tuple[str, ...]:
    """The groups in their stored form."""
    groups, taken = list[Group](), set[int]()
    for text in texts:
        name, given = split_group(text)
        members = sorted({number for each in given for number in _find_class("group", each, names, count)})
        if len(members) < (1 if name else 2):
            raise InputError(
                Message("{--group} cannot be {!r}: expected two classes or more, such as car,truck.", text)
            )
        for number in sorted(taken.intersection(members)):
            label = names[number] if names else number
            raise InputError(
                Message("{--group}: the class {!r} is in two groups. Join them, or leave it out of one.", label)
            )
        if name and (name.removeprefix("#").isdecimal() or "," in name):
            raise InputError(Message("{--group}: a class cannot be named {!r}. Give a word, such as vehicle.", name))
        groups.append(Group(name, tuple(members)))
        taken.update(members)
    stored = tuple(str(group) for group in sorted(groups, key=lambda group: group.members))
    times = Counter(Groups.read(stored).merge_names(names, count))
    for group in [group for group in groups if group.name and times[group.name] > 1]:
        template = "{--group}: two classes would be named {!r}. Put both in the group, or choose another name."
        raise InputError(Message(template, group.name))
    return stored


def _follow_merging(key: str, number: int, settings: Settings) -> int:
    """The new number of one of the network's classes, which a stored option names."""
    groups = settings.groups
    classes = groups.list_members(max(groups.least_classes, number + 1))
    members = next(members for members in classes if number in members)
    stored = settings.class_conf if key == "class_conf" else dict.fromkeys(settings.classes or (), 0.0)
    if len({stored.get(f"{BEFORE_MERGING}{member}") for member in members}) > 1:
        template = "the model's {} tells apart classes that {--group} would merge. Give it again, with the merged name."
        raise InputError(Message(template, Option(key)))
    return classes.index(members)


def spell_class(number: str, names: Sequence[str] | None) -> str:
    """Return the name of a class if an option could read it as nothing else, and otherwise its number."""
    name = names[int(number)] if names else ""
    is_plain = name[:1].isalpha() and name == name.strip() and not set(name) & set(",=;")
    return name if names and is_plain and names.count(name) == 1 else f"#{number}"


def class_table(settings: Settings, class_count: int | None) -> list[float] | None:
    """Each class's threshold: -1 for `conf`, infinity if left out. The last entry also serves any later class."""
    mentioned = settings.mentioned_classes
    if not mentioned:
        return None
    numbers = map(str, range(class_count or max(mentioned) + 2))
    kept = set(settings.classes or ())
    return [float(settings.class_conf.get(i, -1)) if not kept or i in kept else math.inf for i in numbers]


def _advice(given: str, names: Names, count: int | None) -> str:
    if close := difflib.get_close_matches(given, names, 1, cutoff=0.75):
        return f"Did you mean {close[0]!r}?"
    numbers = f"Give a number from 0 to {(count or limits.MAX_CLASSES) - 1}"
    if not names:
        return Message("{}, or the names with {--names}.", numbers)
    return f"{numbers} or a name, such as {', '.join(map(repr, names[:3]))}."
