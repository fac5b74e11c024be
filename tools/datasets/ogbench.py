"""Regenerate OGBench's `play` data with its scripted oracles, with no download.

  folio-rl ogbench scene --episodes 150 --out scene-play.npz

It follows the makers' recipe, but the result is not their file, which was collected with no seed.
If Ctrl-C, SIGTERM or an exception stops it early, the episodes that are complete are saved.
"""

import importlib
import itertools
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from tqdm import tqdm

from folio_envs._common import common, require
from folio_envs.data import writer
from folio_envs.data.episodes import Arrays
from folio_envs.protocols import OGBENCH_LIMITS

from ..cli import parser_for
from .record import SEED_GAP, free_name, require_free

ROWS = 1001  # in an episode
# The range of an episode's chance that a cube's next target is on top of another. In other domains it is 0.5.
STACKING = {"cube-single": (0, 0), "cube-double": (0, 0.25), "cube-triple": (0.05, 0.35), "cube-quadruple": (0.1, 0.5)}


def make_oracles(env: gym.Env, domain: str) -> dict[str, Any]:
    """One for each kind of object. They add noise to their own plans."""
    oracles = {}
    for kind in ("cube", "button", "drawer", "window"):
        module = importlib.import_module(f"ogbench.manipspace.oracles.plan.{kind}_plan")
        grip = {"gripper_always_closed": True} if kind == "button" and domain.startswith("puzzle") else {}
        oracles[kind] = getattr(module, f"{kind.title()}PlanOracle")(env=env, noise=0.1, noise_smoothing=0.5, **grip)
    return oracles


def play(env: Any, oracles: dict[str, Any], domain: str, seed: int) -> Arrays:
    """One episode, in which each target is followed by another. A row describes the state before its action."""

    def oracle_for(obs: np.ndarray, info: dict[str, Any]) -> Any:
        oracle = oracles[info["privileged/target_task"]]
        oracle.reset(obs, info)
        return oracle

    common.seed_globals(seed)  # the oracles draw from np.random
    obs, info = env.reset(seed=seed)
    stacking = np.random.uniform(*STACKING.get(domain, (0.5, 0.5)))
    oracle = oracle_for(obs, info)

    rows = []
    for step in range(ROWS):
        action = np.clip(oracle.select_action(obs, info), -1, 1)
        after, _, _, _, info = env.step(action)
        if oracle.done:
            oracle = oracle_for(*env.unwrapped.set_new_target(p_stack=stacking))

        numbers = {"observations": obs, "actions": action, "qpos": info["prev_qpos"], "qvel": info["prev_qvel"]}
        row = {name: np.array(value, np.float32) for name, value in numbers.items()}
        row["terminals"] = np.array(step == ROWS - 1)
        if "prev_button_states" in info:
            row["button_states"] = np.array(info["prev_button_states"], np.int64)
        rows.append(row)
        obs = after
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def loses_the_cube(episode: Arrays) -> bool:
    """In `scene`: it goes too far right, or too far left without lying in the drawer."""
    y, z = episode["qpos"][:, 15:17].T
    return bool(np.any((y >= 0.29) | ((y <= -0.3) & ((z < 0.06) | (z > 0.08)))))


def episodes_of(domain: str, seed: int) -> Iterator[Arrays]:
    with common.opening_env(f"{domain}-v0", {}):
        importlib.import_module("folio_envs.ogbench")  # which names the extra if it is missing
    with gym.make(f"{domain}-v0", mode="data_collection", terminate_at_goal=False, max_episode_steps=ROWS) as env:
        oracles = make_oracles(env, domain)
        for episode_seed in itertools.count(SEED_GAP * (seed + 1)):
            episode = play(env, oracles, domain, episode_seed)
            if not (domain == "scene" and loses_the_cube(episode)):
                yield episode


def main(argv: list[str]) -> None:
    parser = parser_for("ogbench", __doc__)
    parser.add_argument("domain", choices=OGBENCH_LIMITS)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="ending in .npz")
    parser.add_argument("--episodes", type=int, default=1000, metavar="N", help="1,000 by default, of 1,001 rows each")
    parser.add_argument("--seed", type=int, default=0, help="seeds the initial states and the oracles; 0 by default")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    options = parser.parse_args(argv)

    out = options.out.expanduser()
    require(options.episodes > 0, f"--episodes must be at least 1, not {options.episodes}.")
    require(options.seed >= 0, f"--seed must be at least 0, not {options.seed}.")
    require(out.suffix.lower() == ".npz", f"--out must end in .npz, not {out}.")
    require_free(out, options.overwrite)
    writer.require_writable(out)

    episodes: list[Arrays] = []
    wanted = itertools.islice(episodes_of(options.domain, options.seed), options.episodes)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # it stops as Ctrl-C does
    try:
        episodes.append(next(wanted))  # before the bar, so that a missing extra is all that is printed
        pause = 0.2 if sys.stderr.isatty() else 10
        for episode in tqdm(wanted, total=options.episodes, initial=1, unit="episode", mininterval=pause):
            episodes.append(episode)
    except KeyboardInterrupt:
        require(episodes, "Stopped before the first episode's end, so nothing was written.")
        raise common.UserError("Stopped early. The file holds the episodes that were complete.") from None
    finally:
        signal.signal(signal.SIGTERM, handler)
        if episodes:
            with common.signals.deferred():
                arrays = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
                out = free_name(out, options.overwrite)
                writer.write(arrays, out)
                print(f"{out}: {len(episodes):,} episodes, {len(arrays['terminals']):,} rows")
