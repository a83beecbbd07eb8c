"""A sweep's values reach the program as they were given, or are refused by name."""

import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runner import BadInput, Job
from runner.cli.job_options import sweep_from
from runner.jobs.checks import command_of
from runner.node.workspace import shell
from runner.queue.routing import sweep

PIECES = [
    *" \n\t'\"\\$`!*?~#&|;<>(){}[],=é-",
    "a",
    "{K}",
    "$K",
    "$MUSTER_NODE",
    "${MUSTER_NODE}",
    "$(id)",
]
OURS = {"MUSTER_NODE": "n0"}


def printed(job):
    env, exports = shell.split_env(job.env, OURS)
    words = ["bash", "-c", shell.ACTIVATE_THEN_EXEC, "m", "/", exports, ""]
    command = shell.as_run(command_of(job), OURS)
    env = {**os.environ, **OURS, **env}
    return subprocess.run([*words, *command], env=env, capture_output=True, text=True).stdout


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
@example("")
@example("a \\ b")
def test_any_value_arrives_intact(value):
    in_bash = r"""printf '<%s>' {K} "a {K} b" 'c {K} d' --k={K} "${K}" """
    (job,) = sweep(Job(run=in_bash, env={"K": "{K}"}), {"K": [value]})
    assert printed(job) == f"<{value}><a {value} b><c {value} d><--k={value}><{value}>"
    (job,) = sweep(Job(run=["printf", "<%s>", "{K}", "--k={K}"]), {"K": [value]})
    assert printed(job) == f"<{value}><--k={value}>"


@pytest.mark.parametrize("run", ['echo "$(echo {K})"', "cat <<END\n{K}\nEND", "echo `echo {K}`"])
def test_where_quoting_cannot_be_known_only_a_plain_value_passes(run):
    assert printed(sweep(Job(run=run), {"K": ["3e-4"]})[0]) == "3e-4\n"
    with pytest.raises(BadInput, match="'a b' of the sweep's key K"):
        sweep(Job(run=run), {"K": ["a b"]})


def test_a_variable_of_the_same_name_is_no_placeholder():
    jobs = sweep(Job(run="echo ${SEED}", env={"SEED": "{SEED}"}), {"SEED": [11, 22]})
    assert list(map(printed, jobs)) == ["11\n", "22\n"]
    with pytest.raises(BadInput, match="SEED is not used"):
        sweep(Job(run="echo ${SEED}"), {"SEED": [11]})


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ("'a,b',\"c,d\",it's,(1,2)", ["a,b", "c,d", "it's", "(1,2)"]),
        ('{"a": "],"},\':)\',', ['{"a": "],"}', ":)", ""]),
    ],
)
def test_brackets_and_quotes_protect_a_comma(text, values):
    assert sweep_from((f"K={text}",)) == {"K": values}


def test_brackets_that_do_not_match_are_refused():
    with pytest.raises(BadInput, match="--sweep K"):
        sweep_from(("K=[1,2",))
