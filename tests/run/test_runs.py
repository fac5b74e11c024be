"""What docs/runs.md promises: flags, files, evaluation, video and export. What common/ does alone runs on the toy."""

import ast
import dataclasses
import inspect
import json
import shlex
import sys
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
    FQL,
    GAIL,
    NATURE,
    ONLINE,
    PHASES,
    PVN,
    RLPD,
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


@only([*SCRIPTS, PVN, *PHASES])
def test_help_explains_every_flag_with_the_common_ones_first(script, capsys):
    with pytest.raises(SystemExit):
        script.parse(["--help"])
    text = capsys.readouterr().out
    assert text.index("--env ") < text.index("--run-dir") < text.index("--total-timesteps")

    source = "".join(inspect.getsource(cls) for cls in script.module.Args.__mro__[:-1])
    for field in dataclasses.fields(script.module.Args):
        assert any(line.startswith(f"    {field.name}: ") and "  # " in line for line in source.splitlines())
        hidden = field.name in ("resolved", "keeps_wrappers", "undecided", "unshortened")
        assert hidden or "--" + field.name.replace("_", "-") in text


@only([script for script in [*SCRIPTS, PVN] if script.presets])
def test_flags_override_the_preset_even_when_they_equal_the_default(script):
    Args, paper = script.module.Args, script.module.PAPER
    name, other = [key for key in paper if type(paper[key]) is int and paper[key] != getattr(Args, key)][:2]
    args = script.parse(["--preset", "paper", "--" + name.replace("_", "-"), str(getattr(Args, name))])
    args = common.resolve(args, paper=paper)
    assert (getattr(args, name), getattr(args, other)) == (getattr(Args, name), paper[other])
    assert common.resolve(Args(preset="paper", **{name: getattr(Args, name)}), paper=paper) == args
    copied = common.resolve(dataclasses.replace(Args(preset="paper"), seed=2), paper=paper)
    assert (getattr(copied, name), getattr(copied, other)) == (paper[name], paper[other])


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
    assert list(scores) == [25, 50, 60]

    assert checkpoint()["format"] == 2 and Path("run/best.pt").exists() == (script is not DIAYN)
    assert script is DIAYN or checkpoint("run/best.pt")["step"] == max(scores, key=scores.get)
    assert same_weights("run/step-60.pt", "run/last.pt") and not same_weights("run/step-30.pt", "run/last.pt")
    assert imageio.imread("run/curve.png").std() > 0
    with imageio.get_reader("run/video.mp4") as video:
        brightness = [frame.mean() for frame in video.iter_data()]
    assert brightness == pytest.approx([30 * step for step in range(8)], abs=4)
    assert not list(Path("run").rglob(".partial*"))

    again = script.cli("--evaluate run/last.pt --device cpu")
    assert (again["return_mean"], again["steps"]) == (result["return_mean"], 60)


def test_reporting_changes_no_weight_and_one_environment_at_a_time_will_do(script, spy, monkeypatch):
    monkeypatch.setitem(probe_envs.Probe.metadata, "independent", False)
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


