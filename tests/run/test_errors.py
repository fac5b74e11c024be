"""A user's mistake stops a script in a line or two. A bug in their environment keeps its traceback."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from scripts import (
    CTDAGGER,
    DIAYN,
    DIFFUSION_POLICY,
    FLAT,
    FQL,
    GAIL,
    ONLINE,
    SAC_RNN,
    SCRIPTS,
    SFBC,
    TOY,
    WITH_REPLAY,
    WORLD_MODELS,
    cases,
    checkpoint,
    only,
    refused,
    weights,
)


@only([TOY])
@pytest.mark.parametrize(
    "flags, env_kwargs, phrases",
    [
        ("--env Pendulm-v1", {}, ["Pendulm-v1", "Pendulum"]),
        ("--env Pendulum-v9", {}, ["Pendulum-v9", "v1"]),
        ("--env 'my env'", {}, ["my env", "my_module:MyEnv-v0"]),
        ("--env envs/mine.py:Mine-v0", {}, ["my_module:MyEnv-v0"]),
        ("--env nowhere.inner:Mine-v0", {}, ["no module nowhere.inner"]),
        ("--env probe_envs:Missing-v0", {}, ["Missing"]),
        ("--env-kwargs '{g: 9.81}'", {}, ["--env-kwargs", "JSON"]),
        ("--env-kwargs [1]", {}, ["--env-kwargs", "JSON"]),
        ("", {"gravity": 1}, ["gravity", "--env-kwargs"]),
        ("--env folio_envs.awkward:RescaledPendulum-v0", {"gravity": 1}, ["gravity", "--env-kwargs"]),
        ("--env Hopper-v3", {}, ["Hopper-v3", "gymnasium-robotics"]),
        ("", {"max_episode_steps": 0}, ["max_episode_steps"]),
        ("--env probe_envs:Blind-v0 --video", {}, ["Blind-v0 cannot render"]),
        ("--env probe_envs:Blind-v0 --render", {}, ["Blind-v0 cannot render"]),
        ("--total-timesteps -1", {}, ["--total-timesteps", "at least"]),
        ("--seed -1", {}, ["--seed", "at least 0"]),
        ("--checkpoint-every nan", {}, ["--checkpoint-every", "nan"]),
        ("--device cuda:99", {}, ["cuda:99", "cpu"]),
        ("--evaluate nothing.pt", {}, ["nothing.pt", "missing"]),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(script, spy, flags, env_kwargs, phrases):
    with refused(*phrases):
        script.train(flags, **env_kwargs)
    assert not spy.actions and not list(Path().iterdir())


@pytest.mark.parametrize(
    "script, flags, env_kwargs, phrases",
    cases(
        [
            (SCRIPTS, "--env probe_envs:Blind-v0 --video", {}, ["Blind-v0 cannot render"]),
            (SCRIPTS, "--seed -1", {}, ["--seed", "at least 0"]),
            ([script for script in ONLINE if script is not FQL], "--total-timesteps 0", {}, ["at least 1"]),
            ([FQL], "--total-timesteps 0", {}, ["nothing to do", "--offline-updates"]),
            (FLAT, "", {"actions": "unbounded"}, ["unbounded"]),
            (FLAT, "", {"actions": "largest"}, ["unbounded"]),
            ([CTDAGGER, SFBC], "", {"actions": "multi"}, ["Box"]),
            ([GAIL, SAC_RNN, DIAYN, SFBC, FQL], "", {"observations": "image"}, ["(9, 40, 3)", "own-environment.md"]),
            ([SFBC, DIFFUSION_POLICY, FQL], "", {"actions": "discrete"}, ["Discrete", "own-environment.md"]),
            ([SAC_RNN], "--obs-keep 2", {}, ["--obs-keep", "0 to 1"]),
            ([SAC_RNN], "--stride 4", {}, ["--stride", "--batch-length"]),
            ([SAC_RNN], "--buffer-size 9", {}, ["--buffer-size", "10"]),
            ([DIAYN], "--skill-entries -1", {}, ["--skill-entries", "0 to 1"]),
            ([DIAYN], "--skill 2", {}, ["--skill", "between 0 and 1"]),
            ([DIAYN], "--skills 1 --skill 0", {}, ["--skills", "at least 2"]),
            ([CTDAGGER], "", {"observations": "vector"}, ["Graph", "own-environment.md"]),
            ([CTDAGGER], "--online", {}, ["--no-online"]),
            ([CTDAGGER], "--online --export --onnx", {}, ["SVD", "--no-online"]),
            (WORLD_MODELS, "--env probe_envs:Blind-v0 --pixels", {}, ["Blind-v0 cannot render"]),
            (WORLD_MODELS, "--buffer-size 2", {}, ["--buffer-size"]),
            (WITH_REPLAY, f"--buffer-size {10**12} --total-timesteps {10**12}", {}, ["GB", "--buffer-size"]),
        ]
    ),
)
def test_what_a_script_cannot_take_is_refused_likewise(script, spy, flags, env_kwargs, phrases):
    test_mistakes_are_refused_before_anything_is_written(script, spy, flags, env_kwargs, phrases)


def test_a_missing_extra_names_its_install_command():
    def needs_extra():
        raise gym.error.DependencyNotInstalled('run `pip install "gymnasium[mujoco]"`')

    gym.register("Extra-v0", needs_extra)
    with refused("pip install"):
        TOY.train("--env Extra-v0")


def test_the_environments_own_exceptions_pass_through(spy):
    with pytest.raises(TypeError, match="no_such_argument"):
        TOY.train("--env probe_envs:Broken-v0")

    Path("needy_env.py").write_text("import no_such_package")
    with pytest.raises(ModuleNotFoundError, match="no_such_package"):
        TOY.train("--env needy_env:Needy-v0")

    spy.at_step[3] = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        TOY.train()


def test_a_changed_setting_is_named_and_the_run_is_kept():
    TOY.train()
    before = Path("run/last.pt").read_bytes()
    with refused("--seed 1 (now 2)", "--overwrite"):
        TOY.train("--seed 2")
    with refused("--env-kwargs"):
        TOY.train(length=3)
    with refused("Box"):
        TOY.train("--overwrite", actions="multi")
    assert Path("run/last.pt").read_bytes() == before


def test_a_second_user_of_a_directory_is_refused(spy):
    def intrude():
        with refused("Another process", "run"):
            TOY.train("--overwrite")

    spy.at_step[3] = intrude
    assert TOY.train()["steps"] == 60


def test_a_directory_that_cannot_be_used():
    Path("file").touch()
    with refused("file", "--run-dir"):
        TOY.train("--run-dir file/run")

    Path("run").mkdir()
    Path("run/best.pt").write_text("someone else's")
    with refused("best.pt", "Move it"):
        TOY.train()


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    tensor = max(weights(path).values(), key=torch.numel)
    data[data.index(tensor.numpy().tobytes())] ^= 1
    path.write_bytes(data)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    "damage, phrase",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_bit, "damaged"),
        (lambda path: torch.save(Payload(), path), "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.zeros(1)}, path), "not a checkpoint"),
        (lambda path: torch.save(checkpoint(path) | {"format": 99}, path), "format 99"),
        (lambda path: torch.save(checkpoint(path) | {"script": "other"}, path), "other.py"),
    ],
)
def test_a_bad_checkpoint_is_named(damage, phrase):
    TOY.train("--total-timesteps 5")
    damage(Path("run/last.pt"))
    with refused("last.pt", phrase):
        TOY.train()
    with refused("last.pt", phrase):
        TOY.cli("--evaluate run/last.pt")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("pattern", ["replay/*.pt", "metrics.csv"])
def test_a_missing_part_of_a_run_is_named(pattern):
    TOY.train("--total-timesteps 20")
    lost = next(Path("run").glob(pattern))
    lost.unlink()
    with refused(lost.name, "missing"):
        TOY.train()
    assert Path("run/result.json").exists()


def test_a_checkpoint_that_does_not_fit_the_environment():
    TOY.train("--total-timesteps 5")
    with refused("last.pt does not fit"):
        TOY.cli("--evaluate run/last.pt --env Pendulum-v1")


@pytest.mark.filterwarnings("ignore:.*(NaN|inf)")
@pytest.mark.parametrize(
    "outcome, phrase",
    [
        ({"obs": np.array([0, np.nan])}, "observation is not finite"),
        ({"obs": np.zeros(1)}, "observation has shape (1,)"),
        ({"reward": np.inf}, "reward is not finite"),
    ],
)
def test_a_bad_input_stops_the_run_and_keeps_the_checkpoint(spy, outcome, phrase):
    spy.at_step[18] = lambda: outcome
    with refused(phrase, "training step 18"):
        TOY.train("--checkpoint-every 0")
    assert checkpoint()["step"] == 17
    assert TOY.train()["steps"] == 60


def test_a_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(script):
    with refused("losses/", "not finite", "step"):
        script.train(f"--checkpoint-every 0 {script.diverging}")
    assert all(value.isfinite().all() for value in weights().values())
