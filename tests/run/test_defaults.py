"""Settings that follow from the task."""

import re
import shlex
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import probe_envs
import pytest
from gymnasium.spaces import Box, Dict
from scripts import (
    DIAYN,
    DREAMER,
    DREAMER_V3,
    FLAT_ONLINE,
    FQL,
    GAIL,
    NATURE,
    PLANET,
    RLPD,
    SAC_RNN,
    SFBC,
    TDMPC2,
    TOY,
    WORLD_MODELS,
    only,
    refused,
)

import common
from common.env import verdict


@dataclass
class Args(common.RunArgs):
    total_timesteps: common.FromTask[common.Count] = 10  # the budget
    units: common.FromTask[common.Size] = 8  # a width
    wide: common.FromTask[bool] = True  # a switch
    repeat: common.Count = 1  # a plain setting
    preset: Literal["paper"] | None = None  # a preset

    def env_options(self):
        return common.EnvOptions(self.repeat)


TASK = {"total_timesteps": 500, "units": 32, "wide": False}


def chosen(args):
    run = common.Run(args, args.total_timesteps)
    run.choose(TASK)
    assert run.budget == args.total_timesteps
    return {name: vars(args)[name] for name in TASK}, run.notices


def parsed(flags):
    return common.parse_args(Args, flags.split(), paper={"units": 400})


def test_the_task_decides_what_is_left_open_and_the_run_says_so():
    assert chosen(parsed("")) == (TASK, ["From the task: --total-timesteps 500 --units 32 --no-wide"])


@pytest.mark.parametrize("flags, units", [("--units 8", 8), ("--units 3", 3), ("--preset paper", 400)])
def test_a_flag_or_a_preset_wins_even_at_the_value_in_args(flags, units):
    assert chosen(parsed(flags)) == (TASK | {"units": units}, ["From the task: --total-timesteps 500 --no-wide"])


def test_a_programs_own_value_wins():
    assert chosen(common.resolve(Args(units=8)))[0]["units"] == 8
    assert chosen(replace(parsed(""), units=3))[0]["units"] == 3


def test_a_stored_run_keeps_its_settings():
    args = parsed("--run-dir run")
    run = common.Run(args, args.total_timesteps)
    run.choose({"units": 5})
    Path("run").mkdir()
    common.files.save(
        {"format": common.migrations.FORMAT, "script": run.script, "args": common.flags.plain(args), "networks": {}},
        Path("run/last.pt"),
    )
    for flags in ("--run-dir run", "--evaluate run/last.pt"):
        assert chosen(parsed(flags)) == ({"total_timesteps": 10, "units": 5, "wide": True}, [])


