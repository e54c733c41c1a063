"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import InputError, LimitError
from .units import format_bytes

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, what: str, limit_bytes: int = 1 << 20) -> str:
    """A user's text file, without its byte-order mark and with plain line ends and spaces."""
    try:
        with open(path, "rb") as file:
            raw = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > limit_bytes:
        raise LimitError(f"{path} is larger than {format_bytes(limit_bytes)}, the limit for a {what}.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file, so it cannot be a {what}.")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def check_writable(path: StrPath) -> None:
    """Refuse an output path before long work is done for it."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"cannot write {path}: it is a folder. Give a file name.")
    if not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {target.parent} does not exist. Make it first.")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only. Choose another place.")


@contextlib.contextmanager
def write_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only when the block ends well."""
    check_writable(path)
    target = Path(path)
    # A device or a pipe, such as /dev/null, must be written to and never replaced.
    in_place = target.exists() and not target.is_file()
    if not in_place:
        target = target.resolve()
    scratch = target if in_place else target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with open(scratch, "wb") as file:
            yield file
        if not in_place:
            os.replace(scratch, target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}.") from None
    finally:
        if not in_place:
            with contextlib.suppress(OSError):
                scratch.unlink()
