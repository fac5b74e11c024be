"""Experts: loading and asking one, and scripted controllers for Gymnasium's classic tasks.

Use one of those as `--expert folio_envs.experts:pendulum`. It reads its task's own observation, before any --wrappers.
"""

import copy
import importlib
from collections.abc import Iterable
from functools import reduce
from itertools import takewhile
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from ._common import common, require

SCRIPTED = {"Pendulum-v1": "pendulum", "CartPole-v1": "cartpole", "Acrobot-v1": "acrobot"}
EXPERT_FLAGS = "--expert module:function or --expert FILE.pt2"


def pendulum(obs: np.ndarray) -> float:
    """Pump energy until the rod would just reach the top; near the top, balance it."""
    cos, sin, speed = obs
    energy = 0.5 * speed**2 + 15 * (cos - 1)  # 0 when at rest on top
    torque = -(10 * np.arctan2(sin, cos) + 2 * speed) if cos > 0.85 else -0.5 * energy * speed
    return float(np.clip(torque, -2, 2))


def cartpole(obs: np.ndarray) -> int:
    """Push the cart under the pole."""
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def acrobot(obs: np.ndarray) -> int:
    """Push the elbow the way that it is already turning."""
    return 2 if obs[-1] > 0 else 0


def scripted(env_id: str) -> str:
    """The name of a task's controller, or nothing."""
    return f"{__name__}:{SCRIPTED[env_id]}" if env_id in SCRIPTED else ""


def from_info(key: str) -> common.Player:
    """A player that takes the action in info[key]."""

    def act(envs: common.Batch, state: Any) -> tuple[Tensor, Any]:
        return torch.tensor(np.array([env.info[key] for env in envs])), state

    return common.Player(act, {})


def numbers(value: Any) -> np.ndarray:
    return np.array(value.tolist() if isinstance(value, Tensor) else value, dtype=float)


def wrappers_of(env: common.Recorder) -> list[gym.Wrapper]:
    """Those that --wrappers name, from the outermost inwards."""
    above: list[gym.Wrapper] = []
    layer: gym.Env = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, common.env.wrappers.KeepObservation) and layer.key == "unwrapped_obs":
            return above[-len(env.args.wrappers) :]
        above.append(layer)
        layer = layer.env
    return []


def changes_actions(wrapper: gym.Wrapper) -> bool:
    return wrapper.action_space != wrapper.env.action_space and not isinstance(wrapper, gym.wrappers.ClipAction)


def may_relabel(wrapper: gym.Wrapper) -> bool:
    """Whether it might give an info["expert_action"] of its own: Gymnasium's code never does."""
    return not type(wrapper).reset.__module__.startswith("gymnasium.")


