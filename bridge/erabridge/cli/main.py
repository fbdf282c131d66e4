"""The commands and their options."""

import io
import sys
from enum import StrEnum, auto
from typing import Annotated

import typer

from erabridge import log
from erabridge.cli.arguments import Given, taking, with_pairs_joined
from erabridge.options import CALLERS, LOGIN, POLICY, SERVER, StartError
from erabridge.redaction import printable
from erabridge.version import VERSION

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Url = Annotated[str, typer.Argument(help="The server's URL.", show_default=False)]
Calls = Annotated[list[str] | None, typer.Option("--call", metavar="NAME JSON", help="A tool call that may be made.")]
CallsFile = Annotated[str | None, typer.Option("--calls", metavar="FILE", help="A JSON array of such calls.")]
ConfigFile = Annotated[str | None, typer.Argument(help="Without it, the config files that are found are listed.")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this server.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the change, and write nothing.")]
AdminPort = Annotated[int | None, typer.Option(help="The bridge's admin port on this machine.")]
AdminUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Or its address. The token is ERABRIDGE_ADMIN_TOKEN.")
]


class Order(StrEnum):
    pause = auto()
    resume = auto()
    rollback = auto()


app = typer.Typer(
    help="A bridge between revisions of the Model Context Protocol.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"erabridge {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@taking(SERVER, POLICY, LOGIN)
def run(
    given: Given,
    from_env: Annotated[
        bool, typer.Option("--from-env", help="Read the URL from ERABRIDGE_URL, and headers from ERABRIDGE_HEADER_*.")
    ] = False,
) -> None:
    """Serve one client on stdin and stdout. Put this in a client's config file."""
    from erabridge.cli.run import run

    run((given.with_variables() if from_env else given).options())


@app.command()
@taking(SERVER, POLICY, LOGIN, CALLERS)
def serve(
    given: Given,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    config: Annotated[
        str | None, typer.Option(metavar="FILE", help="Serve each server in this file, at /NAME/mcp.")
    ] = None,
    admin_port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve metrics and a status page.")] = None,
    store: Annotated[
        str | None, typer.Option(metavar="URL", envvar="ERABRIDGE_STORE", help="Be a replica, with this Redis.")
    ] = None,
) -> None:
    """Serve any number of clients over HTTP, at /mcp."""
    if config or store or admin_port is not None:
        from erabridge.cli import fleet

        return fleet.serve(given, config, host, port, admin_port, store)
    from erabridge.cli.serve import serve

    return serve(given.options(), given.access(), host, port)


@app.command()
def config(
    file: Annotated[str | None, typer.Argument(help="A fleet's file, or a client's config file.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of a fleet's file.")] = False,
) -> None:
    """Check a file for `serve --config`."""
    from erabridge.cli import fleet

    if (file is None) != schema:
        raise StartError("give a file or --schema")
    fleet.print_schema() if file is None else fleet.check_config(file)


@app.command()
def status(admin_port: AdminPort = None, admin_url: AdminUrl = None, as_json: Json = False) -> None:
    """Show a running bridge's servers, rollouts and clients."""
    from erabridge.cli import admin

    admin.status(admin_port, admin_url, as_json)


@app.command()
def rollout(order: Order, name: str, admin_port: AdminPort = None, admin_url: AdminUrl = None) -> None:
    """Pause, resume or roll back a server's next version."""
    from erabridge.cli import admin

    admin.steer(order.name, name, admin_port, admin_url)


@app.command()
@taking("headers", "env", "cwd", "limits", "trace")
def probe(given: Given, as_json: Json = False) -> None:
    """Say what a server speaks."""
    from erabridge.cli.probe import probe

    probe(given.options(), as_json)


@app.command()
@taking(LOGIN, "headers", server=False)
def login(
    given: Given,
    url: Url,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
) -> None:
    """Log in to an HTTP server ahead of time."""
    from erabridge.cli.login import login

    login(given.options([url]), "terminal" if no_browser else "browser")


@app.command()
def logout(url: Url) -> None:
    """Forget the saved login for an HTTP server."""
    from erabridge.cli.login import logout

    logout(url)


@app.command()
@taking("headers", "env", "cwd")
def check(
    given: Given,
    call: Calls = None,
    calls: CallsFile = None,
    denied_call: Annotated[
        list[str] | None, typer.Option(metavar="NAME JSON", help="A call that must be refused.")
    ] = None,
    gated_call: Annotated[
        list[str] | None, typer.Option(metavar="NAME JSON", help="A call that must ask for approval.")
    ] = None,
    denied_resource: Annotated[
        list[str] | None, typer.Option(metavar="URI", help="A read that must be refused.")
    ] = None,
    second_header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Another caller's credential.")
    ] = None,
    as_json: Json = False,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Also write one HTML page.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="FILE", help="Known failures, which do not fail the run.")
    ] = None,
    write_baseline: Annotated[
        bool, typer.Option("--write-baseline", help="Write today's failures to that file.")
    ] = False,
) -> None:
    """Test a server against each revision that it speaks. It calls no tool that you do not name."""
    from erabridge.cli import kit

    named = kit.named_calls(calls, result=call, denied=denied_call, approval=gated_call)
    subject = kit.subject_of(given.options(), named, denied_resource or [], second_header or [])
    kit.check(subject, kit.Outputs(as_json, junit, html), baseline, write_baseline)


