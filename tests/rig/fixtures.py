"""pytest fixtures for the rig. Each imports its tier only when a test asks for it."""

import contextlib

import pytest

from tests import rig


@pytest.fixture(scope="module")
def shared_cloud():
    """One simulated account for a test file."""
    with rig.SimulatedEC2() as simulated:
        yield simulated
        assert not simulated.faults, "\n".join(simulated.faults)


@pytest.fixture(scope="module")
def shared_project(shared_cloud):
    """One project on `shared_cloud`, for tests that share a stack."""
    with rig.Project(shared_cloud) as made:
        yield made


@pytest.fixture
def cloud():
    """An empty simulated account."""
    with rig.SimulatedEC2() as simulated:
        yield simulated
        assert not simulated.faults, "\n".join(simulated.faults)


@pytest.fixture
def cloud_project(cloud):
    with rig.Project(cloud) as made:
        yield made


@pytest.fixture
def project():
    """A project with no AWS, for `local` stacks and `--hosts`."""
    with rig.Project() as made:
        yield made


@pytest.fixture
def loopback_hosts():
    """Call it as you would `LoopbackHosts`; the hosts end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(rig.LoopbackHosts(*args, **options))


@pytest.fixture
def isolated_hosts():
    """Call it as you would `IsolatedHosts`; the hosts end with the test."""
    from tests.rig.isolated.hosts import unavailable

    if reason := unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(rig.IsolatedHosts(*args, **options))


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    """Three QEMU guests for a test file. One that a test kills stays dead."""
    from tests.rig.guests.machines import unavailable

    if reason := unavailable():
        pytest.skip(reason)
    with rig.start_guests(tmp_path_factory.mktemp("guests"), 3) as started:
        yield started
