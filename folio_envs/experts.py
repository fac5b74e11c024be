"""Experts: loading and asking one, and scripted controllers for Gymnasium's classic tasks.

Use one of those as `--expert folio_envs.experts:pendulum`.
"""

import copy
import importlib
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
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
    return common.Player(lambda envs, state: (torch.tensor(np.array([env.info[key] for env in envs])), state), {})


def numbers(value: Any) -> np.ndarray:
    return np.array(value.tolist() if isinstance(value, Tensor) else value, dtype=float)


class Expert:
    """Labels the state that `env` is in now. `files` are the ones that it was read from.

    `name` is module:function, FILE.pt2, or empty for info["expert_action"]. `flags` are the script's other ways.
    """

    def __init__(self, name: str, env: common.Recorder, flags: str = EXPERT_FLAGS, trial: bool = True) -> None:
        self.env, self.name = env, f"--expert {name}" if name else 'info["expert_action"]'
        self.flags, self.sees_frames = flags, False
        self.files: list[Path] = []
        self.memory: dict[str, Tensor] = {}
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
        answer, space = self.ask(), self.env.action_space
        stop, adapter = f"Stopped at step {self.env.total_steps}: the label from {self.name}", self.env.own_actions
        adapted = adapter and not adapter.unchanged
        try:
            if adapter and adapted:
                pieces = [numbers(reduce(getitem, keys, answer)).ravel() for keys in adapter.parts]
                answer = adapter.from_numbers(np.concatenate(pieces))
            label = numbers(answer)
        except (TypeError, ValueError, LookupError):
            problem = f"is {answer}, not in {adapter.own}" if adapter and adapted else f"is a {type(answer).__name__}"
            raise common.UserError(f"{stop} {problem}. Return the action alone.") from None

        fits = label.squeeze().shape == np.empty(space.shape or ()).squeeze().shape
        require(fits, f"{stop} has shape {label.shape}, but actions have shape {space.shape}.")
        require(np.isfinite(label).all(), f"{stop} is None or not finite. Check the expert.")
        if isinstance(space, Discrete):
            require(label.item().is_integer() and int(label.item()) in space, f"{stop} is {label}, not in {space}.")
            return torch.tensor(int(label.item()))
        return torch.from_numpy(label).reshape(space.shape or ())

    def seen(self) -> tuple[Any, Any]:
        """The environment's own observation and its space. Under --pixels or --stack-frames, the one before those."""
        env = self.env
        if (space := env.kept_space("replaced_obs")) is not None and not self.sees_frames:
            return getattr(env, "info", {}).get("replaced_obs"), space
        return getattr(env, "own_obs", None), env.own_space

    def ask_info(self) -> Any:
        remedy = "Set it in every reset and step" + (f", or pass {self.flags}." if self.flags else ".")
        require("expert_action" in self.env.info, f"There is no expert: {self.name} is missing.\n{remedy}")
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

        function: Any = getattr(module, function_name, None)
        require(callable(function), f"{self.name}: {module_name} has no function {function_name}.")

        def ask() -> Any:
            env = self.env
            if env.args.num_envs > 1 or env.args.env_processes:  # np.random is then not the episode's own
                common.seed_globals(hash((env.episode_seed, env.episode_length)))
            return function(copy.deepcopy(self.seen()[0]))

        self.ask = ask
        self.files = [Path(file)] if (file := getattr(module, "__file__", None)) else []

    def load_program(self, path: Path) -> None:
        try:
            self.program, self.facts = common.load_policy(path, self.seen()[1])
        except common.UserError:
            if self.env.kept_space("replaced_obs") is None:
                raise
            self.sees_frames = True  # it may have learned from frames itself
            self.program, self.facts = common.load_policy(path, self.env.own_space)
        self.ask, self.files = self.ask_program, [path, path.with_suffix(".json")]

    def ask_program(self) -> Tensor:
        """A policy with memory is told the action that was really taken, which may be the learner's."""
        env, facts, memory = self.env, self.facts, self.memory
        if env.episode_length == 0:
            memory["state"] = torch.zeros(facts["state_size"])
        elif "last_action" in facts:
            taken = env.own_actions.numbers(env.actions[-1]) if env.own_actions else np.ravel(env.actions[-1])
            memory["state"][slice(*facts["last_action"])] = torch.tensor(taken)
            if "last_reward" in facts:
                memory["state"][facts["last_reward"]] = env.reward

        if env.episode_length % facts["action_repeat"] == 0:
            memory["action"], memory["state"] = self.program(common.as_tensors(*self.seen()), memory["state"])
        return memory["action"]

    def state_dict(self) -> dict[str, Tensor]:
        return self.memory

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.memory = saved
