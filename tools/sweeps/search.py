"""The hyperparameter search: Optuna proposes settings, the workers run them, and trials that fall behind are pruned."""

import hashlib
import json
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from tqdm import tqdm

from ..reports.tables import printable
from . import TRIALS, sweep
from .job import Job
from .search_space import Space

RANDOM_TRIALS = 10  # before the sampler uses what it has seen
UNPRUNED_TRIALS = 5  # must be complete before any is pruned
WARM_UP = 0.25  # the part of its budget in which no trial is pruned
MOST_FAILURES = 5  # in a row


@dataclass
class Plan:
    space: Space
    flags: list[str]  # that every run gets
    seeds: list[int]
    score: str
    prune: bool
    folder: Path
    identity: dict[str, Any]  # see study.identity
    new_job: Callable[[str, list[str]], Job]

    @property
    def tag(self) -> str:
        return "eval/return" if self.score == "return_mean" else f"eval/{self.score}"

    def trial_folder(self, values: dict[str, Any]) -> Path:
        """Named by its settings, so that a repeated draw finds its runs finished."""
        settings = json.dumps([self.identity, self.space.texts(values)], sort_keys=True)
        return self.folder / TRIALS / hashlib.sha256(settings.encode()).hexdigest()[:8]

    def trial_jobs(self, number: int, values: dict[str, Any]) -> list[Job]:
        flags = self.space.flags(values)
        start = self.space.start
        known = {name: value for name, value in vars(start).items() if name not in vars(start).get("undecided", ())}
        budget = int(values.get("total-timesteps", known.get("total_timesteps", 0)))  # 0 is not known yet
        if not 0 < start.eval_every <= (budget or math.inf):  # a trial is scored by its last validation, so needs one
            flags.append(f"--eval-every={budget or type(start).eval_every}")
        elif budget and "eval_every" not in known:  # the task's own interval may be longer than this budget
            flags.append(f"--eval-every={start.eval_every}")
        return self.jobs(f"Trial {number}", flags, self.seeds, self.trial_folder(values))

    def jobs(self, label: str, own_flags: list[str], seeds: list[int], folder: Path) -> list[Job]:
        flags = self.flags + own_flags
        return [
            self.new_job(f"{label} seed={seed}", [*flags, f"--seed={seed}", f"--run-dir={folder / f'seed-{seed}'}"])
            for seed in seeds
        ]

    def score_of(self, status: dict[str, Any]) -> float:
        """Of a run that has ended. Without one, its status gets an error."""
        value = status.get("result", {}).get(self.score)
        if isinstance(value, int | float) and math.isfinite(value):
            return value
        if "result" in status:
            status["error"] = (
                f"The result has no finite {self.score} for --score. It has {', '.join(status['result'])}."
            )
        return math.nan

    def trial_score(self, status: dict[str, Any]) -> float:
        """That of the final policy on the validation episodes, which are not those that the fresh seeds report.

        A score that is not logged at the last step is the result's.
        """
        score = self.score_of(status)
        if "error" in status:
            return score
        for step, _, tag, value in sweep.logged(status):
            if tag == self.tag and step == status["result"]["steps"]:
                score = value
        if not math.isfinite(score):
            status["error"] = f"The last {self.tag} is not finite."
        return score


@dataclass
class Running:
    trial: optuna.Trial
    jobs: list[Job]
    ended: dict[str, dict[str, Any]] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)  # of the runs that have ended
    looked_at: int = 0  # the step that its first run had reached


def state_of(trial: FrozenTrial) -> str:
    """Optuna has a failed trial as pruned. Its sampler ignores those that fail, and would return to their settings."""
    return "failed" if "error" in trial.user_attrs else trial.state.name.lower()


def best_trial(study: optuna.Study) -> FrozenTrial:
    """Many may reach a task's highest return. Of those, the one that was best on the way wins."""
    sign = 1 if study.direction == optuna.study.StudyDirection.MAXIMIZE else -1

    def merit(trial: FrozenTrial) -> tuple[float, float]:
        return sign * trial.values[0], sign * statistics.fmean(trial.intermediate_values.values() or trial.values)

    return max(study.get_trials(states=[TrialState.COMPLETE]), key=merit)