class Expert:
    """Labels the state that `env` is in now. `files` are the ones that it was read from.

    `name` is module:function, FILE.pt2, or empty for info["expert_action"]. `flags` are the script's other ways.
    """

    def __init__(self, name: str, env: common.Recorder, flags: str = EXPERT_FLAGS, trial: bool = True) -> None:
        self.env = env
        self.name = f"--expert {name}" if name else 'info["expert_action"]'
        self.flags = flags
        self.files: list[Path] = []
        self.memory: dict[str, Tensor] = {}

        # Where info keeps the observation that it reads. With None, it reads the one that the learner sees.
        self.key = "replaced_obs" if env.kept_space("replaced_obs") is not None else None

        if name.endswith(".pt2"):
            self.load_program(Path(name))
        elif name:
            self.import_function(name)
        else:
            self.ask = self.ask_info

        if trial:  # so that a wrong expert is refused before a run begins
            env.reset(seed=0)
            self.label()
            env.ended = True

    def label(self) -> Tensor:
        """A checked action, in the environment's units and the space that the script sees."""
        space = self.env.action_space
        stop = f"Stopped at step {self.env.total_steps}: the label from {self.name}"
        label = self.as_numbers(self.ask(), stop)

        fits = label.squeeze().shape == np.empty(space.shape or ()).squeeze().shape
        require(fits, f"{stop} has shape {label.shape}, but actions have shape {space.shape}.")
        require(np.isfinite(label).all(), f"{stop} is None or not finite. Check the expert.")
        if isinstance(space, Discrete):
            require(label.item().is_integer() and int(label.item()) in space, f"{stop} is {label}, not in {space}.")
            return torch.tensor(int(label.item()))
        return torch.from_numpy(label).reshape(space.shape or ())

    def as_numbers(self, answer: Any, stop: str) -> np.ndarray:
        adapter = self.env.own_actions
        try:
            if adapter.unchanged:
                return numbers(answer)
            pieces = [numbers(reduce(getitem, keys, answer)).ravel() for keys in adapter.parts]
            return numbers(adapter.from_numbers(np.concatenate(pieces)))
        except (TypeError, ValueError, LookupError):
            problem = f"is a {type(answer).__name__}" if adapter.unchanged else f"is {answer}, not in {adapter.own}"
            raise common.UserError(f"{stop} {problem}. Return the action alone.") from None

    # ---- What it sees, and which actions it knows ----

    def space(self) -> Any:
        return self.env.kept_space(self.key) if self.key else self.env.own_space

    def observation(self) -> Any:
        if self.key is None:
            return self.env.own_obs
        problem = f'{self.name} reads info["{self.key}"], which one of --wrappers has dropped.'
        require(self.key in self.env.info, f"{problem} Make it pass on the info that it gets.")
        return self.env.info[self.key]

    def require_same_actions(self, wrappers: Iterable[gym.Wrapper]) -> None:
        """For an expert that answers in the action space beneath these wrappers."""
        if self.env.args.keeps_wrappers:  # a run that began before such wrappers were refused
            return
        for wrapper in filter(changes_actions, wrappers):
            problem = f"{self.name} gives actions in {wrapper.env.action_space}"
            change = f"which --wrappers {type(wrapper).__name__} turns into {wrapper.action_space}"
            remedy = "Drop that wrapper: the scripts scale actions themselves. Or give labels in the new space."
            raise common.UserError(f"{problem}, {change}.\n{remedy}")

    # ---- The three kinds ----

    def ask_info(self) -> Any:
        remedy = "Set it in every reset and step"
        if self.flags:
            remedy += f", or pass {self.flags}"
        require("expert_action" in self.env.info, f"There is no expert: {self.name} is missing.\n{remedy}.")
        if self.env.first:
            self.require_same_actions(takewhile(lambda wrapper: not may_relabel(wrapper), wrappers_of(self.env)))
        return self.env.info["expert_action"]

    def import_function(self, name: str) -> None:
        module_name, _, function_name = name.partition(":")
        well_formed = all(part.isidentifier() for part in [*module_name.split("."), function_name])
        require(well_formed, f"{self.name} must be module:function, with no path and no .py, or FILE.pt2.")
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            require(not f"{module_name}.".startswith(f"{error.name}."), f"{self.name}: no module {module_name} here.")
            raise

        self.function: Any = getattr(module, function_name, None)
        require(callable(self.function), f"{self.name}: {module_name} has no function {function_name}.")
        self.ask = self.ask_function
        if file := getattr(module, "__file__", None):
            self.files = [Path(file)]

        if getattr(self.function, "__module__", None) == __name__:  # a scripted controller knows only the bare task
            self.require_same_actions(wrappers_of(self.env))
            if isinstance(self.env.kept_space("unwrapped_obs"), Box):  # any other must be wrapped for it to read
                self.key = "unwrapped_obs"

    def ask_function(self) -> Any:
        env = self.env
        if env.args.num_envs > 1 or env.args.env_processes:  # np.random is then not the episode's own
            common.seed_globals(hash((env.episode_seed, env.episode_length)))
        return self.function(copy.deepcopy(self.observation()))

    def load_program(self, path: Path) -> None:
        try:
            self.program, self.facts = common.load_policy(path, self.space())
        except common.UserError:
            if self.key is None:
                raise
            self.key = None  # it may have learned from frames itself
            self.program, self.facts = common.load_policy(path, self.space())
        self.ask = self.ask_program
        self.files = [path, path.with_suffix(".json")]

    def ask_program(self) -> Tensor:
        """A policy with memory is told the action that was really taken, which may be the learner's."""
        env = self.env
        facts = self.facts
        memory = self.memory
        if env.episode_length == 0:
            memory["state"] = torch.zeros(facts["state_size"])
        elif "last_action" in facts:
            memory["state"][slice(*facts["last_action"])] = torch.tensor(env.own_actions.numbers(env.actions[-1]))
            if "last_reward" in facts:
                memory["state"][facts["last_reward"]] = env.reward

        if env.episode_length % facts["action_repeat"] == 0:
            obs = common.as_tensors(self.observation(), self.space())
            memory["action"], memory["state"] = self.program(obs, memory["state"])
        return memory["action"]

    def state_dict(self) -> dict[str, Tensor]:
        return self.memory

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.memory = saved
