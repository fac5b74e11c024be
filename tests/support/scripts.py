"""The scripts that the shared suite checks, and the helpers that run them."""

import csv
import importlib
import json
import shlex
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import common

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Script:
    name: str
    tiny: str  # flags that make a run of 60 steps learn a little and take about a second
    quick: str = ""  # flags that speed up the learning tests
    env: str = "probe_envs:Probe-v0"
    awkward: dict = field(default_factory=dict)  # the probe's least ordinary spaces that the script takes
    diverging: str = "--lr 1e30"  # flags that make a loss overflow
    prelude: int = 0  # environment steps that a tiny run takes before training step 1
    stride: int = 1  # training steps between the points at which a tiny run can save

    @property
    def path(self):
        return ROOT / ("tests/support/toy.py" if self.name == "toy" else f"{self.name}.py")

    @property
    def module(self):
        if not self.path.exists():
            pytest.skip(f"{self.name}.py was not copied into this project")
        return importlib.import_module(self.name)

    @property
    def presets(self):
        return getattr(self.module, "PRESETS", {"paper": self.module.PAPER} if hasattr(self.module, "PAPER") else {})

    def saved_after(self, step):
        """The first step from `step` on at which it can save."""
        return step + -step % self.stride

    def argv(self, flags="", **env_kwargs):
        shared = f"--env {self.env} --total-timesteps 60 --eval-every 25 --eval-episodes 2 --log-every 10"
        kwargs = ["--env-kwargs", json.dumps(env_kwargs)] if env_kwargs else []
        return shlex.split(f"{shared} --device cpu {self.tiny} {flags}") + kwargs

    def parse(self, argv):
        return common.parse_args(self.module.Args, argv, **self.presets)

    def args(self, flags="", **env_kwargs):
        return self.parse(self.argv(flags, **env_kwargs))

    def train(self, flags="", **env_kwargs):
        """A tiny run in ./run, in this process."""
        return self.module.train(self.args(f"--run-dir run {flags}", **env_kwargs))

    def cli(self, flags):
        """Exactly these flags, in this process."""
        return self.module.train(self.parse(shlex.split(flags)))

    def command(self, flags="", **env_kwargs):
        return [sys.executable, str(self.path), *self.argv(flags, **env_kwargs)]


TINY_MODEL = "--prefill 12 --batch-size 3 --batch-length 4 --deter-size 8 --stoch-size 3 --units 8 --buffer-size 40"
TINY_V3 = TINY_MODEL.replace("--stoch-size 3", "--groups 1 --classes 3")
V3_QUICK = "--horizon 5 --total-timesteps 3000"
TINY_NATURE = "--batch-size 2 --batch-length 3 --horizon 2 --train-ratio 1.5 --buffer-size 40 --warmup 2 --bins 11"
TINY_NATURE += " --deter-size 8 --hidden 4 --units 8 --groups 1 --classes 3 --cnn-depth 1"
TINY_SEARCH = "--horizon 3 --candidates 8 --elites 2 --iterations 2"
TINY_TDMPC2 = f"{TINY_SEARCH} --policy-candidates 2 --prefill 12 --update-every 4 --batch-size 3 --buffer-size 40"
TINY_TDMPC2 += " --latent-size 16 --units 8 --encoder-units 8 --cnn-depth 2 --bins 11"
TINY_ROUNDS = "--round-steps 5 --updates 2 --batch-size 4 --units 8 --buffer-size 40"
TINY_PPO = "--rollout-steps 5 --epochs 2 --batch-size 3 --units 8 --discriminator-steps 2 --no-anneal-lr --num-envs 1"
TINY_DEMOS = "--num-demos 1 --random-steps 7"
TINY_SAC = "--prefill 12 --batch-size 3 --units 8 --buffer-size 40 --update-every 2"
TINY_MEMORY = "--batch-length 3 --burn-in 2 --stride 2 --memory-units 4 --no-anneal-lr"
TINY_STAGES = "--behavior-updates 25 --critic-updates 25 --batch-size 4 --units 8 --critic-units 8 --solver-calls 2"
TINY_CHUNKS = "--batch-size 4 --units 8 --layers 1 --horizon 4 --action-horizon 3 --sampling-steps 2 --cnn-channels 4"
TINY_FLOW = f"{TINY_SAC} --offline-updates 0 --horizon 3 --flow-steps 2"  # online alone; test_fql.py has both phases
DISCRETE = {"actions": "discrete", "ending": "terminated"}
SOFT = {"awkward": {"ending": "terminated", "observations": "integer"}, "diverging": "--critic-lr 1e30"}
WORLD_MODEL = {"awkward": DISCRETE | {"observations": "dict"}, "diverging": "--model-lr 1e30"}
TWO_WILD_UPDATES = {"diverging": "--model-lr 1e30 --update-every 0.5"}  # after one alone, an action overflows first

TOY = Script("toy", "")  # for what common/ does alone

