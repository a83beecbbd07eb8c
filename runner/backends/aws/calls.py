"""The caller's AWS account, as the runner uses it: from an event loop, and with a store."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from botocore.exceptions import NoCredentialsError

from infra.aws import account
from infra.aws.account import explained as explained
from infra.model.errors import BadInput
from infra.model.paths import default_bucket
from runner.store.s3 import S3

T = TypeVar("T")
P = ParamSpec("P")


async def ask(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs blocking AWS calls off the event loop."""
    with explained():
        return await asyncio.to_thread(work, *args, **kwargs)


async def change(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `ask`, but a cancellation waits for the calls, so that undoing them comes after."""
    running = asyncio.ensure_future(ask(work, *args, **kwargs))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise


class Account(account.Account):
    def __init__(
        self, region: str | None, profile: str | None, expected: str | None = None
    ) -> None:
        try:
            super().__init__(region, profile)
        except BadInput:
            # A store can be read with no region set. Any other fault is raised again here.
            super().__init__(region or "us-east-1", profile)
        with explained():
            if self._session.get_credentials() is None:
                raise NoCredentialsError
        # In another account the stack would just seem to have no nodes.
        if expected and self.id != expected:
            raise BadInput(
                f"The stack is in AWS account {expected}, and you are in {self.id}.",
                "Set AWS_PROFILE to a profile of the stack's account.",
            )

    def store(self, url: str) -> S3:
        ours = url.startswith(f"s3://{default_bucket(self.id, self.region)}/")
        return S3(url, self.client("s3"), self.id if ours else None)