def test_help_names_the_task_and_the_range_still_holds(capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    assert " ".join(capsys.readouterr().out.replace("│", "").split()).count("(default: from the task)") == 3
    with refused("--units must be at least 1"):
        parsed("--units 0")


@pytest.mark.parametrize(
    "flags, limit",
    [
        ("--env Pendulum-v1", 200),
        ("--env Pendulum-v1 --repeat 3", 67),
        ("--env Pendulum-v1 --wrappers gymnasium.wrappers:TimeLimit(50)", 50),
        ("--env Blackjack-v1", None),
    ],
)
def test_the_time_limit_counts_decisions(flags, limit):
    with common.make_env(parsed(flags)) as env:
        assert env.time_limit == limit


# ---- How the run went ----


@pytest.mark.parametrize(
    "returns, error, expected",
    [
        ([0, 50, 100, 99], 0, "level"),
        ([0, 30, 60, 100], 0, "rising"),
        ([0, 100, 100, 70], 0, "fallen"),
        ([0, 100, 100, 70], 20, "level"),
        ([0, 100], 0, "level"),
        ([0, 0, 0, 0], 0, "level"),
    ],
)
def test_a_trend_must_stand_out_from_the_gain_and_from_the_noise(returns, error, expected):
    assert verdict.trend(list(enumerate(returns, 1)), 0, error) == expected


def test_a_simulators_score_stands_beside_that_of_random_actions_once(capsys):
    TOY.train("--env Pendulum-v1 --eval-every 0 --eval-episodes 20")
    (random,) = re.findall(r"The return is \S+, against (\S+) for random actions", capsys.readouterr().err)
    assert float(random) == pytest.approx(-1230, abs=150)
    TOY.train("--env Pendulum-v1 --eval-every 0 --eval-episodes 20")
    assert "against" not in capsys.readouterr().err


def test_no_random_action_goes_to_what_may_be_a_robot(spy, monkeypatch, capsys):
    monkeypatch.setitem(probe_envs.Probe.metadata, "independent", False)
    TOY.train("--eval-every 0")
    assert spy.seeds.count(1000) == 1 and "at the start of training" in capsys.readouterr().err


@pytest.mark.parametrize("direction, steps", [("rising", [120]), ("fallen", [25, 50, 60])])
def test_the_advice_is_a_command_that_works(direction, steps, monkeypatch, capsys):
    monkeypatch.setattr(verdict, "trend", lambda *_: direction)
    TOY.train("--run-dir 'my run'")
    _, script, *flags = shlex.split(re.search(r": (python .*)", capsys.readouterr().err)[1])
    assert Path(script).samefile(TOY.path) and TOY.cli(shlex.join(flags))["steps"] in steps


# ---- The scripts' own rules ----


class Built(Exception):
    pass


def choices(script, flags, monkeypatch):
    def build(run, *_):
        raise Built(run.args)

    with monkeypatch.context() as patch, pytest.raises(Built) as built:
        patch.setattr(common.Run, "build", build)
        script.cli(f"--device cpu {flags}")
    return built.value.args[0]


@only([script for script in FLAT_ONLINE if script is not FQL])
def test_a_longer_task_gets_a_larger_budget_and_its_units_change_nothing(script, monkeypatch):
    def chosen_for(flags):
        return common.flags.plain(choices(script, flags, monkeypatch)) | {"env": ""}

    short = chosen_for("--env Pendulum-v1")
    assert short == chosen_for("--env folio_envs.awkward:RescaledPendulum-v0")
    long = chosen_for("""--env Pendulum-v1 --env-kwargs '{"max_episode_steps": 3000}'""")
    assert long["total_timesteps"] > short["total_timesteps"]


@only([DREAMER, DREAMER_V3, SAC_RNN, DIAYN, TDMPC2, SFBC, RLPD, FQL])
def test_init_keeps_the_widths_of_its_weights_on_a_larger_task(script, monkeypatch):
    script.train("--total-timesteps 1")
    larger = """--env probe_envs:Probe-v0 --env-kwargs '{"observations": "discrete"}' --init run/last.pt"""
    assert choices(script, larger, monkeypatch).units == 8


@only([DREAMER, PLANET])
def test_the_model_widens_for_a_camera_and_not_for_a_grid(script, monkeypatch):
    def chosen_for(flags):
        args = choices(script, flags, monkeypatch)
        return args.units, args.image_scale

    assert chosen_for("") == (64, 200)
    assert chosen_for("--pixels") == (128, 20)
    assert chosen_for("--pixels --preset paper") == (script.module.PAPER["units"], 200)
    assert not script.module.has_camera(Box(0, 255, (19, 40, 3), np.uint8))
    assert script.module.has_camera(Dict(eye=Box(0, 255, (3, 32, 48), np.uint8), joints=Box(-1, 1, (20,))))


def test_gail_on_a_larger_task_clones_first_or_else_looks_less_far_ahead(monkeypatch):
    larger = """--env Pendulum-v1 --wrappers 'gymnasium.wrappers:FrameStackObservation(4)'"""
    cloned = choices(GAIL, larger, monkeypatch)
    alone = choices(GAIL, f"{larger} --bc-epochs 0", monkeypatch)
    assert cloned.bc_epochs > alone.bc_epochs == 0
    assert alone.gamma < cloned.gamma and alone.first_log_std < cloned.first_log_std


@only([*WORLD_MODELS, NATURE])
@pytest.mark.parametrize("paid_at, holds", [(None, True), (9, False)])
def test_a_world_model_holds_random_actions_until_a_reward_varies(script, paid_at, holds, spy):
    spy.at_step = {step: lambda step=step: {"reward": float(step == paid_at)} for step in range(1, 61)}
    script.train("--eval-every 0")
    later = np.array(spy.actions[15:60])
    repeats = (later[1:] == later[:-1]).all(1) & (later[1:] % 1 != 0).all(1)  # a clipped action may recur too
    assert repeats.any() == holds


@only([*WORLD_MODELS, NATURE, TDMPC2])
@pytest.mark.parametrize("limit, flags, repeat", [(1000, "", 2), (999, "", 1), (1000, "--action-repeat 1", 1)])
def test_a_long_episode_at_a_high_rate_gets_an_action_repeat(script, limit, flags, repeat, monkeypatch):
    limits = []
    monkeypatch.setattr(probe_envs.Probe, "metadata", probe_envs.Probe.metadata | {"render_fps": 50})
    monkeypatch.setattr(script.module, "learn", lambda agent, env, run, args: limits.append(env.time_limit) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        script.train(flags, max_episode_steps=limit)
    assert limits == [limit // repeat]


@pytest.mark.parametrize(
    "kwargs, repeat", [({}, 2), ({"observations": "discrete"}, 1), ({"observations": "integer"}, 1)]
)
def test_discrete_actions_are_held_only_where_the_state_is_a_real_vector(kwargs, repeat, monkeypatch):
    monkeypatch.setattr(probe_envs.Probe, "metadata", probe_envs.Probe.metadata | {"render_fps": 50})
    monkeypatch.setattr(DREAMER.module, "learn", lambda agent, env, run, args: sys.exit(args.action_repeat))
    with pytest.raises(SystemExit, match=str(repeat)):
        DREAMER.train(max_episode_steps=1000, actions="discrete", **kwargs)