@app.command()
@taking("headers", "env", "cwd", server=False)
def diff(
    given: Given,
    old: Annotated[str, typer.Argument(help="A URL, or a command in quotes.", show_default=False)],
    new: Annotated[str, typer.Argument(help="The same, for the other server.", show_default=False)],
    call: Calls = None,
    calls: CallsFile = None,
    as_json: Json = False,
) -> None:
    """Say what differs between two servers of any revisions, and what breaks callers."""
    from erabridge.cli import kit

    kit.diff(given, old, new, kit.named_calls(calls, result=call), as_json)


@app.command()
def mock(
    revision: Annotated[
        str | None, typer.Option(help="The one revision that it speaks. The default is the newest.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve HTTP on this port, in place of stdio.")
    ] = None,
    sse: Annotated[bool, typer.Option("--sse", help="Use HTTP+SSE, at /sse.")] = False,
    token: Annotated[
        list[str] | None, typer.Option(help="Require this bearer token, or another that is given.")
    ] = None,
    fault: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Be broken in this way.")] = None,
    list_faults: Annotated[bool, typer.Option("--list-faults", help="Print the faults, and exit.")] = False,
) -> None:
    """Be a strict server of one revision, and report what the client does wrong."""
    from erabridge.cli.mock import mock, print_faults

    print_faults() if list_faults else mock(revision, port, sse, token or [], fault or [])


@app.command()
def wrap(file: ConfigFile = None, only: Only = None, dry_run: DryRun = False) -> None:
    """Put the bridge in front of the servers in a client's config file."""
    from erabridge.cli.wrap import rewrite

    rewrite(file, only or [], wraps=True, dry_run=dry_run)


@app.command()
def unwrap(file: ConfigFile = None, only: Only = None, dry_run: DryRun = False) -> None:
    """Undo `wrap`, and keep any edits that were made since."""
    from erabridge.cli.wrap import rewrite

    rewrite(file, only or [], wraps=False, dry_run=dry_run)


@app.command()
def demo() -> None:
    """Run the bridge between a bundled legacy server and a bundled modern client."""
    from erabridge.cli.demo import demo

    demo()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the terminal cannot show stops nothing.
    try:
        app(with_pairs_joined(sys.argv[1:]), prog_name="erabridge")
    except StartError as error:
        if log.is_json():
            log.error(str(error))
        else:
            print(f"erabridge: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
