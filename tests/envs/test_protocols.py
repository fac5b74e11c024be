"""The benchmarks' ids follow their protocols, and replay an episode bit for bit from its seed and actions."""

import hashlib
import math
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from PIL import Image

from folio_envs._opengl import choose_backend
from folio_envs.protocols import ATARI_100K_GAMES, DMC_TASKS

choose_backend()  # during collection, before another test imports shimmy, and with it dm_control

BOXING, CRAFTER = "atari100k/Boxing-v0", "crafter-v0"
WALKER, PIXEL_WALKER = "dmc/walker-walk-v0", "dmc-pixels/walker-walk-v0"
TASKS = [(domain, task) for domain, tasks in DMC_TASKS.items() for task in tasks]
TESTS = Path(__file__).resolve().parents[1]


@pytest.fixture
def make():
    """Opens an id until the test ends, or skips the test for want of a package or of OpenGL."""

    def open_env(name, **kwargs):
        try:
            return stack.enter_context(gym.make(f"folio_envs:{name}", **kwargs))
        except gym.error.DependencyNotInstalled as error:
            pytest.skip(str(error))

    with ExitStack() as stack:
        yield open_env


def fingerprint(env, seed, steps):
    """A hash of every observation and reward under random actions, which are the same for every seed."""
    env.action_space.seed(0)
    obs, _ = env.reset(seed=seed)
    digest = hashlib.sha256(gym.spaces.flatten(env.observation_space, obs).tobytes())
    for _ in range(steps):
        action = env.action_space.sample()
        obs, reward, terminated, truncated, _ = env.step(np.clip(action, -1, 1) if action.shape else action)
        assert obs in env.observation_space
        digest.update(gym.spaces.flatten(env.observation_space, obs).tobytes() + repr(reward).encode())
        if env.render_mode:
            env.render()
        if terminated or truncated:
            break
    return digest.hexdigest()


def python(code, **variables):
    """What the code prints in a fresh process."""
    folders = (TESTS.parent, TESTS / "support", TESTS / "envs")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))} | variables
    done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def failure_to_open(name, prelude="", **variables):
    attempt = f"try: gym.make('folio_envs:{name}')\nexcept gym.error.DependencyNotInstalled as error: print(error)"
    return python(f"import sys, gymnasium as gym\n{prelude}\n{attempt}", **variables)


# ---- Registering and opening ----


def test_the_ids_are_registered_without_their_packages():
    heavy = {"ale_py", "crafter", "dm_control", "mujoco", "shimmy", "torch"}
    assert python(f"import sys, folio_envs; print(sys.modules.keys() & {heavy})") == "set()"
    namespaces = [spec.namespace for spec in gym.registry.values()]
    assert [namespaces.count(name) for name in ("atari100k", "dmc", "dmc-pixels")] == [26, 51, 51]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, package, extra",
    [
        (BOXING, "ale_py", "atari"),
        (CRAFTER, "crafter", "crafter"),
        (WALKER, "dm_control", "dmc"),
        ("ogbench/scene-task1-v0", "ogbench", "ogbench"),
    ],
)
def test_a_missing_package_gives_the_command_that_installs_it(name, package, extra):
    assert f'pip install ".[{extra}]"' in failure_to_open(name, f"sys.modules['{package}'] = None")


@pytest.mark.slow
def test_without_opengl_states_open_and_pixels_name_the_remedy(make):
    make(WALKER)
    assert failure_to_open(WALKER, MUJOCO_GL="disable") == ""
    assert "MUJOCO_GL=egl" in failure_to_open(PIXEL_WALKER, MUJOCO_GL="disable")


@pytest.mark.parametrize(
    "name, setting, value",
    [
        (BOXING, "frame_skip", 0),
        (BOXING, "noop_max", -1),
        (BOXING, "repeat_action_probability", 2),
        (BOXING, "full_action_space", "false"),
        (CRAFTER, "size", 8),
        (WALKER, "camera", 2),
        (PIXEL_WALKER, "size", 64.5),
    ],
)
def test_a_setting_out_of_range_is_named(make, name, setting, value):
    with pytest.raises(gym.error.InvalidBound, match=setting):
        make(name, **{setting: value})


@pytest.mark.parametrize(
    "package, name, actions", [("minigrid", "MiniGrid-Empty-8x8-v0", 7), ("popgym", "popgym-RepeatPreviousEasy-v0", 4)]
)
def test_suites_that_register_their_own_ids(package, name, actions):
    pytest.importorskip(package)
    with gym.make(f"{package}:{name}") as env:
        assert env.action_space.n == actions


