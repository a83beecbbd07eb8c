"""Which permissions a call needs: its IAM action, resources and condition keys."""

from urllib.parse import unquote
from xml.etree import ElementTree

from ..policy import Need, listed

EC2_RESOURCES = {
    "i": "instance",
    "sg": "security-group",
    "nat": "natgateway",
    "fleet": "fleet",
    "eipalloc": "elastic-ip",
    "lt": "launch-template",
    "vpc": "vpc",
    "vpce": "vpc-endpoint",
    "subnet": "subnet",
    "igw": "internet-gateway",
    "rtb": "route-table",
    "vol": "volume",
    "eni": "network-interface",
}
S3_BUCKET_SETTINGS = {
    "location": "BucketLocation",
    "policy": "BucketPolicy",
    "tagging": "BucketTagging",
    "versioning": "BucketVersioning",
    "ownershipControls": "BucketOwnershipControls",
    "publicAccessBlock": "BucketPublicAccessBlock",
    "encryption": "EncryptionConfiguration",
    "lifecycle": "LifecycleConfiguration",
}
VERBS = {"GET": "Get", "HEAD": "Get", "PUT": "Put", "POST": "Put", "DELETE": "Delete"}


def needs(region, action, params):
    service, _, name = action.partition(":")
    if action == "sts:GetCallerIdentity":
        return []
    find = RESOURCES.get(service)
    resources = find(region, params) if find and not name.startswith("Describe") else []
    requested = requested_tags(params)
    context = {"aws:RequestedRegion": region.name, "aws:TagKeys": list(requested) or None}
    context |= {f"aws:RequestTag/{key}": value for key, value in requested.items()}
    found = [
        Need(action, arn, context | tag_context(service, tags))
        for arn, tags in resources or [("*", {})]
    ]
    if role := params.get("Target", {}).get("RoleArn"):
        found.append(Need("iam:PassRole", role, {"iam:PassedToService": "scheduler.amazonaws.com"}))
    return found


def requested_tags(params):
    owners = [params, *params.get("TagSpecifications", [])]
    tags = [tag for owner in owners for tag in owner.get("Tags", []) if isinstance(tag, dict)]
    return {tag["Key"]: tag.get("Value", "") for tag in tags if "Key" in tag}


def tag_context(service, tags):
    return {
        f"{p}:ResourceTag/{key}": value for p in ("aws", service) for key, value in tags.items()
    }


def ec2_resources(region, params):
    values = [
        v for key in params if key.endswith(("Id", "Ids", "Resources")) for v in listed(params[key])
    ]
    return [
        (region.arn("ec2", f"{kind}/{value}"), region.tags(value))
        for value in values
        if (kind := EC2_RESOURCES.get(str(value).partition("-")[0]))
    ]


def group_resources(region, params):
    names = {params.get("AutoScalingGroupName")}
    names |= {tag.get("ResourceId") for tag in params.get("Tags", [])}
    names |= {g.name for g in region.groups.values() if params.get("InstanceId") in g.members}
    return [
        (region.groups[name].arn, region.groups[name].tag_values())
        if name in region.groups
        else (region.arn("autoscaling", f"autoScalingGroup:*:autoScalingGroupName/{name}"), {})
        for name in names - {None}
    ]


def parameter_resources(region, params):
    names = [
        n for key in ("Name", "Names", "Path", "ResourceId") for n in listed(params.get(key, []))
    ]
    return [
        (f"arn:aws:ssm:{region.name}::parameter{name}", {})
        if name.startswith("/aws/")
        else (region.arn("ssm", f"parameter/{name.lstrip('/')}"), {})
        for name in names
    ]


def schedule_resources(region, params):
    if "ResourceArn" in params:
        return [(params["ResourceArn"], {})]
    if "Name" not in params:
        return []
    if params.get("GroupName") or "Target" in params:
        resource = f"schedule/{params.get('GroupName', 'default')}/{params['Name']}"
    elif params["Name"] in region.scheduler.schedule_groups["default"].schedules:
        resource = f"schedule/default/{params['Name']}"
    else:
        resource = f"schedule-group/{params['Name']}"
    return [(region.arn("scheduler", resource), {})]


def iam_resources(region, params):
    kinds = {"InstanceProfileName": "instance-profile", "RoleName": "role", "PolicyName": "policy"}
    for key, kind in kinds.items():
        if key in params:
            return [(f"arn:aws:iam::{region.account}:{kind}/{params[key]}", {})]
    return [(params["PolicyArn"], {})] if "PolicyArn" in params else []


RESOURCES = {
    "ec2": ec2_resources,
    "autoscaling": group_resources,
    "ssm": parameter_resources,
    "scheduler": schedule_resources,
    "iam": iam_resources,
}


def s3_needs(request):
    """S3's permissions do not follow its operations' names, so they are read off the request."""
    bucket, _, key = request.path.lstrip("/").partition("/")
    arn, method, query = f"arn:aws:s3:::{bucket}", request.method, request.args
    if not bucket:
        return [Need("s3:ListAllMyBuckets")]
    if key and "uploadId" in query and method in ("GET", "DELETE"):
        name = "ListMultipartUploadParts" if method == "GET" else "AbortMultipartUpload"
        return [Need(f"s3:{name}", f"{arn}/{key}")]
    if key:
        found = [Need(f"s3:{VERBS[method]}Object", f"{arn}/{key}")]
        if source := request.headers.get("x-amz-copy-source"):
            found.append(Need("s3:GetObject", f"arn:aws:s3:::{unquote(source).lstrip('/')}"))
        return found
    if "delete" in query:
        keys = ElementTree.fromstring(request.get_data()).iterfind(".//{*}Key")
        return [Need("s3:DeleteObject", f"{arn}/{each.text}") for each in keys]
    if setting := next((name for flag, name in S3_BUCKET_SETTINGS.items() if flag in query), None):
        return [Need(f"s3:{VERBS[method]}{setting}", arn)]
    if method in ("PUT", "DELETE"):
        return [Need("s3:CreateBucket" if method == "PUT" else "s3:DeleteBucket", arn)]
    if "uploads" in query:
        return [Need("s3:ListBucketMultipartUploads", arn)]
    return [Need("s3:ListBucket", arn, {"s3:prefix": query.get("prefix")})]