def evaluations(status: dict[str, Any], wanted: str, every: int) -> dict[int, float]:
    """By the multiple of --eval-every that each stands for, as settings may shift the exact step."""
    found: dict[int, float] = {}
    for step, _, tag, value in sweep.logged(status):
        if tag == wanted:
            found.setdefault(step // every * every, value)
    return found


class Search:
    def __init__(self, study: optuna.Study, plan: Plan, pool: sweep.Pool) -> None:
        self.study = study
        self.plan = plan
        self.pool = pool
        self.running: list[Running] = []
        self.counted = sum(state_of(trial) in ("complete", "pruned") for trial in study.trials)
        self.errors: list[str] = []  # of the latest trials, if they all failed
        study.pruner = optuna.pruners.MedianPruner(UNPRUNED_TRIALS)

    def run(self, trials: int) -> None:
        """Until that many are complete or pruned. Those that an earlier command left under way go first."""
        space = self.plan.space
        if not self.counted and space.at_start.keys() == space.ranges.keys() and not self.left_over():
            self.study.enqueue_trial(space.at_start)
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            self.begin(optuna.Trial(self.study, trial._trial_id))  # Optuna has no public way to take one up again

        total = max(trials, self.counted + len(self.running))
        with sweep.progress_bar(total) as bar:
            while self.running or self.counted < trials:
                while self.counted + len(self.running) < trials and self.has_room():
                    self.begin(self.study.ask())

                time.sleep(sweep.POLL)
                ended = self.pool.collect()
                for running in list(self.running):
                    for job in running.jobs:
                        if status := ended.get(job.label):
                            running.ended[job.label] = status
                            running.scores.append(self.plan.trial_score(status))
                    self.review(running)
                bar.set_description_str(f"{self.counted} of {total} trials ended", refresh=False)
                bar.update(self.counted - bar.n)

    def has_room(self) -> bool:
        """A trial is drawn only when a worker is free for it, so that the sampler knows as much as it can."""
        client = self.pool.workers.client
        with suppress(OSError):
            if client.status == "running":
                return len(self.pool.jobs) < max(1, sum(client.nthreads().values()))
        sys.exit(sweep.LOST)

    def left_over(self) -> list[FrozenTrial]:
        return self.study.get_trials(states=[TrialState.WAITING, TrialState.RUNNING])

    def begin(self, trial: optuna.Trial) -> None:
        """Each trial seeds the sampler anew, or a resumed search would repeat its first draws."""
        seed = (self.plan.seeds[0] * 1_000_003 + trial.number) % 2**32
        self.study.sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed, constant_liar=True)
        values = self.plan.space.draw(trial)

        jobs = self.plan.trial_jobs(trial.number, values)
        for job in jobs:
            self.pool.submit(job)
        self.running.append(Running(trial, jobs))

    def review(self, running: Running) -> None:
        for status in running.ended.values():
            if status.get("blameless"):  # the trial stays under way, for a rerun to resume
                sys.exit(status["error"])
            if "result" in status and self.plan.score not in status["result"] and not self.counted:
                sys.exit(
                    f"--score {self.plan.score} is not in a run's result, which has {', '.join(status['result'])}."
                )

        if errors := [status["error"] for status in running.ended.values() if "error" in status]:
            running.trial.set_user_attr("error", errors[0])
            self.end(running, f"failed: {errors[0].splitlines()[0]}", error=errors[0])
            return

        behind_at = self.report_progress(running)
        if len(running.scores) == len(running.jobs):
            score = statistics.fmean(running.scores)
            self.end(running, f"{self.plan.score} {score:.4g}", score)
        elif behind_at:
            self.end(running, f"pruned at step {behind_at}")

    def report_progress(self, running: Running) -> int:
        """Tell Optuna the first seed's new evaluations. Returns the step at which it would prune the trial, or 0."""
        first = running.jobs[0]
        every = self.plan.space.start.eval_every
        status = running.ended.get(first.label) or first.status()
        if not (every and status.get("begun")):
            return 0
        reached = sys.maxsize if "result" in status else status["step"]
        if reached <= running.looked_at:
            return 0

        running.looked_at = reached
        behind_at = 0
        for step, value in evaluations(status, self.plan.tag, every).items():
            with warnings.catch_warnings(action="ignore"):  # about a step that Optuna has already
                running.trial.report(value, step)
            behind_at = step
        budget = status.get("budget", math.inf)  # a run that had finished before does not say
        is_last = behind_at >= budget and len(running.jobs) == 1  # stopping it now would save nothing
        may_prune = self.plan.prune and behind_at >= WARM_UP * budget and not is_last
        return behind_at if may_prune and running.trial.should_prune() else 0

    def end(self, running: Running, news: str, score: float | None = None, error: str = "") -> None:
        for job in running.jobs:
            self.pool.cancel(job)
        self.running.remove(running)
        self.study.tell(running.trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
        settings = " ".join(f"{name}={text}" for name, text in self.plan.space.texts(running.trial.params).items())
        tqdm.write(printable(f"Trial {running.trial.number}, {settings}: {news}"), sys.stderr)

        if error:
            self.errors.append(error)
        else:
            self.counted += 1
            self.errors.clear()
        if len(self.errors) >= MOST_FAILURES:
            problem = f"Stopped, as {MOST_FAILURES} trials in a row failed. They do not count towards --trials."
            sys.exit(f"{problem} The last said:\n{error}")
