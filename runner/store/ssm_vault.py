"""The vault of an AWS stack, in SSM Parameter Store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from infra.aws.account import AWS_ERRORS, error_code
from infra.model.outputs import TAG_CLUSTER
from infra.model.paths import secrets_parameter
from runner.domain.store import StoreError

if TYPE_CHECKING:
    from mypy_boto3_ssm import SSMClient


class SsmVault:
    """A vault that keeps each secret in a SecureString, which nodes cannot read."""

    def __init__(self, client: "SSMClient", creation_id: str) -> None:
        self._client = client
        self._creation_id = creation_id

    def keep(self, job_id: str, secrets: dict[str, str]) -> None:
        with _explained():
            for name, value in secrets.items():
                self._client.put_parameter(
                    Name=f"{secrets_parameter(self._creation_id, job_id)}/{name}",
                    # SSM refuses an empty value, and one that holds `{{`.
                    Value=json.dumps(value).replace("{", r"\u007b"),
                    Type="SecureString",
                    Tier="Intelligent-Tiering",
                    Tags=[{"Key": TAG_CLUSTER, "Value": self._creation_id}],
                )

    def read(self, job_id: str) -> dict[str, str]:
        found = self._parameters(job_id, self._creation_id, decrypted=True)
        return {name.rpartition("/")[2]: json.loads(value) for name, value in found.items()}

    def forget(self, job_id: str, cluster: str | None = None) -> None:
        for name in self._parameters(job_id, cluster or self._creation_id, decrypted=False):
            with _explained():
                self._client.delete_parameters(Names=[name])

    def _parameters(self, job_id: str, cluster: str, decrypted: bool) -> dict[str, str]:
        with _explained():
            pages = self._client.get_paginator("get_parameters_by_path").paginate(
                Path=secrets_parameter(cluster, job_id), WithDecryption=decrypted
            )
            return {item["Name"]: item["Value"] for page in pages for item in page["Parameters"]}


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except AWS_ERRORS as error:
        # Only the code: a validation message would repeat the value.
        raise StoreError(
            f"Cannot keep the job's secrets in SSM Parameter Store ({error_code(error)}).",
            "Check that you may use parameters under /muster/, and that no secret exceeds 8 KB.",
        ) from None
