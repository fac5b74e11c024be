"""An expert's episodes: those of a recording, or ones that it plays when asked."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from .._common import common, require
from ..experts import EXPERT_FLAGS, Expert, scripted
from .episodes import COLUMNS, Episodes, as_rows, summary
from .reader import read
from .sets import weighted

Tensors = dict[str, Tensor]
LONG_EPISODE = 10_000  # steps at which a demonstration with no time limit is cut


class Demonstrations:
    """`rows` holds episodes end to end, in the environment's units: obs, action, reward, terminal and end.

    Of --dataset it takes --num-demos episodes, or all. If there is none but some are `needed`, an expert plays that
    many, or 20: --expert, or else a scripted one for --env, or else info["expert_action"].
    `episodes` are those of --dataset, if they have been read already.
    """

    def __init__(self, env: common.Recorder, args: Any, needed: bool = True, episodes: Episodes | None = None) -> None:
        require(not (args.dataset and args.expert), "Pass --dataset or --expert, not both.")
        chooses = args.dataset_weights or args.only_successful or args.only_tasks or args.only_mask
        require(args.dataset or not chooses, "--dataset-weights and --only-... choose among the episodes of --dataset.")
        self.env = env
        self.count = args.num_demos
        self.rows: Tensors = {}
        self.files: list[Path] = []
        self.labels: dict[str, Any] = {}
        self.expert: Expert | None = None
        self.pool: Tensor | None = None

        if args.dataset:
            episodes = episodes or read(args, env)
            if self.count:
                episodes = episodes.first(self.count)
            self.rows = as_rows(episodes.columns(), env)
            self.files = list(episodes.files)
            self.labels = episodes.labels()
            self.pool = weighted(episodes.origins(), args.dataset_weights)
        elif args.expert or needed:
            self.expert = Expert(args.expert or scripted(args.env), env, f"--dataset, {EXPERT_FLAGS}")
            self.files = self.expert.files

    def missing(self) -> bool:
        played = self.rows["end"].sum() if self.rows else 0
        return self.expert is not None and bool(played < (self.count or 20))

    def gather(self, after_each: Callable[[], None]) -> None:
        """Have the expert play the episodes that are still missing."""
        while self.missing():
            self.play_episode()
            after_each()

    def drawn(self) -> Tensor:
        """The rows' numbers, each as often as --dataset-weights has it."""
        return torch.arange(len(self.rows["end"])) if self.pool is None else self.pool

    def terminations(self) -> int:
        return int(self.rows["terminal"][self.drawn()].sum()) if self.rows else 0

    def is_over(self) -> bool:
        """An episode with no time limit is cut at a fixed length: --eval-max-steps must not change what is learned."""
        env = self.env
        is_limited = env.spec and env.spec.max_episode_steps
        return env.ended or (not is_limited and env.episode_length >= LONG_EPISODE)

    def play_episode(self) -> None:
        assert self.expert is not None
        env = self.env
        steps = []
        seed = int(torch.randint(2**31, ()))
        common.seed_globals(seed)
        env.reset(seed=seed)
        while not self.is_over():
            obs = common.flat(env.obs).numpy()
            action = self.expert.label()
            _, reward, terminated, _, _ = env.step(action.tolist())
            executed = env.action if env.overruled else action
            steps.append((obs, executed.numpy(), reward, terminated, self.is_over()))
        env.ended = True

        episode = dict(zip(COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))
        new = as_rows(episode, env)
        self.rows = {name: torch.cat([self.rows[name], new[name]]) for name in new} if self.rows else new

    def summary(self) -> dict[str, float]:
        """Print what they are, and return their number and, if they have rewards, their mean return."""
        rows = {name: column.numpy() for name, column in self.rows.items()}
        common.say(f"Demonstrations: {summary(rows['reward'], rows['terminal'], rows['end'])}")

        space = self.env.action_space
        if self.expert and isinstance(space, Box):  # a recording's were counted as it was read
            beyond = np.mean((rows["action"] < space.low) | (rows["action"] > space.high))
            if beyond:
                common.say(f"{beyond:.1%} of their action values lie beyond the bounds, and are clipped.")

        episodes = int(rows["end"].sum())
        mean_return = float(self.rows["reward"].double().sum() / episodes)
        if not math.isfinite(mean_return):
            return {"demo_episodes": episodes}
        return {"demo_episodes": episodes, "demo_return_mean": mean_return}

    def state_dict(self) -> Tensors:
        return self.rows if self.expert else {}  # a file is read again

    def load_state_dict(self, saved: Tensors) -> None:
        self.rows = saved or self.rows
