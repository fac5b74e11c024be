"""Roll out an expert, and save its demonstrations as a dataset for --dataset.

  folio-rl record --env Pendulum-v1 --expert folio_envs.experts:pendulum --episodes 20 --out pendulum.hdf5

If Ctrl-C, SIGTERM or an exception stops it early, the episodes that are complete are saved.
"""

import argparse
import itertools
import math
import signal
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

FIRST_SEED = 10_000  # clear of the final evaluation's reset seeds
SEED_GAP = 10_000_019  # between the reset seeds of one --seed and the next


def noisy(action: np.ndarray, space: Box | Discrete, noise: float, random: np.random.Generator) -> np.ndarray:
    """The action that is taken, and recorded."""
    if isinstance(space, Discrete):
        return np.asarray(space.start + random.integers(space.n)) if random.random() < noise else action
    if noise:
        action = action + random.normal(0, noise * (space.high.astype(float) - space.low) / 2)
    return np.clip(action, space.low, space.high)


def play(env: common.Recorder, expert: Expert, options: argparse.Namespace) -> Iterator[Arrays]:
    """One episode after another, until there are --episodes of them or --steps rows."""
    random = np.random.default_rng(options.seed)
    space = env.action_space
    assert isinstance(space, Box | Discrete)
    steps = 0
    episodes = 0
    while steps < options.steps and episodes < options.episodes:
        seed = FIRST_SEED + SEED_GAP * options.seed + steps
        common.seed_globals(seed)  # many environments draw from np.random and random
        env.reset(seed=seed)
        rows = []
        while env.playing and steps < options.steps:
            row = writer.observation_row(env)
            action = noisy(expert.label().numpy(), space, options.noise, random)
            _, reward, terminated, _, _ = env.step(action.tolist())
            steps += 1

            cut = not terminated and (not env.playing or steps == options.steps)
            outcome = {"rewards": reward, "terminals": terminated, "timeouts": cut}
            outcome["successes"] = env.scores.get("success_rate", math.nan)  # so far in the episode
            outcome["interventions"] = env.overruled
            executed = np.asarray(env.actions[-1]) if env.overruled else action
            rows.append(row | writer.action_row(env, executed) | outcome)
        episodes += 1
        yield {name: np.array([row[name] for row in rows]) for name in rows[0]}


def collect(env: common.Recorder, expert: Expert, options: argparse.Namespace, episodes: list[Arrays]) -> None:
    """Append each complete episode to `episodes`, so that the caller has them however this ends."""
    by_steps = options.episodes == math.inf
    total, unit = (options.steps, "step") if by_steps else (options.episodes, "episode")
    room = common.machine.memory_limit()
    size = 0
    with tqdm(total=total, unit=unit, mininterval=0.2 if sys.stderr.isatty() else 10) as bar:
        for episode in play(env, expert, options):
            episodes.append(episode)
            bar.update(len(episode["rewards"]) if by_steps else 1)
            size += sum(array.nbytes for array in episode.values())
            require(3 * size <= room, "Stopped, as more episodes would not fit in memory.")


def free_name(out: Path, overwrite: bool) -> Path:
    """--out, or if a file has taken that name meanwhile, a numbered name beside it."""
    numbered = (out.with_stem(f"{out.stem}-{number}") for number in itertools.count(2))
    free = out
    while not overwrite and (free.exists() or free.is_symlink()):
        free = next(numbered)
    return free


def save(episodes: list[Arrays], discrete: bool, options: argparse.Namespace) -> None:
    out = free_name(options.out, options.overwrite)
    arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    if np.isnan(arrays["successes"]).all():  # the environment reports none
        del arrays["successes"]
    if not arrays["interventions"].any():
        del arrays["interventions"]
    writer.write(arrays | {"discrete_action": np.array(discrete)}, out)
    print(f"{out}: {summary(arrays['rewards'], arrays['terminals'], arrays['terminals'] | arrays['timeouts'])}")
    require(out == options.out, f"{options.out} appeared during the recording, so that is in {out}.")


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
    amount.add_argument(
        "--steps", type=int, default=math.inf, metavar="N", help="or this many steps, truncating the last episode"
    )
    noise = (
        "the standard deviation of Gaussian noise, where the bounds are ±1; or the chance of a random discrete action"
    )
    parser.add_argument("--noise", type=float, default=0.0, help=noise)
    parser.add_argument("--seed", type=int, default=0, help="seeds the initial states and the noise; 0 by default")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    options = parser.parse_args(argv)

    if options.episodes is None:
        options.episodes = 20 if options.steps == math.inf else math.inf
    amount_asked = min(options.steps, options.episodes)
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

    with open_env(options, options.seed) as env:
        torch.manual_seed(options.seed)  # for a policy that samples
        env.role = "recording"
        check_noise(options, env.action_space)
        expert = Expert(options.expert or scripted(options.env), env)

        episodes: list[Arrays] = []
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # it stops as Ctrl-C does
        try:
            collect(env, expert, options, episodes)
        except KeyboardInterrupt:
            require(episodes, "Stopped before the first episode's end, so nothing was written.")
            raise common.UserError("Stopped early. The file holds the episodes that were complete.") from None
        finally:  # before the environment is closed, which may fail or hang
            signal.signal(signal.SIGTERM, handler)
            if episodes:
                with common.signals.deferred():
                    save(episodes, isinstance(env.action_space, Discrete), options)
