import os
import shutil
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
sys.path[:0] = [str(TESTS.parent), str(TESTS / "support")]  # also in a project that they were copied into

import data_files
import probe_envs
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from scripts import PVN, SCRIPTS


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, seed and record of what the probe environment saw."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"), prepend=os.pathsep)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path / "d4rl_cache"))
    monkeypatch.setattr(probe_envs, "spy", probe_envs.Spy())
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def spy(isolated, monkeypatch):
    """It sees a run's own episodes, and not the random ones that its score is compared with."""
    monkeypatch.setattr("common.env.verdict.random_return", lambda *_: 0.0)
    return probe_envs.spy


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.name)
def script(request):
    return request.param


@pytest.fixture
def one_pendulum_start(monkeypatch):
    """Reset seeds are drawn after the weights, so runs with networks of other sizes would start elsewhere."""
    reset = PendulumEnv.reset
    monkeypatch.setattr(PendulumEnv, "reset", lambda self, seed=None, options=None: reset(self, seed=0))


@pytest.fixture
def minari_folder(isolated, tmp_path):
    data_files.write_minari("probe/mine-v0")
    return tmp_path / "probe/mine-v0"


@pytest.fixture(scope="session")
def pvn_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pvn")
    PVN.train(f"--run-dir {folder}")
    return folder


@pytest.fixture
def pvn_start(pvn_run, isolated):
    """A tiny PVN with both stages trained, as ./start.pt."""
    shutil.copy(pvn_run / "last.pt", "start.pt")
