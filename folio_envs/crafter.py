"""Crafter (Hafner, Benchmarking the Spectrum of Agent Capabilities) under Gymnasium's API, with its score."""

from collections.abc import Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from ._checks import needs_extra, require_boolean, require_whole

with needs_extra("crafter", "crafter"):
    import crafter

SCORE_NAMES = {name: f"achievement_{name}" for name in crafter.constants.achievements}
TILES = 9  # along each side of the image


def achievement_score(success_rates: Sequence[float]) -> float:
    """exp(mean ln(1 + s_i)) - 1, in percent, where s_i is achievement i's success rate in percent."""
    percentages = 100 * np.asarray(success_rates)
    return float(np.expm1(np.log1p(percentages).mean()))


class RepeatableGame(crafter.Env):
    """The package's game, changed so that a seed and the actions determine an episode."""

    def start(self, seed: int) -> np.ndarray:
        """The package takes a seed only at construction, and mixes it with a count of episodes."""
        self._seed = seed
        self._episode = 0
        return self.reset()

    def _balance_chunk(self, chunk: tuple[int, ...], objs: Iterable[Any]) -> None:
        """The creature that despawns is drawn by index from a set, whose order depends on memory addresses."""
        super()._balance_chunk(chunk, sorted(objs, key=lambda obj: tuple(obj.pos)))


class Crafter(gym.Env):
    """Observation: an RGB image. Action: one of 17. Only the player's death terminates an episode.
    Reward: 1 for a step that unlocks an achievement, plus a tenth of the change in health.
    Info: the package's own. Its `episode_scores` are 1 for each achievement unlocked so far, and 0 for the others.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # the speed of the package's own viewer

    def __init__(self, size: int = 64, reward: bool = True, render_mode: str | None = None) -> None:
        require_whole("size", size, 2 * TILES)
        require_boolean("reward", reward)

        self.game = RepeatableGame(size=size, reward=reward, length=None, seed=0)  # the id adds the time limit
        self.render_mode = render_mode
        self.observation_space = Box(0, 255, (size, size, 3), np.uint8)
        self.action_space = Discrete(len(self.game.action_names))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.frame = self.game.start(int(self.np_random.integers(2**31 - 1)))
        return self.frame.copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.frame, reward, _, info = self.game.step(int(action))
        info["player_pos"] = info["player_pos"].copy()  # the package hands out its own array
        info["episode_scores"] = {SCORE_NAMES[name]: float(count > 0) for name, count in info["achievements"].items()}
        return self.frame.copy(), float(reward), info["discount"] == 0, False, info

    def render(self) -> Any:
        """The latest observation. Drawing anew would change the episode: night's noise uses the world's generator."""
        return self.frame.copy() if self.render_mode == "rgb_array" else None

    def summarise_scores(self, means: dict[str, float]) -> dict[str, float]:
        """The means of the episode scores are the success rates, from which the benchmark's score follows."""
        success_rates = [means[name] for name in SCORE_NAMES.values()]
        return {"achievement_score": achievement_score(success_rates)} | means
