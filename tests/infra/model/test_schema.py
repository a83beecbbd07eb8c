from datetime import timedelta

import pytest

from infra.model.durations import format_duration, parse_duration
from infra.model.errors import BadInput
from infra.model.job import JobSettings


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), (" 15M ", 900), ("1h 30m", 5400), ("2d", 172800), ("0.5s", 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["8", "", "h", "-1h", "1hour", "1e9s", "999d", "9" * 100 + "s"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match=r"not a duration|limit"):
        parse_duration(text)


def test_durations_are_shown_in_their_two_largest_units():
    assert [format_duration(each) for each in (0, 59.6, 5400, 90061)] == [
        "0s",
        "1m",
        "1h30m",
        "1d1h",
    ]


def test_keys_may_be_spelt_several_ways_and_survive_being_stored():
    job = JobSettings.parse(
        {"nprocPerNode": "2", "HANG-TIMEOUT": timedelta(minutes=1), "grace": "10s", "pool": None},
        "f",
    )
    assert job.given() == {"nproc_per_node": 2, "hang_timeout": "60s", "grace": "10s"}
    assert JobSettings.parse(job.given(), "f") == job


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"restart": 1}, "f: unknown key 'restart'. Did you mean 'restarts'?"),
        ({"lost_after": "1m", "lostAfter": "2m"}, "are the same key"),
        ({"nodes": True}, "f: nodes: should be a whole number"),
        ({"nodes": 0}, "f: nodes: should be greater than or equal to 1"),
        ({"run": ["a\0b"]}, "f: run.0: holds a NUL"),
        ({"env": {"A B": "c"}}, "a variable's name"),
        ({"git": "--upload-pack=x"}, "begin with '-'"),
        ({"container": "--privileged"}, "f: container.image"),
        (["run"], "f: should be a mapping"),
    ],
)
def test_errors_name_the_key_and_the_fix(keys, message):
    with pytest.raises(BadInput) as raised:
        JobSettings.parse(keys, "f")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "keys", [{"secrets": ["TOKEN=hunter2"]}, {"git": "https://me:hunter2@example.invalid/r"}]
)
def test_a_refusal_does_not_repeat_a_secret(keys):
    with pytest.raises(BadInput) as raised:
        JobSettings.parse(keys, "f")
    assert "hunter2" not in str(raised.value)
