"""What docs/runs.md promises: flags, files, evaluation, video and export. What common/ does alone runs on the toy."""

import ast
import dataclasses
import inspect
import json
import shlex
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import probe_envs
import pytest
import torch
from scripts import (
    DAGGER,
    DIAYN,
    DIFFUSION_POLICY,
    DREAMER,
    FLAT,
    FLAT_ONLINE,
    GAIL,
    NATURE,
    ONLINE,
    PHASES,
    PVN,
    ROOT,
    SAC_RNN,
    SCRIPTS,
    SFBC,
    TDMPC2,
    TOY,
    WORLD_MODELS,
    cases,
    checkpoint,
    metrics,
    only,
    same_weights,
    weights,
)

import common


def test_every_script_is_in_the_suite_and_imports_only_what_it_may():
    names = {path.stem for path in ROOT.glob("*.py")}
    assert names == {script.name for script in [*SCRIPTS, PVN, *PHASES]}
    for name in names:
        nodes = list(ast.walk(ast.parse((ROOT / f"{name}.py").read_text(encoding="utf-8"))))
        imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
        imported |= {f"{node.module}.{alias.name}" for node in froms for alias in node.names}
        ours = names | {"folio_envs", "examples", "benchmarks", "tests", "tools"}
        allowed = (
            (PVN.name, "folio_envs.drone") if name.startswith("pvn_") else ("folio_envs.data", "folio_envs.experts")
        )
        assert all(module.startswith(allowed) for module in imported if module.split(".")[0] in ours)


@pytest.mark.parametrize(
    "script, words, expected",
    [
        (GAIL, "--dataset=a --actor_lr 2 --env=--data", {"demos": "a", "policy_lr": 2, "env": "--data"}),
        (SFBC, "--demos a", {"dataset": "a"}),
        (PVN, "--dataset a", {"data": "a"}),
        (SAC_RNN, "--no-auto-temperature --batch-length 9 --slow-rate 1", {"autotune": False, "window": 9, "tau": 1}),
        (
            DREAMER,
            "--autotune --policy-lr 2 --entropy 3",
            {"auto_temperature": True, "actor_lr": 2, "entropy_bonus": 3},
        ),
    ],
)
def test_one_ideas_flags_work_in_every_script_that_has_it(script, words, expected):
    assert vars(script.parse(words.split())).items() >= expected.items()


@only([*SCRIPTS, PVN, *PHASES])
def test_help_explains_every_flag_with_the_common_ones_first(script, capsys):
    with pytest.raises(SystemExit):
        script.parse(["--help"])
    text = capsys.readouterr().out
    assert text.index("--env ") < text.index("--run-dir") < text.index("--total-timesteps")

    source = "".join(inspect.getsource(cls) for cls in script.module.Args.__mro__[:-1])
    for field in dataclasses.fields(script.module.Args):
        assert any(line.startswith(f"    {field.name}: ") and "  # " in line for line in source.splitlines())
        assert field.name in ("resolved", "rules") or "--" + field.name.replace("_", "-") in text


@only([script for script in [*SCRIPTS, PVN] if script.presets])
def test_flags_override_the_preset_even_when_they_equal_the_default(script):
    Args, paper = script.module.Args, script.module.PAPER
    name, other = [key for key in paper if type(paper[key]) is int and paper[key] != getattr(Args, key)][:2]
    args = script.parse(["--preset", "paper", "--" + name.replace("_", "-"), str(getattr(Args, name))])
    args = common.resolve(args, paper=paper)
    assert (getattr(args, name), getattr(args, other)) == (getattr(Args, name), paper[other])
    assert common.resolve(Args(preset="paper"), paper=paper) == Args(**paper, preset="paper", resolved=True)


def test_a_run_writes_its_files_and_its_checkpoint_scores_the_same(script, capsys):
    result = script.train("--keep-every 30 --video --export")

    assert json.loads(capsys.readouterr().out) == result == json.loads(Path("run/result.json").read_text())
    assert result.keys() >= {"return_mean", "return_std", "steps", "seconds"} and result["steps"] == 60
    stored = json.loads(Path("run/args.json").read_text())
    assert stored["env"] == script.env and stored["versions"].keys() >= {"python", "torch", "gymnasium"}

    assert Path("run/metrics.csv").read_text().startswith("step,seconds,tag,value\n")
    assert ",charts/SPS," in Path("run/metrics.csv").read_text()
    tags = {tag for _, tag, _ in metrics()}
    assert ("charts/episodic_return" in tags) == (script in ONLINE) and any(tag.startswith("losses/") for tag in tags)
    scores = {step: value for step, tag, value in metrics() if tag == "eval/return"}
    assert list(scores) == [25, 50, 60] and scores[60] == result["return_mean"]

    assert checkpoint()["format"] == 1 and Path("run/best.pt").exists() == (script is not DIAYN)
    assert script is DIAYN or checkpoint("run/best.pt")["step"] == max(scores, key=scores.get)
    assert same_weights("run/step-60.pt", "run/last.pt") and not same_weights("run/step-30.pt", "run/last.pt")
    assert imageio.imread("run/curve.png").std() > 0
    with imageio.get_reader("run/video.mp4") as video:
        brightness = [frame.mean() for frame in video.iter_data()]
    assert brightness == pytest.approx([30 * step for step in range(8)], abs=4)
    assert not list(Path("run").rglob(".partial*"))

    again = script.cli("--evaluate run/last.pt --device cpu")
    assert (again["return_mean"], again["steps"]) == (result["return_mean"], 60)


