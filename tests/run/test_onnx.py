"""--onnx, run by onnxruntime."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scripts import CTDAGGER, DREAMER, FLAT, GAIL, PVN, ROOT, SAC_RNN, TOY, cases, refused

onnxruntime = pytest.importorskip("onnxruntime")
SAMPLES = ("planet", "diffusion_critic", "diffusion_policy", "tdmpc2", "fql")
SAMPLING = [script for script in FLAT if script.name in SAMPLES]
GREEDY = [script for script in FLAT if script not in SAMPLING]


def played(episodes):
    command = [sys.executable, ROOT / "tests/support/onnx_player.py", "run", str(episodes)]
    return json.loads(subprocess.check_output(command, text=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, flags, env_kwargs",
    cases(
        [
            (GREEDY, "", None),
            ([DREAMER], "", {"observations": "image"}),
            ([GAIL], "--rnn", {}),
            ([SAC_RNN], "--cell gru", {}),
        ]
    ),
)
def test_a_deterministic_policy_takes_the_same_actions(script, flags, env_kwargs, spy):
    script.train(flags, **script.awkward if env_kwargs is None else env_kwargs)
    spy.actions.clear()
    script.cli("--evaluate run/last.pt --onnx --eval-envs 1 --device cpu")
    assert np.allclose(played(1)[0]["actions"], spy.actions[:7], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("script, flags", cases([(SAMPLING, ""), ([DREAMER], "--eval-sampled")]))
def test_a_sampling_policy_scores_the_same(script, flags):
    result = script.train(f"--onnx --eval-every 1000 --eval-episodes 60 {flags}")
    returns = [episode["return"] for episode in played(300)]
    assert np.mean(returns) == pytest.approx(result["return_mean"], abs=4.5 * result["return_std"] / 50**0.5)
    assert np.std(returns) == pytest.approx(result["return_std"], rel=0.4)


@pytest.mark.slow
def test_a_robots_policy_is_exported_from_a_checkpoint():
    CTDAGGER.train()
    CTDAGGER.cli("--evaluate run/best.pt --onnx")
    taps, state = torch.randn(3, 2), torch.zeros(0)
    action, _ = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": taps.numpy(), "state": state.numpy()})
    assert np.allclose(action, torch.export.load("run/policy.pt2").module()(taps, state)[0], atol=1e-5)


@pytest.mark.slow
def test_a_new_export_never_leaves_an_older_onnx_file_beside_it():
    TOY.train("--onnx --total-timesteps 5")
    TOY.train("--export --lr 0.01")
    obs, state = torch.ones(2), torch.zeros(0)
    action, _ = onnxruntime.InferenceSession("run/policy.onnx").run(None, {"obs": obs.numpy(), "state": state.numpy()})
    assert np.allclose(action, torch.export.load("run/policy.pt2").module()(obs, state)[0], atol=1e-6)

    TOY.cli("--evaluate run/last.pt --onnx --run-dir shown")
    with refused("policy.onnx would not match"):
        TOY.cli("--evaluate run/best.pt --export --run-dir shown")


def test_refusals(monkeypatch):
    Path("run").mkdir()
    Path("run/policy.onnx").write_text("mine")
    with refused("policy.onnx"):
        TOY.train("--onnx")
    TOY.train("--export"), TOY.train("--export --overwrite")
    assert Path("run/policy.onnx").read_text() == "mine"

    with refused("PVN has no --export"):
        PVN.train("--onnx --run-dir other")
    with monkeypatch.context() as patch, refused("policy.onnx", "pip install onnx onnxscript"):
        patch.setitem(sys.modules, "onnxscript", None)
        TOY.train("--onnx --run-dir other")
