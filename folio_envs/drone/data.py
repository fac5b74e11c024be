"""The environment's tasks as batches of tensors, with their frames drawn on demand."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._common import common, require, say
from .flight import Flight
from .scene import SIDE, Task

Tensors = dict[str, Tensor]
Args = Any  # pvn_supervised.py's SharedArgs
OVERHEAD_PIXELS = 64


class Lexicon(NamedTuple):
    words: list[str]
    classes: list[str]


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def in_groups(items: Sequence[Any], size: int = 50) -> Iterator[Sequence[Any]]:
    return (items[first : first + size] for first in range(0, len(items), size))


class Data:
    """`training` indexes the training tasks that the flags allow, and `common` those with a second domain's view."""

    def __init__(self, args: Args, device: torch.device | str = "cpu", lexicon: Lexicon | None = None) -> None:
        self.args = args
        self.device = device
        self.env = make_env(args, lexicon)
        self.world = cast(Any, self.env.unwrapped)
        self.world.variety = args.variety
        self.top_action = self.tensor(self.world.action_space.high)
        self.sources = list(self.world.files)
        if self.world.skipped:
            say("Skipped " + " and ".join(f"{count} {what}" for what, count in self.world.skipped.items()) + ".")

        vocabulary = sorted({word for text in self.world.corpus for word in words_in(text)})
        self.lexicon = lexicon or Lexicon(vocabulary, self.world.classes)
        self.ids = {word: index for index, word in enumerate(self.lexicon.words, 2)}

        _, rank = np.unique(self.world.tasks["train"].layout_ids, return_inverse=True)
        count = min(args.layouts or math.inf, rank.max() + 1)
        low, high = {"all": (0, count), "major": (0, 0.8 * count), "minor": (0.8 * count, count)}[args.part]
        allowed = (low <= rank) & (rank < high)
        require(allowed.any(), f"--part {args.part} of {count} layouts is empty. Use at least 5.")
        self.training = torch.tensor(np.flatnonzero(allowed))
        self.common = torch.tensor(np.flatnonzero(allowed & self.world.has_real_view))

    def pick(self, count: int, pool: Tensor | None = None) -> list[int]:
        pool = self.training if pool is None else pool
        return pool[torch.randint(len(pool), (count,))].tolist()

    def tasks(self, indices: Sequence[int]) -> list[Task]:
        return [self.world.tasks["train"][index] for index in indices]

    def demonstrations(self, count: int, style: str, pool: Tensor | None = None) -> list[Flight]:
        return [self.world.demonstrate(task, style) for task in self.tasks(self.pick(count, pool))]

    def held_out(self, split: str, count: int) -> list[Task]:
        """Task i is the one that the environment's seed 1000 + i gives."""
        tasks = self.world.tasks[split][:count]
        if self.args.ablate != "pairing":
            return tasks
        others = tasks[len(tasks) // 2 :] + tasks[: len(tasks) // 2]
        return [replace(task, instruction=other.instruction) for task, other in zip(tasks, others, strict=True)]

    def tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32)).to(self.device)

    def tokens(self, texts: Sequence[str]) -> Tensor:
        if self.args.ablate == "text":
            texts = [""] * len(texts)
        rows = [[self.ids.get(word, 1) for word in words_in(text)] for text in texts]
        return pad_sequence([torch.tensor(row or [1]) for row in rows], batch_first=True).to(self.device)

    def describe(self, tasks: Sequence[Task]) -> Tensors:
        """What does not change in flight. Lists of landmarks are padded with one far outside, which is never seen."""
        most = max(1, *(len(task.layout.classes) for task in tasks))
        landmarks = np.full((len(tasks), most, 2), -SIDE)
        classes = np.zeros((len(tasks), most))
        mentioned = np.zeros((len(tasks), len(self.lexicon.classes)))
        for row, task in enumerate(tasks):
            count = len(task.layout.classes)
            landmarks[row, :count] = task.layout.positions
            classes[row, :count] = task.layout.classes
            mentioned[row, list(task.mentioned)] = 1
        paths = [task.path[np.linspace(0, len(task.path) - 1, 64).round().astype(int)] for task in tasks]

        return {
            "tokens": self.tokens([task.instruction for task in tasks]),
            "start": self.tensor([task.start for task in tasks]),
            "path": self.tensor(paths),
            "landmarks": self.tensor(landmarks),
            "classes": self.tensor(classes).long(),
            "mentioned": self.tensor(mentioned),
        }

    def pictures(self, arrays: Sequence[np.ndarray]) -> Tensor:
        pictures = torch.from_numpy(np.stack(arrays)).to(self.device)
        return torch.zeros_like(pictures) if self.args.ablate == "images" else pictures

    def images(self, shots: Sequence[tuple[Task, Any]], style: str) -> Tensor:
        return self.pictures([self.world.view(task, pose, style) for task, pose in shots])

    def overheads(self, tasks: Sequence[Task]) -> Tensor:
        return self.pictures([self.world.overhead(task, OVERHEAD_PIXELS) for task in tasks])

    def batch(self, flights: Sequence[Flight], style: str) -> Tensors:
        """With T poses of each flight, in order, and their images. One that is too short hovers at its end."""
        longest = max(len(flight.poses) for flight in flights)
        count = min(self.args.frames, longest)
        shots = []
        for flight in flights:
            last = len(flight.poses) - 1
            later = 1 + torch.randperm(last)[: count - 1]
            steps = [0, *sorted(later.tolist())]
            steps += [last] * (count - len(steps))
            shots += [(flight.task, flight.poses[step]) for step in steps]

        frames = {"poses": self.tensor([pose for _, pose in shots]), "images": self.images(shots, style)}
        described = self.describe([flight.task for flight in flights])
        return described | {name: column.unflatten(0, (len(flights), count)) for name, column in frames.items()}


def make_env(args: Args, lexicon: Lexicon | None = None) -> common.Recorder:
    for name in ("wrappers", "log_info", "eval_sampled", "num_envs", "env_processes", "eval_envs"):
        unset = (vars(args)[name] or None) == (getattr(common.RunArgs, name) or None)
        require(unset, f"PVN steps its flights as a batch of its own, so drop {common.flags.flag(name)}.")

    kwargs = json.loads(args.env_kwargs)
    if args.video or args.render:
        kwargs["render_mode"] = "rgb_array"
    if args.dataset:
        kwargs["lani"] = args.dataset
        kwargs["classes"] = lexicon.classes if lexicon else None
    try:
        with common.opening_env(args.env, kwargs):
            env = gym.make(common.env.opening.env_spec(args.env), **kwargs)
    except OSError as error:
        if not kwargs.get("lani"):
            raise
        raise common.UserError(str(error)) from None

    is_drone = getattr(env.unwrapped, "side", None) == SIDE and hasattr(env.unwrapped, "demonstrate")
    require(is_drone, f"PVN needs folio_envs:Drone-v0 or a subclass, not {args.env}. docs/drone.md describes it.")
    return common.Recorder(env)
