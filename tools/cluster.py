"""Where a sweep's workers come from: this machine, a scheduler that is already running, or Slurm."""

import argparse
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import dask
import psutil
import torch
from dask.system import CPU_COUNT
from dask_jobqueue.slurm import SLURMCluster, SLURMJob
from distributed import Client, LocalCluster, Status

LOOPBACK = "127.0.0.1:0"  # left alone, Dask's HTTP servers listen on every interface
SLURM_FLAGS = ("partition", "account", "time", "memory", "gpus", "interface", "dry_run")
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
    parser.add_argument("--workers", type=int, help="runs at once; by default, cores / --threads, or on Slurm all")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--address", help="join this Dask scheduler, such as tcp://HOST:8786")
    where.add_argument("--slurm", action="store_true", help="ask Slurm for one job per worker")

    slurm = parser.add_argument_group("with --slurm")
    slurm.add_argument("--partition")
    slurm.add_argument("--account")
    slurm.add_argument("--time", help="each job's limit, 04:00:00 by default; a job that ends is replaced")
    slurm.add_argument("--memory", help="each job's, 4GB by default")
    slurm.add_argument("--gpus", type=int, help="for each job")
    slurm.add_argument("--interface", help="the network on which nodes reach this machine, such as ib0")
    slurm.add_argument("--dry-run", action="store_true", help="print the job script and submit nothing")


def check_flags(options: argparse.Namespace) -> None:
    given = [name for name in SLURM_FLAGS if vars(options)[name]]
    if given and not options.slurm:
        sys.exit(f"--{given[0].replace('_', '-')} needs --slurm.")
    if options.workers is not None and (options.workers < 1 or options.address):
        sys.exit("--workers must be at least 1. With --address leave it out, as the scheduler has its own.")
    if options.memory and not re.fullmatch(r"\d+(\.\d+)? ?[MGT](i?B)?", options.memory, re.IGNORECASE):
        sys.exit(f"--memory {options.memory} needs a unit. Write it like 4GB.")
    usable = [name for name, found in psutil.net_if_addrs().items() if socket.AF_INET in [a.family for a in found]]
    if options.interface and options.interface not in usable:
        sys.exit(f"--interface {options.interface} is not one of {', '.join(usable)}, which have IPv4 addresses.")


def slurm_job(options: argparse.Namespace, threads: int) -> dict[str, Any]:
    """One worker with one slot. Whatever is None comes from Dask's jobqueue.yaml."""
    directives = dask.config.get("jobqueue.slurm.job-extra-directives") or []
    return {
        "cores": 1,
        "processes": 1,
        "job_cpu": threads,
        "queue": options.partition,
        "account": options.account,
        "walltime": options.time or "04:00:00",
        "memory": options.memory or dask.config.get("jobqueue.slurm.memory") or "4GB",
        "interface": options.interface,
        "job_extra_directives": directives + [f"--gres=gpu:{options.gpus}"] * bool(options.gpus),
        "worker_extra_args": [*dask.config.get("jobqueue.slurm.worker-extra-args"), "--dashboard-address", LOOPBACK],
        "python": shlex.quote(sys.executable),
        "job_name": "folio-rl",
        "log_directory": "runs/sweeps",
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


def job_script(options: argparse.Namespace, threads: int) -> str:
    return SLURMJob("tcp://SCHEDULER", name="WORKER", **slurm_job(options, threads)).job_script()


def visible_gpus() -> list[str]:
    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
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

    scheduler = {"dashboard_address": LOOPBACK} | dask.config.get("jobqueue.slurm.scheduler-options")
    settings: dict[str, Any] = {"job_cls": RefusableJob, "scheduler_options": scheduler}
    with (
        SLURMCluster(**settings, **slurm_job(options, threads)) as cluster,
        Client(cluster) as client,
    ):
        yield Workers(client, [], lambda: cluster.scale(min(runs, options.workers or runs)))


@contextmanager
def at_address(address: str) -> Iterator[Workers]:
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError):
        sys.exit(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`, or drop --address.")
    except TypeError as error:  # how Dask reports TLS with no certificates
        sys.exit(f"Cannot connect to {address}. Check distributed.comm.tls in Dask's configuration.\n{error}")
    with client:
        yield Workers(client, [], lambda: None)


@contextmanager
def on_this_machine(count: int) -> Iterator[Workers]:
    settings: dict[str, Any] = {
        "host": "127.0.0.1",
        "dashboard_address": LOOPBACK,
        "worker_dashboard_address": LOOPBACK,
        "silence_logs": logging.CRITICAL,
        "preload": ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"],  # the sweep answers Ctrl-C
    }
    with (
        dask.config.set(LOCAL_CONFIG),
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
