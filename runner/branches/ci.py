"""The steps of a pull request's run. `down` and `report` cope with any step having died."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from infra.model.errors import MusterError
from runner.branches import stacks
from runner.branches.record import PlannedPool, RunRecord
from runner.branches.settings import CiSettings
from runner.branches.summary import summary
from runner.cluster.blocking import Cluster
from runner.domain.job import Job
from runner.domain.outcome import Outcome
from runner.output import LabelledOutput, Output
from runner.progress import Progress


class CiRun:
    def __init__(self, settings: CiSettings, progress: Progress | None = None) -> None:
        self._settings, self._progress = settings, progress or Progress()
        self._stack, self._file = settings.recipe.name, settings.folder / "run.json"
        self.record = RunRecord.read(self._file)

    def plan(self) -> None:
        """Prices the stack, and refuses a bad job file while that is still free."""
        with self._step("plan"):
            Job.from_file(self._settings.job_file)
            plan = stacks.plan(self._settings.recipe)
            self._note(
                pools=[
                    PlannedPool(
                        name=name, nodes=p.nodes, machine=str(p.choice), hourly_usd=p.hourly_usd
                    )
                    for name, p in plan.pools.items()
                ],
                hourly_usd=plan.hourly_usd,
                warnings=list(plan.warnings),
                missing_label=self._settings.missing_label,
            )

    def up(self) -> None:
        if self._is_gated():
            return
        with self._step("up"):
            self._note(stack="begun")
            with stacks.up(self._settings.recipe, progress=self._progress) as cluster:
                self._note(stack="up", store=cluster.status().store)

    def launch(self, output: Output | None = None) -> Outcome | None:
        """None if the run waits for its label."""
        if self._is_gated():
            return None
        with self._step("launch"), self._cluster() as cluster:
            handle = cluster.launch(Job.from_file(self._settings.job_file))
            self._note(job_id=handle.id)
            try:
                self._note(outcome=handle.wait(output))
            except KeyboardInterrupt:
                handle.ask_to_cancel()  # GitHub allows seconds here, and minutes for `down`
                raise
        return self.record.outcome

    def down(self) -> None:
        """A stack that never came up is destroyed even if it was to be kept."""
        if self.record.stack in ("untouched", "destroyed"):
            return
        with self._step("down"):
            if self._settings.keep and self.record.stack in ("up", "kept"):
                self._stop_job()
                self._note_cost()
                self._note(stack="kept")
                return
            try:
                self._note_cost()
            finally:
                stacks.down(self._settings.branch, force=True, progress=self._progress)
                self._note(stack="destroyed")

    def report(self) -> str:
        """Saves the job's log, and adds the summary to GitHub's."""
        with suppress(MusterError), self._step("report"):
            self._save_log()
        settings = self._settings
        text = summary(self.record, self._stack, settings.branch, settings.title)
        for file, mode in ((settings.folder / "summary.md", "w"), (settings.summary_file, "a")):
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open(mode, encoding="utf-8", errors="replace") as opened:
                    opened.write(text)
        return text

    def _save_log(self) -> None:
        if not (self.record.store and self.record.job_id):
            return
        with (
            Cluster.from_store(self.record.store, progress=self._progress) as archive,
            (self._settings.folder / "job.log").open("wb") as file,
        ):
            outcome = archive.job(self.record.job_id).logs(LabelledOutput(file, file))
        self._note(outcome=self.record.outcome or outcome)

    def _stop_job(self) -> None:
        if self.record.job_id and not self.record.outcome:
            with self._cluster() as cluster:
                self._note(outcome=cluster.job(self.record.job_id).cancel())

    def _note_cost(self) -> None:
        with suppress(MusterError), self._cluster() as cluster:
            self._note(cost_usd=cluster.status().cost_usd)

    def _is_gated(self) -> bool:
        if label := self._settings.missing_label:
            self._progress.note(f"Nothing runs until the pull request has the label {label!r}.")
        return bool(label)

    def _cluster(self) -> Cluster:
        return Cluster.from_stack(self._stack, progress=self._progress)

    def _note(self, **facts: Any) -> None:
        self.record = self.record.model_copy(update=facts)
        self.record.write(self._file)

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        try:
            yield
        except (MusterError, OSError) as error:
            self._note(errors=self.record.errors | {name: str(error)})
            raise