# ---- Atari 100k ----


def test_every_game_has_its_rom():
    roms = pytest.importorskip("ale_py.roms")
    games = {gym.spec(f"atari100k/{game}-v0").kwargs["game"] for game in ATARI_100K_GAMES}
    assert len(games) == 26 and games <= set(roms.get_all_rom_ids())


def test_an_atari_step_is_four_frames_pooled_and_resized(make):
    env = make(BOXING, render_mode="rgb_array")
    ale = env.unwrapped.ale
    assert ale.getFloat("repeat_action_probability") == 0 and ale.getInt("max_num_frames_per_episode") == 108_000
    assert env.metadata["render_fps"] == 15

    def shrink(screen):
        return np.array(Image.fromarray(screen).resize((64, 64), Image.Resampling.BILINEAR))

    obs, _ = env.reset(seed=0)
    assert np.array_equal(obs, shrink(env.render()))

    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(150)]
    start = ale.cloneState()
    steps = [env.step(action) for action in actions]
    ale.restoreState(start)
    for action, (obs, reward, *_) in zip(actions, steps, strict=True):
        frames = [(ale.act(ale.getMinimalActionSet()[action]), ale.getScreenRGB()) for _ in range(4)]
        rewards, screens = zip(*frames, strict=True)
        assert reward == sum(rewards) and np.array_equal(obs, shrink(np.maximum(screens[2], screens[3])))
    assert any(reward for _, reward, *_ in steps)


def test_atari_noops_include_both_ends_and_the_frame_limit_truncates(make):
    env = make("atari100k/Pong-v0", noop_max=2, max_num_frames_per_episode=10)
    assert env.action_space.n == 6  # the minimal set
    env.reset(seed=0)
    assert {env.reset()[1]["episode_frame_number"] for _ in range(15)} == {0, 1, 2}

    truncated = False
    while not truncated:
        _, _, terminated, truncated, info = env.step(0)
        assert not terminated
    assert info["episode_frame_number"] == 10


def test_a_lost_life_does_not_end_an_atari_episode(make):
    env = make("atari100k/Breakout-v0")
    env.reset(seed=0)
    lives, terminated = set(), False
    while not terminated:
        _, _, terminated, _, info = env.step(1)  # FIRE serves, and the paddle stays where it is
        lives.add(info["lives"])
    assert lives == {5, 4, 3, 2, 1, 0}


# ---- Crafter ----


def test_the_achievement_score_is_a_geometric_mean_of_percentages(make):
    summarise = make(CRAFTER).get_wrapper_attr("summarise_scores")
    names = [f"achievement_{name}" for name in sys.modules["crafter"].constants.achievements]
    assert len(names) == 22
    assert summarise(dict.fromkeys(names, 0.0))["achievement_score"] == 0
    assert summarise(dict.fromkeys(names, 1.0))["achievement_score"] == pytest.approx(100)

    means = dict.fromkeys(names[:11], 0.03) | dict.fromkeys(names[11:], 0.24) | {"other": 7.0}
    assert summarise(means) == means | {"achievement_score": pytest.approx(math.sqrt(4 * 25) - 1)}


def test_crafter_scores_achievements_and_only_death_terminates(make):
    assert gym.spec(CRAFTER).max_episode_steps == 10_000
    env = make(CRAFTER, max_episode_steps=3, render_mode="rgb_array")
    env.reset(seed=0)
    game = env.unwrapped.game
    player, do = game._player, game.action_names.index("do")

    for expected_reward in (1, 0):  # only the first tree is an achievement
        game._world[player.pos + player.facing] = "tree"
        obs, reward, terminated, truncated, info = env.step(do)
        assert (reward, terminated, truncated) == (expected_reward, False, False)
        assert info["episode_scores"]["achievement_collect_wood"] == sum(info["episode_scores"].values()) == 1
    assert obs.shape == (64, 64, 3) and np.array_equal(obs, env.render())

    assert env.step(0)[2:4] == (False, True)
    player.health = 0
    assert env.unwrapped.step(0)[1:4] == (-0.9, True, False)


@pytest.mark.slow
def test_crafter_despawns_the_same_creatures_every_time(make):
    """A random player dies before the choice shows in its view, so this one is kept alive, and the map is compared."""
    env = make(CRAFTER)

    def maps():
        env.reset(seed=0)
        for _ in range(600):
            env.unwrapped.game._player.health = 9
            yield env.step(0)[4]["semantic"]

    assert np.array_equal(list(maps()), list(maps()))


