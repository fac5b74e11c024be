"""One run of a sweep, in a process of its own, which tells its progress through a file."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from .loader import HERE, find, load, parse

GRACE = 30  # seconds that a run has to save itself, once told to stop
SET_BY_DASK = {"OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_"}


@dataclass
class Job:
    script: str  # a name, or the path of a copy
    argv: list[str]
    label: str
    home: str  # the folder from which the sweep was started
    sweep: str  # tells a retry from a rerun of the command
    variables: dict[str, str]  # those of SET_BY_DASK that the user had set

    def file(self, suffix: str) -> Path:
        digest = hashlib.sha256(json.dumps([self.script, self.argv]).encode()).hexdigest()[:12]
        return Path(self.home, "runs", "sweeps", f"{Path(self.script).stem}-{digest}{suffix}")

    def status(self) -> dict[str, Any]:
        """Of this sweep: `dir`, `step` and `budget` once it has started, and at the end `result` or `error`."""
        try:
            saved = json.loads(self.file(".json").read_bytes())
        except (OSError, ValueError):
            return {}
        return saved if saved["sweep"] == self.sweep else {}

    def tell(self, **news: Any) -> None:
        self.file(".partial").write_text(json.dumps(self.status() | news | {"sweep": self.sweep}))
        self.file(".partial").replace(self.file(".json"))

    def lock(self) -> filelock.BaseFileLock:
        """Held while it trains, so that a retry waits for a predecessor that is still saving."""
        return filelock.FileLock(self.file(".lock"))


def on_worker(job: Job, gpus: list[str]) -> dict[str, Any]:
    """The task. It is not in sweep.py, as a worker's thread cannot import dask_jobqueue."""
    from distributed import get_worker  # here, to spare the run's own process the import

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    variables = {"CUDA_VISIBLE_DEVICES": gpus[int(str(worker.name)) % len(gpus)]} if gpus else {}
    return launch(job, variables, lambda: task.state != "cancelled" and not worker.status.name.startswith("clos"))


def launch(job: Job, variables: dict[str, str], is_wanted: Callable[[], bool]) -> dict[str, Any]:
    """Run it and return its status, which has neither `result` nor `error` if a signal ended it."""
    program = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(sys.argv[2])"
    command = [sys.executable, "-P", "-c", program, str(HERE.parent), json.dumps(asdict(job))]
    environment = {name: os.environ[name] for name in os.environ.keys() - SET_BY_DASK} | job.variables | variables

    with job.file(".log").open("ab") as log:
        start = log.tell()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with subprocess.Popen(command, cwd=job.home, env=environment, start_new_session=True, **pipes) as process:
            while process.poll() is None and is_wanted():
                time.sleep(0.1)

    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # whatever its environment started and left

    status = job.status()
    if 0 <= process.returncode < 128 and not status.keys() & {"result", "error"}:  # as tyro ends on an unknown flag
        return status | {"error": job.file(".log").read_bytes()[start:].decode(errors="replace").strip()[-2000:]}
    return status


def stop_with_parent(pipe: int) -> None:
    """The pipe closes when the worker gives the run up, or dies in any way."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGTERM)  # this process, and those that its environment started
    time.sleep(GRACE)
    os.killpg(0, signal.SIGKILL)


def main(described: str) -> None:
    job = Job(**json.loads(described))
    threading.Thread(target=stop_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with job.lock():
        if "result" not in job.status():
            train(job)


def train(job: Job) -> None:
    name = find(job.script)
    common = load("common")

    class Watched(common.Run):  # type: ignore[name-defined]
        told = 0.0

        def start(self, *args: Any, **parts: Any) -> None:
            super().start(*args, **parts)
            job.tell(dir=str(self.dir), step=self.step, budget=self.budget)

        def checkpoint(self) -> None:
            if time.monotonic() - self.told > 1:
                job.tell(step=self.step)
                self.told = time.monotonic()
            super().checkpoint()

    common.Run = Watched
    args = parse(name, job.argv)
    args.overwrite &= "dir" not in job.status()  # a retry continues
    try:
        job.tell(result=load(name).train(args))
    except common.UserError as error:
        job.tell(error=str(error))
    except Exception as error:
        traceback.print_exc()
        job.tell(error=f"{type(error).__name__}: {error}\nThe traceback is in {job.file('.log')}")
