"""What each revision of MCP means, and how to say it in another. No sockets, clock, randomness or async.

A *step* holds the *changes* between two neighbouring revisions. A `Chain` applies the steps between a client and a
server to one message at a time. The `era` package has the pieces for what spans several messages.
"""

from erabridge_adapters.chain import Chain
from erabridge_adapters.change import Context
from erabridge_adapters.codec import encode, load
from erabridge_adapters.messages import Message, RpcError
from erabridge_adapters.parsing import parse
from erabridge_adapters.revisions import REVISIONS, Revision

__all__ = ["REVISIONS", "Chain", "Context", "Message", "Revision", "RpcError", "encode", "load", "parse"]
