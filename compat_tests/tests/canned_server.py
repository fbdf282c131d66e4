"""A legacy server on stdio that answers from a JSON file of results by method. A null result is never sent."""

import json
import sys
from pathlib import Path

results = json.loads(Path(sys.argv[1]).read_text())

for line in sys.stdin:
    try:
        request = json.loads(line)
        id, method = request["id"], request["method"]
    except (ValueError, KeyError, TypeError):
        continue
    result = results.get(method, {"error": {"code": -32601, "message": "Method not found"}})
    if result is not None and id is not None:
        body = result if "error" in result else {"result": result}
        print(json.dumps({"jsonrpc": "2.0", "id": id, **body}), flush=True)
