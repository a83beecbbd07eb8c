import io
import os
import re
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner import output as module
from runner.cli.folding import FoldedOutput
from runner.node.logformat import NO_RANK, STDERR, STDOUT, Frame
from runner.output import LabelledOutput


class Terminal(io.BytesIO):
    def isatty(self):
        return True


def shown(*pieces, on=Terminal, **options):
    """Each piece is (node, data)."""
    screen = on()
    output = LabelledOutput(screen, screen, **options)
    for node, data in pieces:
        output.write(node, [Frame(STDOUT, NO_RANK, data)])
    output.flush(True)
    return screen.getvalue()


def cut_and_shuffled(data, streams):
    left, pieces = {node: stream for node, stream in streams.items() if stream}, []
    while left:
        node, size = data.draw(st.sampled_from(sorted(left))), data.draw(st.integers(1, 7))
        pieces.append((node, left[node][:size]))
        if rest := left.pop(node)[size:]:
            left[node] = rest
    return pieces


def lines_of(node, text):
    label = f"[{node}] ".encode()
    return [line[len(label) :] for line in text.split(b"\n") if line.startswith(label)]


TEXT = st.binary(max_size=8).map(lambda data: re.sub(rb"[\r\n[]", b"", data))
LINE = st.builds(bytes.__add__, TEXT, st.sampled_from([b"", b"\r", b"\r\r"]))
BAR = st.lists(TEXT, min_size=2, max_size=4).map(b"\r".join)


def sources(line):
    return st.fixed_dictionaries({node: st.lists(line, max_size=5) for node in "abc"})


@given(sources(LINE), st.data())
def test_lines_come_out_whole_and_in_order_however_they_are_cut(written, data):
    streams = {node: b"".join(line + b"\n" for line in lines) for node, lines in written.items()}
    text = shown(*cut_and_shuffled(data, streams))
    assert {node: lines_of(node, text) for node in written} == written
    assert text.count(b"\n") == sum(map(len, written.values()))


@given(sources(LINE | BAR), st.data())
def test_so_does_each_state_of_a_progress_bar(written, data):
    streams = {node: b"".join(line + b"\n" for line in lines) for node, lines in written.items()}
    states = [
        each for each in re.split(rb"[\r\n]", shown(*cut_and_shuffled(data, streams))) if each
    ]
    assert all(re.match(rb"\[[abc]\] ", state) for state in states)
    for node, stream in streams.items():
        own = lines_of(node, b"\n".join(states))
        assert list(filter(None, own)) == list(filter(None, re.split(rb"[\r\n]", stream)))


@given(st.binary(max_size=60) | st.text("a\r\n", max_size=20).map(str.encode), st.data())
def test_one_source_gains_labels_and_nothing_else(stream, data):
    text = shown(*cut_and_shuffled(data, {"node": stream + b"\n"}))
    assert text == shown(("node", stream + b"\n"))
    assert text.replace(b"[node] ", b"") == stream + b"\n"


def test_a_progress_bar_redraws_in_place_and_gives_way_to_other_lines():
    assert shown(("a", b"1%\r2%\r3%"), ("b", b"hi\n"), ("a", b"\r4%\n")) == (
        b"[a] 1%\r[a] 2%\n[b] hi\n[a] \r[a] 3%\r[a] 4%\n"
    )


