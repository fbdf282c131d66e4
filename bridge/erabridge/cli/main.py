"""The commands and their options."""

import sys
from typing import Annotated

import typer

from erabridge import __version__, log
from erabridge.cli import arguments as shared
from erabridge.cli.arguments import options_from
from erabridge.options import StartError
from erabridge.redaction import printable

app = typer.Typer(
    help="A bridge between revisions of the Model Context Protocol.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"erabridge {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    server: shared.Server = None,
    header: shared.Header = None,
    env: shared.Env = None,
    cwd: shared.Cwd = None,
    upstream_revision: shared.UpstreamRevision = None,
    sharing: shared.SharingMode = "caller",
    task_after: shared.TaskAfter = None,
    limit: shared.Limit = None,
    trace: shared.Trace = False,
    log_level: shared.LogLevel = "info",
    log_format: shared.LogFormat = "text",
) -> None:
    """Serve one client on stdin and stdout. Put this in a client's config file."""
    from erabridge.cli.run import run

    log.configure(log_level, log_format)
    run(options_from(locals()))


@app.command()
def serve(
    server: shared.Server = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Admit web pages from this origin, with CORS.")
    ] = None,
    public_url: Annotated[str | None, typer.Option(metavar="URL", help="The bridge's address behind a proxy.")] = None,
    header: shared.Header = None,
    env: shared.Env = None,
    cwd: shared.Cwd = None,
    upstream_revision: shared.UpstreamRevision = None,
    sharing: shared.SharingMode = "caller",
    task_after: shared.TaskAfter = None,
    limit: shared.Limit = None,
    trace: shared.Trace = False,
    log_level: shared.LogLevel = "info",
    log_format: shared.LogFormat = "text",
) -> None:
    """Serve any number of clients over HTTP, at /mcp."""
    from erabridge.cli.serve import serve

    log.configure(log_level, log_format)
    serve(options_from(locals()), host, port, allow_origin or [], public_url)


@app.command()
def probe(
    server: shared.Server = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    header: shared.Header = None,
    env: shared.Env = None,
    cwd: shared.Cwd = None,
    limit: shared.Limit = None,
    trace: shared.Trace = False,
) -> None:
    """Say what a server speaks."""
    from erabridge.cli.probe import probe

    probe(options_from(locals()), as_json)


@app.command()
def demo() -> None:
    """Run the bridge between a bundled legacy server and a bundled modern client."""
    from erabridge.cli.demo import demo

    demo()


def main() -> None:
    try:
        app(prog_name="erabridge")
    except StartError as error:
        if log.is_json():
            log.error(str(error))
        else:
            print(f"erabridge: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
