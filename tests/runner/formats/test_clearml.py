import pytest

from runner import import_file
from tests.runner.formats.files import OWN, noted

TEXT = (OWN / "clearml.yaml").read_text()


def test_queues_keep_their_order_and_budgets():
    imported = import_file(OWN / "clearml.yaml")
    pools = imported.config["pools"]
    assert imported.config["queues"] == {"train": ["cheap", "steady"]}
    assert {name: (p["nodes"], p["max_nodes"], p.get("market")) for name, p in pools.items()} == {
        "cheap": (0, 4, "spot"),
        "steady": (0, 1, None),
    }
    assert pools["cheap"]["idle_timeout"] == "7.5m"
    assert imported.config["tags"] == {"team": "vision", "purpose": "training"}
    assert imported.config["job_defaults"]["container"]["args"] == ["--shm-size", "8g"]
    assert noted(imported, "spare", "in no queue")


def test_a_tag_without_a_value_is_left_out(importing):
    imported = importing(TEXT.replace("purpose=training", "purpose="))
    assert imported.config["tags"] == {"team": "vision"}
    assert noted(imported, "tags", "needs a value")


def test_a_budget_that_means_no_limit_is_lowered_to_ours(importing):
    imported = importing(TEXT.replace("[steady, 1]", "[steady, 999999]"))
    assert imported.config["pools"]["steady"]["max_nodes"] == 10_000
    assert noted(imported, "queues.train[1][1]", "at most 10,000 nodes")


def test_a_volumes_size_counts_only_with_its_device():
    imported = import_file(OWN / "clearml.yaml")
    assert imported.config["pools"]["cheap"]["disk"] == {"gb": 80}
    assert "disk" not in imported.config["pools"]["steady"]
    assert noted(imported, "steady.ebs_volume_size")


def test_a_subnet_beats_a_zone_and_raw_arguments_beat_both(importing):
    extra = "subnet_id: subnet-0a1b2c3d\n      extra_configurations: {InstanceType: g5.xlarge}"
    pool = importing(TEXT.replace("ebs_volume_size: 500", extra)).config["pools"]["steady"]
    assert (pool["subnet_ids"], pool["instance_type"]) == (["subnet-0a1b2c3d"], "g5.xlarge")
    assert "zones" not in pool


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[steady, 1]", "[stedy, 1]", "Did you mean 'steady'?"),
        ("[steady, 1]", "[steady, 1]\n    other: [[cheap, 1]]", "that line 8 already uses"),
        ("[steady, 1]", "steady", "line 9: configurations.queues.train[1] should be a pair"),
        ("max_idle_time_min: 7.5", "gcp_project_id: lab", "line 3: hyper_params.gcp_project_id"),
    ],
)
def test_refusals(refusal, old, new, said):
    assert said in refusal(TEXT.replace(old, new))