def test_a_waiting_bar_is_shown_and_a_waiting_line_is_not(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(module, "time", clock)
    screen = Terminal()
    output = LabelledOutput(screen, screen)
    output.write("a", [Frame(STDERR, 0, b"\r50%"), Frame(STDOUT, 1, b"half")])
    clock.monotonic = lambda: 5
    output.flush(False)
    assert screen.getvalue() == b"[a rank 0] \r[a rank 0] 50%"
    output.write("a", [Frame(STDOUT, 1, b" done\n"), Frame(STDERR, 0, b"\n")])
    assert screen.getvalue().endswith(b"50%\n[a rank 1] half done\n")


@given(sources(LINE | BAR), st.data())
def test_a_file_gets_the_last_state_of_each_line_however_it_is_cut(written, data):
    streams = {node: b"".join(line + b"\n" for line in lines) for node, lines in written.items()}
    text = shown(*cut_and_shuffled(data, streams), on=io.BytesIO)
    for node, lines in written.items():
        last = [line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines]
        assert [line.rstrip(b"\r") for line in lines_of(node, text)] == last


@pytest.mark.parametrize("state", [b"\r%d", b"%d\r", b"\n\r%d\x1b[A"])
def test_a_bar_shows_life_in_a_file_now_and_then(monkeypatch, state):
    clock, file = SimpleNamespace(), io.BytesIO()
    monkeypatch.setattr(module, "time", clock)
    output = LabelledOutput(file, file)
    for second in range(100):
        clock.monotonic = lambda now=second: now
        output.write("a", [Frame(STDERR, 0, state % second)])
        output.flush(False)
    output.flush(True)
    *signs, last = map(int, re.findall(rb"\] (\d+)", file.getvalue()))
    assert (len(signs), last) == (4, 99)
    assert signs[0] <= 6


def test_a_short_line_after_a_large_frame_is_not_cut():
    text = shown(("a", b"line\n" * 400_000 + b"la"), ("b", b"hi\n"), ("a", b"st\n"))
    assert text.endswith(b"[b] hi\n[a] last\n")


def test_a_100_mb_line_takes_little_memory():
    sizes = []
    sink = SimpleNamespace(write=lambda d: sizes.append(len(d)) or len(d), flush=lambda: None)
    output, frame = LabelledOutput(sink, sink), Frame(STDOUT, NO_RANK, b"x" * 250_000)
    tracemalloc.start()
    try:
        for _ in range(400):
            output.write("a", [frame])
        output.flush(True)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) == len("[a] \n") + 100_000_000
    assert peak < 10 << 20


def test_streams_stay_apart_and_ranks_can_be_chosen():
    out, err = io.BytesIO(), io.BytesIO()
    output = LabelledOutput(out, err, ranks={1})
    output.write(
        "a", [Frame(STDOUT, 0, b"0\n"), Frame(STDOUT, 1, b"1\n"), Frame(STDERR, 1, b"e\n")]
    )
    assert (out.getvalue(), err.getvalue()) == (b"[a rank 1] 1\n", b"[a rank 1] e\n")


@pytest.mark.parametrize("buffering", [0, -1])
def test_a_non_blocking_pipe_loses_nothing(buffering):
    read, write = os.pipe()
    os.set_blocking(write, False)

    def produce():
        with open(write, "wb", buffering=buffering) as pipe:
            LabelledOutput(pipe, pipe).write("a", [Frame(STDOUT, NO_RANK, b"x\n" * 200_000)])

    threading.Thread(target=produce).start()
    with open(read, "rb") as pipe:
        assert pipe.read() == b"[a] x\n" * 200_000


def test_a_reader_that_left_is_noticed_and_raises_nothing():
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb", buffering=0) as pipe:
        output = LabelledOutput(pipe, pipe)
        output.write("a", [Frame(STDOUT, 0, b"x\n")])
    assert output.reader_gone


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ([b"x\ny", b"z\n", b"x\ny"], b"[n0,n2] x\n[n0,n2] y\n[n1] z\n"),
        ([b"x\n"] * 5, b"[all 5 nodes] x\n"),
        ([b"x\n" * 40_000] * 2, b"[n0] x\n" * 40_000 + b"[n1] x\n" * 40_000),
    ],
    ids=["some", "all", "too long to hold"],
)
def test_identical_output_is_folded(capfdbinary, said, expected):
    output, names = FoldedOutput(fold=True, colour=False), [f"n{n}" for n in range(len(said))]
    for name, data in zip(names, said, strict=True):
        output.write(name, [Frame(STDOUT, NO_RANK, data)])
    output.finish(names)
    assert capfdbinary.readouterr().out == expected
