"""The same few rows in each layout of demonstrations and offline data."""

import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import common

# Three episodes in an environment whose limit is 4 steps: it runs out, terminates after 2, and runs out.
OBS, ACTIONS, REWARDS = np.arange(20.0).reshape(10, 2), np.linspace([-1, 2], [3, 5], 10), np.arange(10.0)
TERMINAL, END = np.arange(10) == 5, np.isin(np.arange(10), [3, 5, 9])
VECTOR = Box(-99, 99, (2,))
EPISODES = np.split(np.arange(10), [4, 6])
FRAMES = (
    np.uint8([[20 * row + 30, 100, 220 - 20 * row] for row in range(10)])[:, None, None].repeat(64, 1).repeat(96, 2)
)
BARE = {"observations": OBS, "actions": ACTIONS}
D4RL = BARE | {"rewards": REWARDS, "terminals": TERMINAL, "timeouts": END & ~TERMINAL}
LAYOUTS = {
    "d4rl": D4RL,
    "columns and floats": {key: value.reshape(10, -1).astype(float) for key, value in D4RL.items()},
    "both flags": D4RL | {"timeouts": END},
    "no last flag": D4RL | {"timeouts": np.arange(10) == 3},
    "no timeouts": BARE | {"rewards": REWARDS, "terminals": TERMINAL},
    "d3rlpy": BARE | {"rewards": REWARDS, "terminals": 1.0 * TERMINAL, "episode_terminals": 1.0 * END, "version": 1},
    "d3rlpy with two terminals": D4RL | {"terminals": np.isin(np.arange(10), [4, 5]), "episode_terminals": END},
    "gymnasium": BARE | {"rewards": REWARDS, "terminations": TERMINAL, "truncations": END & ~TERMINAL},
    "final observations": D4RL | {"observations": np.insert(OBS, [4, 6, 10], -1, 0)},
    "a Tuple's entries": {key: rows for key, rows in D4RL.items() if key != "observations"}
    | {"observations/1": OBS[:, 1], "observations/0": OBS[:, :1]},
    "jumps": D4RL | {"timeouts": np.arange(10) == 9, "next_observations": OBS + np.where(END[:, None], 50, 2)},
    "diffusion policy": {"state": OBS, "action": ACTIONS, "reward": REWARDS, "episode_ends": [4, 6, 10]},
    "baselines": {"obs": OBS, "actions": ACTIONS, "rewards": REWARDS, "episode_starts": np.roll(END, 1)},
    "imitation": {
        "obs": np.insert(OBS, [4, 6, 10], -1, 0),
        "acts": ACTIONS,
        "rews": REWARDS,
        "indices": [4, 6],
        "terminal": [True] * 3,
    },
}

BAD_FILES = [  # each writes to a path, after write_both("good", D4RL)
    (lambda path: path.write_bytes(b""), "not HDF5 or .npz"),
    (lambda path: path.write_bytes(pickle.dumps(D4RL)), "Pickles"),
    (lambda path: torch.save({"observations": torch.zeros(1)}, path), "observations is missing"),
    (lambda path: path.write_bytes(Path("good.hdf5").read_bytes()[:1500]), "damaged"),
    (lambda path: path.write_bytes(Path("good.hdf5").read_bytes().replace(b"SNOD", bytes(4))), "damaged"),
    (lambda path: path.write_bytes(Path("good.npz").read_bytes().replace(OBS.tobytes(), bytes(160))), "damaged"),
]


def write_both(stem, arrays):
    """As .npz and as HDF5, each with the kind of extra entry that real files have."""
    np.savez(f"{stem}.npz", **arrays, infos=np.array([{}]))
    with h5py.File(f"{stem}.hdf5", "w") as file:
        file.update(arrays | {"metadata/algorithm": b"SAC"})


def write_minari(name, observe=lambda obs: obs, **settings):
    minari = pytest.importorskip("minari")
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=observe(np.vstack([OBS[rows], [-1, -1]])),
            actions=ACTIONS[rows],
            rewards=list(REWARDS[rows]),
            terminations=list(1.0 * TERMINAL[rows]),
            truncations=list(D4RL["timeouts"][rows]),
        )
        for rows in EPISODES
    ]
    spaces = {"observation_space": Box(-99, 99, (2,), np.float64), "action_space": Box(-9, 9, (2,), np.float64)}
    with warnings.catch_warnings(action="ignore"):  # of the descriptions that it lacks
        minari.create_dataset_from_buffers(name, episodes, **spaces | settings)


class Spaces(gym.Env):
    """It shows random observations from any space, and pays 1 a step. Every second episode terminates early."""

    def __init__(self, observation_space=VECTOR, action_space=VECTOR):
        self.observation_space, self.action_space = observation_space, action_space
        self.seen, self.taken, self.episodes = [], [], 0

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps, self.episodes = 0, self.episodes + 1
        self.obs = self.observation_space.sample()
        return self.obs, {"expert_action": self.action_space.sample()}

    def step(self, action):
        self.seen.append(self.obs)
        self.taken.append(action)
        self.steps, self.obs = self.steps + 1, self.observation_space.sample()
        terminated = self.steps == 2 and self.episodes % 2 == 1
        return self.obs, 1.0, terminated, False, {"expert_action": self.action_space.sample()}


def env_with(observation_space=VECTOR, action_space=VECTOR, limit=4):
    """As `common.make_env` would open it."""
    spec = gym.envs.registration.EnvSpec("Spaces-v0", Spaces, max_episode_steps=limit, disable_env_checker=True)
    env = gym.make(spec, observation_space=observation_space, action_space=action_space)
    return common.Recorder(env, common.RunArgs())


def assert_the_episodes(episodes, obs=OBS, reward=REWARDS):
    found = episodes.vectors(), episodes.action, episodes.reward, episodes.terminal, episodes.end
    for column, expected in zip(found, (obs, ACTIONS, reward, TERMINAL, END), strict=True):
        np.testing.assert_allclose(column, expected, rtol=1e-6)
        assert column.shape == expected.shape
