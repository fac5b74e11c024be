"""The tasks that come with the scripts. Use one as `--env folio_envs:NAME-v0`."""

import gymnasium as gym

gym.register("Navigation-v0", f"{__name__}.navigation:Navigation", max_episode_steps=60)
gym.register("Flocking-v0", f"{__name__}.flocking:Flocking", max_episode_steps=200)
