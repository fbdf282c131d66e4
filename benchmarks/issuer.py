"""As much of an OAuth issuer as a bridge under `--issuer` reads."""

import contextlib
import time

from aiohttp import web
from joserfc import jwk, jwt

import rig


@contextlib.asynccontextmanager
async def issuer(audience):
    """Its URL, and an access token."""
    key, port = jwk.RSAKey.generate_key(2048), rig.free_port()
    url = f"http://127.0.0.1:{port}"

    async def publish(request):
        keys = {"keys": [key.as_dict(private=False)]}
        return web.json_response(keys if request.path == "/keys" else {"issuer": url, "jwks_uri": f"{url}/keys"})

    runner = web.ServerRunner(web.Server(publish))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        claims = {"iss": url, "aud": audience, "sub": "ada", "exp": int(time.time()) + 3600}
        yield url, jwt.encode({"alg": "RS256"}, claims, key)
    finally:
        await runner.cleanup()
