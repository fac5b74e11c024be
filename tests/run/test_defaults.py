"""Settings that follow from the task."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pytest
from scripts import refused

import common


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
