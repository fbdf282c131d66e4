"""Files that users write."""

from pathlib import Path

from erabridge.options import StartError


def read_text(path: str | Path, encoding: str = "utf-8-sig") -> str:
    """Line ends are left as they are."""
    try:
        return Path(path).read_bytes().decode(encoding)
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartError(f"cannot read {path}: it is not UTF-8") from None
