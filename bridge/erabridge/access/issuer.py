"""`--issuer URL`: the bridge as an OAuth resource server, for access tokens that are JWTs."""

import asyncio
import contextlib
import json
import time
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from joserfc import jwk, jws, jwt
from joserfc.errors import JoseError

from erabridge import log
from erabridge.access.callers import Authenticator, DeniedError, Document, bearer_token
from erabridge.background import Shared
from erabridge.calls import Caller
from erabridge.options import Access, StartError
from erabridge.upstream.oauth.discovery import RESOURCE_METADATA, issuer_metadata
from erabridge.upstream.oauth.web import LoginError, Web

_ALGORITHMS = [*(f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA", "Ed25519"]
_LONGEST_TOKEN = 16_384
_CLOCK_SKEW = 30
_KEYS_ARE_FRESH_FOR, _KEYS_SERVE_FOR = 300, 86_400
_BETWEEN_FETCHES = 1.0
_MOST_REMEMBERED = 10_000


class Issuer(Authenticator):
    def __init__(self, access: Access) -> None:
        self._issuer, self._audience = access.issuer or "", access.audience
        self._scopes = [scope for words in access.scopes for scope in words.split()]
        try:
            self._web = Web(self._issuer)
            self._web.check(self._issuer)
        except LoginError as error:
            raise StartError(f"--issuer: {error}") from None
        self._keys: list[jwk.Key] = []
        self._fetched_at = self._tried_at = float("-inf")
        self._fetching: Shared[None] = Shared()
        self._verified: dict[tuple[bytes, str], tuple[Caller, float]] = {}

    def recall(self, authorization: bytes | None, endpoint: str) -> Caller | None:
        known = self._verified.get((sha256(authorization or b"").digest(), endpoint))
        return known[0] if known is not None and time.time() < known[1] else None

    async def identify(self, authorization: bytes | None, endpoint: str, resources: Sequence[str]) -> Caller:
        if (token := bearer_token(authorization)) is None:
            raise DeniedError(401, "This bridge needs an OAuth access token", self._challenge(resources, endpoint))
        try:
            claims = await self._claims(token)
            audiences = [self._audience] if self._audience else [url + end for url in resources for end in ("", "/")]
            expected: dict[str, Any] = {"iss": {"value": self._issuer}, "aud": {"values": audiences}, "exp": {}}
            essential: dict[str, Any] = {claim: {"essential": True, **rule} for claim, rule in expected.items()}
            jwt.JWTClaimsRegistry(leeway=_CLOCK_SKEW, **essential).validate(claims)
            subject = claims.get("sub") or claims.get("client_id")
            if claims["exp"] <= time.time() or not isinstance(subject, str):
                raise ValueError("it has expired" if subject else "it names no subject")
        except (JoseError, ValueError, TypeError, RecursionError) as error:
            cause = (
                error.error + (f" {error.description}" if "claim" in error.error else "")
                if isinstance(error, JoseError)
                else error
            )
            raise DeniedError(
                401, f"The token is not valid here: {cause}", self._challenge(resources, endpoint, "invalid_token")
            ) from None
        granted = claims.get("scope") or claims.get("scp") or ""
        if not all(scope in (granted if isinstance(granted, list) else str(granted).split()) for scope in self._scopes):
            words = f"The token needs the scopes {' '.join(self._scopes)}"
            raise DeniedError(403, words, self._challenge(resources, endpoint, "insufficient_scope"))
        # A client's id and a user's may be the same string.
        caller = Caller(f"{self._issuer} {'' if claims.get('sub') else 'client_id '}{json.dumps(subject)}")
        if len(self._verified) >= _MOST_REMEMBERED:
            del self._verified[next(iter(self._verified))]
        self._verified[sha256(authorization or b"").digest(), endpoint] = caller, min(claims["exp"], time.time() + 60)
        return caller

    async def well_known(self, path: str, resources: Sequence[str]) -> Document | None:
        if not path.startswith(RESOURCE_METADATA):
            return None
        metadata = {
            "resource": resources[0],
            "authorization_servers": [self._issuer],
            "bearer_methods_supported": ["header"],
        }
        scopes = {"scopes_supported": self._scopes} if self._scopes else {}
        return Document(200, "application/json", json.dumps(metadata | scopes).encode())

    def _challenge(self, resources: Sequence[str], endpoint: str, error: str | None = None) -> str:
        metadata = f"{resources[0].removesuffix(endpoint)}{RESOURCE_METADATA}{endpoint}"
        parts = {"error": error, "resource_metadata": metadata, "scope": " ".join(self._scopes)}
        return "Bearer " + ", ".join(f"{name}={json.dumps(value)}" for name, value in parts.items() if value)

    async def _claims(self, token: bytes) -> dict[str, Any]:
        if len(token) > _LONGEST_TOKEN or token.count(b".") != 2:
            raise ValueError("it is no JWT")
        if time.monotonic() - self._fetched_at > _KEYS_ARE_FRESH_FOR or (claims := self._verify(token)) is None:
            await self._fetching.get(self._fetch_keys)
            if time.monotonic() - self._fetched_at > _KEYS_SERVE_FOR:
                raise DeniedError(503, "The bridge cannot reach the issuer for its keys")
            claims = self._verify(token)
        if claims is None:
            raise ValueError("no key of the issuer has signed it")
        return claims

    def _verify(self, token: bytes) -> dict[str, Any] | None:
        registry = jws.JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        for key in self._keys:
            try:
                return jwt.decode(token, key, registry=registry).claims
            except (JoseError, ValueError):
                continue
        return None

    async def _fetch_keys(self) -> None:
        # Made-up tokens must not turn into a flood at the issuer.
        await asyncio.sleep(max(0, self._tried_at + _BETWEEN_FETCHES - time.monotonic()))
        self._tried_at = time.monotonic()
        try:
            metadata = await issuer_metadata(self._web, self._issuer)
            if metadata is None or (listing := await self._web.get_json(str(metadata.get("jwks_uri")))) is None:
                raise LoginError("it publishes no metadata, or no keys")
        except LoginError as error:
            return log.error("cannot fetch the issuer's keys", issuer=self._issuer, cause=error)
        self._issuer, keys = metadata["issuer"], _usable(listing.get("keys"))
        if [key.thumbprint() for key in keys] != [key.thumbprint() for key in self._keys]:
            self._verified.clear()
        self._keys, self._fetched_at = keys, time.monotonic()
        return None


def _usable(listed: Any) -> list[jwk.Key]:
    keys = []
    for entry in listed if isinstance(listed, list) else ():
        with contextlib.suppress(JoseError, ValueError, KeyError, TypeError):
            if entry["kty"] != "oct":
                keys.append(jwk.import_key(entry))
    return keys
