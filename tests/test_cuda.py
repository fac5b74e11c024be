"""Every script on a GPU. Skipped where there is none."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from scripts import (
    CTDAGGER,
    DREAMER_V3,
    PHASES,
    PVN,
    ROOT,
    SAC_RNN,
    SCRIPTS,
    WORLD_MODELS,
    checkpoint,
    metrics,
    only,
    weights,
)

import common

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

GRAPHED = [script for script in SCRIPTS if script.name not in ("dagger", "ctdagger", "gail")]
VARIANTS = {"dreamer": "--twin-critics --target-critic-every 3 --temperature 0.1", "sac_rnn": "--anneal-lr"}


@pytest.mark.parametrize("awkward", [False, True])
def test_a_run_continues_on_the_gpu(script, awkward):
    env_kwargs = script.awkward if awkward else {}
    flags = "--device cuda" + " --gamma-warmup 0" * (script is SAC_RNN)  # which is a share of the budget
    script.train(f"{flags} --total-timesteps 25", **env_kwargs)
    script.train(flags, **env_kwargs)
    script.train(f"{flags} --run-dir whole", **env_kwargs)
    assert "cuda" in checkpoint()["random"]
    torch.testing.assert_close(weights(), weights("whole/last.pt"), atol=1e-4, rtol=1e-3)


def test_a_new_process_draws_the_gpus_noise_from_the_runs_seed():
    subprocess.run(SAC_RNN.command("--device cuda --seed 7 --run-dir run"), check=True)
    assert torch.Generator("cuda").set_state(checkpoint()["random"]["cuda"]).initial_seed() == 7


@only(GRAPHED)
@pytest.mark.parametrize("awkward", [False, True])
def test_a_graph_gives_the_losses_and_weights_of_the_plain_update(script, awkward, monkeypatch):
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    env_kwargs = script.awkward if awkward else {}
    flags = f"--device cuda --log-every 1 {VARIANTS.get(script.name, '') * awkward}"
    script.train(f"{flags} --run-dir plain --no-cuda-graph", **env_kwargs)
    assert not replays
    script.train(flags, **env_kwargs)
    assert len(replays) >= 5

    losses, plain = ([row[2] for row in metrics(name) if row[1].startswith("losses/")] for name in ("run", "plain"))
    assert losses == pytest.approx(plain, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(weights(), weights("plain/last.pt"), atol=1e-4, rtol=1e-3)


def test_a_graph_gives_the_weights_of_the_plain_pathwise_update():
    DREAMER_V3.train("--device cuda --pathwise --run-dir plain --no-cuda-graph")
    DREAMER_V3.train("--device cuda --pathwise")
    torch.testing.assert_close(weights(), weights("plain/last.pt"), atol=1e-4, rtol=1e-3)
    assert DREAMER_V3.train("--device cuda --pathwise --compile --run-dir compiled")["steps"] == 60


def test_a_graph_follows_its_branch_its_shapes_and_its_optimiser():
    def outcome(cuda_graph):
        weight = torch.ones(3, device="cuda", requires_grad=True)
        optimizer = torch.optim.Adam([weight], fused=True)
        sign = [1]

        def update(x):
            optimizer.zero_grad()
            loss = sign[0] * (weight * x).square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        update = common.cuda_graph(update, common.RunArgs(cuda_graph=cuda_graph), "cuda", [optimizer], lambda: sign[0])
        losses = []
        for step in range(40):
            sign[0] = 1 if step < 8 else -1
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
            if step == 24:
                optimizer.state.clear()
            if step == 32:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            losses.append(update(torch.full((1 if step < 16 else 2, 3), float(step), device="cuda")))
        return torch.stack(losses), optimizer.state_dict()

    torch.testing.assert_close(outcome(True), outcome(False))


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
