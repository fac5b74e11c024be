"""Roll out an expert, and save its demonstrations as a dataset for --dataset.

  folio-rl record --env Pendulum-v1 --expert folio_envs.experts:pendulum --episodes 20 --out pendulum.hdf5

Ctrl-C stops early, and keeps the episodes that are complete.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from tqdm import tqdm

from folio_envs._common import common, require
from folio_envs.data import writer
from folio_envs.data.episodes import Arrays, summary
from folio_envs.experts import Expert, scripted

from ..cli import parser_for
from .env_flags import add_env_flags, open_env

FIRST_SEED, SEED_GAP = 10_000, 10_000_019  # clear of evaluation's reset seeds, and of each other --seed's


def noisy(action: np.ndarray, space: Box | Discrete, noise: float, random: np.random.Generator) -> np.ndarray:
    """The action that is taken, and recorded."""
    if isinstance(space, Discrete):
        return np.asarray(space.start + random.integers(space.n)) if random.random() < noise else action
    if noise:
        action = action + random.normal(0, noise * (space.high.astype(float) - space.low) / 2)
    return np.clip(action, space.low, space.high)


def play(env: common.Recorder, expert: Expert, options: argparse.Namespace) -> Iterator[Arrays]:
    """One episode after another, until there are --steps rows."""
    random, steps, space = np.random.default_rng(options.seed), 0, env.action_space
    assert isinstance(space, Box | Discrete)
    while steps < options.steps:
        env.reset(seed=FIRST_SEED + SEED_GAP * options.seed + steps)
        rows = []
        while env.playing and steps < options.steps:
            row, action = writer.observation_row(env), noisy(expert.label().numpy(), space, options.noise, random)
            _, reward, terminated, _, _ = env.step(action.tolist())
            steps += 1

            cut = not terminated and (not env.playing or steps == options.steps)
            outcome = {"rewards": reward, "terminals": terminated, "timeouts": cut}
            rows.append(row | writer.action_row(env, action) | outcome)
        yield {name: np.array([row[name] for row in rows]) for name in rows[0]}


def collect(env: common.Recorder, expert: Expert, options: argparse.Namespace) -> tuple[list[Arrays], bool]:
    """The episodes, and whether they are all that were asked for."""
    by_steps = options.episodes is None
    episodes: list[Arrays] = []
    size, room = 0, common.machine.memory_limit()
    total, unit = (options.steps, "step") if by_steps else (options.episodes, "episode")
    try:
        with tqdm(total=total, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
            for episode in play(env, expert, options):
                episodes.append(episode)
                bar.update(len(episode["rewards"]) if by_steps else 1)
                size += sum(array.nbytes for array in episode.values())
                if bar.n == total:
                    break
                if 3 * size > room:
                    common.say("More episodes would not fit in memory.")
                    return episodes, False
    except KeyboardInterrupt:
        return episodes, False
    except common.UserError as error:
        if not episodes:
            raise
        common.say(str(error))
        return episodes, False
    return episodes, True


def check_noise(options: argparse.Namespace, space: object) -> None:
    if isinstance(space, Discrete):
        require(options.noise <= 1, f"With discrete actions --noise is a probability, so not {options.noise}.")
    elif options.noise:
        assert isinstance(space, Box)
        bounded = np.abs([space.low, space.high]).max().item() < 1e30
        require(bounded, "--noise is a share of the actions' range, and these are unbounded. Give their Box bounds.")


def require_free(out: Path, overwrite: bool) -> None:
    require(not out.is_dir(), f"--out {out} is a folder. Name a file.")
    require(overwrite or not (out.exists() or out.is_symlink()), f"{out} exists. Choose another --out, or --overwrite.")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for("record", __doc__)
    add_env_flags(parser, required=True)
    parser.add_argument(
        "--expert", default="", help='module:function or FILE.pt2; else scripted, or info["expert_action"]'
    )
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ending in .hdf5, .h5 or .npz")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--episodes", type=int, metavar="N", help="20 by default")
    amount.add_argument("--steps", type=int, metavar="N", help="or this many steps, truncating the last episode")
    noise = (
        "the standard deviation of Gaussian noise, where the bounds are ±1; or the chance of a random discrete action"
    )
    parser.add_argument("--noise", type=float, default=0.0, help=noise)
    parser.add_argument("--seed", type=int, default=0, help="seeds the initial states and the noise; 0 by default")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    options = parser.parse_args(argv)

    if options.steps is None:
        options.steps, options.episodes = math.inf, 20 if options.episodes is None else options.episodes
    amount_asked = options.steps if options.episodes is None else options.episodes
    require(amount_asked > 0, f"--episodes and --steps must be at least 1, not {amount_asked}.")
    require(0 <= options.noise < math.inf, f"--noise must be finite and at least 0, not {options.noise}.")
    options.out = options.out.expanduser()
    require(options.out.suffix.lower() in writer.SUFFIXES, f"--out must end in .hdf5, .h5 or .npz, not {options.out}.")
    return options


def main(argv: list[str]) -> None:
    options = parse(argv)
    require_free(options.out, options.overwrite)
    writer.require_writable(options.out)
    torch.set_num_threads(1)

    with open_env(options, options.seed) as env, env.seeding_globals():
        torch.manual_seed(options.seed)  # for a policy that samples
        env.role = "recording"
        check_noise(options, env.action_space)
        episodes, complete = collect(env, Expert(options.expert or scripted(options.env), env), options)
    require(episodes, "Stopped before the first episode's end, so nothing was written.")

    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    require_free(options.out, options.overwrite)  # it may have appeared meanwhile
    writer.write(arrays | {"discrete_action": np.array(isinstance(env.action_space, Discrete))}, options.out)
    print(f"{options.out}: {summary(arrays['rewards'], arrays['terminals'], arrays['terminals'] | arrays['timeouts'])}")
    require(complete, "Stopped early. The file holds the episodes that were complete.")
