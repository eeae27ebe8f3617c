"""Writing a file whole or not at all, and taking a file's checksum."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` if the block succeeds. If `durable`, it is synced to disk first."""
    partial = path.with_name(f"{os.urandom(16).hex()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"{path} can't be written: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def checksum_of(file: str | Path) -> str | None:
    """Returns the checksum of a regular file, or None if it can't be read."""
    with suppress(OSError):
        if Path(file).is_file():
            with Path(file).open("rb") as opened:
                return hashlib.file_digest(opened, xxhash.xxh3_64).hexdigest()
    return None
