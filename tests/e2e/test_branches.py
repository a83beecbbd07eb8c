"""The workflows' shell steps on simulated EC2, with what the bootstrap program made there."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import yaml

from infra.bootstrap.access import AUDIENCE, ISSUER
from infra.model.outputs import TAG_CLUSTER, TAG_PROJECT, TAG_STACK
from runner.branches.names import stack_name
from runner.project.scaffold import init
from tests.rig import policy, wait_for
from tests.runner.project.actions import (
    BUCKETS_ON_LOOPBACK,
    CHECKOUT_ON_PATH,
    ActionsJob,
    lend_this_muster,
)

pytestmark = pytest.mark.slow
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
FIRST, SECOND = "feat/a", "Feat/$(touch${IFS}branch-ran)`id`é"
JOB = "launcher: shell\nrun: echo training; until [ -e ~/never ]; do sleep 0.2; done\n"


@pytest.fixture
def origin(cloud, cloud_project):
    """A repository after `init --github`, with both branches."""
    project, folder = cloud_project, cloud_project.folder / "origin"
    # Pulumi's own S3 and KMS clients must not get past this machine if they ignore the endpoint.
    project.env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], "http://127.0.0.1:9")
    project.env |= CHECKOUT_ON_PATH | {"NO_PROXY": "127.0.0.1"}
    init(folder, name="model", github=True, requirement="unused")
    lend_this_muster(folder, sys.executable)
    config = {f"muster:{key}": value for key, value in cloud.stack_config.items()}
    config |= {"aws:region": cloud.region, "muster:pools": {"cpu": {"instance_type": "c7i.large"}}}
    (folder / "Pulumi.dev.yaml").write_text(yaml.safe_dump({"config": config}))
    (folder / "job.yaml").write_text(JOB)
    steps = [["init", "-b", "main"], ["add", "."], ["commit", "-m", "Add Muster"]]
    for words in (*steps, ["branch", FIRST], ["branch", SECOND]):
        project.run(*GIT, *words, cwd=folder, check=True)
    return folder


@pytest.fixture
def variables(cloud, cloud_project, origin):
    """The bootstrap's outputs, in an account that already trusts GitHub."""
    cloud.client("iam").create_open_id_connect_provider(
        Url=f"https://{ISSUER}", ClientIDList=[AUDIENCE], ThumbprintList=["0" * 40]
    )
    folder = origin / "muster-bootstrap"
    config = {"aws:region": cloud.region, "repository": "lab/model", "cidr": cloud.cidr}
    config |= BUCKETS_ON_LOOPBACK
    (folder / "Pulumi.main.yaml").write_text(yaml.safe_dump({"config": config}))
    cloud_project.pulumi("stack", "init", "main", cwd=folder)
    cloud_project.up("main", cwd=folder)
    outputs = json.loads(cloud_project.pulumi("stack", "output", "--json", cwd=folder).stdout)
    cloud.set_baseline()
    return outputs


def test_two_pull_requests_side_by_side(cloud, cloud_project, origin, variables):
    key_id = urlsplit(variables["MUSTER_SECRETS_PROVIDER"]).netloc
    key = cloud.client("kms").describe_key(KeyId=key_id)["KeyMetadata"]
    project, calls_before = cloud_project, len(cloud.calls(caller="user"))

    def runner_of(name, file, job, extra=None, **pull_request):
        checkout = project.folder / name
        project.run("git", "clone", "--single-branch", origin, checkout, check=True)
        made = ActionsJob(project, checkout, file, job, variables | (extra or {}), **pull_request)
        made.muster = lambda *words, start=project.run, **options: start(
            sys.executable, "-m", "muster", *words, cwd=checkout, env=made.env, **options
        )
        return made.run("Install")

    def nodes(branch):
        return cloud.nodes({TAG_STACK: stack_name(branch)})

    gated = {"MUSTER_LABEL": "run on GPUs"}
    first = runner_of("first", "muster.yml", "aws", gated, branch=FIRST, labels=["Run on GPUs"])
    second = runner_of("second", "muster.yml", "aws", {"MUSTER_KEEP": "true"}, branch=SECOND)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: job.run("Plan", "Up"), (first, second)))
    [one], [other] = nodes(FIRST), nodes(SECOND)
    assert one.instance.vpc_id == other.instance.vpc_id == variables["MUSTER_NETWORK"]
    groups = cloud.client("scheduler").list_schedules()["Schedules"]
    assert len({each["GroupName"] for each in groups}) == 2  # the template has no ttl

    launches = [job.spawn("Launch") for job in (first, second)]
    for launch in launches:
        assert "training" in launch.stdout.readline(), launch.communicate()

    # A colleague has neither the first's stack file nor anything in MUSTER_HOME.
    colleague = runner_of("colleague", "muster.yml", "aws", branch=SECOND)
    stack = ("--stack", stack_name(SECOND))
    following = colleague.muster("logs", "--follow", *stack, start=project.spawn)
    assert "training" in following.stdout.readline(), following.communicate()
    job_id = json.loads((second.artifact / "run.json").read_text())["job_id"]
    colleague.muster("cancel", job_id, *stack)
    assert launches[1].wait(60) == 130
    following.wait(60)
    assert other.processes() == []

    # GitHub cancels the first run.
    launches[0].send_signal(signal.SIGINT)
    assert launches[0].wait(60) == 130
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: job.run("Down", "Report"), (first, second)))
    assert (nodes(FIRST), nodes(SECOND)) == ([], [other])
    for job, fate in ((first, "destroyed"), (second, "kept")):
        for text in ("## Muster: cancelled", fate, "Cost: about $", "c7i.large"):
            assert text in job.summary
        assert "training" in (job.artifact / "job.log").read_text()

    tags = {TAG_PROJECT: "model", TAG_STACK: "forgotten", TAG_CLUSTER: "abcdefghij"}
    tagging = {"ResourceType": "vpc", "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
    stray = cloud.client("ec2").create_vpc(CidrBlock="10.9.0.0/16", TagSpecifications=[tagging])
    stray = stray["Vpc"]["VpcId"]
    schedule = runner_of("schedule", "muster-reap.yml", "reap")
    found = json.loads(schedule.muster("reap", "--yes", "--json", check=True).stdout)
    assert [(each["branch"], each["reason"]) for each in found["stacks"]] == [(SECOND, None)]
    assert nodes(SECOND) == [other]

    project.run("git", "branch", "-D", SECOND, cwd=origin, check=True)
    said = schedule.run("Reap").results["Reap"].stdout
    assert "branch gone  destroyed" in said
    assert "Stack 'forgotten' no longer exists" in said
    assert f"vpc {stray}" in said
    cloud.client("ec2").delete_vpc(VpcId=stray)
    wait_for(lambda: cloud.leftovers() == [], "an empty account")
    closed = runner_of("closed", "muster.yml", "close", branch=SECOND).run("Down")
    assert "has no stack" in closed.results["Down"].stdout
    assert not list(project.folder.rglob("branch-ran"))

    documents = cloud.role_policies(variables["MUSTER_ROLE_ARN"].rpartition("/")[2])
    needs = [
        need._replace(resource=key["Arn"]) if need.action.startswith("kms:") else need
        for call in cloud.calls(caller="user")[calls_before:]
        for need in call.needs
    ]
    assert {"kms:Decrypt", "autoscaling:CreateAutoScalingGroup"} <= {n.action for n in needs}
    assert [need[:2] for need in needs if not policy.allows(documents, need)] == []
