"""Parallel (vectorised) environments, as a script's loop sees them."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..errors import say
from ..flags import RunArgs
from .opening import make_env
from .recorder import Recorder, valid_start
from .spaces import as_batch, flat
from .workers import Local, Remote, close_together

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
    overruled = property(lambda self: self.column("overruled", bool), doc="a wrapper replaced the latest action")

    def executed(self, proposed: Tensor, from_env: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        """The latest step's actions: those proposed, but for the overruled. `from_env` converts to their units."""
        actions = proposed.clone()
        for index, env in enumerate(self):
            if env.overruled:
                actions[index] = from_env(env.action.to(proposed.device)).reshape(proposed.shape[1:])
        return actions


class Envs(Batch):
    """`env` and its copies, `count` or else --num-envs in all. They close when it does.

    Steps are numbered over all of them, after `first_step`: an environment's `total_steps` is the number of its latest.
    """

    def __init__(
        self,
        env: Recorder,
        args: RunArgs,
        make: Callable[..., Recorder] = make_env,
        count: int = 0,
        role: str = "training",
        first_step: int = 0,
    ) -> None:
        super().__init__([env])
        count = count or args.num_envs
        self.modules = env.modules
        self.notices = env.notices
        self.independent = env.independent
        self.exclusive = count == 1 and not self.independent and args.eval_envs < 2  # a copy might disturb it

        if args.env_processes and env.render_mode != "human":
            self.start_processes(args, make, count)
        while len(self) < count:
            self.append(env.companions.enter_context(make(args)))

        own_globals = count > 1 and not self.independent
        self.runners = {
            each: each.env if isinstance(each.env, Remote) else Local(each.env, own_globals) for each in self
        }
        for each in self:
            each.role = role
            each.total_steps += first_step
            each.notices = env.notices  # so that each is given once

    def start_processes(self, args: RunArgs, make: Callable[..., Recorder], count: int) -> None:
        env = self[0]
        env.env.close()
        workers: list[Remote] = []
        env.companions.callback(weakref.finalize(env, close_together, workers))  # which also runs when Python exits
        for index in range(count):
            workers.append(Remote(env.env, index))
            workers[-1].send("open", partial(open_in_worker, make, args, gym.registry.get(args.env)))
        for worker in workers:
            worker.receive()
        env.env = workers[0]
        self += [Recorder(worker, args) for worker in workers[1:]]

    # ---- Stepping ----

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
        steps = self.total_steps
        for env in self:
            env.total_steps = steps
            if env in seeds:
                self.runners[env].send("reset", seeds[env])
            elif env in actions:
                self.runners[env].send("step", env.take(actions[env]))

        for env in self:
            env.total_steps = steps
            if env in seeds:
                with valid_start():
                    env.record_reset(seeds[env], *self.runners[env].receive())
            elif env in actions:
                env.record_step(*self.runners[env].receive())
            steps = env.total_steps

    @contextmanager
    def preparing(self, steps: int) -> Iterator[None]:
        """For work before the loop, which goes on from `steps`. Episodes played inside do not count in the budget."""
        for env in self:
            env.role = "preparation"
        yield
        for env in self:
            env.role = "training"
            env.total_steps = steps
        if steps == 0:
            self.abandon()

    # ---- What a Run asks of it ----

    def can_evaluate(self) -> bool:
        """An evaluation that has to play in the training environment waits for its episode to end."""
        return not self.exclusive or self[0].ended

    def ended_episodes(self) -> list[tuple[int, dict[str, float]]]:
        return [(env.total_steps, env.episode_metrics()) for env in self if env.ended]

    def state_dict(self) -> dict[str, Any]:
        """An environment cannot be saved. An open episode is its seed, its actions and its observations' checksums.

        The actions are those proposed, so that a wrapper that overruled some goes through the same states again.
        """
        episodes = []
        for env in self:
            episode: dict[str, Any] = {"total_steps": env.total_steps, "reports_success": env.reports_success}
            if env.reports_interventions:
                episode["reports_interventions"] = True
            if not env.ended:
                episode["seed"] = env.episode_seed
                episode["actions"] = torch.from_numpy(np.array(env.proposals))
                episode["checksums"] = torch.tensor(env.checksums)
            episodes.append(episode)
        return {"episodes": episodes}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore each open episode by repeating its actions, for as long as its observations repeat too.

        At the first that differs, nothing more is sent and the episode counts as truncated: it is `ended`.
        """
        episodes = dict(zip(self, saved["episodes"], strict=True))
        for env, episode in episodes.items():
            env.reports_success = episode["reports_success"]
            env.reports_interventions = "reports_interventions" in episode
        self.abandon()

        were_open = [env for env in self if "seed" in episodes[env]]
        # With no checksums to compare, only an environment that is known to repeat itself is sent anything.
        restoring = [env for env in were_open if episodes[env]["checksums"] is not None or self.independent]
        self.advance({env: episodes[env]["seed"] for env in restoring}, {})
        while restoring:
            actions = {}
            for env in restoring:
                done = len(env.actions)
                then = episodes[env]
                if then["checksums"] is not None and env.checksums[-1] != then["checksums"][done]:
                    env.ended = True
                elif done < len(then["actions"]) and not env.ended:
                    actions[env] = then["actions"][done].tolist()
            self.advance({}, actions)
            restoring = list(actions)

        for env, episode in episodes.items():
            env.total_steps = episode["total_steps"]
        if any(env.ended for env in were_open):
            say("An episode in progress could not be repeated exactly, so it ends as truncated and a new one begins.")


def open_in_worker(make: Callable[..., Recorder], args: RunArgs, spec: Any) -> gym.Env:
    if spec:  # a notebook or a program may have registered it in the run's process alone
        gym.registry.setdefault(spec.id, spec)
    return make(args).env


class Memory(dict[str, Tensor]):
    """Tensors with a row for each environment, as a part of a checkpoint."""

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self)

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        self.update({name: saved[name].to(now) for name, now in self.items()})


def each_row(rows: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    return (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True))
