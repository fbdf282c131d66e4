"""2024-11-05 to 2025-03-26."""

from hashlib import sha256

from erabridge_adapters.change import Change, Context, inexpressible
from erabridge_adapters.codec import Fields, encode, fields
from erabridge_adapters.content import RESULTS_WITH_CONTENT, edit_blocks, replace_block
from erabridge_adapters.messages import Message


class Audio(Change):
    """Audio in a tool result or a prompt becomes an embedded resource with the same bytes. In sampling, which had no
    such place, it is an error."""

    methods = RESULTS_WITH_CONTENT

    def params_down(self, params: Fields, request: Message, context: Context) -> None:
        if request.method == "sampling/createMessage":
            _refuse_audio(params, "client")

    def result_down(self, result: Fields, request: Message, context: Context) -> None:
        if request.method == "sampling/createMessage":
            _refuse_audio(result, "server")
        else:
            edit_blocks(result, "audio", _embed)


class CompletionsCapability(Change):
    """Completion had no capability, so an older server with prompts or resources is said to have it. If it turns out
    not to, it offers no values."""

    methods = ("initialize",)

    def result_up(self, result: Fields, request: Message, context: Context) -> None:
        capabilities = fields(result.get("capabilities")) or {}
        if capabilities.keys() & {"prompts", "resources"}:
            result["capabilities"] = {"completions": {}, **capabilities}


def _embed(block: Fields) -> None:
    uri = f"urn:sha256:{sha256(encode(block.get('data'))).hexdigest()}"
    resource = {"uri": uri, "mimeType": block.get("mimeType"), "blob": block.get("data")}
    replace_block(block, {"type": "resource", "resource": resource})


def _refuse_audio(part: Fields, side: str) -> None:
    def refuse(block: Fields) -> None:
        raise inexpressible("audio in sampling", side, "2025-03-26")

    edit_blocks(part, "audio", refuse)


CHANGES = (Audio(), CompletionsCapability())
