"""The bridge's own credential for one server."""

import os
from typing import Literal

from yarl import URL

from erabridge import environment
from erabridge.background import Shared
from erabridge.options import Options
from erabridge.redaction import keep_secret
from erabridge.upstream.oauth import grants
from erabridge.upstream.oauth.challenge import Challenge

Consent = Literal["browser", "terminal"] | None
"""How the user can be asked, if at all. `terminal` prints the page's address and opens nothing."""


class Login:
    def __init__(self, url: URL, options: Options, consent: Consent, *, reads_input: bool = False) -> None:
        self.url, self.options, self.consent, self.reads_input = url, options, consent, reads_input
        secret = environment.expand(options.client_secret or "") or os.environ.get("ERABRIDGE_CLIENT_SECRET")
        self.client_secret = keep_secret(secret) if secret and options.client_id else None
        self.grant = max(grants.saved_for(str(url)), key=lambda grant: grant.saved_at, default=None)
        self._renewing: Shared[None] = Shared()

    @property
    def authorization(self) -> str | None:
        return f"Bearer {self.grant.access_token}" if self.grant is not None and self.grant.access_token else None

    @property
    def can_refresh(self) -> bool:
        return self.grant is not None and (self.grant.refresh_token is not None or self.options.client_credentials)

    async def recover(self, status: int, header: str, refused: str | None, attempt: int) -> bool:
        """Get a better credential than the one that was refused. Whether the request is worth sending again."""
        challenge = Challenge.read(header)
        if status == 403 and (challenge.error != "insufficient_scope" or self._has_asked_for(challenge, refused)):
            return False
        if self.authorization == refused:
            from erabridge.upstream.oauth.flow import Flow

            await self._renewing.get(
                Flow(self, challenge, refused, needs_more=status == 403, may_refresh=attempt == 0).run
            )
        return True

    def close(self) -> None:
        self._renewing.cancel()

    def _has_asked_for(self, challenge: Challenge, refused: str | None) -> bool:
        """The user is not asked twice for the same scopes."""
        if self.grant is None or self.authorization != refused:
            return False
        return set(challenge.scope.split()) <= set(self.grant.scopes)
