import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env


def scene(*pillars):
    """The robot at the origin, facing a goal 5 metres along the x axis."""
    env = gym.make("folio_envs:Navigation-v0", render_mode="rgb_array").unwrapped
    env.reset(seed=0)
    env.heading, env.goal, env.pillars = 0.0, 5 + 0j, np.array(pillars, complex)
    return env


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_it_passes_gymnasiums_checker():
    env = scene()
    check_env(env)
    assert env.render().shape == (224, 288, 3)


def test_progress_pays_and_the_goal_ends_the_episode():
    env = scene()
    outcomes = [env.step([0.25, 0]) for _ in range(19)]
    assert [reward for _, reward, *_ in outcomes] == pytest.approx([0.25] * 18 + [1.25])
    assert [(end, info["is_success"]) for _, _, end, _, info in outcomes] == [(False, False)] * 18 + [(True, True)]


def test_the_goal_is_in_the_robots_frame():
    obs = scene().step([0, 0.5])[0]
    np.testing.assert_allclose(obs["goal"], [5 * np.cos(0.5), -5 * np.sin(0.5)], rtol=1e-6)


def test_a_pillar_blocks_the_move():
    env = scene(1.0)
    assert not env.step([0.3, 0])[4]["collision"]
    _, reward, terminated, _, info = env.step([0.3, 0])
    assert (reward, terminated, info["collision"], env.position) == (0, False, True, 0.3)


def test_the_camera_shows_near_pillars_large_and_on_their_side():
    def filled(*pillars):
        return np.abs(scene(*pillars).camera().astype(int) - scene().camera()).sum((0, 2))

    assert filled(1 + 0.8j)[:8].any() and not filled(1 + 0.8j)[8:].any()
    assert filled(1.0).max() > filled(3.0).max() > 0 and not filled(-1.0).any()
    assert filled(1.0, 3.0).tolist() == filled(1.0).tolist()
