"""The project as a whole: which way imports go, and that flags keep step with job keys."""

from infra.model.job import JobSettings
from runner.cli.job_options import job_options


def test_every_job_key_has_a_flag():
    flags = {option.name for option in job_options(lambda: None).__click_params__}
    assert set(JobSettings.model_fields) <= flags
