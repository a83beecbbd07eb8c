"""The caller's AWS account: clients, and AWS's errors as messages that say what to do."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ParamSpec, TypeVar

import boto3
from botocore import exceptions as errors
from botocore.config import Config

from infra.model.errors import BadInput, ClusterError
from infra.model.places import default_bucket
from runner.store.s3 import S3, error_code

T = TypeVar("T")
P = ParamSpec("P")

_CONFIG = Config(
    connect_timeout=5,
    retries={"mode": "standard", "total_max_attempts": 6},
    max_pool_connections=64,
)
_BAD_KEYS = (
    "AuthFailure",
    "ExpiredToken",
    "InvalidClientTokenId",
    "RequestExpired",
    "UnrecognizedClientException",
    "SignatureDoesNotMatch",
)
_SIGN_IN = "Run `aws sso login` or `aws configure`, or set AWS_PROFILE."


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (errors.NoCredentialsError, errors.PartialCredentialsError):
        raise BadInput("There are no AWS credentials.", _SIGN_IN) from None
    except (
        errors.ProfileNotFound,
        errors.SSOError,
        errors.TokenRetrievalError,
        errors.CredentialRetrievalError,
    ) as error:
        raise BadInput(f"The AWS credentials cannot be read: {error}", _SIGN_IN) from None
    except errors.ClientError as error:
        if error_code(error).startswith(_BAD_KEYS):
            raise BadInput(
                f"AWS refuses the credentials ({error_code(error)}).", _SIGN_IN
            ) from None
        denied = error_code(error).startswith(("AccessDenied", "UnauthorizedOperation"))
        raise ClusterError(
            str(error), "docs/aws.md has the IAM policy that you need." * denied
        ) from None
    except errors.BotoCoreError as error:
        raise ClusterError(f"Cannot reach AWS: {error}", "Check your network.") from None


async def ask(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs blocking AWS calls off the event loop."""
    with explained():
        return await asyncio.to_thread(work, *args, **kwargs)


class Account:
    def __init__(
        self, region: str | None, profile: str | None, expected: str | None = None
    ) -> None:
        with explained():
            self._session = boto3.Session(region_name=region, profile_name=profile)
            if self._session.get_credentials() is None:
                raise errors.NoCredentialsError
        self.region: str = self._session.region_name or "us-east-1"
        self._expected = expected
        self._clients: dict[str, Any] = {}
        self._lock = threading.Lock()  # a session is not safe across threads, though clients are

    def client(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients:
                make: Any = self._session.client
                self._clients[service] = make(service, region_name=self.region, config=_CONFIG)
            return self._clients[service]

    @cached_property
    def id(self) -> str:
        """In another account the stack would just seem to have no nodes, so that is refused."""
        with explained():
            found = str(self.client("sts").get_caller_identity()["Account"])
        if self._expected not in (None, found):
            raise BadInput(
                f"The stack is in AWS account {self._expected}, and you are in {found}.",
                "Set AWS_PROFILE to a profile of the stack's account.",
            )
        return found

    def store(self, url: str) -> S3:
        ours = url.startswith(f"s3://{default_bucket(self.id, self.region)}/")
        return S3(url, self.client("s3"), self.id if ours else None)
