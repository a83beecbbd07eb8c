"""What a node sends is not trusted."""

import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from runner.node import copy_stream
from runner.node.copy_stream import BadStream, Transfer, pack, unpack

KINDS = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hard link": tarfile.LNKTYPE,
    "device": tarfile.CHRTYPE,
}


def entry(kind, *path, size=0, target="", mode=0o755):
    member = tarfile.TarInfo("/".join(path))
    member.type, member.size, member.linkname, member.mode = KINDS[kind], size, target, mode
    member.pax_headers = {copy_stream.MTIME: "0", "path": member.name}
    return member.tobuf()


def receive(folder, *pieces):
    return unpack(io.BytesIO(b"".join(pieces)), str(folder))


TOP, END = entry("folder", "top"), entry("file", copy_stream.END)


@pytest.mark.parametrize(
    "stream",
    [
        lambda out: [entry("file", "..")],
        lambda out: [entry("file", f"{out}/victim")],
        lambda out: [TOP, entry("file", "top", "..", "..", "..", "victim")],
        lambda out: [TOP, entry("file", "top", "../../../outside/victim")],
        lambda out: [TOP, entry("link", "top", "l", target=out), entry("file", "top", "l", "x")],
        lambda out: [TOP, entry("link", "top", "l", target=out), entry("folder", "top", "l")],
        lambda out: [entry("link", "l", target=f"{out}/victim"), entry("file", "l")],
        lambda out: [TOP, entry("link", "top", "l", target=f"{out}/x"), entry("file", "top", "l")],
        lambda out: [TOP, entry("file", "second-top")],
        lambda out: [TOP, entry("file", "top", "a\0b")],
        lambda out: [TOP, entry("file", "top", "short", size=10_000)],
        lambda out: [TOP, entry("hard link", "top", "l", target=f"{out}/victim")],
        lambda out: [TOP, entry("device", "top", "null")],
        lambda out: [TOP, b"[1]\n"],
        lambda out: [b"x" * 100_000],
        lambda out: [],
    ],
)
def test_a_bad_stream_writes_nothing_anywhere(tmp_path, stream):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "victim").write_text("safe")
    with pytest.raises((BadStream, FileExistsError)):
        receive(tmp_path / "node0", *stream(str(outside)), END)
    assert sorted(tmp_path.rglob("*")) == [outside, outside / "victim"]
    assert (outside / "victim").read_text() == "safe"


@pytest.mark.parametrize("path", [("top",), ("top", "inner")])
def test_a_link_from_an_earlier_copy_is_replaced_and_not_followed(tmp_path, path):
    (tmp_path / "outside").mkdir()
    above = [TOP] * (len(path) - 1)
    receive(tmp_path / "n", *above, entry("link", *path, target=str(tmp_path / "outside")), END)
    receive(tmp_path / "n", *above, entry("folder", *path), entry("file", *path, "x"), END)
    assert os.listdir(tmp_path / "outside") == []
    assert tmp_path.joinpath("n", *path, "x").is_file()


def test_setuid_is_dropped(tmp_path):
    receive(tmp_path, entry("file", "tool", mode=0o6755), END)
    assert (tmp_path / "tool").stat().st_mode & 0o7777 == 0o755


def test_a_clash_is_found_before_anything_is_replaced(tmp_path):
    receive(tmp_path, TOP, entry("folder", "top", "m"), entry("file", "top", "m", "kept"), END)
    files = [entry("file", "top", name) for name in "abmyz"]
    with pytest.raises(OSError, match="in the way"):
        receive(tmp_path, TOP, *files, END)
    assert os.listdir(tmp_path / "top") == ["m"]


def test_a_stream_may_arrive_a_byte_at_a_time(tmp_path):
    (tmp_path / "top").mkdir()
    contents = {"empty": b"", "like the end": END}
    for name, data in contents.items():
        (tmp_path / "top" / name).write_bytes(data)
    transfer = Transfer.unpacking(str(tmp_path / "out"))
    for number, byte in enumerate(packed(tmp_path / "top")):
        transfer.write(number, bytes([byte]))
    assert transfer.finish()["files"] == 2
    assert {p.name: p.read_bytes() for p in (tmp_path / "out" / "top").iterdir()} == contents


def packed(path):
    stream = io.BytesIO()
    pack(str(path), stream)
    return stream.getvalue()


def test_a_stream_that_is_cut_anywhere_leaves_nothing(tmp_path):
    (tmp_path / "top").mkdir()
    for name in "ab":
        (tmp_path / "top" / name).write_bytes(b"x" * 700)
    stream = packed(tmp_path / "top")
    for cut in range(0, stream.index(copy_stream.END.encode()) + 1, 256):
        with pytest.raises(BadStream):
            receive(tmp_path / "out", stream[:cut])
        assert not (tmp_path / "out").exists()


def test_chunks_are_used_in_their_order_whichever_arrives_first(tmp_path):
    (tmp_path / "file").write_bytes(data := os.urandom(5000))
    stream, transfer = packed(tmp_path / "file"), Transfer.unpacking(str(tmp_path / "out"))
    chunks = list(enumerate(stream[at : at + 1000] for at in range(0, len(stream), 1000)))
    with ThreadPoolExecutor(len(chunks)) as threads:
        assert all(threads.map(lambda chunk: transfer.write(*chunk), reversed(chunks)))
    assert transfer.finish()["size"] == 5000
    assert (tmp_path / "out" / "file").read_bytes() == data


def test_a_file_whose_size_is_known_only_by_reading_it_arrives_whole(tmp_path):
    receive(tmp_path, packed("/proc/version"))
    with open("/proc/version", "rb") as file:
        assert (tmp_path / "version").read_bytes() == file.read() != b""
