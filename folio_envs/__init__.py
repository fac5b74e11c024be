"""The tasks that come with the scripts, and the standard benchmarks. Use one as `--env folio_envs:NAME-v0`."""

import gymnasium as gym

from .protocols import benchmark_protocol as benchmark_protocol
from .protocols import register_protocols

gym.register("Navigation-v0", f"{__name__}.navigation:Navigation", max_episode_steps=60)
gym.register("Flocking-v0", f"{__name__}.flocking:Flocking", max_episode_steps=200)
gym.register("PendulumNoVelocity-v0", f"{__name__}.pendulum_no_velocity:PendulumNoVelocity", max_episode_steps=200)
gym.register("CueRecall-v0", f"{__name__}.cue_recall:CueRecall")
gym.register("Point-v0", f"{__name__}.point:Point", max_episode_steps=30)
gym.register("Car-v0", f"{__name__}.car:Car", max_episode_steps=100)
gym.register("Stitch-v0", f"{__name__}.stitch:Stitch", max_episode_steps=30)
gym.register("TwoRoutes-v0", f"{__name__}.two_routes:TwoRoutes", max_episode_steps=40)
gym.register("Zigzag-v0", f"{__name__}.zigzag:Zigzag", max_episode_steps=100)
gym.register("PushT-v0", f"{__name__}.pusht:PushT", max_episode_steps=300)
gym.register("PushTCost-v0", f"{__name__}.pusht:PushT", max_episode_steps=300, kwargs={"cost": True})
gym.register("Drone-v0", f"{__name__}.drone.env:Drone")

register_protocols()
