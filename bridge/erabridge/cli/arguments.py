"""The arguments that several commands share, and the `Options` that they come to."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from erabridge import log
from erabridge.limits import Limits, parse_amount
from erabridge.options import Options, Sharing, StartError

Server = Annotated[
    list[str] | None,
    typer.Argument(metavar="(URL | -- COMMAND ARGS...)", help="The server.", show_default=False),
]
Header = Annotated[
    list[str] | None,
    typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="Send this to an HTTP server. ${VAR} is expanded."),
]
Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable for a stdio server, or pass one on."),
]
Cwd = Annotated[str | None, typer.Option(metavar="DIR", help="Start a stdio server in this directory.")]
UpstreamRevision = Annotated[
    str | None, typer.Option(metavar="REVISION", help="Speak this revision to the server, without probing it.")
]
SharingMode = Annotated[
    Sharing, typer.Option(help="A legacy server's sessions: one for each caller, a single one, or one for each call.")
]
TaskAfter = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Turn a call that runs longer, such as 30s, into a task.")
]
Limit = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Change a limit, such as drain=30s.")]
Trace = Annotated[bool, typer.Option("--trace", help="Show both sides' messages on stderr.")]
LogLevel = Annotated[log.Level, typer.Option(help="The least that is logged.")]
LogFormat = Annotated[log.Format, typer.Option(help="The form of the log, which goes to stderr.")]


def options_from(given: Mapping[str, Any]) -> Options:
    """`given` holds a command's arguments by name."""
    server = given["server"] or []
    is_url = bool(server) and "://" in server[0]
    if is_url and len(server) > 1:
        raise StartError("a server's URL takes no arguments")
    try:
        return Options(
            url=server[0] if is_url else None,
            command=() if is_url else server,
            headers=dict(map(_header, given["header"] or ())),
            env=dict(map(_variable, given["env"] or ())),
            task_after=parse_amount(given["task_after"], "time") if given.get("task_after") else None,
            limits=Limits.parse(given["limit"] or ()),
            **{name: given[name] for name in ("cwd", "upstream_revision", "sharing", "trace") if name in given},
        )
    except ValueError as error:
        raise StartError(str(error)) from None


def _header(argument: str) -> tuple[str, str]:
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
