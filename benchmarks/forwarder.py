"""The floor: parses, swaps the id and answers, on the bridge's libraries. `URL [PORT]`."""

import asyncio
import sys
from itertools import count

import aiohttp
import msgspec
import uvicorn
import uvloop

decode, encode, ids = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode, msgspec.json.encode, count()
HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


async def main(url, port=None):
    async def forward(data):
        message = decode(data)
        id, message["id"] = message["id"], next(ids)
        async with session.post(url, data=encode(message), headers=HEADERS) as response:
            return encode({**decode(await response.read()), "id": id})

    async def app(scope, receive, send):
        body = await forward((await receive())["body"])
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def answer(line):
        output.write(await forward(line) + b"\n")

    loop, running = asyncio.get_running_loop(), set()
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()) as session:
        if port:
            config = uvicorn.Config(
                app,
                port=int(port),
                lifespan="off",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
            )
            await uvicorn.Server(config).serve()
        reader = asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        output, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
        async for line in reader:
            running.add(task := loop.create_task(answer(line)))
            task.add_done_callback(running.discard)


uvloop.run(main(*sys.argv[1:]))
