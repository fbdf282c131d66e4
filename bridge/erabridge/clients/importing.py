"""A client's servers, as the tables of a fleet's file."""

import os
import re
from pathlib import Path
from typing import Any

from erabridge import environment, log
from erabridge.clients import config, wrapping

_RENAMED = {
    "cwd": "cwd",
    **dict.fromkeys(("enabled_tools", "includeTools"), "allow_tools"),
    **dict.fromkeys(("disabled_tools", "excludeTools", "disabledTools"), "deny_tools"),
}
_VARIABLE = re.compile(r"\$\{(input:)?([\w/-]+)\}|\$([A-Z_][A-Z0-9_]*)")


def tables_of(text: str, path: Path) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for passage in config.passages(text):
        for place, server in passage.servers.items():
            if wrapping.is_wrapped(server) and not wrapping.has_own_options(server):  # Else that bridge keeps them.
                server = passage.server_in(wrapping.unwrapped(passage, text[passage.start : passage.end], place), place)
            if not isinstance(server, dict) or server.get("disabled") is True or server.get("enabled") is False:
                continue
            name = place[-1] if place[-1] not in tables else f"{Path(place[1]).name}-{place[-1]}"
            try:
                table = _table(server)
            except (TypeError, AttributeError, KeyError):
                raise ValueError(f"the server {name} has a value of the wrong type") from None
            if table is None or name in tables:
                log.warning("left out a server with no command or URL, or with a name that is taken", server=name)
                continue
            if "envFile" in server:
                log.warning("envFile is not read: set its variables in env", server=name)
            tables[name] = table if passage.is_toml else _with_variables(table, path, place)
    return tables


def _table(server: wrapping.Server) -> dict[str, Any] | None:
    table = {key: server[name] for name, key in _RENAMED.items() if name in server}
    if table.get("allow_tools") == []:
        table["deny_tools"] = ["*"]
    if key := wrapping.url_key(server):
        headers = {**server.get("headers", {}), **server.get("http_headers", {})}
        headers |= {header.name: header.value for header in wrapping.variable_headers(server)}
        return table | {"url": server[key], "headers": headers}
    _, key, launch = wrapping.launch_of(server)
    passed = [each["name"] if isinstance(each, dict) else each for each in server.get("env_vars", ())]
    env = {name: f"${{{name}}}" for name in passed if os.environ.get(name)}
    env |= {name: value for name, value in (launch.get("env") or {}).items() if value is not None}
    return table | {"command": launch[key], "args": launch.get("args", []), "env": env} if key in launch else None


def _with_variables(table: dict[str, Any], path: Path, place: config.Keys) -> Any:
    """With the client's own variables filled in, and the others in the form that a fleet's file has."""
    folder = path.absolute().parent
    workspace = folder.parent if folder.name.startswith(".") else folder
    known = {"workspaceFolder": workspace, "workspaceFolderBasename": workspace.name, "userHome": Path.home()}
    known |= {"pathSeparator": os.sep, "/": os.sep}

    def filled(match: re.Match[str]) -> str:
        is_input, name, bare = match.groups()
        if bare:  # Only Gemini CLI reads $NAME, and it leaves one that is not set.
            is_gemini = path.name == "settings.json" and place[0] == "mcpServers"
            return f"${{{bare}}}" if is_gemini and bare in os.environ else match[0]
        return f"${{{name.upper().replace('-', '_')}}}" if is_input else str(known.get(name, match[0]))

    return environment.in_strings(table, lambda text: _VARIABLE.sub(filled, text))
