"""Sealed strings that the bridge hands out and takes back."""

import base64
import hashlib
import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from erabridge_adapters import codec

PREFIX = "eb1."
"""The format's version."""

_NONCE_SIZE = 12


class Sealer:
    """Encrypts and authenticates. The first key seals, and any key opens."""

    def __init__(self, keys: Callable[[], Sequence[bytes]]) -> None:
        self._keys = keys
        self.instance = os.urandom(8).hex()
        """Tells this process's handles from those of any other that has the same key."""

    @cached_property
    def _ciphers(self) -> list[Any]:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return [AESGCM(hashlib.sha256(b"erabridge handle " + key).digest()) for key in self._keys()]

    def seal(self, content: Any, *bound_to: str) -> str:
        nonce = os.urandom(_NONCE_SIZE)
        return _spell(nonce + self._ciphers[0].encrypt(nonce, codec.encode(content), codec.encode(list(bound_to))))

    def open(self, handle: Any, *bound_to: str) -> Any:
        """What was sealed, or None unless the handle is ours and bound to the same things."""
        from cryptography.exceptions import InvalidTag

        if not isinstance(handle, str) or not handle.startswith(PREFIX):
            return None
        for cipher in self._ciphers:
            try:
                sealed = base64.urlsafe_b64decode(handle.removeprefix(PREFIX) + "==")
                content = cipher.decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], codec.encode(list(bound_to)))
            except (InvalidTag, ValueError):
                continue
            # Base64 has several spellings for the same bytes.
            return codec.load(codec.Raw(content)) if _spell(sealed) == handle else None
        return None


def _spell(sealed: bytes) -> str:
    return PREFIX + base64.urlsafe_b64encode(sealed).decode().rstrip("=")
