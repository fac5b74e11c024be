"""One run of a sweep, in a process of its own, which tells its progress through a file."""

import atexit
import errno
import faulthandler
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock
import psutil

from ..loader import HERE, find, load, parse

GRACE = 30  # seconds that a run has to save itself, once told to stop
CENSUS = 2  # seconds between looks at what a run has started, which cannot be traced to it once it is dead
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
        """Of this sweep: `dir`, `step`, `budget` and `begun` once it has started, and last `result` or `error`."""
        try:
            saved = json.loads(self.file(".json").read_bytes())
        except (OSError, ValueError):
            return {}
        return saved if saved["sweep"] == self.sweep else {}

    def tell(self, **news: Any) -> None:
        with load("common").write_atomically(self.file(".json")) as scratch:
            scratch.write_text(json.dumps(self.status() | news | {"sweep": self.sweep}))

    def lock(self) -> filelock.BaseFileLock:
        """Held while it trains, so that a retry waits for a predecessor that is still saving."""
        return filelock.FileLock(self.file(".lock"), fallback_to_soft=False)  # a marker would outlive a kill

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[bool]:
        """Hold the lock. Yields False on a file system that has no locks."""
        lock = self.lock()
        try:
            lock.acquire(timeout)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        try:
            yield lock.is_locked
        finally:
            lock.release()


def on_worker(job: Job, gpus: list[str]) -> dict[str, Any]:
    """The task. It is not in sweep.py, as a worker's thread cannot import dask_jobqueue."""
    from distributed import get_worker  # here, to spare the run's own process the import

    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    variables = {"CUDA_VISIBLE_DEVICES": gpus[int(str(worker.name)) % len(gpus)]} if gpus else {}
    return launch(job, variables, lambda: task.state != "cancelled" and not worker.status.name.startswith("clos"))


def launch(job: Job, variables: dict[str, str], is_wanted: Callable[[], bool]) -> dict[str, Any]:
    """Run it and return its status, which has `signal` in place of `result` or `error` if one ended it."""
    program = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main(sys.argv[2])"
    command = [sys.executable, "-P", "-c", program, str(HERE.parent), json.dumps(asdict(job))]
    environment = {name: os.environ[name] for name in os.environ.keys() - SET_BY_DASK} | job.variables | variables

    with job.file(".log").open("ab") as log:
        start = log.tell()
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        with subprocess.Popen(command, cwd=job.home, env=environment, start_new_session=True, **pipes) as process:
            started = watch(process, is_wanted)
    end(started, psutil.Process.kill)  # whatever its environment started and left

    status = job.status()
    if status.keys() & {"result", "error"}:
        return status
    number = -process.returncode if process.returncode < 0 else process.returncode - 128  # a run that saved adds 128
    if number in list(signal.Signals):
        return status | {"signal": signal.Signals(number).name, "meaning": signal.strsignal(number)}

    output = job.file(".log").read_bytes()[start:].decode(errors="replace").strip()  # as tyro's on an unknown flag
    return status | {"error": f"{output[-2000:]}\nThe run exited with status {process.returncode}.".strip()}


def watch(process: subprocess.Popen[bytes], is_wanted: Callable[[], bool]) -> set[psutil.Process]:
    """Wait until it ends or is given up, and return the processes that it started."""
    started: set[psutil.Process] = set()
    counted = time.monotonic()
    while process.poll() is None and is_wanted():
        if time.monotonic() - counted > CENSUS:
            started = {child for child in started if child.is_running()} | descendants(process.pid)
            counted = time.monotonic()
        time.sleep(0.1)
    return started


def descendants(pid: int) -> set[psutil.Process]:
    try:
        return set(psutil.Process(pid).children(recursive=True))
    except psutil.NoSuchProcess:
        return set()


def end(processes: Iterable[psutil.Process], how: Callable[[psutil.Process], None]) -> None:
    """psutil spares a process that has merely taken over the id of one of these."""
    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            how(process)


def stop_with_parent(pipe: int) -> None:
    """The pipe closes when the worker gives the run up, or dies in any way."""
    os.read(pipe, 1)
    started = descendants(os.getpid())
    end(started, psutil.Process.terminate)
    signal.raise_signal(signal.SIGTERM)  # on Windows, terminate() would not let the run save
    time.sleep(GRACE)
    end([*started, *descendants(os.getpid()), psutil.Process()], psutil.Process.kill)


def main(described: str) -> None:
    job = Job(**json.loads(described))
    faulthandler.enable()  # after a crash in native code, the log has the Python stack
    atexit.register(lambda: end(descendants(os.getpid()), psutil.Process.kill))
    threading.Thread(target=stop_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with job.locked() as is_locked:
        if not is_locked and job.status():
            time.sleep(GRACE + 5)  # a retry outwaits its predecessor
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
            job.tell(caveats=job.status().get("caveats", []) + self.caveats)
            if self.script == name:  # not a run that this one trains first, as PVN's later phases do
                job.tell(begun=True)

        def save(self) -> None:
            super().save()
            if self.step and self.script == name:
                job.tell(saved=True)

        def checkpoint(self) -> None:
            if time.monotonic() - self.told > 1:
                job.tell(step=self.step)
                self.told = time.monotonic()
            super().checkpoint()

    common.Run = Watched
    args = parse(name, job.argv)
    args.overwrite &= "begun" not in job.status()  # a retry resumes
    try:
        job.tell(result=load(name).train(args))
    except common.UserError as error:
        job.tell(error=str(error))
    except Exception as error:
        traceback.print_exc()
        job.tell(error=f"{type(error).__name__}: {error}\nThe traceback is in {job.file('.log')}")
