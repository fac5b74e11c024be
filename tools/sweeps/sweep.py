"""Run a script for each seed and each combination of settings, on Dask. Flags after -- go to every run.

  folio-rl sweep dreamer --seeds 1 2 3 --grid horizon=5,15 -- --env CartPole-v1

Runs land in runs/, as if started alone. Rerun the command to do what is left.
"""

import argparse
import errno
import json
import os
import shlex
import signal
import sys
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from distributed import Future, KilledWorker
from tqdm import tqdm

from ..cli import parser_for, script_or_file
from ..loader import load, parse
from ..reports.tables import few
from . import cluster
from .grid import expand
from .job import GRACE, SET_BY_DASK, Job, on_worker

ATTEMPTS = 3  # in a row that are killed before getting further than the last
PATIENCE = 60  # seconds between reminders that there is no worker
POLL = 0.3  # seconds between looks at the runs
LOOK_AHEAD = 100  # waiting runs that are passed over in the search for those under way
LOST = "The scheduler cancelled the run, or was lost. Check that it is running, and rerun the command."


def outcome(job: Job, future: Future) -> dict[str, Any]:
    """Dask retries a killed worker's task by itself, but only a few times, which pre-emption soon uses up."""
    try:
        return future.result()
    except KilledWorker:
        return job.status()
    except CancelledError:
        return {"error": LOST, "blameless": True}
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            problem = f"Cannot write to {job.stem().parent}: {error.strerror}. Free some space."
        else:
            advice = "Workers need the same folio-rl as here, and to write in this folder at the same path."
            problem = f"{type(error).__name__}: {error}\n{advice}"
        return {"error": problem, "blameless": True}  # the run's settings did not cause it


def recorded(job: Job, error: str) -> str:
    """On a full disk a run can tell nothing, not even why it failed. Writing for it brings that cause out."""
    try:
        with load("common").write_atomically(job.file(".json")) as scratch:
            scratch.write_text(json.dumps({"error": error}))
    except (OSError, load("common").UserError) as cause:
        return f"{error}\n{cause}"
    return error


def logged(status: dict[str, Any]) -> list[tuple[int, float, str, float]]:
    """The rows that a run's metrics.csv has so far."""
    try:
        return list(load("common").logger.read_rows(Path(status["dir"], "metrics.csv")))
    except (KeyError, OSError, ValueError):
        return []


def death(status: dict[str, Any]) -> str:
    if "signal" not in status:
        return "lost its worker"
    hint = ", perhaps for its memory" if status["signal"] == "SIGKILL" else ""
    return f"was ended by {status['signal']} ({status['meaning']}){hint}"


def under_way(jobs: Iterable[Job]) -> list[dict[str, Any]]:
    """Their statuses. Runs start in order, so a long queue need not be read to its end."""
    started = []
    waiting = 0
    for job in jobs:
        status = job.status()
        if "budget" in status:
            started.append(status)
        else:
            waiting += 1
        if waiting > LOOK_AHEAD:
            break
    return started


class Pool:
    """The jobs that are with the workers, by their labels. They start in the order in which they were added."""

    def __init__(self, workers: cluster.Workers) -> None:
        self.workers = workers
        self.checked = time.monotonic()
        self.jobs: dict[str, Job] = {}
        self.futures: dict[str, Future] = {}
        self.priorities: dict[str, int] = {}
        self.furthest = Counter[str]()  # the step that each has reached
        self.stalls = Counter[str]()  # its tries since it last got further

    def submit(self, job: Job) -> None:
        priority = self.priorities.setdefault(job.label, -len(self.priorities))
        self.jobs[job.label] = job
        self.futures[job.label] = self.workers.client.submit(
            on_worker, job, self.workers.gpus, pure=False, priority=priority
        )

    def cancel(self, job: Job) -> None:
        """If it is under way, it saves and stops."""
        if self.jobs.pop(job.label, None):
            self.futures.pop(job.label).cancel()

    def collect(self) -> dict[str, dict[str, Any]]:
        """The last status of each job that has ended since the last call. One that was killed is submitted again."""
        self.workers.replenish()
        if time.monotonic() - self.checked > PATIENCE:
            self.checked = time.monotonic()
            if not self.workers.client.nthreads():
                tqdm.write("No worker is connected. On Slurm, see squeue and runs/sweeps/*.err.", sys.stderr)

        ended = {}
        for label in [label for label, future in self.futures.items() if future.done()]:
            job = self.jobs[label]
            status = outcome(job, self.futures[label])
            if not status.keys() & {"result", "error"}:
                reached = max([status.get("step", 0), *(step for step, *_ in logged(status))])
                if reached > self.furthest[label]:
                    self.furthest[label] = reached
                    self.stalls[label] = 0
                self.stalls[label] += 1
                if self.stalls[label] < ATTEMPTS:
                    tqdm.write(f"{label}: {death(status)}, and will continue", sys.stderr)
                    self.submit(job)
                    continue
                problem = f"Given up after {ATTEMPTS} tries that got no further. The last {death(status)}."
                status["error"] = f"{problem}\nSee {job.file('.log')}"
            if "error" in status:
                status["error"] = recorded(job, status["error"])
            ended[label] = status
            del self.jobs[label], self.futures[label]
        return ended


