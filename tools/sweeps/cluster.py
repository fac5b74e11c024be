"""Where a sweep's workers come from: this machine, a scheduler that is already running, or Slurm."""

import argparse
import copy
import importlib.util
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask
import psutil
import torch
from dask.system import CPU_COUNT
from dask_jobqueue.slurm import SLURMCluster, SLURMJob
from distributed import Client, LocalCluster, Security, Status

LOOPBACK = "127.0.0.1:0"  # left alone, Dask's HTTP servers listen on every interface
SLURM_FLAGS = ("partition", "account", "time", "memory", "gpus", "interface", "dry_run")
FOLDER = "runs/sweeps"
NO_PAGES: dict[str, Any] = {"distributed.scheduler.http.routes": []}  # Dask's HTTP server asks for no credentials
LOCAL_CONFIG = {
    "distributed.scheduler.worker-saturation": 1.0,  # runs queue at the scheduler, not behind a busy worker
    # The workers only wait for the runs' processes, and Dask's watch on them would take a tenth of a core from those.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class Workers(NamedTuple):
    client: Client
    gpus: list[str]  # to deal out among them
    replenish: Callable[[], Any]  # call it now and then


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, help="parallel runs; by default, cores / --threads, or on Slurm all")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--address", help="join this Dask scheduler, such as tcp://HOST:8786")
    where.add_argument("--slurm", action="store_true", help="ask Slurm for one job per worker")

    slurm = parser.add_argument_group("with --slurm")
    slurm.add_argument("--partition")
    slurm.add_argument("--account")
    slurm.add_argument("--time", help="each job's time limit; by default that of jobqueue.yaml, or 04:00:00")
    slurm.add_argument("--memory", help="memory per job, 4GB by default")
    slurm.add_argument("--gpus", type=int, help="GPUs per job")
    slurm.add_argument("--interface", help="the network on which nodes reach this machine, such as ib0")
    slurm.add_argument("--dry-run", action="store_true", help="print the job script and submit nothing")


def check_flags(options: argparse.Namespace) -> None:
    given = [name for name in SLURM_FLAGS if vars(options)[name]]
    if given and not options.slurm:
        sys.exit(f"--{given[0].replace('_', '-')} needs --slurm.")
    if options.workers is not None and options.address:
        sys.exit("Leave out --workers, as the scheduler at --address has its own.")
    if options.workers is not None and options.workers < 1:
        sys.exit("--workers must be at least 1.")
    if not (options.address or options.dry_run or importlib.util.find_spec("cryptography")):
        sys.exit("A sweep's TLS credentials need a package of the extra `sweep`: pip install cryptography")
    if options.memory and not re.fullmatch(r"\d+(\.\d+)? ?[MGT](i?B)?", options.memory, re.IGNORECASE):
        sys.exit(f"--memory {options.memory} should be a number, and needs a unit of MB, GB or TB, like 4GB.")
    usable = [name for name, found in psutil.net_if_addrs().items() if socket.AF_INET in [a.family for a in found]]
    if options.interface and options.interface not in usable:
        sys.exit(f"--interface {options.interface} is not one of {', '.join(usable)}, which have IPv4 addresses.")


def slurm_job(options: argparse.Namespace, threads: int) -> dict[str, Any]:
    """One worker with one slot. Whatever is None comes from Dask's jobqueue.yaml."""
    directives = dask.config.get("jobqueue.slurm.job-extra-directives") or []
    if options.gpus:
        directives = [*directives, f"--gres=gpu:{options.gpus}"]
    own_config = dask.config.collect(dask.config.paths)  # without dask-jobqueue's default, of half an hour
    own_walltime = dask.config.get("jobqueue.slurm.walltime", None, config=own_config)
    return {
        "cores": 1,
        "processes": 1,
        "job_cpu": threads,
        "queue": options.partition,
        "account": options.account,
        "walltime": options.time or own_walltime or "04:00:00",
        "memory": options.memory or dask.config.get("jobqueue.slurm.memory") or "4GB",
        "interface": options.interface,
        "job_extra_directives": directives,
        "worker_extra_args": [*dask.config.get("jobqueue.slurm.worker-extra-args"), "--dashboard-address", LOOPBACK],
        "python": shlex.quote(sys.executable),
        "job_name": "folio-rl",
        "log_directory": FOLDER,
    }


