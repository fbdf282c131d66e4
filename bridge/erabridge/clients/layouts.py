"""Remembers how a server was spelled, so that unwrapping gives the same bytes and not just the same meaning.

A layout lists the pieces of the original text. A piece that unwrapping gives anyway, as it does every value, is kept as
its number only, so that no secret is copied.
"""

import hashlib
import json
import re
from pathlib import Path

from erabridge.options import StartError
from erabridge.state.folder import private_folder, state_folder, write_atomically

FORMAT = 1

_PIECE = re.compile(r"[\w.~+=-]+|.", re.DOTALL)


class Layouts:
    def __init__(self, config: Path) -> None:
        self._name = f"layout-{_digest(str(config))}.json"
        self._layouts: dict[str, list[int | str]] = {}
        if (saved := state_folder() / self._name).exists():
            match json.loads(saved.read_bytes()):
                case {"format": format, "layouts": dict(layouts)} if format == FORMAT:
                    self._layouts = layouts
                case _:
                    raise StartError(f"{saved} is damaged, or from a newer release")

    def remember(self, place: object, plain: str, original: str) -> None:
        """`plain` is what unwrapping will give."""
        self._layouts.pop(key := _digest(f"{place}{plain}"), None)
        if plain != original:
            numbers = {piece: number for number, piece in enumerate(_PIECE.findall(plain))}
            self._layouts[key] = [numbers.get(piece, piece) for piece in _PIECE.findall(original)]

    def recall(self, place: object, plain: str) -> str:
        if (layout := self._layouts.pop(_digest(f"{place}{plain}"), None)) is None:
            return plain
        pieces = _PIECE.findall(plain)
        return "".join(pieces[piece] if isinstance(piece, int) else piece for piece in layout)

    def save(self) -> None:
        if self._layouts:
            content = json.dumps({"format": FORMAT, "layouts": self._layouts})
            write_atomically(private_folder() / self._name, content.encode())
        else:
            (state_folder() / self._name).unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
