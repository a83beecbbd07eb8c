import json
import os
import random
import subprocess

import pytest

from runner import BadInput
from runner.remote.workdir import take_snapshot
from tests.runner.remote.trees import POINTER, committed, git, make, own_git_config, sent

KEY = b"-----BEGIN OPENSSH PRIVATE KEY-----\nbm90IGEga2V5\n-----END OPENSSH PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    return own_git_config(monkeypatch, tmp_path / "home")


@pytest.fixture
def work(tmp_path):
    return tmp_path / "w"


FOLDERS = ["a", "b", "log", "d.py", "a b"]
FILES = ["x.py", "y.txt", "log1", "ab", "#c", "!d", ":e", "é", "[f]", "g ", "*", "X.PY"]
WILD = r"* * ** ** *.py log* ? ?? a* *b [a-c] [!a]* [^x].* *[[:digit:]] []f[]* [z-a] [a *.*y [^/]*"
GLOBS = [*FOLDERS * 2, *FILES, *WILD.split(), "\\#c", "\\!d", "g\\ ", "\\*", "x\\", "\\[f]"]


def random_rules(rng):
    lines = [
        rng.choice(["", "", "!"])
        + rng.choice(["", "", "", "/"])
        + "/".join(rng.choices(GLOBS, k=rng.choice([1, 1, 1, 2, 2, 3])))
        + rng.choice(["", "", "", "/", " "])
        for _ in range(rng.randint(1, 8))
    ]
    return (rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines)).encode()


@pytest.mark.parametrize("seed", range(50))
def test_the_files_sent_are_those_of_git_ls_files(seed, work, home):
    rng = random.Random(seed)

    def somewhere(name):
        return "/".join([*rng.choices(FOLDERS, k=rng.randint(0, 3)), name])

    def by_git():
        listed = git(work, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        return set(listed.split("\0")[:-1])

    names = sorted({somewhere(rng.choice(FILES)) for _ in range(50)})
    make(work, dict.fromkeys([*names, "a/x.py"], b""))
    places = [".gitignore", *(somewhere(".gitignore") for _ in range(4))]
    make(work, {place: random_rules(rng) for place in places})
    make(home, {".config/git/ignore": random_rules(rng)})
    outside = sent(work)
    git(work, "init", "-q", "--template=")
    assert outside == by_git()

    make(work, {".git/info/exclude": random_rules(rng)})
    git(work, "--literal-pathspecs", "add", "-f", "--", *rng.sample(names, 8))
    git(work, "--literal-pathspecs", "add", "-fN", "--", rng.choice(names))
    expected = by_git()
    assert sent(work) == expected
    if subprocess.run(["git", "check-ignore", "-q", "--no-index", "a"], cwd=work).returncode:
        assert sent(work / "a") == {name[2:] for name in expected if name.startswith("a/")}


def test_only_a_repository_needs_git(work, monkeypatch):
    make(work, {"a.py": b"", "b.log": b"", ".gitignore": b"*.log"})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "/nonexistent")
        assert sent(work) == {"a.py", ".gitignore"}
    git(work, "init", "-q")
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(BadInput, match="Only git can say"):
        sent(work)


def test_a_list_of_what_to_keep_reaches_subfolders(work):
    make(make(work, "a.py s/t/b.py s/c.txt"), {".gitignore": b"*\n!*/\n!*.py\n"})
    assert sent(work) == {"a.py", "s/t/b.py"}


def test_a_tracked_file_is_sent_whatever_matches_it(work):
    make(committed(work, "logging_utils.py logs/keep .env"), "log.txt logs/1")
    make(work, {".gitignore": b"log*\n.env\n"})
    assert sent(work) == {"logging_utils.py", "logs/keep", ".env", ".gitignore"}


def test_a_worktree_has_its_own_index_and_the_shared_excludes(work, tmp_path, home):
    main = make(committed(tmp_path / "main", "s/a.log"), {".git/info/exclude": b"*.log\n"})
    git(main, "worktree", "add", "-q", work)
    git(main, "config", "--global", "core.excludesFile", "~/mine")
    make(home, {"mine": b"*.tmp\n"})
    assert sent(make(work, "s/b.log s/c.tmp s/d") / "s") == {"a.log", "d"}


