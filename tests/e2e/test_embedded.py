import pytest
import yaml

from tests.runner.project.actions import BUCKETS_ON_LOOPBACK, CHECKOUT_ON_PATH

pytestmark = pytest.mark.slow


def test_the_runner_launches_on_a_cluster_inside_another_program(cloud, cloud_project):
    project = cloud_project
    project.root /= "examples/embedded"
    project.env |= CHECKOUT_ON_PATH
    file = project.root / "Pulumi.dev.yaml"
    config = yaml.safe_load(file.read_text())["config"] | {"embedded:cluster": cloud.stack_config}
    file.write_text(yaml.safe_dump({"config": config | BUCKETS_ON_LOOPBACK}))
    project.pulumi("stack", "init", "dev")
    project.up("dev")

    cloud.client("s3").head_bucket(Bucket="my-training-data")
    launched = project.runner("launch", "--stack", "dev", check=True)
    assert launched.stdout.count("would read s3://my-training-data/train") == 2
    project.destroy("dev")
    assert cloud.leftovers() == []