def progress_bar(total: int) -> tqdm:
    layout = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(total=total, bar_format=layout, mininterval=0.5 if sys.stderr.isatty() else 10, miniters=0)


def run_all(jobs: list[Job], workers: cluster.Workers) -> dict[str, dict[str, Any]]:
    """Each job's last status, by its label."""
    pool = Pool(workers)
    ended = {}
    for job in jobs:
        pool.submit(job)
    with progress_bar(len(jobs)) as bar:
        while pool.jobs:
            for label, status in pool.collect().items():
                ended[label] = status
                tqdm.write(f"{label}: {headline(status)}", sys.stderr)

            started = under_way(pool.jobs.values())
            bar.set_description_str(f"{len(ended)} of {len(jobs)} runs ended, {len(started)} under way", refresh=False)
            bar.update(len(ended) + sum(min(1, status["step"] / status["budget"]) for status in started) - bar.n)
            if pool.jobs:
                time.sleep(POLL)
    return ended


def headline(status: dict[str, Any]) -> str:
    if "error" in status:
        return "failed"
    score = status["result"].get("return_mean")
    news = "finished" if score is None else f"return {score:.4g}"
    return "\n  ".join([f"{news} in {status['dir']}", *status.get("caveats", ())])


def wait_until_stopped(jobs: list[Job]) -> None:
    deadline = time.monotonic() + GRACE + 5
    for job in jobs:
        if job.file(".log").exists():
            with suppress(filelock.Timeout), job.locked(max(0, deadline - time.monotonic())):
                pass


def job_maker(script: str) -> Callable[[str, list[str]], Job]:
    """It makes the jobs of one command, from their labels and flags."""
    try:
        Path(cluster.FOLDER).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"Cannot write to runs/ here: {error.strerror}. Start the sweep in another folder.")
    sweep = uuid.uuid4().hex[:8]
    variables = {key: os.environ[key] for key in SET_BY_DASK & os.environ.keys()}
    return lambda label, flags: Job(script, flags, label, str(Path.cwd()), sweep, variables)


@contextmanager
def interruptible(jobs: list[Job], advice: Callable[[], str]) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, exit once the jobs have saved."""
    for number in (signal.SIGINT, signal.SIGTERM):  # importing dask_jobqueue makes Ctrl-C exit with status 0
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(f"Stopping, once the runs have saved. {advice()}", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            wait_until_stopped(jobs)
        sys.exit(128 + signal.SIGINT)


def how_to_resume(jobs: list[Job], overwrite: bool) -> str:
    if not overwrite:
        return "The same command continues the sweep."
    advice = "The same command without --overwrite continues the sweep."
    if waiting := [job.label for job in jobs if "begun" not in job.status()]:
        advice += f"\nIt will keep any earlier runs that were not overwritten yet: {some(waiting)}"
    return advice


def some(labels: list[str]) -> str:
    return few(labels, "; ", most=20)


def failure(message: str, jobs: list[Job], overwrite: bool) -> str:
    """A run's own advice to pass --overwrite would, given to the sweep, restart all its other runs too."""
    text = f"Failed: {some([job.label for job in jobs])}\n{message}"
    if "--overwrite" in message and not overwrite:
        alone = shlex.join(["folio-rl", jobs[0].script, *jobs[0].argv, "--overwrite"])
        text += f"\nIn a sweep, --overwrite restarts the finished runs too. To restart one run: {alone}"
    return text


def split_options(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, with those of the cluster, and the flags after -- that go to every run."""
    cluster.add_flags(parser)
    cut = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:cut])
    cluster.check_flags(options)
    return options, argv[cut + 1 :]


def main(argv: list[str]) -> None:
    parser = parser_for("sweep", __doc__)
    parser.add_argument("script", type=script_or_file, help="a name, or the file of your copy")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="N", help="1 2 3 by default")
    parser.add_argument("--grid", action="append", default=[], metavar="FLAG=A,B", help="repeat it for more flags")
    options, flags = split_options(parser, argv)

    runs = expand(options.script, options.grid, options.seeds, flags)
    shared = parse(options.script, flags)
    if options.dry_run:
        print(cluster.job_script(options, shared.threads))
        return
    new_job = job_maker(options.script)
    jobs = [new_job(label, run_flags) for label, run_flags in runs]
    with (
        interruptible(jobs, lambda: how_to_resume(jobs, shared.overwrite)),
        cluster.connect(options, len(jobs), shared.threads) as workers,
    ):
        ended = run_all(jobs, workers)

    failures = defaultdict(list)
    for job in jobs:
        if "error" in ended[job.label]:
            failures[ended[job.label]["error"]].append(job)
    finished = len(jobs) - sum(map(len, failures.values()))
    next_step = f" Next: folio-rl report {Path('runs', Path(options.script).stem)}" if finished else ""
    print(f"{finished} of {len(jobs)} runs finished.{next_step}", flush=True)
    if failures:
        messages = [failure(message, failed, shared.overwrite) for message, failed in failures.items()]
        if shared.overwrite:  # the same command would restart the runs that have just finished
            messages.append(how_to_resume(jobs, overwrite=True))
        sys.exit("\n".join(messages))
