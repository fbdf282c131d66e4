"""The commands and their options."""

import io
import sys
from typing import Any

import click
from click import argument, option

from erabridge import log
from erabridge.cli.arguments import Given, taking
from erabridge.cli.commands import Command, ServerCommand
from erabridge.options import CALLERS, LOGIN, POLICY, SERVER, StartError
from erabridge.redaction import printable
from erabridge.version import VERSION

Words = tuple[str, ...]
Pairs = tuple[tuple[str, str], ...]

_PORT: dict[str, Any] = {"type": click.IntRange(0, 65535), "metavar": "PORT"}
_CALL: dict[str, Any] = {"nargs": 2, "multiple": True, "metavar": "NAME JSON"}
_INTERRUPTED = 130

_json = option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_call = option("--call", help="A tool call that may be made.", **_CALL)
_calls = option("--calls", metavar="FILE", help="A JSON array of such calls.")
_only = option("--only", multiple=True, metavar="NAME", help="Only this server.")
_dry_run = option("--dry-run", is_flag=True, help="Print the change, and write nothing.")
_admin_port = option("--admin-port", help="The bridge's admin port on this machine.", **_PORT)
_admin_url = option("--admin-url", metavar="URL", help="Or its address. The token is ERABRIDGE_ADMIN_TOKEN.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, message="erabridge %(version)s", help="Print the version.")
def app() -> None:
    """A bridge between revisions of the Model Context Protocol."""


@app.command(cls=ServerCommand)
@option("--from-env", is_flag=True, help="Read the URL from ERABRIDGE_URL, and headers from ERABRIDGE_HEADER_*.")
@taking(SERVER, POLICY, LOGIN)
def run(given: Given, from_env: bool) -> None:
    """Serve one client on stdin and stdout. Put this in a client's config file."""
    from erabridge.cli.run import run

    run((given.with_variables() if from_env else given).options())


@app.command(cls=ServerCommand)
@option("--port", default=8000, show_default=True, help="0 takes any free port.", **_PORT)
@option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="The address to listen on.")
@option("--config", metavar="FILE", help="Serve each server in this file, at /NAME/mcp.")
@option("--admin-port", help="Serve metrics and a status page.", **_PORT)
@option("--store", metavar="URL", envvar="ERABRIDGE_STORE", show_envvar=True, help="Be a replica, with this Redis.")
@taking(SERVER, POLICY, LOGIN, CALLERS)
def serve(given: Given, port: int, host: str, config: str | None, admin_port: int | None, store: str | None) -> None:
    """Serve any number of clients over HTTP, at /mcp."""
    if config or store or admin_port is not None:
        from erabridge.cli import fleet

        return fleet.serve(given, config, host, port, admin_port, store)
    from erabridge.cli.serve import serve

    return serve(given.options(), given.access(), host, port)


@app.command()
@argument("file", required=False)
@option("--schema", is_flag=True, help="Print the JSON Schema of a fleet's file.")
def config(file: str | None, schema: bool) -> None:
    """Check a file for `serve --config`. FILE is a fleet's file, or a client's config file."""
    from erabridge.cli import fleet

    if (file is None) != schema:
        raise StartError("give a file or --schema")
    fleet.print_schema() if file is None else fleet.check_config(file)


@app.command()
@_admin_port
@_admin_url
@_json
def status(admin_port: int | None, admin_url: str | None, as_json: bool) -> None:
    """Show a running bridge's servers, rollouts and clients."""
    from erabridge.cli import admin

    admin.status(admin_port, admin_url, as_json)


@app.command()
@argument("order", type=click.Choice(["pause", "resume", "rollback"]))
@argument("name")
@_admin_port
@_admin_url
def rollout(order: str, name: str, admin_port: int | None, admin_url: str | None) -> None:
    """Pause, resume or roll back a server's next version."""
    from erabridge.cli import admin

    admin.steer(order, name, admin_port, admin_url)


@app.command(cls=ServerCommand)
@_json
@taking("headers", "env", "cwd", "limits", "trace")
def probe(given: Given, as_json: bool) -> None:
    """Say what a server speaks."""
    from erabridge.cli.probe import probe

    probe(given.options(), as_json)