def test_reporting_changes_no_weight_and_one_environment_at_a_time_will_do(script, spy):
    script.train("--run-dir quiet --eval-every 0 --eval-episodes 3 --log-every 1000 --render")
    assert spy.seeds[-3:] == [1000, 1001, 1002]
    assert (spy.most_open, spy.open_now) == (1, 0) and "human" in spy.render_modes
    script.train()
    assert same_weights("run/last.pt", "quiet/last.pt")


def test_the_seed_decides_the_weights(spy):
    TOY.train("--eval-every 0 --video --export --render")
    assert (spy.most_open, spy.open_now) == (1, 0)
    TOY.train("--run-dir again --checkpoint-every 0")
    TOY.train("--run-dir other --seed 2")
    assert same_weights("run/last.pt", "again/last.pt") and not same_weights("run/last.pt", "other/last.pt")


def test_the_default_directory_follows_settings_and_code_but_not_the_budget(tmp_path):
    source = "import gymnasium, probe_envs\ngymnasium.register('a/..-v0', probe_envs.Probe)\n"
    module = tmp_path / "my_env.py"
    module.write_text(source)

    def folders_after(flags, **env_kwargs):
        TOY.module.train(TOY.args(f"--env {module.stem}:a/..-v0 --total-timesteps 5 {flags}", **env_kwargs))
        return len(list(Path("runs", TOY.name).glob("*"))), len(list(Path("runs", TOY.name).glob("*/seed-*")))

    assert folders_after("", length=3, bonus=1) == (1, 1)
    assert folders_after("--total-timesteps 9 --eval-every 3 --threads 1 --export", bonus=1, length=3) == (1, 1)
    assert folders_after("--seed 2", length=3, bonus=1) == (1, 2)
    assert folders_after("", length=4, bonus=1) == (2, 3)
    module.write_text(source + "# edited\n")
    assert folders_after("", length=4, bonus=1) == (3, 4)


