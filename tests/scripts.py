"""The scripts that the shared suite checks, and the helpers that run them."""

import csv
import importlib
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

import common

ROOT = Path(__file__).resolve().parents[1]


@dataclass
class Script:
    name: str
    tiny: str  # flags that make a run of 60 steps learn a little and take about a second
    quick: str = ""  # flags that speed up the learning tests

    @property
    def module(self):
        return importlib.import_module(self.name)

    def argv(self, flags="", **env_kwargs):
        shared = "--env probe_envs:Probe-v0 --total-timesteps 60 --eval-every 25 --eval-episodes 2 --log-every 10"
        kwargs = ["--env-kwargs", json.dumps(env_kwargs)] if env_kwargs else []
        return shlex.split(f"{shared} --device cpu {self.tiny} {flags}") + kwargs

    def parse(self, argv):
        return common.parse_args(self.module.Args, argv, paper=self.module.PAPER)

    def args(self, flags="", **env_kwargs):
        return self.parse(self.argv(flags, **env_kwargs))

    def train(self, flags="", **env_kwargs):
        """A tiny run in ./run, in this process."""
        return self.module.train(self.args(f"--run-dir run {flags}", **env_kwargs))

    def cli(self, flags):
        """Exactly these flags, in this process."""
        return self.module.train(self.parse(shlex.split(flags)))

    def command(self, flags="", **env_kwargs):
        return [sys.executable, str(ROOT / f"{self.name}.py"), *self.argv(flags, **env_kwargs)]


TINY_MODEL = "--prefill 12 --batch-size 3 --batch-length 4 --deter-size 8 --stoch-size 3 --units 8 --buffer-size 40"

# A script joins the suite with one line here.
SCRIPTS = [
    DREAMER := Script("dreamer", f"{TINY_MODEL} --horizon 3"),
    PLANET := Script("planet", f"{TINY_MODEL} --horizon 3 --candidates 8 --elites 2 --iterations 2", "--horizon 6"),
]


def checkpoint(path="run/last.pt"):
    return torch.load(path, weights_only=True)


def weights(path="run/last.pt"):
    return {(net, key): value for net, state in checkpoint(path)["networks"].items() for key, value in state.items()}


def same_weights(path, other):
    mine, theirs = weights(path), weights(other)
    return mine.keys() == theirs.keys() and all(torch.equal(mine[key], theirs[key]) for key in mine)


def metrics(folder="run"):
    """The rows of metrics.csv, without what depends on the clock."""
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return [(int(row["step"]), row["tag"], float(row["value"])) for row in rows if row["tag"] != "charts/SPS"]


def assert_same_run(folder, other):
    assert same_weights(f"{folder}/last.pt", f"{other}/last.pt")
    assert same_weights(f"{folder}/best.pt", f"{other}/best.pt")
    assert metrics(folder) == metrics(other)