@app.command(cls=Command)
@argument("url")
@option("--no-browser", is_flag=True, help="Only print the page's address.")
@taking(LOGIN, "headers")
def login(given: Given, url: str, no_browser: bool) -> None:
    """Log in to an HTTP server ahead of time."""
    from erabridge.cli.login import login

    login(given.options([url]), "terminal" if no_browser else "browser")


@app.command()
@argument("url")
def logout(url: str) -> None:
    """Forget the saved login for an HTTP server."""
    from erabridge.cli.login import logout

    logout(url)


@app.command(cls=ServerCommand)
@_call
@_calls
@option("--denied-call", help="A call that must be refused.", **_CALL)
@option("--gated-call", help="A call that must ask for approval.", **_CALL)
@option("--denied-resource", multiple=True, metavar="URI", help="A read that must be refused.")
@option("--second-header", multiple=True, metavar="'NAME: VALUE'", help="Another caller's credential.")
@_json
@option("--junit", metavar="FILE", help="Also write JUnit XML.")
@option("--html", metavar="FILE", help="Also write one HTML page.")
@option("--baseline", metavar="FILE", help="Known failures, which do not fail the run.")
@option("--write-baseline", is_flag=True, help="Write today's failures to that file.")
@taking("headers", "env", "cwd")
def check(
    given: Given,
    call: Pairs,
    calls: str | None,
    denied_call: Pairs,
    gated_call: Pairs,
    denied_resource: Words,
    second_header: Words,
    as_json: bool,
    junit: str | None,
    html: str | None,
    baseline: str | None,
    write_baseline: bool,
) -> None:
    """Test a server against each revision that it speaks. It calls no tool that you do not name."""
    from erabridge.cli.check import Outputs, check
    from erabridge.cli.kit import named_calls, subject_of

    named = named_calls(calls, result=call, denied=denied_call, approval=gated_call)
    subject = subject_of(given.options(), named, denied_resource, second_header)
    check(subject, Outputs(as_json, junit, html), baseline, write_baseline)


@app.command(cls=Command)
@argument("old")
@argument("new")
@_call
@_calls
@_json
@taking("headers", "env", "cwd")
def diff(given: Given, old: str, new: str, call: Pairs, calls: str | None, as_json: bool) -> None:
    """Say what differs between two servers, and what breaks callers. Each is a URL, or a command in quotes."""
    from erabridge.cli.diff import diff
    from erabridge.cli.kit import named_calls

    diff(given, old, new, named_calls(calls, result=call), as_json)


@app.command()
@option("--revision", metavar="REVISION", help="The one revision that it speaks. The default is the newest.")
@option("--port", help="Serve HTTP on this port, in place of stdio.", **_PORT)
@option("--sse", is_flag=True, help="Use HTTP+SSE, at /sse.")
@option("--token", multiple=True, metavar="TOKEN", help="Require this bearer token, or another that is given.")
@option("--fault", multiple=True, metavar="NAME", help="Be broken in this way.")
@option("--list-faults", is_flag=True, help="Print the faults, and exit.")
def mock(revision: str | None, port: int | None, sse: bool, token: Words, fault: Words, list_faults: bool) -> None:
    """Be a strict server that names a client's mistakes."""
    from erabridge.cli.mock import mock, print_faults

    print_faults() if list_faults else mock(revision, port, sse, token, fault)


@app.command()
@argument("file", required=False)
@_only
@_dry_run
def wrap(file: str | None, only: Words, dry_run: bool) -> None:
    """Put the bridge in front of the servers in a client's config file. Without FILE, list those that are found."""
    from erabridge.cli.wrap import rewrite

    rewrite(file, only, wraps=True, dry_run=dry_run)


@app.command()
@argument("file", required=False)
@_only
@_dry_run
def unwrap(file: str | None, only: Words, dry_run: bool) -> None:
    """Undo `wrap`, and keep any edits that were made since."""
    from erabridge.cli.wrap import rewrite

    rewrite(file, only, wraps=False, dry_run=dry_run)


@app.command()
def demo() -> None:
    """Watch a modern client use a legacy server."""
    from erabridge.cli.demo import demo

    demo()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show stops nothing.
    try:
        # On its own, click would expand a server's arguments on Windows, and end an interrupted `check` with status 1.
        app(sys.argv[1:], prog_name="erabridge", standalone_mode=False)
    except click.Abort:
        sys.exit(_INTERRUPTED)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except StartError as error:
        if log.is_json():
            log.error(str(error))
        else:
            print(f"erabridge: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
