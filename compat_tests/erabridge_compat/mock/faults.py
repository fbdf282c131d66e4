"""Ways in which the mock server can be broken, each in just one respect."""

import asyncio
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from erabridge_adapters.revisions import BY_NAME
from erabridge_compat.mock.request import Send, Session
from erabridge_compat.protocol import PREFIX, Json, at, rpc


@dataclass
class Moment:
    """A message that the server has dealt with, and its reply, which a fault may change."""

    message: Any
    reply: Json | None
    session: Session
    send: Send
    delay: float = 0

    @property
    def method(self) -> Any:
        return at(self.message, "method")

    @property
    def code(self) -> Any:
        return at(self.reply, "error", "code")

    @property
    def result(self) -> Json:
        return at(self.reply, "result") or {}

    def answer(self, **body: Any) -> None:
        self.reply = {"jsonrpc": "2.0", "id": at(self.message, "id"), **body}

    def succeed(self, **result: Any) -> None:
        self.answer(result={"resultType": "complete", **result})

    def fail(self, code: Any = -32603) -> None:
        self.answer(error={"code": code, "message": "Broken on purpose"})


@dataclass(frozen=True)
class Fault:
    description: str
    strikes: Callable[[Moment], object] = lambda moment: False
    does: Callable[[Moment], object] = lambda moment: None


def _on(method: str) -> Callable[[Moment], bool]:
    return lambda moment: moment.method == method


def _on_code(code: int, method: str | None = None) -> Callable[[Moment], bool]:
    return lambda moment: moment.code == code and method in (None, moment.method)


def _on_call(tool: str) -> Callable[[Moment], bool]:
    return lambda moment: moment.method == "tools/call" and at(moment.message, "params", "name") == tool


def _listing(description: str, schema: Json | None = None, **members: Any) -> Fault:
    tool = {"name": "odd", "inputSchema": {"type": "object", **(schema or {})}, **members}
    return Fault(
        description,
        lambda moment: moment.method == "tools/list" and "nextCursor" in moment.result,
        lambda moment: moment.result["tools"].append(tool),
    )


def _silence(moment: Moment) -> None:
    moment.reply = None


def _linger(moment: Moment) -> None:
    moment.delay = 2.5


def _die(moment: Moment) -> None:
    os._exit(1)


def _remember_capabilities(moment: Moment) -> None:
    if "roots" in (at(moment.message, "params", "_meta", PREFIX + "clientCapabilities") or ()):
        moment.session.memory["roots"] = True
    if moment.session.memory.get("roots") and moment.result:
        moment.result["tools"] = moment.result["tools"][1:]


def _need_discovery(moment: Moment) -> None:
    if moment.method == "server/discover":
        moment.session.memory["discovered"] = True
    elif moment.method == "tools/list" and not moment.session.memory.get("discovered"):
        moment.fail(-32600)


def _keep_state_in_memory(moment: Moment) -> None:
    if "requestState" in moment.result:
        moment.session.memory["asked"] = True
    elif at(moment.message, "params", "requestState") and not moment.session.memory.get("asked"):
        moment.fail(-32602)


def _mix_up(moment: Moment) -> None:
    now = asyncio.get_running_loop().time()
    if now < moment.session.memory.get("busy until", 0):
        moment.succeed(tools=[])
    moment.session.memory["busy until"], moment.delay = now + 0.05, 0.06


def _ask_anyway(moment: Moment) -> None:
    moment.answer(result={"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list"}}})


def _nested(levels: int) -> Json:
    return {"properties": {"a": _nested(levels - 1)}} if levels else {}


