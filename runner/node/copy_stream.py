"""A file or folder as a tar stream, and back. `put` and `get` run this at both ends."""

from __future__ import annotations

import io
import os
import shutil
import socket
import stat
import tarfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import IO

from .disk import ASIDE
from .protocol import CopyReport

CHUNK = 1 << 20
END = ASIDE + "end"
"""The last member's name. tarfile takes a stream that is cut between members for a whole one."""
MTIME = "MUSTER.mtime_ns"
"""A pax header, since tarfile's own times are floats."""
_BUFFER = 1 << 16


class BadStream(OSError):
    """The other end sent something that no file or folder packs to."""


class Transfer:
    """One end of a copy: a thread that packs or unpacks, and the stream in numbered chunks."""

    def __init__(self, work: Callable[[IO[bytes]], CopyReport]) -> None:
        self._socket, theirs = socket.socketpair()
        self._turn, self._next = threading.Condition(), 0

        def run() -> CopyReport:
            with theirs, theirs.makefile("rwb", buffering=_BUFFER) as stream:
                return work(stream)  # type: ignore[arg-type]

        self._result = ThreadPoolExecutor(1).submit(run)

    @classmethod
    def packing(cls, path: str) -> Transfer:
        return cls(lambda stream: pack(path, stream))

    @classmethod
    def unpacking(cls, folder: str, name: str | None = None) -> Transfer:
        return cls(lambda stream: unpack(stream, folder, name))

    def read(self, number: int) -> bytes:
        """Empty once the packing has ended, whether or not it succeeded."""
        with self._in_turn(number):
            return self._socket.recv(CHUNK, socket.MSG_WAITALL)

    def write(self, number: int, data: bytes) -> bool:
        """False once the unpacking has ended, and `finish` then says how."""
        with self._in_turn(number), suppress(OSError):
            self._socket.sendall(data)
            return True
        return False

    def finish(self) -> CopyReport:
        """Ends the stream. If the work failed, it raises an error that names the file."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            return self._result.result()
        except OSError as error:
            path, reason = error.filename2 or error.filename, error.strerror or error
            raise type(error)(f"{path}: {reason}" if path else str(reason)) from None

    @contextmanager
    def _in_turn(self, number: int) -> Iterator[None]:
        """Several chunks are in flight, and each arrives on a thread of its own."""
        with self._turn:
            self._turn.wait_for(lambda: self._next == number)
            self._next += 1
            self._turn.notify_all()
            yield


def name_of(path: str) -> str:
    return os.path.basename(os.path.abspath(path)) or "root"


def pack(top: str, stream: IO[bytes]) -> CopyReport:
    """Follows `top` itself if it is a link. Sockets, pipes and devices are skipped."""
    report, pending = CopyReport(path=top, files=0, size=0, skipped=[]), [(top, name_of(top))]
    with tarfile.open(fileobj=stream, mode="w|", bufsize=_BUFFER) as archive:
        while pending:
            path, name = pending.pop()
            about, member = os.stat(path, follow_symlinks=path is top), tarfile.TarInfo(name)
            member.mode, member.pax_headers = about.st_mode, {MTIME: str(about.st_mtime_ns)}
            if stat.S_ISLNK(about.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                archive.addfile(member)
            elif stat.S_ISDIR(about.st_mode):
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
                names = [each for each in os.listdir(path) if not each.startswith(ASIDE)]
                pending += [(os.path.join(path, each), f"{name}/{each}") for each in names]
            elif stat.S_ISREG(about.st_mode):
                _add_file(archive, member, path)
            elif path is top:
                raise OSError(None, "Not a file or a folder", path)
            elif len(report["skipped"]) < 100:
                report["skipped"].append(path)
            archive.members.clear()  # type: ignore[attr-defined]  # or memory grows with the tree
        archive.addfile(tarfile.TarInfo(END))
    return report


def _add_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    with open(path, "rb") as file:
        first = file.read(CHUNK)  # the size of a file in /proc is known only by reading it
        is_small = len(first) < CHUNK
        member.size = len(first) if is_small else max(os.fstat(file.fileno()).st_size, CHUNK)
        try:
            if not is_small:
                file.seek(0)
            archive.addfile(member, io.BytesIO(first) if is_small else file)
        except OSError as error:
            reason = error.strerror or "It shrank while it was being read"
            raise OSError(error.errno, reason, path) from None


def unpack(stream: IO[bytes], folder: str, name: str | None = None) -> CopyReport:
    """Stages the stream, and once it is whole moves it into `folder`, under `name` or its own."""
    staging = _Staging(folder, name)
    try:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER) as archive:
            while (member := archive.next()) and member.name != END:
                staging.add(member, archive)
                archive.members.clear()  # type: ignore[attr-defined]
        if member is None:
            raise BadStream("only a part of the copy")
        return staging.commit()
    except (tarfile.TarError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise BadStream(f"an entry that cannot be read ({error})") from None
    finally:
        staging.discard()


class _Staging:
    """A copy on its way in. Nothing is written except into folders that the copy itself made."""

    def __init__(self, folder: str, name: str | None) -> None:
        self._report = CopyReport(path="", files=0, size=0, skipped=[])
        self._folder, self._name = folder, name
        self._made: list[str] = []
        self._aside = ""
        self._folders: dict[tuple[str, ...], tuple[int, int]] = {}

    def add(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        parts = tuple(member.name.split("/"))
        plain = not {"", ".", ".."}.intersection(parts)
        if not plain or (parts[:-1] not in self._folders if self._aside else len(parts) > 1):
            raise BadStream(f"the path {member.name!r}, which is outside the copy")
        attributes = member.mode & 0o777, int(member.pax_headers[MTIME]) % (1 << 63)
        if not self._aside:
            self._make_room(parts[0])
        path = os.path.join(self._aside, "new", *parts[1:])
        if member.isdir():
            os.mkdir(path, 0o700)
            self._folders[parts] = attributes
        elif member.issym():
            os.symlink(member.linkname, path)
        elif member.isreg() and not member.issparse() and (content := archive.extractfile(member)):
            with open(path, "xb") as file:
                shutil.copyfileobj(content, file, _BUFFER)
            _set_attributes(path, *attributes)
            self._report["size"] += member.size
        else:
            raise BadStream(f"{member.name!r}, which is not a file, a folder or a link")
        self._report["files"] += not member.isdir()

    def commit(self) -> CopyReport:
        if not self._aside:
            raise BadStream("an empty copy")
        new, path = os.path.join(self._aside, "new"), self._report["path"]
        merging = _is_folder(path)
        _check_merge(new, path)
        _merge(new, path)
        self._made.clear()
        for parts, attributes in reversed(self._folders.items()):
            if len(parts) > 1 or not merging:  # the folder copied into may be a home
                _set_attributes(os.path.join(path, *parts[1:]), *attributes)
        return self._report

    def discard(self) -> None:
        """Removes whatever has not been committed."""
        if self._aside:
            shutil.rmtree(self._aside, ignore_errors=True)
        for folder in self._made:
            with suppress(OSError):
                os.rmdir(folder)

    def _make_room(self, own_name: str) -> None:
        self._report["path"] = path = os.path.join(self._folder, self._name or own_name)
        missing = os.path.abspath(self._folder)
        while not os.path.lexists(missing):
            self._made.append(missing)
            missing = os.path.dirname(missing)
        os.makedirs(self._folder, exist_ok=True)
        # A folder that exists may be a mount, or have a parent that we cannot write to.
        inside = _is_folder(path) and os.access(path, os.W_OK)
        aside = os.path.join(path if inside else self._folder, ASIDE + os.urandom(8).hex())
        try:
            os.mkdir(aside, 0o700)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.path.dirname(aside)) from None
        self._aside = aside


def _set_attributes(path: str, mode: int, mtime_ns: int) -> None:
    with suppress(PermissionError):  # another user's folder, or a file system without modes
        os.chmod(path, mode)
        os.utime(path, ns=(mtime_ns, mtime_ns))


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
