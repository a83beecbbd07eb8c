import ipaddress
import json

import pytest

from tests import rig
from tests.rig import policy, processes, wait_for
from tests.rig.account import nic

pytestmark = pytest.mark.slow


def test_a_node_answers_on_both_addresses_with_its_console_key(aws):
    aws.cloud.set_boot("failed", "no driver", count=1)
    aws.group(2, NetworkInterfaces=[nic(AssociatePublicIpAddress=True)])
    broken, healthy = aws.cloud.nodes()
    assert ipaddress.ip_address(healthy.public_address).is_loopback
    assert aws.ssh(broken, "cat $MUSTER_BOOT_DIR/failed").stdout == "no driver\n"
    listing = aws.ssh(healthy, "ls $MUSTER_BOOT_DIR", healthy.public_address)
    assert listing.stdout.split() == ["boot.log", "ready"]
    assert healthy.connections() == 1
    elastic = aws.ec2.allocate_address()
    aws.ec2.associate_address(AllocationId=elastic["AllocationId"], InstanceId=healthy.id)
    assert aws.ssh(aws.cloud.node(healthy.id), "true", elastic["PublicIp"]).returncode == 0
    healthy.new_host_key()
    assert "Host key verification failed" in aws.ssh(healthy, "true").stderr
    aws.resize(0)
    aws.ec2.release_address(AllocationId=elastic["AllocationId"])


def test_a_node_calls_aws_under_its_role(aws):
    location = {"LocationConstraint": "us-west-2"}
    aws.cloud.client("s3").create_bucket(Bucket="store", CreateBucketConfiguration=location)
    aws.group(IamInstanceProfile={"Name": "profile"})
    (node,) = aws.cloud.nodes()
    code = (
        "import boto3\nfor key in 'mine/a', 'yours/a':\n"
        "    boto3.client('s3').put_object(Bucket='store', Key=key)"
    )
    assert "AccessDenied" in aws.ssh(node, f'python -c "{code}"').stderr
    calls = aws.cloud.calls("s3:*", caller=node.id)
    assert [call.access_key for call in calls] == [node.access_key] * 2
    missing = policy.denied(aws.cloud.role_policies("role"), calls)
    assert [need.resource for need in missing] == ["arn:aws:s3:::store/yours/a"]
    assert aws.cloud.leftovers(buckets=True).count("bucket store") == 1


READ_NOTICE = """python - <<'END'
import os, urllib.request as web
base = os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] + "/latest/"
ttl = {"X-aws-ec2-metadata-token-ttl-seconds": "9"}
ask = web.Request(base + "api/token", None, ttl, method="PUT")
token = {"X-aws-ec2-metadata-token": web.urlopen(ask).read()}
notice = web.Request(base + "meta-data/spot/instance-action", None, token)
print(web.urlopen(notice).read().decode())
END"""


def test_a_reclaimed_node_is_warned_loses_its_daemons_and_is_replaced(aws):
    aws.group(InstanceMarketOptions={"MarketType": "spot"})
    (node,) = aws.cloud.nodes()
    assert "404" in aws.ssh(node, READ_NOTICE).stderr
    aws.cloud.spot_notice(node.id)
    assert json.loads(aws.ssh(node, READ_NOTICE).stdout)["action"] == "terminate"
    aws.ssh(node, "(env -i setsid sleep 600 >/dev/null 2>&1 &)")
    (daemon,) = wait_for(lambda: [each for each in node.processes() if each.name == "sleep"])
    aws.cloud.reclaim(node.id)
    assert not processes.is_alive(daemon.pid)
    (replacement,) = aws.cloud.nodes()
    assert replacement.address != node.address


def test_buckets_take_conditional_puts_and_end_with_their_account():
    from botocore.exceptions import ClientError

    for _ in range(2):
        with rig.SimulatedEC2("us-east-1") as cloud:
            s3 = cloud.client("s3")
            s3.create_bucket(Bucket="same-name")
            s3.put_object(Bucket="same-name", Key="k", Body=b"\xff" * 2**21, IfNoneMatch="*")
            with pytest.raises(ClientError, match="PreconditionFailed"):
                s3.put_object(Bucket="same-name", Key="k", IfNoneMatch="*")
            assert s3.head_object(Bucket="same-name", Key="k")["ContentLength"] == 2**21
            assert s3.get_object(Bucket="same-name", Key="k")["Body"].read() == b"\xff" * 2**21