FAULTS = {
    "no-discover": Fault("lacks server/discover", _on("server/discover"), lambda moment: moment.fail(-32601)),
    "no-ping": Fault("lacks ping", _on("ping"), lambda moment: moment.fail(-32601)),
    "ignores-invalid-json": Fault("leaves invalid JSON unanswered", _on_code(-32700), _silence),
    "ignores-invalid-requests": Fault(
        "leaves malformed requests unanswered", lambda moment: moment.method == 7, _silence
    ),
    "wrong-unknown-method-code": Fault(
        "answers unknown methods with -32602", _on_code(-32601), lambda moment: moment.fail(-32602)
    ),
    "dies-of-unknown-notifications": Fault(
        "exits on an unknown notification", lambda moment: str(moment.method).startswith("notifications/com."), _die
    ),
    "changes-ids": Fault(
        "turns ids of digits into numbers",
        lambda moment: re.fullmatch(r"'\d+'", repr(at(moment.reply, "id"))),
        lambda moment: (moment.reply or {}).update(id=int(moment.message["id"])),
    ),
    "serves-null-ids": Fault(
        "serves a request whose id is null",
        lambda moment: isinstance(moment.message, dict) and moment.message.get("id", 0) is None,
        Moment.succeed,
    ),
    "no-batches": Fault("refuses batches"),
    "lax-metadata": Fault(
        "serves requests without capabilities", lambda moment: "_meta needs" in str(moment.reply), Moment.succeed
    ),
    "accepts-any-version": Fault(
        "serves any modern revision",
        lambda moment: moment.code == -32022 and moment.method not in ("initialize", "ping"),
        Moment.succeed,
    ),
    "echoes-version": Fault(
        "agrees to an unknown legacy revision",
        lambda moment: str(at(moment.message, "params", "protocolVersion")) < min(BY_NAME),
        lambda moment: moment.result.update(protocolVersion=moment.message["params"]["protocolVersion"]),
    ),
    "ignores-headers": Fault("serves requests whose headers differ from the body", _on_code(-32020), Moment.succeed),
    "missing-list": Fault("declares prompts that it cannot list", _on("prompts/list"), Moment.fail),
    "no-result-type": Fault(
        "leaves out resultType", _on("tools/list"), lambda moment: moment.result.pop("resultType", None)
    ),
    "no-cache-hints": Fault("leaves out ttlMs", _on("tools/list"), lambda moment: moment.result.pop("ttlMs", None)),
    "wrong-not-found-code": Fault(
        "answers a missing resource with code 0",
        lambda moment: moment.method == "resources/read" and moment.code,
        lambda moment: moment.fail(0),
    ),
    "asks-undeclared": Fault("asks what the client did not declare", _on_code(-32021, "tools/call"), _ask_anyway),
    "odd-tool-name": _listing("lists a tool whose name has a space", name="odd <b>name</b>"),
    "untyped-schema": _listing("lists an inputSchema without a type", inputSchema={}),
    "draft-07-tuple": _listing("uses draft-07's tuples without saying so", {"properties": {"a": {"items": [{}]}}}),
    "bad-header-annotation": _listing(
        "lists an invalid x-mcp-header", {"properties": {"a": {"type": "number", "x-mcp-header": "A"}}}
    ),
    "bad-meta-key": _listing("uses a malformed _meta key", _meta={"not a key!": 1}),
    "mixes-up-replies": Fault("confuses requests that overlap", _on("prompts/list"), _mix_up),
    "needs-discovery-first": Fault("lists tools only after server/discover", lambda moment: True, _need_discovery),
    "remembers-capabilities": Fault(
        "lets one request's capabilities shape later lists", _on("tools/list"), _remember_capabilities
    ),
    "state-in-memory": Fault(
        "knows a requestState only on its own connection", _on("tools/call"), _keep_state_in_memory
    ),
    "ended-session-400": Fault("answers an ended session with 400"),
    "network-ref": _listing(
        "lists a schema with a network $ref", {"properties": {"a": {"$ref": "https://example.com/a.json"}}}
    ),
    "dangling-ref": _listing("lists a schema with a $ref to nothing", {"properties": {"a": {"$ref": "#/$defs/a"}}}),
    "endless-schema": _listing("lists a schema that refers to itself in place", {"anyOf": [{"$ref": "#"}]}),
    "deep-schema": _listing("lists a very deep schema", _nested(70)),
    "dies-of-nesting": Fault("exits on a deeply nested request", lambda moment: "[" * 200 in str(moment.message), _die),
    "no-challenge": Fault("answers 401 without WWW-Authenticate"),
    "no-resource-metadata": Fault("publishes no resource metadata"),
    "accepts-any-token": Fault("takes any token"),
    "ignores-origin": Fault("serves any web page"),
    "allows-denied-tools": Fault(
        "runs the tool `forbidden`", _on_call("forbidden"), lambda moment: moment.succeed(content=[])
    ),
    "allows-denied-resources": Fault(
        "gives out mock://forbidden",
        lambda moment: at(moment.message, "params", "uri") == "mock://forbidden",
        lambda moment: moment.succeed(contents=[]),
    ),
    "ignores-declines": Fault(
        "runs `delete` though the user declines", _on_call("delete"), lambda moment: moment.result.pop("isError", None)
    ),
    "shares-sessions": Fault("lets one caller use another's session or requestState"),
    "shares-tasks": Fault("lets one caller read another's task"),
    "bad-extension-name": Fault(
        "offers an extension without a prefix",
        _on("server/discover"),
        lambda moment: moment.result and moment.result["capabilities"]["extensions"].update(plain={}),
    ),
    "refuses-unknown-extensions": Fault(
        "fails on a client's unknown extension",
        lambda moment: "com.example/unknown" in str(moment.message),
        Moment.fail,
    ),
    "tasks-undeclared": Fault(
        "serves task methods to any client", _on_code(-32021, "tasks/get"), lambda moment: moment.fail(-32602)
    ),
    "no-tasks-get": Fault(
        "offers tasks but lacks tasks/get", _on_code(-32602, "tasks/get"), lambda moment: moment.fail(-32601)
    ),
    "unasked-tasks": Fault(
        "returns a task to a client without the extension",
        lambda moment: _on_call("job")(moment) and moment.code,
        lambda moment: moment.succeed(resultType="task", taskId="t"),
    ),
    "slow-list": Fault(
        "takes seconds to list its tools",
        lambda moment: moment.method == "tools/list" and "nextCursor" in moment.result,
        _linger,
    ),
    "dies-of-cancel": Fault("exits on a cancel", _on("notifications/cancelled"), _die),
    "endless-pages": Fault(
        "gives the same cursor for ever", _on("prompts/list"), lambda moment: moment.result.update(nextCursor="again")
    ),
    "progress-goes-back": Fault(
        "reports progress that falls",
        lambda moment: _on_call("wait")(moment) and at(moment.message, "params", "_meta", "progressToken"),
        lambda moment: moment.send(
            rpc(
                method="notifications/progress",
                params={"progressToken": moment.message["params"]["_meta"]["progressToken"], "progress": 0},
            )
        ),
    ),
    "wrong-structured-content": Fault(
        "breaks its own outputSchema",
        _on_call("weather"),
        lambda moment: moment.result.update(structuredContent={"degrees": "mild"}),
    ),
    "serves-unknown-tools": Fault(
        "answers an unknown tool as a success",
        lambda moment: "Unknown tool" in str(moment.reply),
        lambda moment: moment.succeed(content=[]),
    ),
    "error-without-code": Fault(
        "sends an error whose code is a string",
        lambda moment: "Unknown tool" in str(moment.reply),
        lambda moment: moment.fail("ENOENT"),
    ),
    "leaks-stack-traces": Fault(
        "puts a stack trace in an error",
        lambda moment: "Unknown tool" in str(moment.reply),
        lambda moment: (moment.reply or {})["error"].update(data="Traceback (most recent call last): …"),
    ),
    "noisy-stdout": Fault(
        "prints to stdout", _on("tools/list"), lambda moment: print("Listing…", file=sys.stdout, flush=True)
    ),
}
