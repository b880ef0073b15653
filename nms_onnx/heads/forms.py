"""From the table of a head file to the forms that it allows."""

from dataclasses import dataclass, field
from functools import reduce
from itertools import product
from math import prod

import msgspec

from nms_onnx.spec.formats import Table
from nms_onnx.spec.head import Grid, Head, Preprocessing

_MOST_FORMS = 512
_OF_OUTPUTS = ("every_output", "untrained_lone_class", "auxiliary_first")  # void once a file lists its own outputs


class Traits(msgspec.Struct, frozen=True):
    """The keys of a head file that are not part of a Head, and are not stored. docs/heads.md explains each."""

    about: str = "the family of that name"
    rarity: int = 0
    recognise: bool = False
    expect: dict[str, list[str]] = {}
    input_size: tuple[int, int] | None = None
    decoded_from: Grid | None = None
    untrained_lone_class: bool = False
    auxiliary_first: bool = False


class _Shorthands(msgspec.Struct):
    alternatives: dict[str, list[Table]] = {}
    every_output: Table = {}
    other_preprocessing: list[Table] = []


@dataclass(frozen=True)
class Form:
    """One form that a family can take."""

    head: Head
    traits: Traits = field(default_factory=Traits)
    other_preprocessing: tuple[Preprocessing, ...] = ()
    preprocessing_given: bool = False  # by the user, not by a preset
    family_known: bool = True  # otherwise no way of preparing photos is likelier than the others


def expanded(base: Table, table: Table, preprocessing_given: bool) -> list[Form]:
    """One form for each combination of alternatives. A file's own keys win over its base's alternatives."""
    lists = msgspec.convert(merged(base, table), _Shorthands).alternatives.values()
    if not 0 < prod(map(len, lists)) <= _MOST_FORMS:
        raise msgspec.ValidationError(f"alternatives must give from 1 to {_MOST_FORMS} forms")
    forms: list[Form] = []
    for changes in product(*lists):
        keys = reduce(merged, [base, *changes, table] if base else [table, *changes])
        if base and "outputs" in table:
            keys = {key: value for key, value in keys.items() if key not in _OF_OUTPUTS or key in table}
        try:
            form = _form(keys, preprocessing_given)
        except msgspec.ValidationError:
            if base and forms and "alternatives" not in table:
                continue  # the file's own keys rule out this one of its base's alternatives
            raise
        if form not in forms:
            forms.append(form)
    return forms


def _form(table: Table, preprocessing_given: bool) -> Form:
    short = msgspec.convert(table, _Shorthands)
    extras = ("base", *Traits.__struct_fields__, *_Shorthands.__struct_fields__)
    own = {key: value for key, value in table.items() if key not in extras}
    if short.every_output:
        own["outputs"] = [each | short.every_output for each in msgspec.convert(own.get("outputs"), list[Table])]
    head = msgspec.convert(own, Head)
    usual = msgspec.to_builtins(head.preprocessing) or {}
    others = tuple(msgspec.convert(usual | changes, Preprocessing) for changes in short.other_preprocessing)
    return Form(head, msgspec.convert(table, Traits), others, preprocessing_given)


def merged(below: Table, above: Table) -> Table:
    return below | {
        key: merged(below[key], value) if isinstance(value, dict) and isinstance(below.get(key), dict) else value
        for key, value in above.items()
    }
