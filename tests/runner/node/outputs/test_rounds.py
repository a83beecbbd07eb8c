"""What one node sends, and when."""

import os
import random
import shutil
import sqlite3
import time
from types import SimpleNamespace

import pytest

from runner import BadInput
from runner.jobs.sharing import ignore_patterns
from runner.node.outputs import held_files, manifests, naming, objects, restore
from runner.node.outputs.manifests import Entry
from runner.node.paths import JobKeys
from tests.runner.node.outputs.folders import KEYS, StoredJob, archive

MIB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def on_upload(monkeypatch, store, deed):
    upload = store.upload

    def meanwhile(key, file, size):
        deed()
        upload(key, file, size)

    monkeypatch.setattr(store, "upload", meanwhile)


def test_times_modes_links_and_empty_folders_come_back(job):
    for step in (12, 8, 10):
        job[0].write(f"step-{step}/weights")
        os.utime(job[0].work / f"step-{step}", (step, step))
    (job[0].work / "empty").mkdir()
    (job[0].work / "newest").symlink_to(job[0].work / "step-12")
    (job[0].work / "step-8").chmod(0o555)
    job.end()
    work = job.restart()[0].work
    assert max(work.glob("step-*"), key=os.path.getmtime).name == "step-12"
    assert (os.listdir(work / "empty"), os.readlink(work / "newest")) == ([], "step-12")
    assert (work / "step-8").stat().st_mode & 0o777 == 0o555


def test_appending_sends_what_was_appended_also_after_a_restart(job, store):
    content = noise(5 * MIB)
    job[0].write("train.log", content, close=False)
    job.round()
    for _attempt in range(2):
        before = store.sent
        for _ in range(15):
            job[0].write("train.log", b"x" * 100, "ab", close=False)
            content += b"x" * 100
            job.round()
        assert store.sent - before == 1500
        job.end()
        job = job.restart()
        assert (job[0].work / "train.log").read_bytes() == content


def test_a_long_log_stays_in_few_objects(job, store):
    for _ in range(200):
        job[0].write("metrics.jsonl", b"y" * 9000, "ab", close=False)
        job.round()
    assert job.restored() == {"metrics.jsonl": b"y" * 1_800_000}
    assert len(list(store.list(KEYS.objects))) < 45
    assert len(list(store.list(KEYS.manifests))) < 40
    assert store.sent < 4 * 1_800_000


def test_a_longer_file_with_another_start_is_no_increment(job):
    job[0].write("table.bin", noise(100_000))
    job.round()
    job[0].write("table.bin", noise(150_000, seed=1))
    job.round()
    assert job.restored() == {"table.bin": noise(150_000, seed=1)}


def test_a_table_that_is_killed_while_being_rewritten_keeps_its_last_form(job):
    job[0].write("results.csv", b"a,1\n")
    job.round()
    job[0].write("results.csv", b"b,2\nc,", close=False)
    job.end()
    assert job.restored() == {"results.csv": b"a,1\n"}


def test_any_open_file_is_kept_as_partial_whatever_its_size(job):
    job[0].write("big.bin", b"", close=False)
    os.truncate(job[0].work / "big.bin", 70 * MIB)
    job.round()
    job.end()
    kept = job.selection()
    assert (kept.files, kept.unsent) == ({}, {})
    assert {path: each.size for path, each in kept.partial.items()} == {
        "work/big.bin.partial": 70 * MIB
    }


def safetensors(size):
    header = b'{"w": {"data_offsets": [0, 100]}}'
    return len(header).to_bytes(8, "little") + header + b"w" * size


@pytest.mark.parametrize(
    ("name", "whole", "torn"),
    [
        ("a.pt", archive("one"), archive("two" * 99)[:-9]),
        ("a.safetensors", safetensors(100), safetensors(99)),
    ],
)
def test_a_file_that_says_it_is_torn_never_replaces_a_whole_one(job, name, whole, torn):
    job[0].write(name, whole)
    job.round()
    job[0].write(name, torn)
    for _ in range(3):
        job.round()
    job.end()
    assert job.restored() == {name: whole}


@pytest.mark.parametrize(("fails", "restored"), [(True, b"all of it"), (False, b"all")])
def test_a_file_that_shrank_is_distrusted_only_if_its_writer_then_fails(job, fails, restored):
    job[0].write("state", b"all of it")
    job.round()
    (job[0].work / "state").write_bytes(b"all")
    job.round(seconds=1)
    if fails:
        job[0].failures.exited()
    job.round()
    assert job.restored() == {"state": restored}


