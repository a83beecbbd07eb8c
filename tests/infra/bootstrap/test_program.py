"""An account with no provider for GitHub. tests/e2e/test_branches.py applies the other case."""

import json
import sys

import pytest

from infra.bootstrap.access import AUDIENCE, ISSUER, caller_policy
from tests.rig import policy

UNDER_MOCKS = """
import json, pulumi
from infra.bootstrap import program

made = []

class Mocks(pulumi.runtime.Mocks):
    def new_resource(self, args):
        made.append([args.typ.rpartition(":")[2], args.name, args.inputs])
        return args.name, args.inputs | {"arn": f"arn-of-{args.name}", "bucket": "b", "keyId": "k"}

    def call(self, args):
        raise AssertionError(args.token)

pulumi.runtime.set_mocks(Mocks(), project="boot", preview=False)
pulumi.runtime.set_all_config(
    {"boot:repository": "lab/model", "boot:network": "false", "aws:region": "us-west-2"}
)
pulumi.runtime.test(program.run)()
print(json.dumps(made))
"""


@pytest.mark.slow
def test_a_new_account_gets_a_provider_that_the_role_trusts(cloud_project):
    printed = cloud_project.run(sys.executable, "-c", UNDER_MOCKS, check=True).stdout
    made = {kind: (name, inputs) for kind, name, inputs in json.loads(printed)}
    name, provider = made["OpenIdConnectProvider"]
    assert (provider["url"], provider["clientIdLists"]) == (f"https://{ISSUER}", [AUDIENCE])
    role_name, role = made["Role"]
    [statement] = json.loads(role["assumeRolePolicy"])["Statement"]
    assert statement["Principal"] == {"Federated": f"arn-of-{name}"}
    assert "Vpc" not in made
    own = policy.Need("iam:PutRolePolicy", f"arn:aws:iam::1:role/{role_name}-1234567")
    assert not policy.allows(caller_policy(), own)
