import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.rig.fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_muster_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_HOME", str(tmp_path / "muster-home"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip is a failure, unless the test needs hardware or an engine that CI may lack."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("may_skip"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report