@pytest.mark.parametrize(
    "statement, edited",
    [
        ("import physics", "physics.py"),
        ("def late():\n    from lab import arm", "lab/arm.py"),
        ("from lab.arm import GAIN", "lab/constants.py"),
        ("import loose.parts", "loose/parts.py"),
    ],
)
def test_the_default_directory_follows_the_users_own_imports(statement, edited, monkeypatch):
    files = {"physics.py": "", "lab/__init__.py": "", "lab/arm.py": "from .constants import GAIN"}
    files |= {"lab/constants.py": "GAIN = 1", "loose/parts.py": "", "unrelated.py": ""}
    for name, text in (files | {"importing.py": f"from probe_envs import Probe as Mine\n{statement}"}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("importing", "physics", "lab", "lab.arm", "lab.constants", "loose", "loose.parts"):
        sys.modules.pop(name, None)

    def folders_after_editing(name):
        with Path(name).open("a") as file:
            file.write("# edited\n")
        TOY.module.train(TOY.args("--env importing:Mine --total-timesteps 2"))
        return len(list(Path("runs/toy").iterdir()))

    assert [folders_after_editing(name) for name in ("unrelated.py", "unrelated.py", edited)] == [1, 1, 2]


def test_a_field_is_in_the_hash_unless_its_script_says_otherwise():
    @dataclasses.dataclass
    class Mine(TOY.module.Args):
        skill: int = 0
        shown: int = 0
        UNSTORED = ("shown",)

    plain, skilled, shown = (common.run_dir.default_dir(Mine(**change)) for change in ({}, {"skill": 1}, {"shown": 1}))
    assert plain == shown != skilled


def test_nothing_is_chosen_on_the_episodes_that_are_reported(spy):
    """Only the final evaluation's episodes pay a bonus, so they would win if they were looked at."""
    result = TOY.train("--wrappers space_envs:PayFinalSeeds")
    scores = {step: value for step, tag, value in metrics() if tag == "eval/return"}
    assert max(scores.values()) < 100 < result["return_mean"] and list(scores) == [25, 50, 60]
    assert checkpoint()["best"] == max(scores.values())
    assert [seed for seed in spy.seeds if 1000 <= seed < 1020] == spy.seeds[-2:] == [1000, 1001]

    TOY.train("--overwrite --eval-every 0")
    assert same_weights("run/best.pt", "run/last.pt")


def test_a_tensor_that_lies_directly_on_the_agent_is_saved(monkeypatch):
    class Tempered(TOY.module.Toy):
        def __init__(self, *inputs):
            super().__init__(*inputs)
            self.log_alpha = torch.nn.Parameter(torch.randn(()))

    monkeypatch.setattr(TOY.module, "Toy", Tempered)
    TOY.train()
    env = common.make_env(TOY.args())
    for take in (common.load_weights, common.fine_tuning.take_weights):
        agent = Tempered(env.observation_space, env.action_space)
        take(agent, Path("run/last.pt"))
        assert agent.log_alpha == weights()["", "log_alpha"]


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
            ([RLPD], "--eval-sampled --image-size 4", {"actions": "float64", "observations": "dict"}),
            ([RLPD], "", {"observations": "stack"}),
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
        assert list(action.shape) == list(env.action_space.shape) == facts["outputs"][0]["shape"]
        np.testing.assert_allclose(action.numpy(), expected, atol=1e-5)
        obs, reward, *_ = env.step(expected)
        if "last_reward" in facts:
            state[facts["last_reward"]] = float(reward)

    if not flags and not env_kwargs:
        with pytest.raises(RuntimeError, match="not finite"):
            policy(torch.tensor([1, torch.nan]), state)


# The first treats scales as its authors do. The second takes them from its recording, which test_fql.py rescales.
@only([script for script in FLAT_ONLINE if script not in (NATURE, FQL)])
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
def test_an_endless_episode_gets_a_warning_and_evaluation_cuts_it(script, monkeypatch, spy):
    monkeypatch.setattr("folio_envs.data.demonstrations.LONG_EPISODE", 30)
    with pytest.warns(UserWarning, match="--eval-max-steps"):
        assert script.train("--eval-every 0 --eval-max-steps 20", length=-1)["episodes_cut"] == 2
    prelude = script.prelude and 30 + 7  # a demonstration is cut too, whatever the flag
    assert len(spy.actions) == prelude + 60 + 2 * 20

    spy.actions.clear()
    result = script.train("--eval-every 0 --overwrite --eval-max-steps 30", length=-1, max_episode_steps=30)
    assert result["episodes_cut"] == 0 and len(spy.actions) == prelude + 60 + 2 * 30


@pytest.mark.parametrize("script, flags", [(TOY, ""), (DREAMER, "--pixels --image-size 8")])
def test_render_opens_a_window_for_an_environment_that_only_returns_frames(script, monkeypatch, flags):
    shown = []
    monkeypatch.setattr(probe_envs.Probe, "metadata", {"render_modes": ["rgb_array"]})
    monkeypatch.setattr(gym.wrappers.HumanRendering, "_render_frame", lambda self: shown.append(self.env.render()))
    script.train(f"{flags} --render --total-timesteps 5 --eval-episodes 1")
    assert len(shown) >= 8 and all(frame.ndim == 3 for frame in shown)
