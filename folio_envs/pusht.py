"""Push-T on the gym-pusht package, with the observations of Diffusion Policy's recording.

The task is from Florence et al., Implicit Behavioral Cloning, as adapted by Chi et al., Diffusion Policy, RSS 2023.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from ._checks import needs_extra, require_boolean

with needs_extra("pusht", "gym-pusht"):
    from gym_pusht.envs import PushTEnv

# The recording's nine points, in the block's own frame. The package gives the eight corners instead.
KEYPOINTS = np.array([
    (9.27, 90.02), (-60.99, -1.19), (60.91, -1.39), (-0.27, 25.54), (-14.06, 122.81),
    (39.00, 32.86), (-39.95, 32.73), (-16.82, 62.87), (23.54, -1.70),
])  # fmt: skip


class PushT(gym.Env):
    """Push a T-shaped block onto its outline. An action is the position that the round agent should move to.

    Observation: `agent_pos`, and either the block's `keypoint`s or, with `images`, the 96 x 96 picture `img`.
    Reward: min(1, coverage / 0.95), where coverage is the share of the outline that the block covers.
    Coverage above 0.95 is success, and terminates. The benchmark's score is an episode's largest reward.
    That reward pays more for stopping just short of success, for ever. So for RL, `cost` takes 1 off every reward.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, images: bool = False, cost: bool = False, render_mode: str | None = None) -> None:
        require_boolean("images", images)
        require_boolean("cost", cost)
        self.images = images
        self.cost = cost
        self.render_mode = render_mode
        self.game = PushTEnv("pixels" if images else "state", visualization_width=384, visualization_height=384)

        block = {"img": Box(0, 255, (96, 96, 3), np.uint8)} if images else {"keypoint": Box(-np.inf, np.inf, (9, 2))}
        self.observation_space = Dict({"agent_pos": Box(-np.inf, np.inf, (2,)), **block})
        self.action_space = Box(0, 512, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """options["state"] is a row of the recording's `state`: the agent's x and y, and the block's x, y and angle."""
        super().reset(seed=seed)
        self.game.np_random = self.np_random
        self.max_reward = 0.0
        shown, _ = self.game.reset()

        if options and "state" in options:
            state = np.asarray(options["state"], float).tolist()
            self.game._setup()  # forget the contacts of the random start
            self.game.block.angle = state[4]  # first: it turns about the centre of mass, which moves its position
            self.game._set_state(state)
            shown = self.game.get_obs()
        return self.observe(shown), {"coverage": self.game._get_coverage()}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        shown, reward, success, _, info = self.game.step(np.asarray(action, float))
        self.max_reward = max(self.max_reward, float(reward))

        scores = {"max_reward_mean": self.max_reward}  # named for what it is in a result, the mean over episodes
        info = {"is_success": bool(success), "coverage": info["coverage"], "episode_scores": scores} | scores
        return self.observe(shown), float(reward - 1 if self.cost else reward), bool(success), False, info

    def observe(self, shown: np.ndarray) -> dict[str, np.ndarray]:
        obs = {"agent_pos": np.array(self.game.agent.position, np.float32)}
        if self.images:
            return obs | {"img": shown}

        cos, sin = np.cos(self.game.block.angle), np.sin(self.game.block.angle)
        keypoints = KEYPOINTS @ np.array([[cos, sin], [-sin, cos]]) + np.array(self.game.block.position)
        return obs | {"keypoint": keypoints.astype(np.float32)}

    def render(self) -> Any:
        """Larger than `img`, and with a cross at the latest action, which an observation must not show."""
        return self.game.render() if self.render_mode == "rgb_array" else None
