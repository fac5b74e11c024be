"""Parallel (vectorised) environments, as a script's loop sees them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .environment import make_env
from .errors import say
from .flags import RunArgs
from .recorder import Recorder, valid_start
from .spaces import as_batch, flat
from .vector import InProcess, Order, Processes, Remote

Device = torch.device | str


class Batch(list[Recorder]):
    """What some environments show after their latest reset or step, as tensors with a row for each."""

    def obs(self, device: Device = "cpu") -> Any:
        """A tensor or a dict of them. uint8 images stay so, and the rest is float32."""
        obs = as_batch([env.obs for env in self], self[0].observation_space)
        return obs.to(device) if isinstance(obs, Tensor) else tree_map(lambda x: x.to(device), obs)

    def vectors(self, device: Device = "cpu") -> Tensor:
        """Each observation flattened."""
        rows = [flat(env.obs).numpy() if isinstance(env.obs, Mapping) else env.obs for env in self]
        return torch.from_numpy(np.array(rows, np.float32).reshape(len(self), -1)).to(device)

    def column(self, name: str, dtype: type) -> Tensor:
        return torch.from_numpy(np.array([getattr(env, name) for env in self], dtype))

    reward = property(lambda self: self.column("reward", np.float32), doc="0 after a reset")
    first = property(lambda self: self.column("first", bool), doc="the observation is a reset's")
    terminated = property(lambda self: self.column("terminated", bool), doc="false at a time limit")
    ended = property(lambda self: self.column("ended", bool), doc="terminated or truncated")


class Envs(Batch):
    """`env` and its copies, --num-envs in all. They close when it does.

    Steps are numbered over all of them: an environment's `total_steps` is the number of its latest.
    """

    def __init__(self, env: Recorder, args: RunArgs, make: Callable[..., Recorder] = make_env, count: int = 0) -> None:
        """With a `count`, there are that many, or as many as the simulator allows."""
        super().__init__([env])
        self.obey: InProcess | Processes
        if args.env_processes and env.render_mode != "human":
            self.obey = self.start_processes(args, make, count or args.num_envs)
        else:
            self.open_copies(args, make, count)
            self.obey = InProcess([env.env for env in self])
        for copy in self:
            copy.notices = env.notices  # so that each is given once

    def open_copies(self, args: RunArgs, make: Callable[..., Recorder], count: int) -> None:
        while len(self) < (count or args.num_envs):
            try:
                self.append(self[0].companions.enter_context(make(args)))
            except Exception as error:
                if not count:
                    raise
                return say(f"Evaluating {len(self)} at a time, since one more did not open: {error!r:.200}")

    def start_processes(self, args: RunArgs, make: Callable[..., Recorder], count: int) -> Processes:
        env, closed = self[0], self[0].env
        closed.close()
        processes = Processes(count)
        env.env = Remote(closed, processes, 0)
        env.companions.callback(weakref.finalize(env, processes.close))  # which also runs when Python exits
        processes.open(partial(open_in_worker, make, args, gym.registry.get(args.env)))
        self += [Recorder(Remote(closed, processes, index), args) for index in range(1, count)]
        return processes

    @property
    def total_steps(self) -> int:
        return max(env.total_steps for env in self)

    def abandon(self) -> None:
        """End every episode in progress."""
        for env in self:
            env.ended = True

    def reset(self) -> bool:
        """Reset those whose episodes have ended. Returns whether there were any."""
        seeds = {env: int(torch.randint(2**31, ())) for env in self if env.ended}
        if seeds:
            self.advance(seeds, {})
        return bool(seeds)

    def step(self, actions: Tensor | Iterable[Tensor]) -> None:
        """One action each, in the environment's units. One whose episode has ended is reset instead."""
        numbers = actions.tolist() if isinstance(actions, Tensor) else [action.tolist() for action in actions]
        seeds = {env: int(torch.randint(2**31, ())) for env in self if env.ended}
        self.advance(seeds, {env: action for env, action in zip(self, numbers, strict=True) if not env.ended})

    def advance(self, seeds: Mapping[Recorder, int], actions: Mapping[Recorder, Any]) -> None:
        """Reset some and step others, all at once. The rest wait."""
        steps, orders = self.total_steps, list[Order]()
        for env in self:
            env.total_steps = steps
            if env in seeds:
                orders.append(("reset", seeds[env]))
            else:
                orders.append(("step", env.take(actions[env])) if env in actions else None)

        with valid_start(bool(seeds)):
            outcomes = self.obey(orders)
        for env, outcome in zip(self, outcomes, strict=True):
            env.total_steps = steps
            if env in seeds:
                env.record_reset(seeds[env], *outcome)
            elif env in actions:
                env.record_step(*outcome)
            steps = env.total_steps

    def state_dict(self) -> dict[str, Any]:
        return self[0].state_dict() | {"copies": [env.state_dict() for env in self[1:]]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore the episodes in progress, by repeating their actions in parallel."""
        each = dict(zip(self, [saved, *saved.get("copies", ())], strict=True))
        played = {env: env.recall(state) for env, state in each.items()}
        self.advance({env: state["seed"] for env, state in each.items() if "seed" in state}, {})
        for index in range(max(map(len, played.values()))):
            self.advance({}, {env: past[index] for env, past in played.items() if index < len(past) and not env.ended})
        for env, state in each.items():
            env.total_steps = state["total_steps"]


def open_in_worker(make: Callable[..., Recorder], args: RunArgs, spec: Any) -> gym.Env:
    if spec:  # a notebook or a program may have registered it in the run's process alone
        gym.registry.setdefault(spec.id, spec)
    return make(args).env


class Memory(dict[str, Tensor]):
    """Tensors with a row for each environment, as a part of a checkpoint. Older checkpoints hold the one row alone."""

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.update({name: torch.as_tensor(saved[name]).to(now).reshape(now.shape) for name, now in self.items()})


def each_row(rows: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    return (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True))
