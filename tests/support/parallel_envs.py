"""Environments that show whether several of them are kept apart, and that fail or hang on request."""

import multiprocessing
import os
import random
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import probe_envs
from gymnasium.spaces import Box
from probe_envs import Probe


def length_of(number):
    return 3 + 2 * number


def expert(obs):
    return float(obs[0] / 4 - obs[1] / 8)


def shaky(obs):
    return np.random.uniform(2, 3, 2)


def corner(obs):
    return [obs[0] / 4, 2]


class Numbered(gym.Env):
    """The observation is its own number and its step count, and the reward is the action."""

    opened = 0
    observation_space, action_space = Box(0, 100, (2,)), Box(-1, 1, (1,))

    def __init__(self, ending="truncated"):
        self.number, self.ending = Numbered.opened % 3, ending
        Numbered.opened += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.float32([self.number, 0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == length_of(self.number)
        ends = over and self.ending == "terminated", over and self.ending == "truncated"
        return np.float32([self.number, self.steps]), float(action[0]), *ends, {}


class GlobalDraws(Probe):
    """It pays a number from np.random or random, on some steps only."""

    metadata = {}

    def __init__(self, draw):
        super().__init__()
        self.draw = {"numpy": np.random.random, "gaussian": np.random.randn, "python": random.gauss}[draw]

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.draw() if self.steps != 2 else 0.0, *rest


class SelfSeeded(Probe):
    """It ignores the reset's seed, and draws its rewards' noise from a generator of its own."""

    metadata = {}

    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(0)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.own.normal(), *rest


class Levels(Probe):
    """It goes through four levels in turn, one an episode. Level k pays k more at each step."""

    metadata = {}

    def reset(self, *, seed=None, options=None):
        self.bonus = (self.bonus + 1) % 4
        return super().reset(seed=seed)


class OneWorld(Probe):
    """Its state belongs to the process, as with PyBullet's default client."""

    metadata = {}
    world = {}
    steps = property(lambda self: self.world["steps"], lambda self, steps: self.world.update(steps=steps))


class Nudge(gym.ObservationWrapper):
    """One step's observation is a little off, as a robot's would be."""

    def __init__(self, env, step):
        super().__init__(env)
        self.when = step

    def observation(self, obs):
        return obs + 1e-3 if self.unwrapped.steps == self.when else obs


class Weighed(Probe):
    """The second entry of its observation is a constant."""

    def __init__(self, mass):
        super().__init__()
        self.mass = mass

    def observe(self, space):
        return np.array([self.steps, self.mass], float)


class Failing(Probe):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def step(self, action):
        if self.steps == 4 and not Path("mended").exists():
            if self.how == "orphan":  # a simulator that has inherited the worker's pipe
                if pid := os.fork():
                    Path("simulator").write_text(str(pid))
                else:
                    time.sleep(600)
            return 1 / 0 if self.how == "raise" else os._exit(7)
        return super().step(action)


class Gated(Probe):
    """From its tenth step on, it waits while there is a file named gate."""

    def step(self, action):
        while len(probe_envs.spy.actions) >= 9 and Path("gate").exists():
            Path("waiting").touch()
            time.sleep(0.02)
        return super().step(action)


class SlowToClose(Gated):
    """A worker's takes three seconds to close, and then leaves a file."""

    def close(self):
        if multiprocessing.parent_process():
            time.sleep(3)
            Path(f"closed-{os.getpid()}").touch()


for env in (SelfSeeded, Weighed, Numbered, GlobalDraws, Levels, OneWorld, Failing, Gated, SlowToClose):
    gym.register(f"{env.__name__}-v0", env)
