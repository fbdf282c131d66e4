"""From a server's challenge to its issuer's endpoints."""

from dataclasses import dataclass
from typing import Any

from yarl import URL

from erabridge.upstream.oauth.challenge import Challenge
from erabridge.upstream.oauth.web import LoginError, Web

RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
ISSUER_METADATA = "/.well-known/oauth-authorization-server"

_OPENID = "/.well-known/openid-configuration"


@dataclass(frozen=True)
class Authority:
    """Who issues a server's tokens."""

    resource: str
    """Exactly as the server published it."""
    scopes: list[str]
    metadata: dict[str, Any]

    @property
    def issuer(self) -> str:
        return str(self.metadata["issuer"])

    def supported(self, what: str) -> list[str]:
        return _strings(self.metadata.get(f"{what}_supported"))

    def endpoint(self, name: str) -> str:
        if not isinstance(url := self.metadata.get(f"{name}_endpoint"), str):
            raise LoginError(f"the issuer {self.issuer} has no {name} endpoint")
        return url


async def resource_metadata(web: Web, server: URL, named: str | None) -> dict[str, Any] | None:
    root = f"{server.origin()}{RESOURCE_METADATA}"
    for place in filter(None, dict.fromkeys([named, root + server.raw_path.rstrip("/"), root])):
        if (document := await web.get_json(place)) and _strings(document.get("authorization_servers")):
            return document
    return None


async def discover(web: Web, server: URL, challenge: Challenge, known_issuer: str | None) -> Authority:
    if (document := await resource_metadata(web, server, challenge.resource_metadata)) is None:
        origin = str(server.origin())
        return Authority(origin + server.raw_path.rstrip("/"), [], await _at_the_servers_own_origin(web, origin))
    issuers = _strings(document["authorization_servers"])
    resource = document.get("resource")
    if not isinstance(resource, str) or not _covers(resource, server):
        raise LoginError("the server's metadata is for another resource, so a token for it is not asked for")
    for issuer in sorted(issuers[:8], key=lambda issuer: issuer != known_issuer):
        if metadata := await issuer_metadata(web, issuer):
            return Authority(resource, _strings(document.get("scopes_supported")), metadata)
    raise LoginError(f"the issuer {issuers[0]} publishes no metadata")


async def issuer_metadata(web: Web, issuer: str) -> dict[str, Any] | None:
    url = web.check(issuer)
    origin, path = str(url.origin()), url.raw_path.rstrip("/")
    for place in dict.fromkeys((origin + ISSUER_METADATA + path, origin + _OPENID + path, origin + path + _OPENID)):
        if metadata := await web.get_json(place):
            # A bare origin makes this same URL with or without its slash, which URL parsers add.
            spellings = (issuer,) if path else (issuer.rstrip("/"), issuer.rstrip("/") + "/")
            if (named := metadata.get("issuer")) not in spellings:
                raise LoginError(f"the metadata of {issuer!r} names another issuer, {named!r:.200}, so it is not used")
            return metadata
    return None


async def _at_the_servers_own_origin(web: Web, origin: str) -> dict[str, Any]:
    """A server from before resource metadata is its own issuer. It may publish nothing, but it has to take PKCE."""
    return await issuer_metadata(web, origin) or {
        "issuer": origin,
        "authorization_endpoint": f"{origin}/authorize",
        "token_endpoint": f"{origin}/token",
        "registration_endpoint": f"{origin}/register",
        "code_challenge_methods_supported": ["S256"],
    }


def _covers(resource: str, server: URL) -> bool:
    try:
        url = URL(resource)
    except ValueError:
        return False
    is_same_origin = (url.scheme, url.host, url.port) == (server.scheme, server.host, server.port)
    return is_same_origin and "#" not in resource and f"{server.path}/".startswith(url.path.rstrip("/") + "/")


def _strings(value: Any) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []
