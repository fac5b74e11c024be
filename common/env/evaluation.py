"""Rolling out a policy's evaluation episodes, and scoring them."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..flags import RunArgs
from ..randomness import globals_kept, own_random_state
from .envs import Batch, Envs
from .opening import make_env
from .recorder import Recorder

FIRST_SEED = 1000  # episode i of the final evaluation resets with this + i
FIRST_VALIDATION_SEED = 1_000_000  # and of one during training, with this + i
MOST_AT_ONCE = 32  # independent copies that an evaluation opens in this process
GENERATORS: list[torch.Generator] = []  # while a batch of episodes decides, one for each

Make = Callable[..., Recorder]


@dataclass
class Player:
    """A policy as evaluation runs it: `actions, state = act(envs, state)`, with a row for each open episode."""

    act: Callable[[Batch, Any], tuple[Tensor, Any]]
    state: Any  # of one episode at its reset: a tensor, or a dict of them
    alone: bool = False  # it draws random numbers other than through `noise`, so its episodes take turns
    watch: Callable[[Recorder], None] | None = None  # sees each reset and step, and may add to `env.scores`


def noise(draw: Callable[..., Tensor], like: Tensor, axis: int = 0) -> Tensor:
    """torch.randn or torch.rand, shaped like `like`, whose `axis` runs over episodes.

    In an evaluation episode i draws from seed i, so a score does not depend on how many are played at once.
    """
    if not GENERATORS:
        return draw(like.shape, dtype=like.dtype, device=like.device)
    shares = zip(like.chunk(len(GENERATORS), axis), GENERATORS, strict=True)
    return torch.cat([draw(share.shape, generator=generator) for share, generator in shares], axis).to(like)


def play_together(player: Player, envs: Envs, seeds: Sequence[int]) -> Iterator[tuple[Batch, Any]]:
    """An episode for each seed. After the resets and each step, yields those that moved, and their state."""
    playing = Batch(envs[: len(seeds)])
    generators = {
        env: torch.Generator().manual_seed(seed - FIRST_SEED) for env, seed in zip(playing, seeds, strict=True)
    }
    state = tree_map(lambda x: x.expand(len(seeds), *x.shape).clone(), player.state)
    envs.advance(dict(zip(playing, seeds, strict=True)), {})

    while True:
        if player.watch:
            for env in playing:
                player.watch(env)
        yield playing, state

        going_on = [index for index, env in enumerate(playing) if env.playing]
        if not going_on:
            return
        if len(going_on) < len(playing):
            playing = Batch(playing[index] for index in going_on)
            state = tree_map(itemgetter(going_on), state)

        GENERATORS[:] = [] if player.alone else [generators[env] for env in playing]
        try:
            with torch.no_grad():
                actions, state = player.act(playing, state)
        finally:
            GENERATORS.clear()
        envs.advance({}, dict(zip(playing, actions.tolist(), strict=True)))


def play(player: Player, env: Recorder, seed: int) -> Iterator[Any]:
    """One episode, pausing after the reset and each step with the player's state."""
    for _, state in play_together(player, Envs(env, RunArgs(), role="evaluation"), [seed]):
        yield tree_map(itemgetter(0), state)


def summarise(finished: Iterable[Recorder]) -> dict[str, float]:
    """The returns' mean and standard deviation, and the mean of each of `env.scores` over the episodes that have it."""
    returns = []
    cut = 0
    columns: dict[str, list[float]] = {}
    for env in finished:
        returns.append(env.episode_return)
        if not env.ended:
            cut += 1
            problem = f"An episode reached {env.episode_length:,} steps, where evaluation cuts it."
            remedy = """Raise --eval-max-steps, or set a time limit: --env-kwargs '{"max_episode_steps": 1000}'."""
            warnings.warn(f"{problem} {remedy}", stacklevel=1)
        for name, value in env.scores.items():
            columns.setdefault(name, []).append(value)

    means = {name: float(np.mean(values)) for name, values in columns.items()}
    if "success_rate" in columns:  # an episode that never mentions success has failed
        means["success_rate"] = sum(columns["success_rate"]) / len(returns)
    if "intervention_rate" in columns:
        means["intervention_rate"] = sum(columns["intervention_rate"]) / len(returns)
    if means.get("intervention_rate"):
        problem = "The policy was overruled during evaluation, so the score includes that help."
        warnings.warn(f"{problem} To score it alone, --evaluate its checkpoint with other --wrappers.", stacklevel=1)
    if env.has_wrapper_attr("summarise_scores"):  # for a score that is not a mean over episodes
        means |= env.get_wrapper_attr("summarise_scores")(means)
    return {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns)), **means, "episodes_cut": cut}


def finished_episodes(player: Player, envs: Envs, seeds: range) -> Iterator[Recorder]:
    at_once = 1 if player.alone else len(envs)
    for start in range(0, len(seeds), at_once):
        together = seeds[start : start + at_once]
        with own_random_state(together[0] - FIRST_SEED):
            deque(play_together(player, envs, together), maxlen=0)
        yield from envs[: len(together)]


def score(player: Player, envs: Envs, episodes: int, first_seed: int = FIRST_SEED) -> dict[str, float]:
    """Evaluate in environments that are open already."""
    with globals_kept():
        return summarise(finished_episodes(player, envs, range(first_seed, first_seed + episodes)))


def score_in_copies(player: Player, args: RunArgs, make: Make, first_seed: int) -> dict[str, float]:
    """Several episodes run at once only where that is known to give the score of a plain loop over one environment."""
    with make(args, "human" if args.render else None) as env:
        count = args.eval_envs or 1
        if env.independent and not args.eval_envs:
            count = args.num_envs if args.env_processes else MOST_AT_ONCE
        if player.alone or args.render:
            count = 1
        envs = Envs(env, args, make, min(count, args.eval_episodes), role="evaluation")
        return score(player, envs, args.eval_episodes, first_seed)


def evaluate(player: Player, args: RunArgs, make: Make = make_env) -> dict[str, float]:
    """The final evaluation, in environments of its own. --render shows it."""
    return score_in_copies(player, args, make, FIRST_SEED)


def validate(player: Player, args: RunArgs, training: Envs | None = None, make: Make = make_env) -> dict[str, float]:
    """An evaluation during training, on other seeds than the final one.

    Where a second copy might disturb the `training` environment, it plays in that one, between two of its episodes.
    """
    if training and training.exclusive:
        borrowed = Envs(Recorder(training[0].env, args), RunArgs(), role="evaluation")
        return score(player, borrowed, args.eval_episodes, FIRST_VALIDATION_SEED)
    return score_in_copies(player, replace(args, render=False), make, FIRST_VALIDATION_SEED)
