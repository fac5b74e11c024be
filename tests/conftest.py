import os

import probe_envs
import pytest
import torch
from scripts import ROOT, SCRIPTS


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, seed and record of what the probe environment saw."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(probe_envs, "spy", probe_envs.Spy())
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def spy(isolated):
    return probe_envs.spy


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.name)
def script(request):
    return request.param
