"""OGBench's manipulation tasks, on its makers' package, each as a single task with rewards."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.spaces import Box

from ._checks import needs_extra
from ._opengl import choose_backend, needs_opengl

choose_backend()
with needs_opengl(), needs_extra("ogbench", "ogbench"):
    from ogbench.relabel_utils import relabel_dataset


class SingleTask(gym.Env):
    """Goes in front of one of the package's classes.

    The reward is minus the number of the task's parts that are unmet, or if `sparse`, -1 until all are met.
    """

    # Opening a copy takes as long as an episode, so an evaluation plays in one.
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20, "independent": False}
    action_space: Any = None  # the package's is a property, whose new Box is never seeded
    _renderer: Any  # the package's

    def __init__(self, domain: str, sparse: bool, render_mode: str | None, **kwargs: Any) -> None:
        self.domain = domain
        self.sparse = sparse
        self.render_mode = render_mode
        self.action_space = Box(-1, 1, (5,))
        super().__init__(**kwargs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """The package's reset takes random actions, which leave a trace in the solver's warm start."""
        if seed is not None:
            self.action_space.seed(seed)
        return super().reset(seed=seed, options=options)

    def compute_reward(self) -> float:
        reward = super().compute_reward()  # type: ignore[misc]
        return max(reward, -1.0) if self.sparse else reward

    def close(self) -> None:
        """The package leaves its renderer open, and that fails with a traceback when Python exits."""
        if self._renderer is not None:
            self._renderer.close()

    def label_states(self, states: dict[str, np.ndarray]) -> np.ndarray:
        """This task's reward for each row of a recording's `qpos` and `button_states`."""
        labelled = dict(states)
        relabel_dataset(self.domain, self, labelled)
        return labelled["rewards"].clip(min=-1) if self.sparse else labelled["rewards"]


def make_task(domain: str, task: int, sparse: bool, render_mode: str | None = None) -> gym.Env:
    spec = gym.spec(f"{domain}-singletask-task{task}-v0")
    theirs: Any = load_env_creator(str(spec.entry_point))
    return type(theirs.__name__, (SingleTask, theirs), {})(domain, sparse, render_mode, **spec.kwargs)
