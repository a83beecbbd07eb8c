"""A file or folder as a stream of bytes, and back. `put` and `get` run this at both ends.

It is sent to nodes as it is: standard library only, Python 3.9. Each entry of the stream is a line
of JSON, and then a file's bytes. An `end` entry tells a whole stream from one that was cut.
"""

from __future__ import annotations

import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

CHUNK = 1 << 20
_ASIDE = ".muster-aside-"
_LONGEST_HEADER = 1 << 16


class BadStream(Exception):
    """The other end sent something that no tree packs to."""


def name_of(path: str) -> str:
    return os.path.basename(os.path.abspath(path)) or "root"


def pack(path: str, skipped: list[str]) -> Iterator[bytes]:
    """`path` itself is followed if it is a link. Sockets, pipes and devices go into `skipped`."""
    batch = bytearray()
    for piece in _pieces(path, skipped):
        batch += piece
        if len(batch) >= CHUNK:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch) + _line({"kind": "end"})


def _pieces(top: str, skipped: list[str]) -> Iterator[bytes]:
    pending = [(top, [name_of(top)])]
    while pending:
        path, parts = pending.pop()
        is_top = len(parts) == 1
        about = os.stat(path, follow_symlinks=is_top)
        entry = {"path": parts, "mode": about.st_mode & 0o777, "mtime": about.st_mtime_ns}
        if stat.S_ISLNK(about.st_mode):
            yield _line({**entry, "kind": "link", "target": os.readlink(path)})
        elif stat.S_ISDIR(about.st_mode):
            yield _line({**entry, "kind": "folder"})
            names = [name for name in os.listdir(path) if not name.startswith(_ASIDE)]
            pending += [(os.path.join(path, name), [*parts, name]) for name in names]
        elif stat.S_ISREG(about.st_mode):
            with open(path, "rb") as file:
                first = file.read(CHUNK)  # the size of a file in /proc is known only by reading it
                size = len(first) if len(first) < CHUNK else max(about.st_size, CHUNK)
                yield _line({**entry, "kind": "file", "size": size}) + first
                for left in range(size - len(first), 0, -CHUNK):
                    if len(data := file.read(min(left, CHUNK))) < min(left, CHUNK):
                        raise OSError(None, "It shrank while it was being read", path)
                    yield data
        elif is_top:
            raise OSError(None, "Not a file or a folder", path)
        else:
            skipped.append(path)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Unpacker:
    """Writes a stream aside. `commit` then moves it into `folder`, under `name` or its own.

    The sender is not trusted: nothing is written except into folders that this stream made.
    """

    def __init__(self, folder: str, name: str | None = None) -> None:
        self.path = os.path.join(folder, name or "")
        self.files = self.size = 0
        self._folder, self._name = folder, name
        self._made: list[str] = []
        self._aside = ""
        self._folders: dict[tuple[str, ...], dict[str, Any]] = {}
        self._pending = b""
        self._open: tuple[BinaryIO, dict[str, Any]] | None = None
        self._left = 0
        self._ended = False

    def feed(self, data: bytes) -> None:
        data, at = self._pending + data, 0
        while True:
            if self._open:
                piece = data[at : at + self._left]
                at += len(piece)
                self._write(piece, *self._open)
            if self._open or (end := data.find(b"\n", at)) < 0:
                break
            try:
                self._begin(json.loads(data[at:end]))
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
                raise BadStream(f"an entry that cannot be read ({error})") from None
            at = end + 1
        self._pending = data[at:]
        if len(self._pending) > _LONGEST_HEADER:
            raise BadStream("an entry that does not end")

    def commit(self) -> None:
        if not self._ended or not self._aside:
            raise BadStream("only a part of the copy")
        new, merging = os.path.join(self._aside, "new"), _is_folder(self.path)
        _check_merge(new, self.path)
        _merge(new, self.path)
        self._made.clear()
        for parts, entry in reversed(self._folders.items()):
            if len(parts) > 1 or not merging:  # the folder copied into may be a home
                _stamp(os.path.join(self.path, *parts[1:]), entry)

    def discard(self) -> None:
        """Removes whatever has not been committed."""
        if self._open:
            with suppress(OSError):
                self._open[0].close()
        if self._aside:
            shutil.rmtree(self._aside, ignore_errors=True)
        for folder in self._made:
            with suppress(OSError):
                os.rmdir(folder)

    def _begin(self, entry: dict[str, Any]) -> None:
        if self._ended:
            raise BadStream("more after the end")
        if entry["kind"] == "end":
            self._ended = True
            return
        parts = tuple(entry["path"])
        plain = parts and all(part not in ("", ".", "..") and "/" not in part for part in parts)
        if not plain or (parts[:-1] not in self._folders if self._aside else len(parts) > 1):
            raise BadStream(f"the path {'/'.join(parts)!r}, which is outside the copy")
        entry.update(mode=entry["mode"] & 0o777, mtime=int(entry["mtime"]) % (1 << 63))
        if not self._aside:
            self._make_room(parts[0])
        path = os.path.join(self._aside, "new", *parts[1:])
        if entry["kind"] == "folder":
            os.mkdir(path, 0o700)
            self._folders[parts] = entry
        elif entry["kind"] == "link":
            os.symlink(entry["target"], path)
        else:
            self._left = max(int(entry["size"]), 0)
            self._open = (open(path, "xb"), entry)  # noqa: SIM115
        self.files += entry["kind"] != "folder"

    def _make_room(self, own_name: str) -> None:
        self.path = os.path.join(self._folder, self._name or own_name)
        missing = os.path.abspath(self._folder)
        while not os.path.lexists(missing):
            self._made.append(missing)
            missing = os.path.dirname(missing)
        os.makedirs(self._folder, exist_ok=True)
        # A folder that exists may be a mount, or have a parent that we cannot write to.
        inside = _is_folder(self.path) and os.access(self.path, os.W_OK)
        aside = os.path.join(self.path if inside else self._folder, _ASIDE + os.urandom(8).hex())
        try:
            os.mkdir(aside, 0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.dirname(aside)) from None
        self._aside = aside

    def _write(self, data: bytes, file: BinaryIO, entry: dict[str, Any]) -> None:
        file.write(data)
        self.size += len(data)
        self._left -= len(data)
        if not self._left:
            file.close()
            _stamp(file.name, entry)
            self._open = None