def test_submodules_and_nested_repositories_answer_for_themselves(work, tmp_path):
    library = committed(tmp_path / "library", {"m.o": b"", ".gitignore": b"*.o\n"})
    git(
        committed(work, {".gitignore": b"*.txt\nvendor/\n"}),
        "submodule",
        "add",
        "-f",
        library,
        "vendor/lib",
    )
    committed(work / "nested", "n.txt")
    make(work, "vendor/lib/new.txt vendor/lib/x.o vendor/other nested/new.txt")
    assert {name for name in sent(work) if ".git" not in name} == {
        *("vendor/lib/m.o", "vendor/lib/new.txt", "nested/n.txt", "nested/new.txt")
    }


def test_an_ignored_workdir_keeps_the_rules_that_do_not_hide_it(work):
    make(committed(work, {".gitignore": b"scratch/\n*.ckpt\n"}), "scratch/w/t.py scratch/w/a.ckpt")
    assert sent(work / "scratch/w") == {"t.py"}


def test_a_hook_s_variables_do_not_lead_to_another_repository(work, tmp_path, monkeypatch):
    committed(work, {"a.log": b"", ".gitignore": b"*.log"})
    monkeypatch.setenv("GIT_DIR", str(committed(tmp_path / "other", "b") / ".git"))
    assert sent(work) == {"a.log", ".gitignore"}


def test_musterignore_has_the_last_word_in_both_directions(work):
    committed(work, {".gitignore": b"data/\nbuilt/\n*.bin\n", "s/notes.md": b""})
    rules = b"*.md\n!s/data/a/keep.csv\n!s/data/**/*.json\n!built/\n!w.bin\n"
    make(work, {".musterignore": rules})
    make(
        work / "s", "data/a/keep.csv data/a/no.csv data/b/c.json built/x.bin built/y.md w.bin v.bin"
    )
    files = take_snapshot(work / "s", {}).files
    assert set(files.sent) == {"data/a/keep.csv", "data/b/c.json", "built/x.bin", "w.bin"}
    assert files.left_out == {
        "built/y.md": "it matches `*.md` in ../.musterignore, line 1",
        "notes.md": "it matches `*.md` in ../.musterignore, line 1",
        "data/": "it matches `data/` in ../.gitignore, line 1",
        "v.bin": "it matches `*.bin` in ../.gitignore, line 3",
    }


def test_a_repository_that_git_refuses_is_refused(work, monkeypatch):
    committed(work, "a")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    with pytest.raises(BadInput, match=r"dubious ownership.*safe\.directory"):
        sent(work)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", [".gitignore", ".musterignore", ".git/info/exclude"])
def test_an_ignore_file_from_windows_hides_in_a_repository_too(work, name, encoding):
    make(committed(work, "s/a"), {name: "x\r\né\r\n".encode(encoding), "s/x": b"", "s/é": b""})
    assert sent(work) - {name} == {
        "s/a",
    }


@pytest.mark.parametrize(
    ("name", "rules"),
    [(".gitignore", b"data/"), (".gitignore", b"data/*"), (".musterignore", b"data")],
)
def test_an_ignored_dataset_is_not_walked(work, name, rules, monkeypatch):
    make(committed(work, "data/README"), {".musterignore": b"!.env\n", name: rules})
    make(work / "data", " ".join(map(str, range(30))) + " train/1")
    monkeypatch.setattr("runner.remote.belonging._MANY_ENTRIES", 10)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    files = take_snapshot(work, {}).files
    assert ("data/README" in files.sent) == (name == ".gitignore")
    assert set(files.left_out) == {".git/", "data/"}
    assert set(listed) <= {str(work), *[f"{work}/data"] * (rules == b"data/*")}


SECRETS = ".env .env.local .envrc s/.env .aws/credentials .ssh/config .netrc id_rsa"


@pytest.mark.parametrize("in_repository", [False, True])
def test_untracked_credentials_stay_here_though_no_rule_names_them(work, in_repository):
    code = {"t.py": b'KEY = """\n' + KEY + b'"""', ".env.example": b"", "id_rsa.pub": b""}
    code["ca.pem"] = b"-----BEGIN CERTIFICATE-----\n"
    (committed if in_repository else make)(work, code)
    account = json.dumps({"type": "service_account", "private_key": KEY.decode()}).encode()
    make(
        make(work, SECRETS), {"deploy": KEY, "both.pem": code["ca.pem"] + KEY, "gcp.json": account}
    )
    snapshot = take_snapshot(work, {})
    assert set(snapshot.hashes) == set(snapshot.files.sent) == set(code)
    assert not any(path.endswith("deploy") for path in snapshot.sources.values())
    assert {name for name, why in snapshot.files.left_out.items() if "credential" in why} == {
        *(".env", ".env.local", ".envrc", "s/.env", ".aws/", ".ssh/", ".netrc", "id_rsa"),
        *("deploy", "both.pem", "gcp.json"),
    }


