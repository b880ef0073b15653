"""Write nms_onnx/spec/keywords.py from Settings, since editors and type checkers read only source text.

    python -m scripts.tools.write_keywords

Run it after changing an option. A test fails until you do.
"""

from pathlib import Path

from msgspec import inspect

from nms_onnx.spec import options, settings
from scripts.benchmarks.harness import make_parser

PATH = Path(settings.__file__).with_name("keywords.py")
HEADER = '''"""The options as typed keywords. scripts/tools/write_keywords.py writes this: do not edit it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict
'''
PLAIN_TYPES = {inspect.IntType: "int", inspect.FloatType: "float", inspect.BoolType: "bool"}


def source_of(kind):
    if isinstance(kind, inspect.LiteralType):
        return f"Literal{list(kind.values)}".replace("'", '"')
    return PLAIN_TYPES[type(kind)]


def field(key):
    option = settings.OPTIONS[key]
    annotation = option.spelling.annotation or " | ".join(map(source_of, options.alternatives(settings.TYPES[key])))
    return f'    {key}: {annotation} | None\n    """{option.help.replace("--", "")}"""\n'


def text():
    others = [key for key in settings.OPTIONS if key not in settings.SELECTION_OPTIONS]
    return "\n\n".join(
        [
            HEADER,
            "class BuildOptions(TypedDict, total=False):\n" + "".join(map(field, settings.SELECTION_OPTIONS)),
            "class AppendOptions(BuildOptions, total=False):\n" + "".join(map(field, others)),
        ]
    )


if __name__ == "__main__":
    make_parser(__doc__, zoo=False).parse_args()
    PATH.write_text(text(), encoding="utf-8")
