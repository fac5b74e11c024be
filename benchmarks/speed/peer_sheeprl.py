"""sheeprl's DreamerV3 on Pendulum, at the sizes, rates and train ratio of dreamer_v3.py's settings, given as JSON.

PYTHON benchmarks/speed/peer_sheeprl.py race SETTINGS LIMIT      # prints the seconds and steps to the goal
PYTHON benchmarks/speed/peer_sheeprl.py time SETTINGS UPDATES    # prints an update's median milliseconds

For Box actions it differentiates through imagination. With "reinforce": true it uses dreamer_v3.py's objective.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import torch

from benchmarks.speed.peers import Clock, Finished, evaluate

EVAL_EVERY = 500
NAMES = {  # sheeprl's settings under algo, and the fields of Args that they take
    "gamma": "gamma",
    "horizon": "horizon",
    "learning_starts": "prefill",
    "per_rank_batch_size": "batch_size",
    "per_rank_sequence_length": "batch_length",
    "dense_units": "units",
    "mlp_layers": "vector_layers",
    "world_model.stochastic_size": "groups",
    "world_model.discrete_size": "classes",
    "world_model.recurrent_model.recurrent_state_size": "deter_size",
    "world_model.transition_model.hidden_size": "units",
    "world_model.representation_model.hidden_size": "units",
    "world_model.reward_model.mlp_layers": "head_layers",
    "world_model.discount_model.mlp_layers": "head_layers",
    "world_model.reward_model.bins": "bins",
    "critic.bins": "bins",
    "actor.mlp_layers": "actor_layers",
    "critic.mlp_layers": "critic_layers",
    "world_model.optimizer.lr": "model_lr",
    "actor.optimizer.lr": "actor_lr",
    "critic.optimizer.lr": "critic_lr",
}


def train(settings: dict[str, Any], after_update: Callable[[Any, float], None]) -> None:
    """Until `after_update(player, the update's seconds)` raises Finished."""
    from sheeprl.algos.dreamer_v3 import dreamer_v3
    from sheeprl.cli import run

    build_agent = dreamer_v3.build_agent
    update = dreamer_v3.train
    built = []

    def build_and_keep(*arguments: Any) -> Any:
        built.extend(build_agent(*arguments))
        return built

    def timed_update(*arguments: Any) -> None:
        began = time.perf_counter()
        update(*arguments)
        after_update(built[-1], time.perf_counter() - began)

    flags = f"""exp=dreamer_v3 env=gym env.id=Pendulum-v1 env.num_envs=1 env.sync_env=True env.capture_video=False
        algo.cnn_keys.encoder=[] algo.cnn_keys.decoder=[] algo.mlp_keys.encoder=[state] metric.log_level=0
        buffer.memmap=False buffer.size=100000 fabric.accelerator=cpu num_threads=1 seed={settings["seed"]}
        algo.replay_ratio={1 / settings["update_every"]} algo.actor.objective_mix={int(settings["reinforce"])}"""
    sys.argv[1:] = flags.split() + [f"algo.{theirs}={settings[ours]}" for theirs, ours in NAMES.items()]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra turns Finished into an exit
    with patch.multiple(dreamer_v3, build_agent=build_and_keep, train=timed_update), suppress(Finished):
        run()


def score(player: Any) -> float:
    """On 20 environments at once. Afterwards the player is back in its training episode."""

    def predict(obs: Any, *_: Any, deterministic: bool) -> tuple[Any, None]:
        (action,) = player.get_actions({"state": torch.as_tensor(obs)[None]}, greedy=deterministic)
        return 2 * action[0].numpy(), None  # from [-1, 1] to Pendulum's bounds

    with torch.no_grad(), patch.dict(vars(player), num_envs=20):
        player.init_states()
        return evaluate(SimpleNamespace(predict=predict), lambda: gym.make("Pendulum-v1"))


def race(settings: dict[str, Any], limit: float) -> dict[str, Any]:
    clock = Clock(limit)
    updates = 0

    def after_update(player: Any, _: float) -> None:
        nonlocal updates
        if updates == 0:
            clock.began = time.perf_counter()  # it is not charged for its imports, set-up, prefill or first update
        updates += 1
        steps = round(settings["prefill"] + updates * settings["update_every"])
        if steps % EVAL_EVERY == 0:
            clock.check(steps, lambda: score(player))

    train(settings, after_update)
    return clock.row


def update_time(settings: dict[str, Any], updates: float) -> float:
    times = []

    def after_update(_: Any, seconds: float) -> None:
        times.append(seconds)
        if len(times) > updates:
            raise Finished

    train(settings, after_update)
    return 1e3 * statistics.median(times[1:])


if __name__ == "__main__":
    work, settings, limit = sys.argv[1:]
    measure = race if work == "race" else update_time
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # for its logs
        print(json.dumps(measure(json.loads(settings), float(limit))))
