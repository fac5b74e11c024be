"""`folio-rl data` and `folio-rl record`."""

import shlex
import signal
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
from data_files import D4RL, FRAMES, OBS, VECTOR, Spaces, env_with, write_both
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Text, Tuple
from scripts import GAIL, SFBC, die, refused

import common
from folio_envs import experts
from folio_envs.data import read, read_offline
from tools import cli
from tools.datasets import record

PROBE = "--env probe_envs:Probe-v0"


@pytest.fixture
def folio(monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["folio-rl", *shlex.split(line)])
        cli.main()

    return run


def test_data_describes_a_recording_and_draws_its_frames(folio, capsys):
    arrays = {key: rows for key, rows in D4RL.items() if key != "observations"}
    write_both("my $data$", arrays | {"observations/arm\x1b": OBS, "observations/$top$": np.float32(FRAMES)})
    folio(f"data 'my $data$.hdf5' {PROBE}")

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:5] == [
        "Episodes 3 (1 terminated)",
        "Rows 10",
        "Length mean 3.33, from 2 to 4",
        "Return mean 15, from 6 to 30",
    ]
    assert {"obs: arm\\x1b (2,) float64 0 19", "obs: $top$ (64, 96, 3) float32, read as uint8 30 220"} <= {*lines}
    assert "- Left out, as the environment lacks them: $top$." in lines and lines[-1] == "It fits probe_envs:Probe-v0."
    picture = imageio.imread("runs/data/my__data_.hdf5.png")[..., :3].astype(int)
    assert [(abs(picture - FRAMES[row, 0, 0]) <= 1).all(-1).sum() > 5000 for row in (0, 3, 4)] == [True, True, False]


def test_data_says_why_a_recording_does_not_fit(folio, capsys):
    write_both("data", D4RL)
    with refused("(10, 2)", "(10, 3)"):
        folio("data data.npz --env Pendulum-v1 --out mine.png")
    assert "It does not fit Pendulum-v1." in capsys.readouterr().out and Path("mine.png").exists()
    with refused(".png"):
        folio("data data.npz --out data.npz")


def test_data_counts_the_episodes_that_succeed_and_that_outlast_the_limit(folio, spy, capsys):
    spy.at_step[10] = lambda: {"info": {"success": True, "expert_action": np.float32([0, 3])}}
    folio(f"record {PROBE} --steps 25 --out data.npz")
    folio(f"""data data.npz {PROBE} --env-kwargs '{{"max_episode_steps": 5}}'""")
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert {"Successful 1 of 4 (25%)", "Over the limit of 5 steps 3 of 4 (75%)"} <= lines
    folio("data data.npz --only-successful")
    assert "--only-successful leaves 1 of its 4 episodes" in capsys.readouterr().out


def test_a_recording_holds_what_the_expert_saw_and_did(folio, capsys):
    folio("record --env CartPole-v1 --expert folio_envs.experts:cartpole --steps 520 --out cartpole.npz")
    episodes = read("cartpole.npz")
    assert episodes.action.tolist() == list(map(experts.cartpole, episodes.obs))
    assert episodes.end.nonzero()[0].tolist() == [499, 519] and not episodes.terminal.any()
    assert episodes.obs[0].tolist() == gym.make("CartPole-v1").reset(seed=10_000)[0].tolist()
    printed = capsys.readouterr()
    assert "2 episodes (0 terminated), 520 rows, mean return 260.0" in printed.out and "520/520" in printed.err


NESTED = Dict(
    {"z": Discrete(3, start=1), "a/b": Tuple([VECTOR, MultiBinary(2)]), "mission": Text(5), "in": Dict(x=VECTOR)}
)