# A script that takes the probe environment joins the suite with one entry here.
SCRIPTS = [
    DREAMER := Script("dreamer", f"{TINY_MODEL} --horizon 3", **WORLD_MODEL),
    PLANET := Script("planet", f"{TINY_MODEL} {TINY_SEARCH}", "--horizon 6", **WORLD_MODEL),
    TDMPC2 := Script("tdmpc2", TINY_TDMPC2, awkward={"observations": "dict", "ending": "terminated"}),
    DREAMER_V3 := Script("dreamer_v3", f"{TINY_V3} --horizon 3", V3_QUICK, **WORLD_MODEL | TWO_WILD_UPDATES),
    NATURE := Script("dreamer_v3_nature", TINY_NATURE, awkward=WORLD_MODEL["awkward"]),
    DAGGER := Script("dagger", TINY_ROUNDS, awkward=DISCRETE | {"observations": "dict"}),
    CTDAGGER := Script("ctdagger", f"{TINY_ROUNDS} --no-online --half-convex", env="probe_envs:GraphProbe-v0"),
    GAIL := Script(
        "gail", f"{TINY_PPO} {TINY_DEMOS}", awkward=DISCRETE, diverging="--critic-lr 1e30", prelude=14, stride=5
    ),
    SAC_RNN := Script(
        "sac_rnn", f"{TINY_SAC} {TINY_MEMORY}", **SOFT | {"awkward": DISCRETE | {"observations": "discrete"}}
    ),
    DIAYN := Script("diayn", f"{TINY_SAC} --skills 2 --skill 1", **SOFT),
    SFBC := Script("diffusion_critic", TINY_STAGES, **SOFT),
    DIFFUSION_POLICY := Script("diffusion_policy", TINY_CHUNKS, awkward={"observations": "image"}),
    RLPD := Script("rlpd", f"{TINY_SAC} --cnn-depth 2", **SOFT | {"awkward": TDMPC2.awkward}),
    FQL := Script("fql", TINY_FLOW, awkward=SOFT["awkward"], diverging="--lr 1e30 --update-every 0.5"),
]
ONLINE = [script for script in SCRIPTS if script not in (SFBC, DIFFUSION_POLICY)]  # those that step the environment
WORLD_MODELS = [DREAMER, PLANET, DREAMER_V3]
WITH_REPLAY = [script for script in ONLINE if script is not GAIL]
FLAT = [script for script in SCRIPTS if script is not CTDAGGER]  # those that take a flat Box
FLAT_ONLINE = [script for script in FLAT if script in ONLINE]

# These need the drone's simulator. test_pvn_runs.py checks them, with those tests of the suite that take any script.
TINY_PVN = "--channels 2 --image-layers 2 --units 2 --map-cells 8 --levels 2 --frames 2 --plan-every 1 --batch-size 1"
DRONE = {"env": "folio_envs:Drone-v0"}
TINY_PVN += " --layouts 3 --dev-episodes 2 --keep-every 0"
PVN = Script("pvn_supervised", f"{TINY_PVN} --control-updates 25 --visitation-updates 35", **DRONE)
TINY_PHASE = f"{TINY_PVN} --init start.pt --no-anneal-lr"
PHASES = [
    PVN_DAGGER := Script("pvn_dagger", f"{TINY_PHASE} --memory-size 2 --rollouts 1 --minibatch 8", **DRONE),
    PVN_BIDOMAIN := Script("pvn_bidomain", f"{TINY_PHASE} --sim-only 1 --critic-steps 1", **DRONE),
    PVN_SUREAL := Script("pvn_sureal", f"{TINY_PHASE} --rollouts 2 --minibatches 2 --rounds 1", **DRONE),
]


def only(scripts):
    """Gives a test's `script` these values, in place of all the real ones."""
    return pytest.mark.parametrize("script", scripts, ids=lambda script: script.name)


def cases(table):
    """[(scripts, *values), ...] as one parameter set per script."""
    return [
        pytest.param(script, *values, id=f"{script.name}-{row}")
        for row, (scripts, *values) in enumerate(table)
        for script in scripts
    ]


@contextmanager
def refused(*phrases):
    with pytest.raises(common.UserError) as caught:
        yield
    message = str(caught.value)
    assert all(phrase in message for phrase in phrases), message
    assert len(message.splitlines()) <= 2


class Killed(BaseException):
    """Stands in for kill -9: nothing is saved on the way out."""


def die():
    raise Killed


def wait_until(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def shared_file(name):
    """Other people's data, which is not in the repository. A test that needs it is skipped without it."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs {name}")
    return path


def checkpoint(path="run/last.pt"):
    return torch.load(path, weights_only=True)


def weights(path="run/last.pt"):
    return {(net, key): value for net, state in checkpoint(path)["networks"].items() for key, value in state.items()}


def same_weights(path, other):
    mine, theirs = weights(path), weights(other)
    return mine.keys() == theirs.keys() and all(torch.equal(mine[key], theirs[key]) for key in mine)


def changed(path="run/last.pt", start="start.pt"):
    """The networks of `start` whose weights differ."""
    now = weights(path)
    return {key[0] for key, value in weights(start).items() if key in now and not now[key].equal(value)}


def metrics(folder="run"):
    """The rows of metrics.csv, without what depends on the clock."""
    rows = csv.DictReader(Path(folder, "metrics.csv").read_text().splitlines())
    return [(int(row["step"]), row["tag"], float(row["value"])) for row in rows if row["tag"] != "charts/SPS"]


def assert_same_run(folder, other):
    assert same_weights(f"{folder}/last.pt", f"{other}/last.pt")
    if checkpoint(f"{folder}/last.pt")["script"] != "diayn":  # which has no best
        assert same_weights(f"{folder}/best.pt", f"{other}/best.pt")
    assert metrics(folder) == metrics(other)
