"""One run of a sweep, in a process of its own, whose output goes to a log."""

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
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import psutil

from ..loader import HERE, run
from .output import Output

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

    def stem(self) -> Path:
        digest = hashlib.sha256(json.dumps([self.script, self.argv]).encode()).hexdigest()[:12]
        return Path(self.home, "runs", "sweeps", f"{Path(self.script).stem}-{digest}")

    def file(self, suffix: str) -> Path:
        """One of this sweep's files for the run, which its retries share."""
        return Path(f"{self.stem()}-{self.sweep}{suffix}")

    @cached_property
    def output(self) -> Output:
        return Output(self.file(".log"), Path(self.script).stem)

    def status(self) -> dict[str, Any]:
        """Its progress in this sweep, as Output has it, and at the end its `result` or `error`."""
        try:
            ending = json.loads(self.file(".json").read_bytes())
        except (OSError, ValueError):
            ending = {}
        return self.output.read() | ending

    @contextmanager
    def locked(self, timeout: float = -1) -> Iterator[bool]:
        """Held while it trains, so that a retry waits for a predecessor that is still saving.

        Yields False on a file system that has no locks.
        """
        lock = filelock.FileLock(f"{self.stem()}.lock", fallback_to_soft=False)  # a marker would outlive a kill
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
    command = [sys.executable, "-P", "-u", "-c", program, str(HERE.parent), json.dumps(asdict(job))]
    environment = {name: os.environ[name] for name in os.environ.keys() - SET_BY_DASK}
    environment |= job.variables | variables | {"PYTHONIOENCODING": "utf-8"}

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
            job.file(".json").write_text(json.dumps(train(job)))


def train(job: Job) -> dict[str, Any]:
    """Run the script, and return its `result` or its `error`."""
    argv = job.argv
    if "begun" in job.status():  # a retry resumes
        argv = [flag for flag in argv if flag != "--overwrite"]
    try:
        run(job.script, argv)
    except SystemExit as stop:
        if isinstance(stop.code, str):  # a user's mistake, in words
            print(stop.code, file=sys.stderr)
            return {"error": stop.code}
        if stop.code:
            raise
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}\nThe traceback is in {job.file('.log')}"}

    try:
        return {"result": json.loads(Path(job.home, job.status()["dir"], "result.json").read_bytes())}
    except (KeyError, OSError):
        return {"error": f"The script ended without a run's result.json. See {job.file('.log')}"}
