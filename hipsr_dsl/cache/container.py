"""The file format of cache entries and bundles: a heading, a checksum, then one MessagePack map."""

from __future__ import annotations

import hashlib
import os
import struct
from pathlib import Path
from typing import Any

import msgpack

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.host import process

FORMAT = 2  # It has the fields of 1, and more that a reader of 1 must not ignore.
PARTIAL_SUFFIX = ".partial"
_MAGIC = b"hipsrdsl"
_HEADING = struct.Struct("<8s32s8sI")  # Magic; SHA-256 of all that follows it; kind; format.
_CHECKED_FROM = 40


class Unreadable(HipsrError):
    """The bytes are not a whole file of the expected kind. The message completes "the file ..."."""


def seal(kind: str, content: dict[str, Any]) -> bytes:
    body = msgpack.packb(content, unicode_errors="surrogateescape")
    checked = _HEADING.pack(b"", b"", kind.encode(), FORMAT)[_CHECKED_FROM:] + body
    return _MAGIC + hashlib.sha256(checked).digest() + checked


def unseal(kind: str, data: bytes) -> dict[str, Any]:
    if len(data) < _HEADING.size:
        raise Unreadable(f"is damaged or is no {kind} file: it has only {len(data)} bytes")
    magic, checksum, found_kind, found_format = _HEADING.unpack_from(data)
    if magic != _MAGIC:
        raise Unreadable(f"is damaged or is no {kind} file: it does not start as one")
    if hashlib.sha256(memoryview(data)[_CHECKED_FROM:]).digest() != checksum:
        raise Unreadable("is damaged: its checksum does not match")
    if found_kind.rstrip(b"\0") != kind.encode():
        raise Unreadable(f"is no {kind} file")
    if found_format > FORMAT:
        raise Unreadable(f"has format {found_format}, and this version of hipsr-dsl reads up to {FORMAT}")
    return msgpack.unpackb(memoryview(data)[_HEADING.size :], unicode_errors="surrogateescape")


def write_atomically(path: Path, data: bytes, mode: int) -> None:
    """Write aside, then rename. There is no `fsync`: what a power cut leaves behind fails its checksum."""
    partial = Path(f"{path}.{os.urandom(6).hex()}{PARTIAL_SUFFIX}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        process.replace(partial, path)
    except BaseException:
        remove(partial)
        raise


def remove(path: Path) -> bool:
    """Whether this call removed the file. Another process may have been first."""
    try:
        path.unlink()
    except OSError:
        return False
    return True