def test_overwrite_removes_the_runs_files_and_nothing_else():
    TOY.train("--keep-every 30 --export")
    mine = [Path("run", name) for name in ("notes.txt", "step-1-notes.pt", "2024-01.pt", "replay/mine.pt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert TOY.train("--overwrite --seed 2 --total-timesteps 20")["steps"] == 20
    assert all(path.read_text() == "mine" for path in mine)
    assert not Path("run/step-30.pt").exists() and not Path("run/policy.pt2").exists()
    assert max(step for step, _, _ in metrics()) == 20


def test_evaluate_uses_the_stored_settings_and_changes_nothing(capsys):
    result = TOY.train(bonus=10)
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    again = TOY.cli("--evaluate run/last.pt --device cpu")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == again
    assert (again["return_mean"], again["steps"]) == (result["return_mean"], 60)
    assert TOY.module.train(TOY.module.Args(evaluate=Path("run/last.pt"), device="cpu")) == again

    plain = TOY.cli("--evaluate run/last.pt --device cpu --env-kwargs {}")  # a flag at its default still overrides
    assert plain["return_mean"] == pytest.approx(result["return_mean"] - 70)
    assert before == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    TOY.cli("--evaluate run/best.pt --video --export --run-dir shown")
    assert {path.name for path in Path("shown").iterdir()} == {"video.mp4", "policy.pt2", "policy.json"}


def as_input(obs):
    if isinstance(obs, dict):
        return {key: as_input(value) for key, value in reversed(obs.items())}
    return torch.tensor(obs.copy(), dtype=torch.uint8 if obs.dtype == np.uint8 else torch.float32)


@pytest.mark.parametrize(
    "script, flags, env_kwargs",
    cases(
        [
            (FLAT, "", {}),
            ([DAGGER, GAIL], "", {"actions": "float64", "observations": "integer"}),
            ([DAGGER, GAIL], "", {"actions": "discrete", "length": 1, "ending": "terminated"}),
            ([GAIL], "--rnn", {}),
            ([SFBC], "--network large --picks 3 --solver-calls 4", {}),
            ([DIFFUSION_POLICY], "--network unet --layers 2 --method ddim", {"actions": "float64"}),
            ([DIFFUSION_POLICY], "--relative-to 0 1 --relative-obs 2 3", {"observations": "integer"}),
            ([DIFFUSION_POLICY], "--method regression --obs-horizon 1 --image-size 8", {"observations": "stack"}),
            ([SAC_RNN, DIAYN, SFBC], "", {"actions": "float64", "observations": "integer"}),
            ([SAC_RNN], "--cell gru --obs-keep 1", {}),
            ([SAC_RNN], "--cell none", {}),
            ([SAC_RNN], "--reward-input", {}),
            ([TDMPC2], "--action-repeat 2 --eval-sampled", {"actions": "float64", "observations": "integer"}),
            ([TDMPC2], "--pixels", {"ending": "terminated"}),
            ([*WORLD_MODELS, NATURE], "--action-repeat 2", {"actions": "float64", "observations": "integer"}),
            (WORLD_MODELS, "", {"actions": "discrete", "observations": "dict", "length": 1, "ending": "terminated"}),
            (WORLD_MODELS, "--grayscale --image-size 8", {"observations": "image"}),
            ([*WORLD_MODELS, NATURE], "", {"observations": "grey"}),
            ([NATURE], "", {"actions": "discrete", "observations": "dict", "length": 1, "ending": "terminated"}),
            ([NATURE], "", {"observations": "stack"}),
            ([NATURE], "--pixels --image-size 8", {"observations": "discrete"}),
            (WORLD_MODELS, "--image-size 8", {"observations": "stack"}),
            (WORLD_MODELS, "--pixels --image-size 8", {"observations": "discrete"}),
        ]
    ),
)
def test_the_exported_policy_repeats_the_evaluation(script, spy, flags, env_kwargs):
    script.train(f"--export --eval-episodes 1 --total-timesteps 30 {flags}", **env_kwargs)
    if script is DIAYN:  # training scores every skill
        script.cli("--evaluate run/last.pt --device cpu --skill 1")
    evaluated = spy.actions[-env_kwargs.get("length", 7) :]
    policy, facts = torch.export.load("run/policy.pt2").module(), json.loads(Path("run/policy.json").read_text())

    torch.manual_seed(0)  # as evaluation does, for a policy that draws random numbers
    env = gym.make("Probe-v0", render_mode="rgb_array", **env_kwargs)
    obs, state = env.reset(seed=1000)[0], torch.zeros(facts["state_size"])
    for step, expected in enumerate(evaluated):
        if step % facts["action_repeat"] == 0:
            action, state = policy(as_input(env.render() if "--pixels" in shlex.split(flags) else obs), state)
        if script in (*WORLD_MODELS, NATURE):
            assert state[slice(*facts["last_action"])].tolist() == action.flatten().tolist()
        assert action.shape == env.action_space.shape
        np.testing.assert_allclose(action.numpy(), expected, atol=1e-5)
        obs, reward, *_ = env.step(expected)
        if "last_reward" in facts:
            state[facts["last_reward"]] = float(reward)


@only([script for script in FLAT_ONLINE if script is not NATURE])  # which treats scales as its authors do
def test_units_of_observations_and_rewards_do_not_matter(script):
    """Scaling by a power of two is exact in floating point, so the runs agree closely."""

    def rescaled():
        env = gym.wrappers.TransformObservation(gym.make("probe_envs:Probe-v0"), lambda obs: obs * 1024, None)
        return gym.wrappers.TransformReward(env, lambda reward: reward / 4096)

    gym.register(f"Rescaled_{script.name}-v0", rescaled)
    plain, scaled = script.train(), script.train(f"--env Rescaled_{script.name}-v0 --run-dir scaled")
    assert scaled["return_mean"] * 4096 == pytest.approx(plain["return_mean"], rel=1e-4)
    for key, value in weights().items():
        if key[1].endswith("weight"):
            torch.testing.assert_close(weights("scaled/last.pt")[key], value)


@only([TOY, GAIL])
@pytest.mark.parametrize("limit", [20, 0])
def test_an_endless_episode_gets_a_warning_and_evaluation_cuts_it(script, monkeypatch, spy, limit):
    monkeypatch.setattr(common.recorder, "LONG_EPISODE", 30 if limit else 20)
    with pytest.warns(UserWarning, match="--eval-max-steps"):
        assert script.train(f"--eval-every 0 --eval-max-steps {limit}", length=-1)["episodes_cut"] == 2
    prelude = script.prelude and common.recorder.LONG_EPISODE + 7  # a demonstration is cut too, whatever the flag
    assert len(spy.actions) == prelude + 60 + 2 * 20

    spy.actions.clear()
    result = script.train(
        f"--eval-every 0 --overwrite --eval-max-steps {limit and 30}", length=-1, max_episode_steps=30
    )
    assert result["episodes_cut"] == 0
    assert len(spy.actions) == (prelude and 30 + 7) + 60 + 2 * 30


@pytest.mark.parametrize("script, flags", [(TOY, ""), (DREAMER, "--pixels --image-size 8")])
def test_render_opens_a_window_for_an_environment_that_only_returns_frames(script, monkeypatch, flags):
    shown = []
    monkeypatch.setattr(probe_envs.Probe, "metadata", {"render_modes": ["rgb_array"]})
    monkeypatch.setattr(gym.wrappers.HumanRendering, "_render_frame", lambda self: shown.append(self.env.render()))
    script.train(f"{flags} --render --total-timesteps 5 --eval-episodes 1")
    assert len(shown) >= 8 and all(frame.ndim == 3 for frame in shown)
