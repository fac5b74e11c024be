"""Helpers for the tests of flocking and of the imitation scripts."""

import gymnasium as gym
import numpy as np
from probe_envs import Probe

import common
from folio_envs.flocking import Flocking as flock


def placed(positions, velocities, **kwargs):
    env = flock(n_agents=len(positions), **kwargs)
    return env, *env.reset(seed=0, options={"positions": positions, "velocities": velocities})


def shift_matrix(graph):
    matrix = np.zeros((len(graph.nodes),) * 2)
    matrix[tuple(graph.edge_links.T)] = graph.edges[:, 0]
    return matrix


def small_swarm(script, flags="", **env_kwargs):
    """An untrained agent and its environment, with 12 robots unless told otherwise."""
    args = script.args(f"--env folio_envs:Flocking-v0 {flags}", **{"n_agents": 12} | env_kwargs)
    env = common.make_env(args)
    return script.module.DAgger(env.observation_space, env.action_space, args), env


class Shared(Probe):
    """Every copy drives one simulator, as with PyBullet's default client: they share the count of steps."""

    metadata = {}
    world = {}
    steps = property(lambda self: self.world["steps"], lambda self, steps: self.world.update(steps=steps))


gym.register("Shared-v0", Shared)
