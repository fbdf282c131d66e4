"""Turns the fields of `Options` and `Access` into a command's arguments, and the arguments back into those."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from erabridge import log
from erabridge.cli.commands import HeadedOption
from erabridge.limits import Limits, parse_amount
from erabridge.options import Access, Options, StartError, flags_of

T = TypeVar("T")
Callback = Callable[..., None]

_URL_WITHOUT_SCHEME = re.compile(r"[\w.-]{2,}:\d+(/|$)")


def header_from(argument: str) -> tuple[str, str]:
    name, colon, value = argument.partition(":")
    if not colon:
        raise ValueError("--header takes 'NAME: VALUE'")
    return name.strip(), value.strip()


def _variable(argument: str) -> tuple[str, str]:
    name, equals, value = argument.partition("=")
    if not name:
        raise ValueError("--env takes NAME or NAME=VALUE")
    if not equals and name not in os.environ:
        raise ValueError(f"--env names {name}, which is not set")
    return name, value if equals else os.environ[name]


# The fields whose values are read from words.
_READERS: dict[str, Callable[[Any], Any]] = {
    "headers": lambda words: dict(map(header_from, words)),
    "env": lambda words: dict(map(_variable, words)),
    "limits": Limits.parse,
    "task_after": lambda words: parse_amount(words, "time"),
}


@dataclasses.dataclass
class Given:
    """The arguments that the user gave, by the names of their fields."""

    server: list[str]
    values: dict[str, Any]

    def of(self, owner: type) -> dict[str, Any]:
        return {field.name: self.values[field.name] for field in dataclasses.fields(owner) if field.name in self.values}

    def options(self, server: Sequence[str] | None = None) -> Options:
        words = list(self.server if server is None else server)
        is_url = bool(words) and "://" in words[0]
        if is_url and len(words) > 1:
            raise StartError("a server's URL takes no arguments")
        if words and _URL_WITHOUT_SCHEME.match(words[0]):
            raise StartError("the server's URL must begin with http:// or https://")
        target: dict[str, Any] = {"url": words[0]} if is_url else {"command": words}
        return checked(lambda: Options(**target, **self.of(Options)))

    def with_variables(self) -> "Given":
        """With the URL and the headers that are kept off the command line."""
        listed = [value for name, value in sorted(os.environ.items()) if name.startswith("ERABRIDGE_HEADER_")]
        headers = checked(lambda: dict(map(header_from, listed))) | self.values.get("headers", {})
        if not (server := self.server or os.environ.get("ERABRIDGE_URL", "").split()[:1]):
            raise StartError("--from-env needs the server's URL in ERABRIDGE_URL")
        return Given(server, self.values | {"headers": headers})

    def access(self) -> Access:
        return checked(lambda: Access(**self.of(Access)))


def checked(make: Callable[[], T]) -> T:
    try:
        return make()
    except ValueError as error:
        raise StartError(str(error)) from None


def taking(*wanted: str) -> Callable[[Callback], Callback]:
    """Give a command the fields of these names or groups, and the log's options. Its first parameter gets a `Given`."""
    fields = [
        field
        for field in (*dataclasses.fields(Options), *dataclasses.fields(Access))
        if field.metadata and (field.name in wanted or field.metadata["group"] in wanted)
    ]
    options = [
        *map(_option_for, fields),
        _option("--log-level", heading="Log", help="The least that is logged.", **_choice(log.Level, "info")),
        _option("--log-format", heading="Log", help="The log goes to stderr.", **_choice(log.Format, "text")),
    ]

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def with_given(log_level: log.Level, log_format: log.Format, **arguments: Any) -> None:
            log.configure(log_level, log_format)
            values = {field.name: arguments.pop(field.name) for field in fields}
            callback(Given(click.get_current_context().args, checked(lambda: _read(values, fields))), **arguments)

        for option in reversed(options):
            option(with_given)
        return with_given

    return decorate


_option = functools.partial(click.option, cls=HeadedOption)


def _choice(literal: Any, default: Any) -> dict[str, Any]:
    return {"type": click.Choice(get_args(literal)), "default": default, "show_default": True}


def _option_for(field: dataclasses.Field[Any]) -> Callable[[Callback], Callback]:
    kind: dict[str, Any]
    if field.type is bool:
        kind = {"is_flag": True}
    elif get_origin(field.type) is Literal:
        kind = _choice(field.type, field.default)
    else:
        kind = {"type": int if int in get_args(field.type) else str, "multiple": field.default is not None}
    about = field.metadata
    return _option(
        field.name, *flags_of(field), heading=about["group"], help=about["help"], metavar=about["metavar"], **kind
    )


def _read(values: Mapping[str, Any], fields: Sequence[dataclasses.Field[Any]]) -> dict[str, Any]:
    given = {field.name: values[field.name] for field in fields if values[field.name] not in ((), field.default)}
    return {name: _READERS[name](value) if name in _READERS else value for name, value in given.items()}
