"""The commands and their options."""

import sys
from typing import Annotated

import typer

from erabridge import __version__, log
from erabridge.cli.arguments import Given, taking
from erabridge.options import CALLERS, LOGIN, POLICY, SERVER, StartError
from erabridge.redaction import printable

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Url = Annotated[str, typer.Argument(help="The server's URL.", show_default=False)]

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
@taking(SERVER, POLICY, LOGIN)
def run(given: Given) -> None:
    """Serve one client on stdin and stdout. Put this in a client's config file."""
    from erabridge.cli.run import run

    run(given.options())


@app.command()
@taking(SERVER, POLICY, LOGIN, CALLERS)
def serve(
    given: Given,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
) -> None:
    """Serve any number of clients over HTTP, at /mcp."""
    from erabridge.cli.serve import serve

    serve(given.options(), given.access(), host, port)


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