class RefusableJob(SLURMJob):
    """Slurm may refuse a job after taking others, as at a user's limit. Dask would then fail to close the cluster."""

    async def start(self) -> None:
        try:
            await super().start()
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            print(f"Slurm refused a job, so the sweep has a worker fewer. See --workers.\n{reason}", file=sys.stderr)
            self.status = Status.running

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed


class SecureJob(RefusableJob):
    """Its script names the files that hold the TLS credentials. dask-jobqueue would leave their paths unquoted."""

    def __init__(self, *args: Any, security: Security, **settings: Any) -> None:
        quoted = copy.copy(security)
        for field in ("tls_ca_file", "tls_worker_cert", "tls_worker_key"):
            setattr(quoted, field, shlex.quote(getattr(security, field)))
        super().__init__(*args, security=quoted, **settings)


def job_script(options: argparse.Namespace, threads: int) -> str:
    files = Security(tls_ca_file="CA_FILE", tls_worker_cert="CERT_FILE", tls_worker_key="KEY_FILE")
    settings: dict[str, Any] = {"name": "WORKER", "protocol": "tls://", "security": files}
    return SecureJob("tls://SCHEDULER", **settings, **slurm_job(options, threads)).job_script()


def check_privacy(folder: Path) -> None:
    """dask-jobqueue puts the workers' key in such a temporary file. Some mounts ignore its permissions."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        if Path(file.name).stat().st_mode & 0o044:
            problem = f"Other users can read every file in {folder}, and so could read the sweep's TLS key."
            sys.exit(f"{problem}\nMake runs/ a link to a shared file system that keeps permissions.")


def visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


@contextmanager
def on_slurm(options: argparse.Namespace, runs: int, threads: int) -> Iterator[Workers]:
    if not shutil.which("sbatch"):
        sys.exit("--slurm needs sbatch, which is not here. Start the sweep on your cluster, or see --dry-run.")
    trial = subprocess.run(
        ["sbatch", "--test-only"], input=job_script(options, threads), text=True, capture_output=True
    )
    if trial.returncode:  # Dask would only log it, and wait for ever
        sys.exit(f"Slurm refuses the job. Check it with --dry-run.\n{trial.stderr.strip()}")

    folder = Path(FOLDER).absolute()
    check_privacy(folder)
    scheduler = {"dashboard_address": LOOPBACK, "dashboard": False}
    settings: dict[str, Any] = {
        "job_cls": SecureJob,
        "security": True,
        "shared_temp_directory": str(folder),
        "scheduler_options": scheduler | dask.config.get("jobqueue.slurm.scheduler-options"),
    }
    with (
        dask.config.set(NO_PAGES),
        SLURMCluster(**settings, **slurm_job(options, threads)) as cluster,
        Client(cluster) as client,
    ):
        yield Workers(client, [], lambda: cluster.scale(min(runs, options.workers or runs)))


@contextmanager
def at_address(address: str) -> Iterator[Workers]:
    try:
        client = Client(address, timeout=10)
    except ValueError:
        sys.exit(f"--address {address} should be like tcp://HOST:8786 or tls://HOST:8786.")
    except OSError:
        problem = f"No Dask scheduler answers at {address}, or it refuses this client."
        sys.exit(f"{problem}\nCheck the address and distributed.comm.tls in Dask's configuration, or drop --address.")
    except (TypeError, RuntimeError) as error:  # how Dask reports TLS with no certificates, and TCP where it needs TLS
        sys.exit(f"Cannot connect to {address}. Check distributed.comm.tls in Dask's configuration.\n{error}")
    with client:
        yield Workers(client, [], lambda: None)


@contextmanager
def on_this_machine(count: int) -> Iterator[Workers]:
    settings: dict[str, Any] = {
        "host": "127.0.0.1",
        "security": True,  # loopback does not keep out the machine's other users
        "scheduler_kwargs": {"dashboard": False},
        "dashboard_address": LOOPBACK,
        "worker_dashboard_address": LOOPBACK,
        "silence_logs": logging.CRITICAL,
        "preload": ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],  # the sweep answers Ctrl-C
    }
    with (
        dask.config.set(LOCAL_CONFIG | NO_PAGES),
        LocalCluster(n_workers=count, threads_per_worker=1, memory_limit=0, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield Workers(client, visible_gpus(), lambda: None)


def connect(options: argparse.Namespace, runs: int, threads: int) -> Any:
    if options.slurm:
        return on_slurm(options, runs, threads)
    if options.address:
        return at_address(options.address)
    return on_this_machine(min(runs, options.workers or max(1, CPU_COUNT // threads)))
