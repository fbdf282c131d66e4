"""`python -m erabridge_compat.mock REVISION [RECORD]`: the mock server on stdio, with a quick start."""

import asyncio
import sys

from erabridge_compat.mock.server import MockServer
from erabridge_compat.mock.stdio import serve_stdio

asyncio.run(serve_stdio(MockServer(*sys.argv[1:])))
