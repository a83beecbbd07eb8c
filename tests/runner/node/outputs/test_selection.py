"""What `select` makes of the rounds: whole checkpoints, and all else as one disk would have it."""

import json
import random
import sys

import pytest

from runner.node.outputs import manifests, naming
from runner.node.outputs.manifests import Entry, Manifest
from runner.node.outputs.selection import latest_only, select
from tests.runner.node.outputs.folders import KEYS, archive

TRAINER = ("training_args.bin", "model.safetensors", "rng_state_0.pth", "trainer_state.json")


def save(disk, folder, *names):
    for name in names:
        disk.write(f"{folder}/{name}")


def tops(job):
    return sorted({name.partition("/")[0] for name in job.restored()})


@pytest.mark.parametrize(
    ("path", "member"),
    [
        ("out/checkpoint-50/rng_state_1.pth", "out/checkpoint-50"),
        ("checkpoint-50/global_step50/mp_rank_00_model_states.pt", "checkpoint-50"),
        ("lightning_logs/version_1/hparams.yaml", None),
        ("logs/version_1/epoch=3-step=80.ckpt", "logs/version_1/epoch=3-step=80.ckpt"),
        ("steps1000_lr3/ckpt-5.pt", "steps1000_lr3/ckpt-5.pt"),
        ("iter_0000100/mp_rank_00/model_optim_rng.pt", "iter_0000100"),
        ("ckpts/1200/state/d/0a1b", "ckpts/1200"),
        ("model-00001-of-00004.safetensors", None),
        ("outputs/2026-12-29/12-30-00/model.pt", None),
        ("data/7/image.pt", None),
        ("samples/step_100.png", None),
    ],
)
def test_which_checkpoint_a_path_belongs_to(path, member):
    found = naming.member_of(f"work/{path}", is_folder=False)
    assert (found and found.path) == (member and f"work/{member}")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_checkpoint_that_lacks_a_lost_nodes_part_is_withheld(pair, lost):
    for step in (25, 50):
        save(pair[0], f"checkpoint-{step}", *TRAINER)
        save(pair[1], f"checkpoint-{step}", "rng_state_1.pth")
        if step == 25:
            pair.round()
    pair[1 - lost].end()
    assert tops(pair) == ["checkpoint-25"]
    assert pair.selection().withheld == ["work/checkpoint-50"]
    assert {path.split("/")[1] for path in pair.selection().partial} == {"checkpoint-50.partial"}


def test_even_the_first_index_is_not_restored_without_its_shards(pair):
    save(pair[0], "step-1", "__0_0.distcp")
    pair[0].write("step-1/.metadata", b"__0_0.distcp __1_0.distcp")
    pair.round()
    assert tops(pair) == []
    save(pair[1], "step-1", "__1_0.distcp")
    pair.round()
    assert tops(pair) == ["step-1"]


def test_what_one_node_saves_alone_after_the_other_is_lost_is_restored(pair):
    pair[0].write("snapshot.pt", archive("1"))
    pair.round()
    pair[0].write("snapshot.pt", archive("2"))
    pair[0].end()
    assert pair.restored() == {"snapshot.pt": archive("2")}


@pytest.mark.parametrize("names", [("shard_0.pt", "shard_1.pt"), ("__0_0.distcp", "__1_0.distcp")])
def test_shards_under_one_name_are_never_of_two_steps(pair, names):
    for disk, name in zip(pair.disks, names, strict=True):
        disk.write(f"ckpt/{name}", b"old")
    pair[0].write("ckpt/.metadata", b"old")
    pair.round()
    pair[0].write(f"ckpt/{names[0]}", b"new")
    pair[1].write(f"ckpt/{names[1]}", b"ne", close=False)
    pair.round()
    assert set(pair.restored().values()) == {b"old"}


@pytest.mark.parametrize("name", ["ckpt-1.pt", "snapshot.pt", "checkpoint-1/model.pt"])
@pytest.mark.parametrize("succeeds", [False, True])
def test_only_success_removes_the_last_checkpoint(job, name, succeeds):
    job[0].write(name)
    job.round()
    job[0].remove(name.partition("/")[0])
    for number in range(4):
        job[0].write(f"sample{number}.png")
        job.round()
    job.end(succeeds)
    assert (name in job.restored()) != succeeds


def test_old_checkpoints_leave_the_store_while_samples_keep_coming(job):
    for step in range(14):
        job[0].write(f"ckpt-{step}.pt", bytes(100_000))
        if step > 1:
            job[0].remove(f"ckpt-{step - 2}.pt")
        for sample in range(3):
            job[0].write(f"sample-{step}-{sample}.png", close=sample < 2)
            job.round()
        assert job.stored_bytes() < 400_000
    assert job.stored_bytes() < 300_000


@pytest.mark.parametrize("listed", [True, False])
def test_other_nodes_shards_go_when_the_first_removes_a_checkpoint(pair, listed):
    for step in range(1, 6):
        for rank, disk in enumerate(pair.disks):
            disk.write(f"step-{step}/part{rank}", bytes(1000))
        if step > 2:
            pair[0].remove(f"step-{step - 2}")
        if listed:
            pair.round()
    pair.end(succeeded=True)
    assert tops(pair) == ["step-4", "step-5"]


def test_a_job_that_succeeded_withholds_nothing(job):
    save(job[0], "step-1", "model.pt", "optimizer.pt")
    job.round()
    save(job[0], "step-2", "model.pt")
    job.round()
    assert tops(job) == ["step-1"]
    job.end(succeeded=True)
    assert (tops(job), job.selection().withheld) == (["step-1", "step-2"], [])


def test_checkpoints_that_are_pruned_or_become_smaller_on_purpose_are_kept(job):
    for step in range(1, 6):
        save(job[0], f"step-{step}", "model.pt", *["optimizer.pt"] * (step < 3))
        job.round()
        if step == 2:
            job[0].remove("step-1/optimizer.pt")
            job.round()
    assert sorted(job.restored()) == [
        "step-1/model.pt",
        *("step-2/model.pt", "step-2/optimizer.pt"),
        *(f"step-{step}/model.pt" for step in (3, 4, 5)),
    ]


def test_an_evaluation_written_into_the_only_checkpoint_does_not_withhold_it(job):
    save(job[0], "checkpoint-5", *TRAINER)
    job.round()
    job[0].write("checkpoint-5/eval.bin", close=False)
    job.end()
    assert job.restored().keys() == {f"checkpoint-5/{name}" for name in TRAINER}


@pytest.mark.parametrize("folder", ["version_{}", "class_{}", "rank{}", "data/{}"])
def test_numbered_folders_that_are_no_series_are_all_restored(job, folder):
    save(job[0], folder.format(1), "a.pt", "b.pt")
    job.round()
    save(job[0], folder.format(2), "a.pt")
    job.end()
    assert len(job.restored()) == 3


@pytest.mark.parametrize("folder", ["gen-{}", "{}"])
def test_numbered_folders_that_were_saved_in_turn_are_a_series(job, folder):
    save(job[0], folder.format(1), "a.pt", "b.pt")
    job.round()
    save(job[0], folder.format(2), "a.pt")
    job.end()
    assert tops(job) == [folder.format(1)]


@pytest.mark.parametrize(
    ("member", "pointer", "text"),
    [
        ("global_step{}", "latest", "global_step{}"),
        ("iter_{:07}", "latest_checkpointed_iteration.txt", "{}"),
    ],
)
def test_a_pointer_stays_in_step_with_what_is_restored(pair, member, pointer, text):
    for step in (10, 20):
        for rank, disk in enumerate(pair.disks):
            disk.write(f"{member.format(step)}/mp_rank_0{rank}.pt")
        pair[0].write(pointer, text.format(step).encode())
        pair.round() if step == 10 else pair[0].end()
    assert tops(pair) == [member.format(10), pointer]
    assert pair.restored()[pointer] == text.format(10).encode()


def test_what_two_nodes_wrote_to_one_path_is_all_kept_also_after_a_restart(pair):
    for disk, text in zip(pair.disks, (b"", b"from 1\n"), strict=True):
        disk.write("log.csv", text)
        disk.write("config.json", b"{}")
    pair.end()
    assert pair.restored() == {"log.csv": b"", "log.csv.node1": b"from 1\n", "config.json": b"{}"}
    pair = pair.restart()
    for rank, disk in enumerate(pair.disks):
        disk.write("log.csv", b"again %d\n" % rank, "ab")
    pair[1].remove("config.json")
    pair.end()
    assert pair.restored() == {
        "log.csv": b"again 0\n",
        "log.csv.node1": b"from 1\n",
        "log.csv.node1.2": b"again 1\n",
    }


def test_a_lost_nodes_late_rounds_neither_change_nor_damage_the_next_attempt(job):
    job[0].write("ckpt.pt", b"first")
    job.round()
    later = job.restart()
    for text in (b"second", b"the third", b"the fourth"):
        job[0].write("ckpt.pt", text)
        job.round()
    assert later.restored() == {"ckpt.pt": b"first"}


def test_the_order_of_the_manifests_does_not_matter(pair, store):
    for step in range(4):
        save(pair[step % 2], f"step-{step // 2}", f"part{step % 2}")
        pair.round()
    stored = manifests.load(store, KEYS)
    assert select(random.Random(0).sample(stored, len(stored))) == select(stored)
    assert tops(pair) == ["step-0", "step-1"]


def test_latest_leaves_out_older_members_but_not_shards_or_what_a_link_names(job):
    for name in (
        "ckpt-1.pt",
        "ckpt-2.pt",
        "ckpt-10.pt",
        "a/step-1/x",
        "a/step-2/x",
        "model_0.pt",
        "model_1.pt",
    ):
        job[0].write(name)
    (job[0].work / "best").symlink_to("ckpt-1.pt")
    job.end(succeeded=True)
    files = job.selection().files
    assert sorted(files.keys() - latest_only(files).keys()) == [
        "work/a/step-1",
        "work/a/step-1/x",
        "work/ckpt-2.pt",
    ]


