"""Atari 100k, with the settings of DreamerV3 (Hafner et al., Mastering Diverse Domains through World Models).

Gymnasium's AtariPreprocessing is not used: it resizes with OpenCV's area filter and never takes zero no-ops.
"""

from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from ._checks import needs_extra, require_boolean, require_whole

with needs_extra("atari", "ale-py"):
    import ale_py
    from ale_py.env import AtariEnv

FRAMES_PER_SECOND = 60


def make_atari(
    game: str,
    size: int = 64,
    frame_skip: int = 4,
    noop_max: int = 30,
    repeat_action_probability: float = 0.0,
    full_action_space: bool = False,
    max_num_frames_per_episode: int = 108_000,
    render_mode: str | None = None,
) -> gym.Env:
    """A step is a decision: `frame_skip` frames, whose rewards are summed and whose last two screens are max-pooled."""
    require_whole("size", size, 1)
    require_whole("frame_skip", frame_skip, 1)
    require_whole("noop_max", noop_max, 0)
    require_whole("max_num_frames_per_episode", max_num_frames_per_episode, noop_max + frame_skip, 2**31 - 1)
    require_boolean("full_action_space", full_action_space)
    if not isinstance(repeat_action_probability, Real) or not 0 <= repeat_action_probability <= 1:
        raise gym.error.InvalidBound("repeat_action_probability must lie between 0 and 1.")

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # or each new emulator prints a banner
    env: gym.Env = NoopStartAtari(
        noop_max,
        game=game,
        frameskip=1,
        repeat_action_probability=float(repeat_action_probability),
        full_action_space=full_action_space,
        max_num_frames_per_episode=max_num_frames_per_episode,
        render_mode=render_mode,
    )
    env.metadata = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND / frame_skip}

    if frame_skip > 1:
        env = gym.wrappers.MaxAndSkipObservation(env, frame_skip)
    return BilinearResize(env, size)


class NoopStartAtari(AtariEnv):
    """Begins with 0 to `noop_max` frames of no action. Without sticky actions, nothing else varies between episodes."""

    def __init__(self, noop_max: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        gym.utils.EzPickle.__init__(self, noop_max, **kwargs)
        self.noop_max = noop_max

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        _, info = super().reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(self.noop_max + 1)):
            self.ale.act(ale_py.Action.NOOP)
            if self.ale.game_over():
                self.ale.reset_game()
        return self._get_obs(), {**info, **self._get_info()}


class BilinearResize(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """To a square, with Pillow's bilinear filter."""

    def __init__(self, env: gym.Env, size: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, size=size)
        super().__init__(env)
        self.size = size
        self.observation_space = Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, screen: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(screen).resize((self.size, self.size), Image.Resampling.BILINEAR))
