"""Rolling out a policy's evaluation episodes as a batch, for their scores or for a video."""

import copy
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import Tensor
from torch.utils._pytree import tree_map

from .environment import make_env
from .envs import Batch, Envs
from .flags import RunArgs
from .outputs import write_video
from .recorder import Recorder, globals_kept
from .run import own_random_state

FIRST_SEED = 1000  # episode i resets with this + i
MOST_AT_ONCE = 32  # environments that an evaluation opens in this process, unless --eval-envs says otherwise
GENERATORS: list[torch.Generator] = []  # while a batch of episodes decides, one for each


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
        for env in playing if player.watch else ():
            player.watch(env)  # type: ignore[misc]
        yield playing, state

        going_on = [index for index, env in enumerate(playing) if env.playing]
        if not going_on:
            return
        if len(going_on) < len(playing):
            playing, state = Batch(playing[index] for index in going_on), tree_map(itemgetter(going_on), state)

        GENERATORS[:] = [] if player.alone else [generators[env] for env in playing]
        try:
            with torch.no_grad():
                actions, state = player.act(playing, state)
        finally:
            GENERATORS.clear()
        envs.advance({}, dict(zip(playing, actions.tolist(), strict=True)))


def play(player: Player, env: Recorder, seed: int) -> Iterator[Any]:
    """One episode, pausing after the reset and each step with the player's state."""
    for _, state in play_together(player, Envs(env, RunArgs()), [seed]):
        yield tree_map(itemgetter(0), state)


def summarise(finished: Iterable[Recorder]) -> dict[str, float]:
    """The returns' mean and standard deviation, and the mean of each of `env.scores` over the episodes that have it."""
    returns, cut, columns = [], 0, dict[str, list[float]]()
    for env in finished:
        returns.append(env.episode_return)
        cut += not env.ended
        for name, value in env.scores.items():
            columns.setdefault(name, []).append(value)

    means = {name: float(np.mean(values)) for name, values in columns.items()}
    if "success_rate" in columns:  # an episode that never mentions success has failed
        means["success_rate"] = sum(columns["success_rate"]) / len(returns)
    if env.has_wrapper_attr("summarise_scores"):  # for a score that is not a mean over episodes
        means |= env.get_wrapper_attr("summarise_scores")(means)
    return (
        {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))} | means | {"episodes_cut": cut}
    )


def play_out(player: Player, envs: Envs, first: int, count: int) -> list[Any]:
    """That many evaluation episodes at once, to their ends. Returns their first observations."""
    with own_random_state(first):
        steps = play_together(player, envs, range(FIRST_SEED + first, FIRST_SEED + first + count))
        starts = copy.deepcopy([env.obs for env in next(steps)[0]])
        deque(steps, maxlen=0)
    return starts


def finished_episodes(player: Player, envs: Envs, episodes: int) -> Iterator[Recorder]:
    """Copies of an environment that ignores its reset's seed would all play one episode, so it plays them in turn."""
    done, at_once = 0, 1 if player.alone else len(envs)
    while done < episodes:
        count = min(at_once, episodes - done)
        start, *others = play_out(player, envs, done, count)
        yield envs[0]

        if done == 0 and others and all(data_equivalence(start, other, exact=True) for other in others):
            twins = math.isclose(envs[0].episode_return, envs[1].episode_return, rel_tol=1e-4)
            (again,) = play_out(player, envs, 1, 1)  # the second episode, in the copy that has played the first
            repeats = math.isclose(envs[0].episode_return, envs[1].episode_return, rel_tol=1e-4)
            if not data_equivalence(start, again, exact=True) or (twins and not repeats):
                warnings.warn("The environment ignores reset's seed, so its episodes take turns.", stacklevel=1)
                done, at_once = 2, 1
                yield envs[0]
                continue
        yield from envs[1:count]
        done += count


def score(player: Player, envs: Envs, episodes: int) -> dict[str, float]:
    """Evaluate on the first `episodes` seeds, in environments that are open already."""
    with globals_kept():
        return summarise(finished_episodes(player, envs, episodes))


def evaluate(
    player: Player, args: RunArgs, render_mode: str | None = None, make: Callable[..., Recorder] = make_env
) -> dict[str, float]:
    """Evaluate for --eval-episodes episodes, in environments of their own."""
    at_once = args.eval_envs or (args.num_envs if args.env_processes or not args.eval_every else MOST_AT_ONCE)
    count = 1 if player.alone or render_mode else min(at_once, args.eval_episodes)
    with make(args, render_mode) as env:
        return score(player, Envs(env, args, make, count), args.eval_episodes)


def record_video(
    players: Player | Sequence[Player], args: RunArgs, folder: Path, make: Callable[..., Recorder] = make_env
) -> None:
    """Record a video of the last evaluation episode, played by each player in turn."""
    last, players = args.eval_episodes - 1, [players] if isinstance(players, Player) else players
    with make(args, "rgb_array") as env, own_random_state(last), globals_kept():
        frames = (env.render() for player in players for _ in play(player, env, FIRST_SEED + last))
        write_video(frames, env.metadata.get("render_fps") or 30, folder)