@pytest.mark.parametrize(
    ("rules", "files", "expected"),
    [
        (b"!/.env", {}, {".env"}),
        (b"!.aws/\n!deploy", {}, {".aws/credentials", "deploy"}),
        (b"!.ssh/config", {}, {".ssh/config"}),
        (b"!*\n!s/\n!s/**", {}, set()),
        (b"", {".env": ".env", "k": "deploy"}, {".env", "k"}),
        (b"", {"~/.aws": ".aws", "other": "s"}, {"~/.aws/credentials"}),
    ],
)
def test_a_credential_is_sent_only_by_name(work, home, monkeypatch, rules, files, expected):
    make(home, {".config/git/ignore": b".env\n"})
    make(make(committed(work, {".musterignore": rules}), SECRETS), {"deploy": KEY})
    monkeypatch.chdir(work)
    assert sent(work, files) - {".musterignore"} == expected


def test_only_the_untracked_part_of_a_credentials_folder_is_named(work):
    make(committed(work, ".aws/config .envs/local"), ".aws/credentials")
    files = take_snapshot(work, {}).files
    assert set(files.sent) == {".aws/config", ".envs/local"}
    assert set(files.left_out) == {".git/", ".aws/credentials"}


def test_environments_are_left_out(work):
    make(work, "env/conda-meta/history env/bin/python v/pyvenv.cfg envs/cartpole.py")
    (work / "link").symlink_to("env")
    assert sent(work) == {"envs/cartpole.py"}


def test_links_that_lead_out_are_named_and_files_take_their_place(work, tmp_path):
    outside = make(tmp_path / "outside", "a b")
    make(work, "real/r")
    for name, target in {"d": outside, "f": "../outside/a", "u": outside, "in": "real"}.items():
        (work / name).symlink_to(target)
    assert set(take_snapshot(work, {}).files.outward_links) == {"d", "f", "u"}
    one = str(outside / "a")
    snapshot = take_snapshot(work, {"d": str(work / "d"), "f": one, "u/v/w": one, "in/x": one})
    listing = json.loads(snapshot.listing)
    assert set(listing["files"]) == {"./d/a", "./d/b", "./f", "./u/v/w", "./real/r", "./real/x"}
    assert (listing["links"], snapshot.files.outward_links) == ({"./in": "real"}, {})
    with pytest.raises(BadInput, match="at real, which is a folder"):
        sent(work, {"real": one})


def test_files_sends_a_folder_that_the_repository_ignores(work):
    make(committed(work, {".gitignore": b"data/*\n*.csv\n"}), "data/a.csv")
    files = take_snapshot(work, {"data": str(work / "data")}).files
    assert (set(files.sent), set(files.left_out)) == ({".gitignore", "data/a.csv"}, {".git/"})


def test_lfs_pointers_in_the_workdir_are_refused_unless_they_are_left_out(work, monkeypatch):
    make(work, {"model.bin": POINTER})
    monkeypatch.setattr("time.time", lambda: 1e10)  # so that the second look is from the cache
    for _ in range(2):
        with pytest.raises(BadInput, match=r"LFS pointers .* model\.bin"):
            sent(work)
    assert sent(make(work, {".musterignore": b"*.bin"})) == {".musterignore"}


@pytest.mark.parametrize("name", [".gitignore", "s/.gitignore", "s/.musterignore"])
def test_a_huge_ignore_file_meets_a_limit(work, name):
    os.truncate(make(committed(work, "s/a"), name) / name, 3 << 30)
    with pytest.raises(BadInput, match="limit of 1 MiB"):
        sent(work / "s")


def test_a_deep_tree_meets_a_limit(work):
    subprocess.run(["mkdir", "-p", f"{work}{'/d' * 1100}"], check=True)
    try:
        with pytest.raises(BadInput, match="limit of 100 folders"):
            sent(work)
    finally:
        subprocess.run(["rm", "-rf", work], check=True)