def test_after_a_power_cut_only_what_proves_itself_replaces_what_was_stored(job):
    for name in ("ckpt.raw", "model.pt"):
        job[0].write(name, archive("old"))
    job.round()
    (job[0].work / "ckpt.raw").write_bytes(b"longer than before, and yet torn" * 9)
    (job[0].work / "other.pt").write_bytes(archive("new"))
    job[0].failures.died_unwatched()
    job.end()
    assert job.restored() == {
        "ckpt.raw": archive("old"),
        "model.pt": archive("old"),
        "other.pt": archive("new"),
    }


def test_neither_rotation_nor_a_rewrite_outruns_an_upload(job, store, monkeypatch):
    first, second = archive(noise(MIB)), archive(noise(MIB, seed=1))
    job[0].write("last.pt", first)
    job.round()
    job[0].write("last.pt", second)
    job[0].write("ckpt-1.pt", first)

    def go_on():
        (job[0].work / "ckpt-1.pt").unlink(missing_ok=True)
        job[0].write("last.pt", b"PK", close=False)

    on_upload(monkeypatch, store, go_on)
    job.round()
    assert job.restored() == {"last.pt": second, "ckpt-1.pt": first}


def test_a_removed_file_is_let_go_when_the_disk_is_filling(job, store, monkeypatch):
    job[0].write("ckpt-1.pt", archive(noise(MIB)))

    def held():
        links = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
        return [link for link in links if "ckpt-1.pt" in link]

    def fill_the_disk():
        job[0].remove("ckpt-1.pt")
        assert held()
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0, total=MIB))
        give_up = time.monotonic() + 30
        while held():
            assert time.monotonic() < give_up

    on_upload(monkeypatch, store, fill_the_disk)
    job.round()
    assert (job.restored(), job.stored_bytes()) == ({}, 0)


def test_a_failed_upload_leaves_nothing_and_the_next_round_sends_it_all(job, store, monkeypatch):
    job[0].write("a")
    job[0].write("b", bytes(held_files.SMALL + 1))
    with monkeypatch.context() as broken:
        on_upload(broken, store, lambda: os.stat("/no/such/store"))
        with pytest.raises(FileNotFoundError):
            job.round()
    assert list(store.list("")) == []
    job.round()
    assert job.restored().keys() == {"a", "b"}


@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_an_open_database_is_stored_with_what_it_has_committed(job, journal, tmp_path):
    live = sqlite3.connect(job[0].work / "study.db")
    live.execute(f"pragma journal_mode={journal}")
    live.execute("create table trials (loss)")
    job[0].open["work/study.db"] = False
    for loss in (3, 2):
        with live:
            live.execute("insert into trials values (?)", (loss,))
        job.round()
    live.execute("insert into trials values (1)")
    job.round()
    ((name, content),) = job.restored().items()
    live.close()
    (tmp_path / name).write_bytes(content)
    assert sqlite3.connect(tmp_path / name).execute("select * from trials").fetchall() == [
        (3,),
        (2,),
    ]


def test_what_is_no_output(tmp_path, store):
    job = StoredJob(tmp_path, store, patterns=ignore_patterns(["*.tmp", "cache/", "!keep.tmp"]))
    ignored = (
        "__pycache__/a.pyc env/pyvenv.cfg env/bin/python conda/conda-meta/x hub/CACHEDIR.TAG "
        "hub/blob .env .env.local .aws/credentials .ssh/id_rsa .netrc a.lock server.pid "
        "rendezvous_ab .nfs000000000001 a.tmp sub/cache/x"
    )
    kept = "keep.tmp core.py .gitignore ignored-by-git.bin public.pem"
    for name in f"{ignored} {kept}".split():
        job[0].write(name, b"*\n")
    job[0].write("core.123", b"\x7fELF" + bytes(12) + b"\x04\x00")
    job[0].write("server.pem", b"-----BEGIN PRIVATE KEY-----")
    job[0].write("uv.lock", bytes(2000))
    job.end(succeeded=True)
    assert job.restored().keys() == {*kept.split(), "uv.lock"}


def test_many_small_files_take_few_objects(job, store):
    files = {f"step-1/shard{number}": b"%d" % number for number in range(600)}
    for name, data in files.items():
        job[0].write(name, data)
    job.round()
    assert job.restored() == files
    assert len(list(store.list(KEYS.objects))) <= 3


