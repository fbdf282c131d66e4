"""Turns the fields of `Options` and `Access` into a command's arguments, and the arguments back into those."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

from erabridge import log
from erabridge.limits import Limits, parse_amount
from erabridge.options import Access, Options, StartError, flags_of

T = TypeVar("T")
PAIR = "\0"
Command = Callable[..., None]

_SERVER = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="(URL | -- COMMAND ARGS...)", help="The server. A command goes after --.", show_default=False
    ),
]
_LOG_LEVEL = Annotated[log.Level, typer.Option(help="The least that is logged.", rich_help_panel="Log")]
_LOG_FORMAT = Annotated[log.Format, typer.Option(help="The log goes to stderr.", rich_help_panel="Log")]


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


# The fields that are typed as words, with the type of those words and their reader.
_SPELLED: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "headers": (list[str] | None, lambda words: dict(map(header_from, words))),
    "env": (list[str] | None, lambda words: dict(map(_variable, words))),
    "limits": (list[str] | None, Limits.parse),
    "task_after": (str | None, lambda words: parse_amount(words, "time")),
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
        target: dict[str, Any] = {"url": words[0]} if is_url else {"command": words}
        return checked(lambda: Options(**target, **self.of(Options)))

    def with_variables(self) -> "Given":
        """With the URL and the headers that are kept off the command line."""
        listed = [value for name, value in sorted(os.environ.items()) if name.startswith("ERABRIDGE_HEADER_")]
        headers = checked(lambda: dict(map(header_from, listed))) | self.values.get("headers", {})
        return Given(self.server or os.environ.get("ERABRIDGE_URL", "").split()[:1], self.values | {"headers": headers})

    def access(self) -> Access:
        return checked(lambda: Access(**self.of(Access)))


def checked(make: Callable[[], T]) -> T:
    try:
        return make()
    except ValueError as error:
        raise StartError(str(error)) from None


def taking(*wanted: str, server: bool = True) -> Callable[[Command], Command]:
    """Give a command the fields of these names or groups, and the log's options. Its first parameter gets a `Given`."""
    fields = [field for owner in (Options, Access) for field in dataclasses.fields(owner) if _is_among(field, wanted)]
    shared = [
        *map(_parameter, fields),
        _keyword("log_level", _LOG_LEVEL, "info"),
        _keyword("log_format", _LOG_FORMAT, "text"),
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command, assigned=("__name__", "__doc__"))
        def with_given(**arguments: Any) -> None:
            log.configure(arguments.pop("log_level"), arguments.pop("log_format"))
            values = {field.name: arguments.pop(field.name) for field in fields}
            command(Given(arguments.pop("server", None) or [], checked(lambda: _read(values, fields))), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [*([_keyword("server", _SERVER, None)] if server else []), *own, *shared]
        with_given.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        )
        with_given.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        del with_given.__wrapped__
        return with_given

    return decorate


def with_pairs_joined(words: list[str]) -> list[str]:
    """Typer has no option that both repeats and takes two values, so `--call NAME JSON` is made one value."""
    joined, rest = [], list(words)
    while rest and rest[0] != "--":
        joined.append(word := rest.pop(0))
        if word in ("--call", "--denied-call", "--gated-call") and rest:
            name = rest.pop(0)
            joined.append(f"{name}{PAIR}{rest.pop(0) if rest and rest[0] != '--' else ''}")
    return joined + rest


def _is_among(field: dataclasses.Field[Any], wanted: Collection[str]) -> bool:
    return bool(field.metadata) and (field.name in wanted or field.metadata["group"] in wanted)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    about = field.metadata
    kind = (
        _SPELLED[field.name][0] if field.name in _SPELLED else list[str] | None if field.default == () else field.type
    )
    flag = typer.Option(*flags_of(field), help=about["help"], metavar=about["metavar"], rich_help_panel=about["group"])
    return _keyword(field.name, Annotated[kind, flag], field.default if isinstance(field.default, bool | str) else None)


def _read(values: Mapping[str, Any], fields: Sequence[dataclasses.Field[Any]]) -> dict[str, Any]:
    given = {field.name: values[field.name] for field in fields if values[field.name] not in (None, [], field.default)}
    return {name: _SPELLED[name][1](value) if name in _SPELLED else value for name, value in given.items()}