def _stamp(path: str, entry: dict[str, Any]) -> None:
    with suppress(PermissionError):  # another user's folder, or a file system without modes
        os.chmod(path, entry["mode"])
        os.utime(path, ns=(entry["mtime"], entry["mtime"]))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _check_merge(new: str, old: str) -> None:
    if _is_folder(new) and _is_folder(old):
        for name in os.listdir(new):
            _check_merge(os.path.join(new, name), os.path.join(old, name))
    elif _is_folder(old):
        raise OSError(None, "A folder is in the way of a file", old)
    elif _is_folder(new) and os.path.lexists(old) and not os.path.islink(old):
        raise OSError(None, "A file is in the way of a folder", old)


def _merge(new: str, old: str) -> None:
    """A link in the way is replaced, and never followed."""
    if _is_folder(new) and os.path.islink(old):
        os.unlink(old)
    if not (_is_folder(new) and _is_folder(old)):
        try:
            return os.replace(new, old)
        except OSError:  # unless a node that shares this disk has just made the folder
            if not (_is_folder(new) and _is_folder(old)):
                raise
    mode, read_only = os.stat(old).st_mode, not os.access(old, os.W_OK)
    if read_only:
        os.chmod(old, mode | 0o700)
    for name in os.listdir(new):
        _merge(os.path.join(new, name), os.path.join(old, name))
    if read_only:
        os.chmod(old, mode)


def reason_of(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error)
    path = error.filename2 or error.filename
    return f"{path}: {error.strerror}" if path else str(error.strerror or error)


def _on_node(path: str) -> str:
    return os.path.join(os.path.expanduser("~"), os.path.expanduser(path))


def _answer(action: str, path: str, name: str = "") -> dict[str, Any]:
    if action == "locate":
        inside = path.endswith("/") or os.path.isdir(path)
        return {"path": os.path.realpath(os.path.join(path, name) if inside else path)}
    if action == "send":
        skipped: list[str] = []
        sys.stdout.buffer.writelines(pack(path, skipped))
        return {"skipped": skipped[:100]}
    unpacker = Unpacker(*os.path.split(path))
    try:
        while data := sys.stdin.buffer.read(CHUNK):
            unpacker.feed(data)
        unpacker.commit()
    finally:
        unpacker.discard()
    return {"files": unpacker.files, "size": unpacker.size}


def serve(token: str, action: str, path: str, name: str = "") -> None:
    """The node's end. Its report is the last line of standard error."""
    print(token, flush=True)
    try:
        report = _answer(action, _on_node(path), name)
    except (OSError, BadStream) as error:
        report = {"error": reason_of(error), "missing": isinstance(error, FileNotFoundError)}
    sys.stdout.flush()
    print("\n" + json.dumps(report), file=sys.stderr)
