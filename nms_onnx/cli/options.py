"""Settings as flags, grouped by topic. Values are handed on as typed; `spec.settings` validates them."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import typer
from msgspec.inspect import BoolType
from typer.core import TyperArgument, TyperCommand

from nms_onnx.spec.options import Topic, alternatives, flag, list_words
from nms_onnx.spec.settings import OPTIONS, TYPES, Settings

Command = TypeVar("Command", bound=Callable[..., None])


class TopicCommand(TyperCommand):
    """Lists options under their topics. Typer does so only with rich markup, which would misread users' text."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Several points may follow --region and --align without quotes."""
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] in ([flag("region")], [flag("align")]) and re.fullmatch(r"[\d.]+,[\d.]+", word):
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[Any]] = {title: [] for title in ("General", *(topic.value for topic in Topic))}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row and isinstance(parameter, TyperArgument):
                row = (parameter.metavar or row[0], row[1])  # without its Python type
            groups[getattr(parameter, "rich_help_panel", None) or "General"].append(row)
        for title, rows in groups.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def topic_option(topic: Topic, *names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=topic.value, show_default=False)


def with_options(keys: Iterable[str]) -> Callable[[Command], Command]:
    """Give a command that takes `**options` these settings as flags. One that is not given is None."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(key)) for key in keys
        ]
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def _flag(key: str) -> Any:
    option, default, kind = OPTIONS[key], getattr(Settings(), key), alternatives(TYPES[key])[0]
    if isinstance(kind, BoolType):
        switch = f"{flag(key)}/{flag('no_' + key)}"
        text = f"{option.help} [default: on]" if default else option.help
        return Annotated[bool | None, topic_option(option.topic, switch, help=text)]
    metavar = option.metavar or "|".join(list_words(TYPES[key]))
    text = f"{option.help} [default: {default}]" if default else option.help
    described = topic_option(option.topic, flag(key), metavar=metavar, help=text)
    return Annotated[list[str] | None if option.spelling.repeats else str | None, described]


def as_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Parsed flags as keyword arguments. A repeated flag means the same as one with a list."""
    repeated = {key: value for key, value in options.items() if isinstance(value, list)}
    return options | {key: OPTIONS[key].spelling.separator.join(value) or None for key, value in repeated.items()}
