"""Look-ups against the simulated account."""

import hashlib
import http.server
import json
import threading

import pytest

from infra.aws.account import Account
from infra.aws.prepare import caller_address, prepare
from infra.model.errors import BadInput, ClusterError
from tests import rig
from tests.infra.aws.accounts import account_of, existing_vpc
from tests.infra.model.planning import config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulated():
    with rig.SimulatedEC2() as cloud, account_of(cloud):
        yield cloud


@pytest.fixture
def cloud(simulated):
    yield simulated
    simulated.reset()


def plan(pool=None, creation_id=None, **keys):
    made = config(pool, allow_from="127.0.0.1", **keys)
    return prepare(Account(), made, "muster", "dev", creation_id)


def test_prices_images_and_quotas_are_read(cloud):
    made = plan({"image": "al2023", "market": "spot", "efa": False})
    pool = made.pools["gpu"]
    assert (pool.image.root_device, pool.image.gb, pool.ssh_user) == ("/dev/xvda", 8, "ec2-user")
    assert (made.hourly_usd, made.full_hourly_usd) == (1.6115, 4.0288)
    assert {q.code: (q.needed, q.limit) for q in made.quotas} == {
        "L-3819A6DF": (64, 10_000),
        "L-F678F1CE": (1, 5),
    }


def test_other_peoples_instances_count_against_the_quota(cloud):
    ec2, subnet = cloud.client("ec2"), existing_vpc(cloud).private
    request = {"ImageId": cloud.add_image(), "InstanceType": "g5.xlarge", "SubnetId": subnet}
    ec2.run_instances(MinCount=1, MaxCount=1, **request)
    cloud.quotas["L-DB2E81BA"] = 64
    with pytest.raises(BadInput, match="is 64 in us-west-2, with 4 taken"):
        plan()


def test_unreadable_prices_and_quotas_are_warnings_after_one_try(cloud):
    cloud.fail("pricing:*", "ThrottlingException")
    cloud.fail("servicequotas:*")
    before = len(cloud.calls("pricing:*"))
    made = plan()
    assert (made.hourly_usd, {quota.limit for quota in made.quotas}) == (None, {None})
    assert len(made.warnings) == 3
    assert len(cloud.calls("pricing:*")) == before + 1


def test_subnets_are_told_apart_by_their_routes(cloud):
    vpc = existing_vpc(cloud)
    made = plan({"instance_type": "p5.48xlarge"}, network={"vpc_id": vpc.id})
    assert made.pools["gpu"].subnets[0].id == vpc.private
    assert made.gateway.subnets[0].id == vpc.public[0]


@pytest.mark.parametrize(
    ("pool", "keys", "said"),
    [
        ({"instance_type": "ml.p5.48xlarge"}, {}, "EC2 calls it 'p5.48xlarge'.$"),
        ({"instance_type": "g6.8xlrge"}, {}, "Did you mean 'g6.8xlarge'"),
        ({"image": "ami-0123456789abcdef0"}, {}, "names no image"),
        ({"image": "/no/such/parameter"}, {}, "names no image"),
        ({"reservation": "cr-01234567"}, {}, "does not exist"),
        ({"placement": "theirs"}, {}, "no placement group"),
        ({"subnet_ids": "subnet-01234567"}, {}, "does not exist"),
        ({}, {"network": {"vpc_id": "vpc-01234567"}}, "does not exist"),
        ({}, {"iam": {"instance_profile": "theirs"}}, "no instance profile"),
    ],
)
def test_what_is_not_there_is_bad_input(cloud, pool, keys, said):
    with pytest.raises(BadInput, match=said):
        plan(pool, **keys)


def test_an_outage_is_not_taken_for_a_missing_image(cloud):
    cloud.fail("ec2:DescribeImages", "Unavailable")
    with pytest.raises(ClusterError, match="AWS failed DescribeImages"):
        plan()


@pytest.mark.parametrize(
    ("action", "code", "said"),
    [
        ("sts:*", "InvalidClientTokenId", "AWS refused your credentials"),
        ("ec2:DescribeImages", "UnauthorizedOperation", "may not call DescribeImages"),
    ],
)
def test_refused_credentials(cloud, action, code, said):
    cloud.fail(action, code)
    with pytest.raises(BadInput, match=said):
        plan()


@pytest.mark.parametrize(
    ("value", "said"), [("{", "held/stack is not as"), ('{"version": 2}', "newer Muster")]
)
def test_a_damaged_or_newer_record_is_named(cloud, value, said):
    name = "/muster/damaged/held/stack"
    cloud.client("ssm").put_parameter(Name=name, Value=value, Type="String", Overwrite=True)
    with pytest.raises(BadInput, match=said):
        plan(creation_id="damaged")


def test_region_and_profile_come_from_the_stack(cloud, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[profile lab]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert Account.from_pulumi({"aws:region": "us-east-2"}).region == "us-east-2"
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert Account.from_pulumi({"aws:profile": "lab"}).region == "eu-west-1"
    for values, said in (
        ({}, "No AWS region"),
        ({"aws:profile": "lob"}, "lob"),
        ({"aws:assumeRoles": "[{}]"}, "role_arn"),
        ({"aws:accessKey": "fake", "aws:secretKey": "fake"}, "aws:accessKey would send"),
        ({"aws:assumeRoleWithWebIdentity": "{}"}, "WebIdentity would send"),
        ({"aws:sharedConfigFiles": '["x"]'}, "sharedConfigFiles would send"),
        ({"aws:sharedCredentialsFiles": '["x"]'}, "sharedCredentialsFiles would send"),
    ):
        with pytest.raises(BadInput, match=said):
            Account.from_pulumi(values)


def test_the_program_refuses_an_account_that_is_not_the_runners(cloud, monkeypatch):
    monkeypatch.setenv("MUSTER_RUNNER_ACCOUNT", cloud.account)
    assert Account.from_pulumi({}).id == cloud.account
    monkeypatch.setenv("MUSTER_RUNNER_ACCOUNT", "000000000001")
    with pytest.raises(BadInput, match=f"{cloud.account}, and Muster is in 000000000001"):
        Account.from_pulumi({})


def test_a_profile_from_aws_login_is_usable(cloud, monkeypatch, tmp_path):
    session = "arn:aws:iam::000000000001:user/me"
    token = {"accessKeyId": "fake", "secretAccessKey": "fake", "sessionToken": "fake"}
    token |= {"accountId": "000000000001", "expiresAt": "2999-01-01T00:00:00Z"}
    cached = {"accessToken": token, "refreshToken": "x", "dpopKey": "x", "clientId": "x"}
    (tmp_path / f"{hashlib.sha256(session.encode()).hexdigest()}.json").write_text(
        json.dumps(cached)
    )
    (tmp_path / "config").write_text(f"[profile me]\nlogin_session = {session}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    assert Account.signed_in("us-west-2", "me")._session.get_credentials().method == "login"


@pytest.mark.parametrize(("body", "found"), [(b"192.0.2.5\n", "192.0.2.5/32"), (b"<html>", None)])
def test_the_callers_address_is_believed_only_if_it_is_one(body, found):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert caller_address(f"http://127.0.0.1:{server.server_port}") == found