DATASET = {f"data/{number % 5}/{number}.jpg": noise(100, number) for number in range(300)}


def download(job):
    (job[0].work / "data").mkdir()
    job.round()
    job.round()
    for name, data in {**DATASET, "corpus.bin": bytes(17 * MIB), "data.done": b""}.items():
        job[0].write(name, data)


def test_a_download_goes_behind_checkpoints_and_comes_back_whole_or_not_at_all(job, store):
    download(job)
    job[0].write("ckpt.pt")
    job.round()
    assert job.selection().files.keys() == {"work/ckpt.pt"}
    assert job.selection().unsent.keys() == {"work/data", "work/corpus.bin"}
    assert store.sent < 100
    for _ in range(3):
        job.round()
        job[0].sender.send_download(store, job.notes.append)
        job.round()
    assert job.restored().keys() == {*DATASET, "corpus.bin", "data.done", "ckpt.pt"}
    assert job.selection().unsent == {}
    assert any("corpus.bin (" in note and "17.0 MiB" in note for note in job.notes)


def test_a_download_is_kept_once_and_for_as_long_as_any_job_uses_it(tmp_path, store):
    jobs, sent = [StoredJob(tmp_path / name, store, keys=JobKeys(name)) for name in "ab"], []
    for job in jobs:
        download(job)
        job.end(succeeded=True)
        sent.append(store.sent)
    assert sent[0] > 17 * MIB > 100 > sent[1] - sent[0]
    for job, left in zip(jobs, (True, False), strict=True):
        assert job.restored().keys() == {*DATASET, "corpus.bin", "data.done"}
        for name in objects.stored_names(store, job.keys):
            objects.delete(store, job.keys, name)
        assert any(store.list("jobs/_downloads/")) == left


def test_a_small_file_that_is_rewritten_does_not_wait_for_the_download_beside_it(job):
    job[0].write("out/blob", bytes(17 * MIB))
    for step in (b"1", b"2", b"3"):
        job[0].write("out/progress", step)
        job.round()
    assert job.restored() == {"out/progress": b"3"}


@pytest.mark.parametrize("name", ["../escaped", "/escaped", "link/escaped"])
def test_a_manifest_cannot_write_outside_the_folder(tmp_path, store, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "link").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="leads outside"):
        restore.write_files(store, KEYS, {name: Entry("link", text="x")}, tmp_path / "out")


def test_a_job_that_writes_nothing_stores_nothing(job, store):
    job.round()
    job.end(succeeded=True)
    assert manifests.load(store, KEYS) == []


@pytest.mark.parametrize(
    "name", ["resnet_cifar10.pt", "model.pth.tar", "imagenet/net.pt", "pretrained.pt", "model.zip"]
)
def test_weights_are_no_download_for_naming_their_dataset_or_being_an_archive(job, name):
    job[0].write(name, bytes(17 * MIB))
    job.round()
    assert job.restored().keys() == {name}


def test_results_are_no_dataset_for_naming_one():
    datasets = ["data", "cifar-10-batches-py", "train.parquet", "pretrained", "out/cache"]
    results = ["cifar10_results", "predictions.parquet", "outputs/all.tar.gz"]
    assert [n for n in datasets + results if naming.is_dataset(f"work/{n}")] == datasets


def test_an_ignored_database_is_not_stored_for_its_journal(tmp_path, store):
    job = StoredJob(tmp_path, store, patterns=ignore_patterns(["*.db"]))
    live = sqlite3.connect(job[0].work / "index.db")
    live.execute("pragma journal_mode=wal")
    live.execute("create table words (word)")
    job.round()
    live.close()
    assert job.restored() == {}


@pytest.mark.parametrize("pattern", ["!", "[z-a]"])
def test_what_is_no_pattern_is_refused(pattern):
    with pytest.raises(BadInput, match="not a pattern"):
        ignore_patterns([pattern])


def test_a_log_in_a_dataset_does_not_bring_its_many_folders_into_the_rounds(job, store):
    files = {f"data/n{number % 200}/{number}.jpg" for number in range(600)}
    for name in (*files, "data/download.log"):
        job[0].write(name)
    job.round()
    job.round()
    assert len(job.restored()) < 30
    job[0].sender.send_download(store, job.notes.append)
    job.round()
    assert job.restored().keys() == {*files, "data/download.log"}
