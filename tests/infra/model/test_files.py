import gzip
import random
import subprocess
import sys

import pytest

from infra.model.errors import BadInput
from infra.model.files import MAX_BYTES, parse_yaml, read_text, read_yaml

CLEAN = "# café\nname: run\nnodes: 2\nenv:\n  A: 3.10\n"
DATA = {"name": "run", "nodes": "2", "env": {"A": "3.10"}}


def saved(tmp_path, data):
    path = tmp_path / "job.yaml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def refusal(tmp_path, data):
    with pytest.raises(BadInput) as caught:
        read_yaml(saved(tmp_path, data))
    return str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace("2", "'2'  # two"),
        CLEAN.replace("2", "!!int 2"),
        CLEAN.replace(" ", "\xa0"),
        f"```yaml\n{CLEAN}```\n",
        f"---\n{CLEAN}---\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read_yaml(saved(tmp_path, data)) == DATA


TEXTS = {
    "empty": "",
    "short": "h1",
    "one line": "a: 1\n",
    "punctuation": "*.pyc\n!/a/**\n#-----#\n",
    "hostfile": "gpu[01-16]:8\n10.0.0.1 slots=4\n",
    "accents": CLEAN,
    "scripts": "# 訓練ジョブ, обучение 🚀\nname: 实验\n",
    "declares another encoding": "# coding: latin-1\nname: café\n",
    "long": CLEAN * 2000,
}


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("kind", TEXTS)
def test_every_utf_encoding_is_read(tmp_path, kind, encoding, mark):
    assert read_text(saved(tmp_path, (mark + TEXTS[kind]).encode(encoding))) == TEXTS[kind]


def test_valid_utf_8_is_never_misread_or_refused(tmp_path):
    chance = random.Random(0)
    ranges = [(32, 127), (33, 48), (14, 32), (0x80, 0x800), (0x800, 0xD800), (0x10000, 0x110000)]
    for _ in range(1000):
        used = chance.sample(ranges, chance.randint(1, 3))
        length = chance.choice([1, 2, 3, 4, 8, 30, 200, 1500])
        text = "".join(chr(chance.randrange(*chance.choice(used))) for _ in range(length))
        assert read_text(saved(tmp_path, chance.choice(["", "\ufeff"]) + text)) == text


@pytest.mark.parametrize("ending", [b"", b"\n"], ids=["one length", "the other"])
@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("cp1252"),
        "name: 訓練".encode("shift_jis"),
        "name: обучение".encode("cp1251"),
        gzip.compress(random.Random(0).randbytes(2000), mtime=0),
    ],
    ids=["cp1252", "shift_jis", "cp1251", "gzip"],
)
def test_what_is_not_utf_text_gets_one_message(tmp_path, data, ending):
    said = refusal(tmp_path, data + ending)
    assert said == f"{tmp_path}/job.yaml, line 1: not UTF-8 text.\nSave it as UTF-8."


def test_the_decoder_is_imported_only_to_read_a_file():
    check = "import sys, infra.model.files; assert 'charset_normalizer' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("a: 1\nb:\n  c: 1\n  c: 2\n", "line 4: 'c' is already set on line 3"),
        ("a:\n\tb: 1\n", "line 2: a tab indents this line"),
        ("a: 1\n---\na: 2\n", "line 3: a second document"),
        ("a: 1\nb: 'open\nc: 2\n", "begins on line 2"),
        ("a: 1\nb: {{ c }}\n", "line 2: a list or `{...}` stands where a key should"),
        ("a: 1\nb: \x07\n", "line 2: holds a control character"),
        ("a: 1\nb: \x00\n\n", "line 2: holds a control character"),
        (b"a: 1\nb: caf\xe9\n", "line 2: not UTF-8"),
        ("a: &a [*a]\n", "an alias contains itself"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, data, said):
    assert said in refusal(tmp_path, data)


@pytest.mark.parametrize("value", ["*hunter2", "!hunter2", "!!python/name:os.hunter2", "@hunter2"])
def test_no_error_repeats_a_value(tmp_path, value):
    said = refusal(tmp_path, f"a: 1\npassword: {value}\n")
    assert "line 2" in said
    assert "hunter2" not in said


def test_a_no_break_space_within_a_value_is_kept(tmp_path):
    assert read_yaml(saved(tmp_path, "a:\xa0b:\xa0c\n")) == {"a": "b:\xa0c"}


def aliases(levels, template):
    return "".join(f"k{n + 1}: &k{n + 1} {template.format(f'*k{n}')}\n" for n in range(levels))


HOSTILE = {
    "large": (b"#" * (MAX_BYTES + 1), "larger than the limit"),
    "deep": ("[" * 500_000, "nest"),
    "deep by aliases": ("k0: &k0 x\n" + aliases(400, "[[[{}]]]"), "nested more than 40"),
    "lists": ("k0: &k0 x\n" + aliases(30, "[{0}, {0}, {0}]"), "more than 100,000 values"),
    "merges": ("k0: &k0 {a: 1}\n" + aliases(18, "{{<<: [{0}, {0}]}}"), "more than 100,000 values"),
    "text": (f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 5000}]", "more than 100,000 values"),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_a_file_that_would_exhaust_us_is_refused(tmp_path, kind):
    data, said = HOSTILE[kind]
    assert said in refusal(tmp_path, data)


def test_merged_keys_may_be_overridden_and_keep_their_lines():
    document = parse_yaml("base: &b\n  x: 1\n  y: 2\nown:\n  <<: *b\n  y: [3,\n    4]\n", "f")
    assert document.data["own"] == {"x": "1", "y": ["3", "4"]}
    steps = [("own", "x"), ("own", "y"), ("own", "y", 1), ("own", "absent")]
    assert [document.line_of(each) for each in steps] == [2, 6, 7, 4]
