"""EventBridge Scheduler: what it refuses, and firing schedules when a test says so."""

import json
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from botocore import xform_name
from botocore.exceptions import ClientError
from botocore.validate import ParamValidator

from .api import AwsError, handles, now
from .roles import trusts

UNIVERSAL_TARGET = re.compile(r"arn:aws:scheduler:::aws-sdk:([a-z0-9]+):([a-z]\w+)")
EXPRESSION = re.compile(
    r"rate\([1-9]\d* (minute|hour|day)s?\)|cron\((\S+ ){5}\S+\)"
    r"|at\(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\)"
)


class Firing(NamedTuple):
    schedule: str
    action: str
    error: str | None  # AWS's code, such as ValidationError for a group that is already gone


def refused(message):
    return AwsError("ValidationException", message)


def role_name(target):
    return target["RoleArn"].rpartition("/")[2]


def as_time(value):
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC)
    return datetime.fromtimestamp(value, UTC)


@handles("scheduler:CreateSchedule", "scheduler:UpdateSchedule")
def check_schedule(region, params):
    if not EXPRESSION.fullmatch(params["ScheduleExpression"]):
        raise refused(f"Invalid Schedule Expression {params['ScheduleExpression']}.")
    if params.get("StartDate") and as_time(params["StartDate"]) < now() - timedelta(minutes=5):
        raise refused("The StartDate you specify cannot be earlier than 5 minutes ago.")
    region.scheduler.get_schedule_group(params.get("GroupName"))
    target = params["Target"]
    if not trusts(region, role_name(target), "scheduler.amazonaws.com"):
        raise refused(
            "The execution role you provide must allow AWS EventBridge Scheduler to "
            "assume the role."
        )
    if match := UNIVERSAL_TARGET.fullmatch(target["Arn"]):
        check_input(region, *match.groups(), target.get("Input", "{}"))


def check_input(region, service, api, text):
    model = region.cloud.client(service).meta.service_model
    operation = api[0].upper() + api[1:]
    if operation not in model.operation_names:
        raise refused(f"The api {api} is not valid for the service aws-sdk:{service}.")
    report = ParamValidator().validate(
        json.loads(text), model.operation_model(operation).input_shape
    )
    if report.has_errors():
        raise refused(f"Invalid RequestJson provided. Reason {report.generate_report()}")


def first_run(schedule):
    if schedule.schedule_expression.startswith("at("):
        return as_time(datetime.fromisoformat(schedule.schedule_expression[3:-1]))
    return as_time(schedule.start_date or schedule.creation_date)


def enabled(region):
    groups = region.scheduler.schedule_groups.values()
    return [
        each for group in groups for each in group.schedules.values() if each.state == "ENABLED"
    ]


def fire(region, schedule):
    """Make the schedule's call under its role. AWS would only log a denial; here it is an error."""
    cloud, role = region.cloud, role_name(schedule.target)
    service, api = UNIVERSAL_TARGET.fullmatch(schedule.target["Arn"]).groups()
    assert trusts(region, role, "scheduler.amazonaws.com"), f"Scheduler cannot assume {role}"
    key = cloud.issue_key(f"schedule:{schedule.name}", role, enforced=True)
    call = getattr(cloud.client(service, region.name, key), xform_name(api))
    try:
        call(**json.loads(schedule.target.get("Input", "{}")))
    except ClientError as error:
        code = error.response["Error"]["Code"]
        if code in ("AccessDenied", "UnauthorizedOperation"):
            raise AssertionError(f"schedule {schedule.name} may not do its job: {error}") from None
        return Firing(schedule.name, f"{service}:{api}", code)
    return Firing(schedule.name, f"{service}:{api}", None)
