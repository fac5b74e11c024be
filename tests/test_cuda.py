"""Every script on a GPU. Skipped where there is none."""

import os
import subprocess
import sys

import pytest
import torch
from scripts import CTDAGGER, PHASES, PVN, ROOT, WORLD_MODELS, checkpoint, only, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("awkward", [False, True])
def test_a_run_continues_on_the_gpu(script, awkward):
    env_kwargs = script.awkward if awkward else {}
    script.train("--device cuda --total-timesteps 25", **env_kwargs)
    script.train("--device cuda", **env_kwargs)
    script.train("--device cuda --run-dir whole", **env_kwargs)
    assert "cuda" in checkpoint()["random"]
    torch.testing.assert_close(weights(), weights("whole/last.pt"), atol=1e-4, rtol=1e-3)


def test_a_run_moves_between_devices(script):
    for device, steps in [("cuda", 25), ("cpu", 50), ("cuda", 75)]:
        assert script.train(f"--device {device} --total-timesteps {steps}")["steps"] == steps


def test_a_compiled_run_opens_on_a_cpu(script):
    script.train("--device cuda --compile --total-timesteps 40" + " --precision bf16" * (script in WORLD_MODELS))
    torch.compiler.reset()
    assert script.cli("--evaluate run/last.pt --device cpu")["steps"] == 40


@only([PVN, *PHASES])
def test_pvn_moves_between_devices(script, pvn_start):
    for device, steps in [("cuda", 30), ("cpu", 100), ("cuda", 170)]:
        assert script.train(f"--device {device} --total-timesteps {steps}")["steps"] >= steps
    assert "success_rate" in script.cli("--evaluate run/last.pt --device cpu")


def test_the_online_step_agrees_with_the_cpus():
    result = CTDAGGER.train("--device cuda --env folio_envs:Flocking-v0 --online", n_agents=10, max_episode_steps=10)
    assert CTDAGGER.cli("--evaluate run/last.pt --device cpu") == pytest.approx(result, rel=1e-3)


def test_a_machine_without_a_gpu_opens_the_checkpoint_and_the_export(script):
    script.train("--device cuda --export")
    program = """
import torch
torch.load("run/last.pt", weights_only=True)
program = torch.export.load("run/policy.pt2")
assert program.module()(*program.example_inputs[0])[0].isfinite().all()
"""
    for command in (["-c", program], [str(ROOT / f"{script.name}.py"), "--evaluate", "run/last.pt"]):
        subprocess.run([sys.executable, *command], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
