"""The user's state directory, and files in it that only their owner can read."""

import os
import tempfile
from pathlib import Path


def state_folder() -> Path:
    if chosen := os.environ.get("ERABRIDGE_STATE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_state_path("erabridge", appauthor=False)


def private_folder(*names: str) -> Path:
    folder = state_folder()
    for name in ("", *names):
        (folder := folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, data: bytes, mode: int = 0o600) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.chmod(draft, mode)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
