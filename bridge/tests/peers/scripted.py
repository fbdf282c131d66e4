"""A legacy stdio server that is as awkward as its first argument, a JSON object of quirks, tells it to be."""

import json
import os
import sys
import threading
import time
from itertools import count
from queue import SimpleQueue

quirks = json.loads(sys.argv[1])
lock, ids, waiting, kept = threading.Lock(), count(), {}, {}
calls, gate = count(1), threading.Event()


def write(data):
    with lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def put(method, **params):
    waiting[id := f"s{next(ids)}"] = SimpleQueue()
    send(id=id, method=method, params=params)
    return waiting[id]


def ask(method, **params):
    return put(method, **params).get()


def play(steps):
    """`?words` asks, `.` awaits the oldest answer, `!words` logs, `open` ends a `gate`, and a number is work."""
    asked = []
    for step in steps:
        if not isinstance(step, str):
            time.sleep(step)
        elif step[0] == "?":
            asked.append(
                put("elicitation/create", message=step[1:], requestedSchema={"type": "object", "properties": {}})
            )
        elif step[0] == "!":
            send(method="notifications/message", params={"level": "error", "data": step[1:]})
        else:
            {"open": gate.set, "gate": gate.wait, ".": lambda: asked.pop(0).get()}[step]()


def roots():
    return [root["uri"] for root in ask("roots/list").get("result", {}).get("roots", [])]


def greeted():
    if "roots_after" in quirks:
        time.sleep(quirks["roots_after"])
        kept["roots"] = roots()
    if quirks.get("asks_at_start"):
        kept["start"] = ask(
            "elicitation/create", message="At start", requestedSchema={"type": "object", "properties": {}}
        )


def call(id, name, arguments, meta):
    if "progressToken" in meta:
        send(method="notifications/progress", params={"progressToken": meta["progressToken"], "progress": 0})
    time.sleep(arguments.get("seconds", 0))
    play(arguments.get("steps", ()))
    if name == "raw":
        for part in arguments["parts"]:
            write(part.replace("ID", json.dumps(id)).encode("latin-1") * arguments.get("times", 1))
            time.sleep(0.02)
        return
    if name == "roots" and (quirks.get("roots_each_time") or (quirks.get("roots_once") and "roots" not in kept)):
        kept["roots"] = roots()
    value = {"kept": kept, "calls": next(calls), "pid": os.getpid()}
    if name == "ask":
        value = ask(
            arguments.get("method", "elicitation/create"),
            message=arguments.get("about", ""),
            requestedSchema={"type": "object", "properties": {}},
        )
    send(id=id, result={"content": [{"type": "text", "text": json.dumps(value)}]})


def list_tools(id):
    if quirks.get("lists_need_roots"):
        roots()
    send(id=id, result={"tools": quirks.get("tools", [])})


def start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


time.sleep(quirks.get("start_after", 0))
write(quirks.get("banner", "").encode())
for line in sys.stdin.buffer:
    message = json.loads(line)
    id, method, params = message.get("id"), message.get("method"), message.get("params", {})
    if "record" in quirks:
        with open(quirks["record"], "ab") as record:
            record.write(line)
    if method is None:
        waiting[id].put(message)
    elif method == "initialize" and quirks.get("only", params["protocolVersion"]) != params["protocolVersion"]:
        send(id=id, error={"code": -32602, "message": "Unsupported protocol version"})
    elif method == "initialize":
        info = {"name": "scripted", "version": "1"}
        send(
            id=id,
            result={"protocolVersion": params["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": info},
        )
    elif method == "notifications/initialized":
        start(greeted)
    elif method == "tools/call":
        start(call, id, params["name"], params.get("arguments", {}), params.get("_meta", {}))
    elif method == "tools/list":
        start(list_tools, id)
    elif method == "ping":
        send(id=id, result={})
    elif method == "notifications/cancelled" and quirks.get("dies_of_cancel"):
        os._exit(1)
    elif id is not None and not quirks.get("silent"):
        send(id=id, error={"code": -32601, "message": "Method not found"})
