"""`python -m erabridge_compat.mock REVISION [RECORD [FAULT...]]`: the mock server on stdio, with a quick start."""

import asyncio
import sys

from erabridge_compat.mock.server import MockServer
from erabridge_compat.mock.stdio import serve_stdio

asyncio.run(serve_stdio(MockServer(sys.argv[1], next(iter(sys.argv[2:]), None), sys.argv[3:])))
