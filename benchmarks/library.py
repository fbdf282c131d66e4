"""The bridge as a user's own program runs it: library.py PORT OPTIONS_AS_JSON"""

import json
import sys

import uvicorn

from erabridge import Bridge, Options

if __name__ == "__main__":
    uvicorn.run(Bridge(Options(**json.loads(sys.argv[2]))), port=int(sys.argv[1]), log_level="warning")
