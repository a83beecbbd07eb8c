"""Looks up prices and quotas. Planning can do without them, so each gets one quick try."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from infra.aws.account import AWS_ERRORS, Account, error_code, filters
from infra.aws.state import live_instances, market_of
from infra.model.facts import Prices, Quota
from infra.model.quotas import ELASTIC_IPS, VPCS, QuotaName, vcpu_quota

_PRICE_LIST_REGION = "us-east-1"

Key = TypeVar("Key")


def read_prices(
    account: Account, on_demand: Collection[str], spot: Collection[str]
) -> tuple[Prices, list[str]]:
    """Of these instance types, with a warning for each that could not be read."""
    warnings: list[str] = []
    with ThreadPoolExecutor(8) as threads:
        listed = {name: threads.submit(on_demand_price, account, name) for name in on_demand}
        bid = {name: threads.submit(spot_prices, account, name) for name in spot}
        prices = Prices(
            on_demand=collect(listed, "The price of {}", warnings),
            spot=collect(bid, "The spot price of {}", warnings),
        )
    return prices, sorted(warnings)


def collect(
    futures: Mapping[Key, Future[Any]], subject: str, warnings: list[str]
) -> dict[Key, Any]:
    """The answers that came. Each that did not adds a warning, about `subject` and its key."""
    known = {}
    for key, future in futures.items():
        try:
            value, reason = future.result(), "AWS lists none"
        except AWS_ERRORS as error:
            value, reason = None, error_code(error)
        if value:
            known[key] = value
        else:
            warnings.append(f"{subject.format(key)} could not be read ({reason}).")
    return known


def on_demand_price(account: Account, instance_type: str) -> float | None:
    """Dollars per hour. Raises boto3's errors."""
    wanted = {
        "instanceType": instance_type,
        "regionCode": account.region,
        "operatingSystem": "Linux",
        "tenancy": "Shared",
        "preInstalledSw": "NA",
        "capacitystatus": "Used",
        "marketoption": "OnDemand",
    }
    reply = account.client("pricing", quick=True, region=_PRICE_LIST_REGION).get_products(
        ServiceCode="AmazonEC2",
        Filters=[{"Type": "TERM_MATCH", "Field": k, "Value": v} for k, v in wanted.items()],
    )
    prices = [
        float(dimension["pricePerUnit"].get("USD", 0))
        for product in reply["PriceList"]
        for term in json.loads(product).get("terms", {}).get("OnDemand", {}).values()
        for dimension in term["priceDimensions"].values()
    ]
    return max(prices, default=0) or None


def spot_prices(account: Account, instance_type: str) -> dict[str, float]:
    """Zone → dollars per hour. Raises boto3's errors."""
    reply = account.client("ec2", quick=True).describe_spot_price_history(
        InstanceTypes=[instance_type],
        ProductDescriptions=["Linux/UNIX"],
        StartTime=datetime.now(UTC),
    )
    oldest_first = sorted(reply["SpotPriceHistory"], key=lambda entry: entry["Timestamp"])
    return {entry["AvailabilityZone"]: float(entry["SpotPrice"]) for entry in oldest_first}


def read_quota(
    account: Account, quota: QuotaName, vcpus: Callable[[], Counter[QuotaName | None]]
) -> Quota:
    """`vcpus` gives what `vcpus_in_use` does, which all quotas share."""
    client = account.client("service-quotas", quick=True)
    request = {"ServiceCode": quota.service, "QuotaCode": quota.code}
    try:
        reply = client.get_service_quota(**request)
    except ClientError as error:
        if error_code(error) != "NoSuchResourceException":
            raise
        reply = client.get_aws_default_service_quota(**request)  # never changed in this account
    if quota == VPCS:
        used = len(account.pages("ec2", "describe_vpcs", "Vpcs"))
    elif quota == ELASTIC_IPS:
        in_vpcs = filters({"domain": "vpc"})
        used = len(account.client("ec2").describe_addresses(Filters=in_vpcs)["Addresses"])
    else:
        used = vcpus()[quota]
    return Quota(limit=reply["Quota"]["Value"], used=used)


def vcpus_in_use(account: Account) -> Counter[QuotaName | None]:
    """By every instance in the account and region."""
    running = Counter(
        (each["InstanceType"], market_of(each)) for each in live_instances(account, {})
    )
    described = describe_types(account, sorted({name for name, _ in running}))
    vcpus = {each["InstanceType"]: each["VCpuInfo"]["DefaultVCpus"] for each in described}
    used: Counter[QuotaName | None] = Counter()
    for (name, market), count in running.items():
        used[vcpu_quota(name, market)] += count * vcpus.get(name, 0)
    return used


def describe_types(account: Account, patterns: list[str]) -> list[Any]:
    """By filter, because asking by name fails the whole call for one that does not exist."""
    if not patterns:
        return []
    request = filters({"instance-type": patterns})
    return account.pages("ec2", "describe_instance_types", "InstanceTypes", Filters=request)
