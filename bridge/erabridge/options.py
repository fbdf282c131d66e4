"""What to bridge, and how."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from erabridge.limits import Limits
from erabridge.redaction import looks_secret
from erabridge_adapters import revisions

Sharing = Literal["caller", "single", "call"]


class StartError(Exception):
    """The bridge cannot run. The message is one line that names the cause."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """One server: give either `url` or `command`. The other fields are the commands' options of the same names."""

    url: str | None = field(default=None, repr=False)
    command: Sequence[str] = field(default=(), repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """`${VAR}` in a value is read from the environment."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    upstream_revision: str | None = None
    sharing: Sharing = "caller"
    task_after: float | None = None
    """Seconds."""
    limits: Limits = field(default_factory=Limits)
    trace: bool = False

    @property
    def identity(self) -> str:
        """The same for every bridge in front of this server, whatever its port and its credentials."""
        settings = {name: value for name, value in sorted(self.env.items()) if not looks_secret(name)}
        place = (
            self.url.rstrip("/") if self.url else [list(self.command), self.cwd and os.path.abspath(self.cwd), settings]
        )
        return hashlib.sha256(json.dumps(place).encode()).hexdigest()[:32]

    def __post_init__(self) -> None:
        if isinstance(self.command, str):
            raise ValueError("command is a list: the program, then its arguments")
        if bool(self.url) == bool(self.command):
            raise ValueError("name one server: a URL, or -- and a command")
        if self.url and not self.url.lower().startswith(("http://", "https://")):
            raise ValueError("the server's URL must begin with http:// or https://")
        if self.sharing not in get_args(Sharing):
            raise ValueError(f"unknown sharing mode {self.sharing!r}; choose from {', '.join(get_args(Sharing))}")
        if self.upstream_revision is not None:
            revisions.named(self.upstream_revision)