@pytest.mark.parametrize("suffix", [".hdf5", ".npz"])
@pytest.mark.parametrize(
    "spaces",
    [
        (NESTED, MultiDiscrete([2, 3], start=[1, -1])),
        (Discrete(5), Dict([("b", VECTOR), ("a", Box(0, 1, (2, 2)))])),
        (Dict([("b", VECTOR), ("a", Box(0, 255, (4, 4, 3), np.uint8))]), Discrete(3, start=1)),
        (OneOf([Discrete(2), VECTOR]), Tuple([Discrete(2), MultiBinary(2)])),
    ],
)
def test_any_spaces_are_read_back_as_a_script_sees_them(folio, monkeypatch, spaces, suffix):
    played = Spaces(*spaces)
    spec = gym.envs.registration.EnvSpec("Spaces-v0", lambda: played, max_episode_steps=4, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    folio(f"record --env Spaces-v0 --episodes 3 --noise 0.3 --out played{suffix}")

    env = env_with(*spaces)
    episodes = read(f"played{suffix}", env)
    assert episodes.end.nonzero()[0].tolist() == [3, 5, 9] and episodes.terminal.nonzero()[0].tolist() == [5]
    assert episodes.vectors().tolist() == [common.flat(env.observations.convert(obs)).tolist() for obs in played.seen]
    for action, taken in zip(episodes.action, played.taken, strict=True):
        own = env.own_actions.to_env(action)
        assert gym.spaces.flatten(spaces[1], own).tolist() == gym.spaces.flatten(spaces[1], taken).tolist()


def test_noise_is_a_share_of_the_range_or_a_chance(folio):
    Path("steady.py").write_text("def middle(obs):\n    return [1, 3.5]\n\ndef first(obs):\n    return 1")
    folio(f"record {PROBE} --expert steady:middle --steps 600 --noise 0.2 --out box.h5")
    np.testing.assert_allclose(read("box.h5").action.std(0), [0.4, 0.3], rtol=0.1)
    discrete = """--env-kwargs '{"actions": "discrete"}'"""
    folio(f"record {PROBE} {discrete} --expert steady:first --steps 600 --noise 0.3 --out choices.h5")
    np.testing.assert_allclose(np.bincount(read("choices.h5").action) / 600, [0, 0.8, 0.1, 0.1], atol=0.04)
    with refused("discrete actions"):
        read_offline("choices.h5", None)


def test_pixels_are_recorded_as_bytes(folio):
    folio(f"record {PROBE} --pixels --episodes 1 --out frames.h5")
    folio(f"data frames.h5 {PROBE} --pixels")
    frames = read("frames.h5").obs
    assert frames.dtype == np.uint8 and frames.shape == (7, 45, 51, 3)
    assert frames[:, 0, 0, 0].tolist() == [*range(0, 210, 30)]


def test_a_file_is_overwritten_only_when_asked(folio, spy):
    Path("mine.h5").write_text("mine")
    with refused("mine.h5 exists", "--overwrite"):
        folio(f"record {PROBE} --out mine.h5")
    assert Path("mine.h5").read_text() == "mine" and not spy.actions
    folio(f"record {PROBE} --out mine.h5 --overwrite")
    assert read("mine.h5").end.sum() == 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_complete_episodes(folio, spy, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # importing dask_jobqueue replaces it
    spy.at_step[17] = lambda: signal.raise_signal(number)
    with refused("Stopped early"):
        folio(f"record {PROBE} --out part.h5")
    assert read("part.h5").end.nonzero()[0].tolist() == [6, 13]


def test_an_exception_keeps_the_complete_episodes_and_its_traceback(folio, spy):
    def fail():
        raise ConnectionError("lost the robot")

    spy.at_step[17] = fail
    with pytest.raises(ConnectionError, match="lost the robot"):
        folio(f"record {PROBE} --out part.h5")
    assert read("part.h5").end.nonzero()[0].tolist() == [6, 13]


def test_it_stops_with_no_progress_bar(folio, spy, monkeypatch):
    monkeypatch.setattr(record, "tqdm", partial(record.tqdm, disable=True))  # as TQDM_DISABLE=1 does
    spy.at_step[30] = die
    folio(f"record {PROBE} --episodes 3 --out three.h5")
    assert read("three.h5").end.sum() == 3


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_recording(folio, spy):
    spy.at_step[3] = lambda: Path("a.h5").write_text("mine") and None
    with refused("a-2.h5"):
        folio(f"record {PROBE} --episodes 2 --out a.h5")
    assert Path("a.h5").read_text() == "mine" and read("a-2.h5").end.sum() == 2


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--episodes 0", "at least 1"),
        ("--noise nan", "finite"),
        ("--out a.pkl", ".npz"),
        ("--out taken/a.h5", "Cannot write"),
        ("--env CartPole-v1 --noise 2", "probability"),
        ("--env MountainCar-v0", "no expert"),
        ("--env probe_envs:GraphProbe-v0", "Graph"),
        ("""--env-kwargs '{"actions": "unbounded"}' --noise 1""", "unbounded"),
    ],
)
def test_a_mistake_writes_nothing(folio, flags, phrase):
    Path("taken").touch()
    with refused(phrase):
        folio(f"record {PROBE} --out a.h5 {flags}")
    assert list(Path().iterdir()) == [Path("taken")]


@pytest.mark.slow
def test_an_exported_policy_is_recorded_and_both_scripts_learn_from_it(folio):
    score = GAIL.train("--algo bc --bc-epochs 2 --export")["return_mean"]
    folio(f"record {PROBE} --expert run/policy.pt2 --episodes 4 --out clone.hdf5")
    assert GAIL.train("--dataset clone.hdf5 --num-demos 0 --overwrite")["demo_episodes"] == 4
    assert SFBC.train("--dataset clone.hdf5 --run-dir other")["data_return_mean"] == pytest.approx(score, abs=1)
