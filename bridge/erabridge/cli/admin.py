"""`erabridge status` and `erabridge rollout`, which talk to an admin port."""

import json
import os
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote

from rich.console import Console
from rich.table import Table
from rich.text import Text

from erabridge.fleet import tables
from erabridge.options import StartError
from erabridge.redaction import inert, origin_of, printable

_WAIT = 15
_BAR = 40


def status(port: int | None, url: str | None, as_json: bool) -> None:
    report = _ask(port, url, "GET", "status.json")
    if as_json:
        return print(json.dumps(report, indent=2))
    console = Console(width=None if os.isatty(1) else 200)
    totals, clients = tables.traffic(report), tables.legacy_clients(report)
    bars = [[name, str(count), "█" * round(_BAR * count / max(totals.values()))] for name, count in totals.items()]
    for rows in tables.servers(report), [["Client revision", "Requests in the last hour", ""], *bars], clients:
        table = Table(*rows[0], title="Clients that still need the legacy era" if rows is clients else None)
        for row in rows[1:]:
            table.add_row(*(Text("\n".join(map(inert, cell.split("\n")))) for cell in row))
        console.print(table)
    return print(tables.replicas(report))


def steer(order: str, name: str, port: int | None, url: str | None) -> None:
    outcome = _ask(port, url, "POST", f"rollout/{quote(name)}/{order}")
    print(printable(f"{name}: {outcome['state']} at {outcome['share']:g}%"))
    if not outcome["recorded"]:
        raise StartError("the store is down, so until it is back only this bridge knows")


def _ask(port: int | None, url: str | None, method: str, path: str) -> Any:
    if (port is None) == (url is None) or not (base := url or f"http://127.0.0.1:{port}").startswith("http"):
        raise StartError("give --admin-port PORT or --admin-url http://HOST:PORT")
    request = urllib.request.Request(f"{base.rstrip('/')}/{path}", method=method)
    if token := os.environ.get("ERABRIDGE_ADMIN_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_WAIT) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as refusal:
            match json.load(refusal):
                case {"error": str(words)}:
                    raise StartError(words) from None
            raise ValueError from None
    except OSError as error:
        raise StartError(
            f"cannot reach the admin port at {origin_of(base)}: {getattr(error, 'reason', error)}"
        ) from None
    except ValueError:
        raise StartError(f"{origin_of(base)} is not erabridge's admin port") from None
