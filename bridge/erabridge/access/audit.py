"""`--audit FILE`: one JSON line for each decision and call. It holds no arguments, results or secrets."""

import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from weakref import WeakSet

from erabridge import log
from erabridge.calls import Call, Observer, Origin, Relay, Serve
from erabridge.options import StartError
from erabridge.redaction import redacted
from erabridge_adapters.codec import Fields, encode
from erabridge_adapters.messages import Message
from erabridge_adapters.methods import CARRIERS

FORMAT = 1

_LONGEST_NAME = 256
_LOOK_EVERY = 1.0


class Audit:
    def __init__(self, path: str, server: str, spoken_with: Callable[[Origin], str | None]) -> None:
        self._path, self._server, self._spoken_with = os.path.abspath(path), server, spoken_with
        self._refused: WeakSet[Call] = WeakSet()
        try:
            self._file: int | None = self._open()
        except OSError as error:
            raise StartError(f"cannot write to {path}: {error.strerror}") from None
        self._looked_at = time.monotonic()

    def stage(self, onward: Serve) -> Serve:
        def serve(call: Call) -> None:
            if call.request.method in CARRIERS or call.request.method == "tasks/cancel":
                call = Observer(call, self._ended)
            call.hand_to(onward)

        return serve

    def decided(self, call: Call, decision: str) -> None:
        self._write_for(call, "decision", decision)
        if decision != "confirmed":
            while isinstance(call, Relay):  # A stage in between may have wrapped the call that `_ended` is told of.
                self._refused.add(call)
                call = call.parent

    def turned_away(self, status: int) -> None:
        self._write({"event": "decision", "outcome": "unauthenticated" if status == 401 else "forbidden"})

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _ended(self, call: Observer, outcome: str, reply: Message | None) -> None:
        if call not in self._refused:
            self._write_for(call, "call", outcome)

    def _write_for(self, call: Call, event: str, outcome: str) -> None:
        request, origin = call.request, call.origin
        name = request.param("name") if request.method == "tools/call" else None
        entry = {
            "event": event,
            "caller": origin.caller.name or None,
            "method": request.method,
            "tool": None if name is None else redacted(str(name))[:_LONGEST_NAME],
            "outcome": outcome,
            "client_revision": origin.revision.name,
            "server_revision": self._spoken_with(origin),
        }
        self._write(entry)

    def _write(self, entry: Fields) -> None:
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        line = encode({"format": FORMAT, "time": stamp, "server": self._server, **entry}) + b"\n"
        try:
            os.write(self._current_file(), line)
        except OSError as error:
            log.error("cannot write to the audit file", file=self._path, cause=error.strerror, line=line.decode())

    def _current_file(self) -> int:
        """A file that was rotated away is replaced."""
        if self._file is not None and time.monotonic() - self._looked_at > _LOOK_EVERY:
            self._looked_at = time.monotonic()
            if not os.path.exists(self._path) or not os.path.samestat(os.stat(self._path), os.fstat(self._file)):
                self.close()
        if self._file is None:
            self._file = self._open()
        return self._file

    def _open(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
