import pytest

from runner.jobs import left_out
from runner.remote.belonging import CREDENTIAL
from runner.remote.workdir import JobFiles

WHY = "it matches `x` in .gitignore, line 1"
NAMES = ["data/", "cfg.yaml", "my file.txt", "src/pkg/gen.py", "vendored/", "go.sh", "file/"]
LEFT_OUT = dict.fromkeys(NAMES, WHY)
WORK = "/home/u/.muster/runs/job-1/work"
NO_FILE = "FileNotFoundError: [Errno 2] No such file or directory:"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"{NO_FILE} 'cfg.yaml'", "cfg.yaml"),
        (f"{NO_FILE} './my file.txt'", "my file.txt"),
        (f"{NO_FILE} '{WORK}/src/../data/a.csv'", "data/a.csv"),
        (f"{NO_FILE} 'data/runs/a/work/b'", "data/runs/a/work/b"),
        (f"{NO_FILE} PosixPath('data')", "data/"),
        ("ModuleNotFoundError: No module named 'pkg.gen'", "src/pkg/gen.py"),
        ("ModuleNotFoundError: No module named 'vendored'", "vendored/"),
        ("ImportError: cannot import name 'gen' from 'pkg' (unknown location)", "src/pkg/gen.py"),
        ("bash: line 1: ./go.sh: No such file or directory", "go.sh"),
        ("bash: line 1: cd: data: No such file or directory", "data/"),
        ("cat: 'my file.txt': No such file or directory", "my file.txt"),
        ("ls: cannot access \u2018data/x\u2019: No such file or directory", "data/x"),
        ("sh: 0: cannot open go.sh: No such file", "go.sh"),
        (f"python3: can't open file '{WORK}/src/pkg/gen.py': [Errno 2]", "src/pkg/gen.py"),
        ("FileNotFoundError: data/a.txt not found.", "data/a.txt"),
        (f"FileNotFoundError: Unable to find '{WORK}/data/a.json'", "data/a.json"),
        ("OSError: Unable to open file (name = 'data/a.h5', errno = 2)", "data/a.h5"),
        ("ValueError: The provided filename data/m.pt does not exist", "data/m.pt"),
        ("OSError: Incorrect path_or_model_id: './data/bert'. Please provide", "data/bert"),
        ("RuntimeError: Error opening 'data/a.wav': System error.", "data/a.wav"),
        ("[ WARN:0@0.1] imread_('data/a.png'): can't open/read file", "data/a.png"),
    ],
)
def test_a_failure_for_want_of_a_left_out_file_is_explained(line, named):
    sentence = left_out.explain(f"Traceback (most recent call last):\n{line}\n", LEFT_OUT)
    assert sentence.startswith(f"{named} was not sent")
    assert f"because {WHY}. To send it, add `!{named}` to .musterignore." in sentence


@pytest.mark.parametrize(
    "excerpt",
    [
        f"{NO_FILE} 'other/cfg.yaml'",
        f"{NO_FILE} '/data/a.csv'",
        f"{NO_FILE} 'database'",
        f"{NO_FILE} '{WORK}/../output/cfg.yaml'",
        "ModuleNotFoundError: No module named 'torch'",
        "ValueError: no data was found, and the key does not exist",
        "Loaded cfg.yaml\nZeroDivisionError: division by zero",
        "    assert ok, 'cfg.yaml' + ' not found'\nKeyError: 1",
    ],
)
def test_other_failures_are_not(excerpt):
    assert left_out.explain(excerpt, LEFT_OUT) is None


def test_the_record_is_bounded_and_keeps_every_reason():
    names = {f"{number}.jpg": WHY for number in range(5000)} | {"s/.env": CREDENTIAL}
    recorded = left_out.for_record(JobFiles({}, {"\udcff": WHY, **names}, {"d": "/mnt/d"}))
    assert len(recorded) == left_out.MOST_RECORDED
    assert {"s/.env", "?"} <= recorded.keys()
    assert left_out.explain(f"{NO_FILE} 'd/x'", recorded).endswith("in `files` to send it.")