def test_manifests_of_version_1_are_read_as_they_were():
    def old(attempt, node_rank, files, deleted=(), partial=()):
        def entries(objects):
            about = {"link": None, "size": 1, "mode": 0o644, "mtime_ns": 0}
            return {name: {"object": each, **about} for name, each in dict(objects).items()}

        fields = {"files": entries(files), "partial": entries(partial), "deleted": deleted}
        text = json.dumps({"version": 1, "attempt": attempt, "node_rank": node_rank, **fields})
        return manifests.decode(text.encode())

    kept = select(
        [
            old(1, 1, {"both": "d"}, partial={"log": "e"}),
            old(1, 0, {"both": "c"}, deleted=["gone"]),
            old(-1, 0, {"gone": "a", "kept": "b"}),
        ]
    )
    found = {path: each.parts[0].object for path, each in {**kept.files, **kept.partial}.items()}
    assert found == {"output/kept": "b", "output/both": "c", "output/log.partial": "e"}


@pytest.mark.parametrize(
    ("text", "why"),
    [(b'{"version": 3}', "newer"), (b'{"version": 2}', "damaged"), (b"{", "damaged")],
)
def test_a_manifest_that_cannot_be_read_is_refused(text, why):
    with pytest.raises(ValueError, match=why):
        manifests.decode(text)


def test_one_nodes_file_and_anothers_folder_of_that_name_are_both_kept(pair):
    pair[0].write("logs", b"a file")
    pair[1].write("logs/rank1", b"in a folder")
    pair.end(succeeded=True)
    assert pair.restored() == {"logs.node0": b"a file", "logs/rank1": b"in a folder"}


def test_a_file_in_place_of_the_last_checkpoints_folder_does_not_break_the_restore(job):
    job[0].write("saved/ckpt-1.pt")
    job.round()
    job[0].remove("saved")
    job[0].write("saved", b"a file")
    job.end()
    assert job.restored() == {"saved.node0": b"a file", "saved/ckpt-1.pt": b"whole"}


@pytest.mark.parametrize(
    "name", ["preds/step_{0}.json", "checkpoint-{0}/training_args.bin", "{1}_step_1.json"]
)
def test_choosing_among_many_numbered_files_takes_linear_work(name):
    def lines_run(count):
        words = ("".join(chr(ord("k") + int(digit)) for digit in str(n)) for n in range(count))
        files = {f"work/{name.format(*each)}": Entry("file") for each in enumerate(words)}
        rounds = [Manifest(0, number, 0, 1, files, [], {}, {}) for number in (1, 2)]
        lines, tracer = 0, sys.gettrace()

        def count_line(*_):
            nonlocal lines
            lines += 1
            return count_line

        sys.settrace(count_line)
        try:
            select(rounds)
        finally:
            sys.settrace(tracer)
        return lines

    assert lines_run(400) < 5 * lines_run(100)


def test_a_temperature_does_not_make_a_checkpoint_temporary(job):
    job[0].write("simclr_temp0.07_epoch5.pt")
    job.end()
    assert tops(job) == ["simclr_temp0.07_epoch5.pt"]


@pytest.mark.parametrize("run", ["resnet_epochs90", "90epochs", "lr0.1_steps5000"])
def test_a_file_that_stays_open_in_a_runs_folder_holds_nothing_back(job, run):
    job[0].write(f"{run}/activations.h5", close=False)
    job[0].write(f"{run}/last.pt")
    job.round()
    job.end()
    assert job.restored().keys() == {f"{run}/last.pt"}


def test_keeping_one_checkpoint_goes_on_once_its_files_have_other_names(job):
    for step, ranks in enumerate([4, 2, 2, 2], 1):
        job[0].write(f"step-{step}/model.pt", bytes(1000))
        save(job[0], f"step-{step}", *(f"rng_state_{rank}.pth" for rank in range(ranks)))
        if step > 1:
            job[0].remove(f"step-{step - 1}")
        job.round()
        assert tops(job) == [f"step-{1 if step == 2 else step}"]


def test_a_pointers_other_numbers_stay_with_the_checkpoint_that_it_names(job):
    for step in (1, 2):
        job[0].write(f"step-{step}/model.pt", close=step == 1)
        job[0].write("latest.json", json.dumps({"path": f"step-{step}", "step": step}).encode())
        job.round()
    assert json.loads(job.restored()["latest.json"]) == {"path": "step-1", "step": 1}


def test_a_restored_file_that_stays_open_does_not_hold_back_the_checkpoint_beside_it(job):
    save(job[0], "checkpoints", "metrics.json", "model.pt")
    job.end()
    job = job.restart()
    job[0].write("checkpoints/metrics.json", b"{", close=False)
    job.round()
    job[0].write("checkpoints/model.pt", b"trained more")
    job.round()
    job.end()
    assert job.restored()["checkpoints/model.pt"] == b"trained more"
