import pytest

from tests import rig
from tests.rig.account import Account


@pytest.fixture(scope="module")
def account():
    with rig.SimulatedEC2() as cloud:
        yield Account(cloud)


@pytest.fixture
def aws(account):
    yield account
    account.clear()
    assert account.cloud.faults == []
    assert account.cloud.leftovers() == []