# ---- DeepMind Control ----


def test_the_tasks_are_the_whole_suite(make):
    make(WALKER)
    assert set(TASKS) == set(sys.modules["dm_control.suite"].ALL_TASKS)


def test_states_and_rewards_are_the_suites_own(make):
    env, cartpole = make(WALKER), make("dmc/cartpole-balance-v0")
    assert (env.metadata["render_fps"], cartpole.metadata["render_fps"]) == pytest.approx((40, 100))
    shapes = {key: space.shape for key, space in env.observation_space.items()}
    assert shapes == {"height": (1,), "orientations": (14,), "velocity": (9,)}

    original = sys.modules["dm_control.suite"].load("walker", "walk", {"random": 3})
    original.reset()
    env.reset(seed=3)
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 6)):
        obs, reward, *_ = env.step(action)
        expected = original.step(action)
        assert reward == expected.reward and obs in env.observation_space
        assert all(np.array_equal(obs[key], np.float32(value).ravel()) for key, value in expected.observation.items())


def test_the_suites_time_limit_truncates_after_1000_steps(make):
    env = make("dmc/cartpole-balance-v0")
    env.reset(seed=0)
    assert [env.step(np.zeros(1))[2:4] for _ in range(1000)] == [(False, False)] * 999 + [(False, True)]


@pytest.mark.parametrize("task, camera", [("walker-walk", 0), pytest.param("quadruped-run", 2, marks=pytest.mark.slow)])
def test_pixels_come_from_the_protocols_camera(make, task, camera):
    env = make(f"dmc-pixels/{task}-v0", render_mode="rgb_array")
    obs, _ = env.reset(seed=0)
    assert np.array_equal(obs, env.unwrapped.physics.render(64, 64, camera)) and obs.std() > 10
    assert env.render().shape == (256, 256, 3)


@pytest.mark.slow
@pytest.mark.parametrize("domain, task", TASKS)
def test_a_task_keeps_nothing_from_earlier_episodes(make, domain, task):
    fresh, used = make(f"dmc/{domain}-{task}-v0"), make(f"dmc/{domain}-{task}-v0")
    assert fingerprint(used, 2, 10) != fingerprint(used, 1, 10) == fingerprint(fresh, 1, 10)


# ---- Resuming ----


@pytest.mark.slow
@pytest.mark.parametrize("name, steps", [(BOXING, 300), (CRAFTER, 300), (WALKER, 10), (PIXEL_WALKER, 10)])
def test_an_episode_replays_in_a_fresh_process(make, name, steps):
    """Whatever was played before, whether or not it is rendered, and under any hash seed."""
    env = make(name, render_mode="rgb_array")
    other, expected = fingerprint(env, 2, steps), fingerprint(env, 1, steps)
    assert other != expected

    code = f"from test_protocols import *\nwith gym.make('{name}') as env: print(fingerprint(env, 1, {steps}))"
    assert [python(code, PYTHONHASHSEED=seed) for seed in "12"] == [expected, expected]


@pytest.mark.slow
@pytest.mark.parametrize("name, fps", [(BOXING, 15), (CRAFTER, 5), (WALKER, 40), (PIXEL_WALKER, 40)])
def test_dreamer_v3_trains_resumes_exactly_and_records_a_video(make, name, fps):
    from scripts import DREAMER_V3, same_weights  # here, so that the processes above need no torch

    make(name, render_mode="rgb_array")
    flags = f"--env folio_envs:{name} --prefill 4 --update-every 2 --eval-every 0 --eval-episodes 1 --log-every 2"
    DREAMER_V3.train(f"{flags} --total-timesteps 7", max_episode_steps=12)
    Path("early.pt").write_bytes(Path("run/last.pt").read_bytes())
    DREAMER_V3.train(f"{flags} --total-timesteps 11 --video", max_episode_steps=12)
    DREAMER_V3.train(f"{flags} --total-timesteps 11 --run-dir whole", max_episode_steps=12)
    assert same_weights("run/last.pt", "whole/last.pt") and not same_weights("run/last.pt", "early.pt")

    with imageio.get_reader("run/video.mp4") as video:
        assert video.get_meta_data()["fps"] == fps and video.count_frames() == 13
        assert video.get_data(12).std() > 10
