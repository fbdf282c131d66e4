"""Finding content blocks, wherever a method keeps them."""

from collections.abc import Callable

from erabridge_adapters.codec import Fields, edit, load

RESULTS_WITH_CONTENT = ("tools/call", "prompts/get", "sampling/createMessage")


def edit_blocks(part: Fields, kind: str, change: Callable[[Fields], None]) -> None:
    """Let `change` edit each block of one type, in `content` or in `messages`."""

    def visit(block: Fields) -> None:
        if load(block.get("type")) == kind:
            change(block)

    edit(part, "content", visit)
    edit(part, "messages", lambda message: edit(message, "content", visit))


def replace_block(block: Fields, replacement: Fields) -> None:
    """Turn a block into another type, keeping what all types share."""
    shared = {key: block[key] for key in ("annotations", "_meta") if key in block}
    block.clear()
    block.update(replacement | shared)
