"""What a node sends is not trusted."""

import json
import os

import pytest

from runner.remote.trees import BadStream, Unpacker, pack


def entry(kind, *path, data=b"", **more):
    header = {"kind": kind, "path": path, "mode": 0o755, "mtime": 0, "size": len(data), **more}
    return json.dumps(header).encode() + b"\n" + data


def receive(folder, *pieces):
    unpacker = Unpacker(str(folder))
    try:
        for piece in pieces:
            unpacker.feed(piece)
        unpacker.commit()
    finally:
        unpacker.discard()


TOP, END = entry("folder", "top"), entry("end")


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
    contents = {"empty": b"", "lines": b'\n{"kind": "end"}\n'}
    for name, data in contents.items():
        (tmp_path / "top" / name).write_bytes(data)
    stream = b"".join(pack(str(tmp_path / "top"), []))
    receive(tmp_path / "out", *(bytes([byte]) for byte in stream))
    assert {p.name: p.read_bytes() for p in (tmp_path / "out" / "top").iterdir()} == contents
