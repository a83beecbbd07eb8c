"""The SSM values that a stack publishes for its own machines, which cannot ask Pulumi."""

import base64
import json
import zlib

from infra.aws.describe import ResourceIds, describe
from infra.model.config import StackConfig
from infra.model.errors import BadInput
from infra.model.outputs import ClusterOutput, read_cluster_output
from infra.model.plan import Plan

LIMIT = 8192
_FOR_IDS = 200  # the size is checked before AWS has given them
_PER_FLEET = 60


def idle_settings(config: StackConfig, plan: Plan, pool: str) -> str:
    """For `idle.py`. Running nodes keep the program that they booted with, so only add fields."""
    return json.dumps(
        {
            "version": 1,
            "idle_timeout": config.idle_timeout_of(pool),
            "min_nodes": plan.pools[pool].min_nodes,
            "groups": [group.name for group in plan.pools[pool].groups],
        }
    )


def hosts_controller(config: StackConfig, plan: Plan) -> bool:
    return bool(plan.gateway or config.head)


def controller_pool(config: StackConfig, plan: Plan) -> str | None:
    """The pool that needs the controller's rights. A gateway spares the head that."""
    return None if plan.gateway else config.head


def encode(output: ClusterOutput) -> str:
    """Compressed for the size limit, and because SSM refuses a value that holds `{{`."""
    return base64.b64encode(zlib.compress(output.model_dump_json().encode(), 9)).decode()


def decode(text: str, parameter: str) -> ClusterOutput:
    try:
        data = json.loads(zlib.decompress(base64.b64decode(text)))
        stack = data["stack"]
    except (ValueError, zlib.error, KeyError, TypeError):
        raise BadInput(
            f"The SSM parameter {parameter} is not as Muster wrote it.",
            "Run `pulumi up --refresh` to write it again.",
        ) from None
    return read_cluster_output(data, stack)


def check_size(config: StackConfig, plan: Plan, profile: str | None) -> None:
    if not hosts_controller(config, plan):
        return
    blank = ResourceIds(vpc_id="", guest_security_group="", scheduler_role_arn="", fleet_ids={})
    fleets = sum(pool.provision == "fleet" for pool in plan.pools.values())
    size = len(encode(describe(config, plan, profile, blank))) + _FOR_IDS + _PER_FLEET * fleets
    if size > LIMIT:
        raise BadInput(
            f"job_defaults: with the pools, the stack's description is {size:,} bytes compressed, "
            f"and SSM, where the controller reads it, has room for {LIMIT:,}.",
            "Move long scripts from `job_defaults` to files in the job's working directory.",
        )
