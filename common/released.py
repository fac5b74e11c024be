"""Names that a release had in a script, and that have moved since. Each is an alias or a thin adapter.

A script's `__getattr__` comes here only for a name that it lacks. New code has no use for this file.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from . import environment, evaluation, spaces

Names = dict[str, Any]


def find(script: str, module: str, name: str) -> Any:
    if name == "__all__":  # for `from script import *`
        return [name for name in (*vars(sys.modules[module]), *moved(script, module)) if not name.startswith("_")]
    if name.startswith("_") or name not in moved(script, module):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return moved(script, module)[name]


@functools.cache
def moved(script: str, module: str) -> Names:
    names = SCRIPTS[script](sys.modules[module])
    for name, value in names.items():
        if "<locals>" in getattr(value, "__qualname__", ""):  # so that pickle finds it
            value.__module__, value.__qualname__ = module, name
    return names


def taken_from(module: str, names: str) -> Names:
    return {name: getattr(importlib.import_module(f"folio_envs.{module}"), name) for name in names.split()}


def filming(script: Any, play: Callable[[Any, Any], evaluation.Play]) -> Names:
    def film(agent: Any, args: Any, folder: Path) -> None:
        with script.make_env(args, "rgb_array") as env:
            evaluation.record_video(env, play(agent, env), args.eval_episodes, folder)

    return {"film": film}


def with_player(script: Any) -> Names:
    return filming(script, lambda agent, env: script.Player(agent, env).play)


def world_model(script: Any) -> Names:
    helpers = (environment.ActionRepeat, spaces.is_image, spaces.by_name, spaces.as_tensors, spaces.blank_obs)
    return with_player(script) | {helper.__name__: helper for helper in helpers}


def diayn(script: Any) -> Names:
    return filming(script, lambda agent, env: script.Player(agent, env).play_each)


def dagger(script: Any) -> Names:
    def score(player: Any, episodes: int) -> dict[str, float]:
        return evaluation.evaluate(player.env, player.play, episodes)

    return with_player(script) | {"score": score}


def ctdagger(script: Any) -> Names:
    def expert_label(env: Any) -> torch.Tensor:
        return script.Expert("", env, flags="", trial=False).label()

    return dagger(script) | {"expert_label": expert_label}


def under_d4rls_keys(episodes: Any) -> Names:
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    return dict(zip(keys, episodes.columns().values(), strict=True)) | {"discrete_action": episodes.action.dtype == int}


def gail(script: Any) -> Names:
    from folio_envs import data
    from folio_envs.data import baselines, ends, episodes, fit, imitation, plain, source

    class Source(source.Source):
        def observations(self, key: str, rows: int | None = None) -> np.ndarray:
            return self.take(key, rows, self.env.observation_space.shape if self.env else None)

        def actions(self, key: str, rows: int | None = None) -> np.ndarray:
            return np.asarray(fit.actions(self, self.entries(key, rows)), np.float32)

        def fell_short(self, end: np.ndarray) -> np.ndarray:
            return ends.fell_short(self, end)

    def as_arrays(read: Callable[[Any], Any]) -> Callable[[Source], dict[str, np.ndarray]]:
        def arrays(source: Source) -> dict[str, np.ndarray]:
            found = fit.episodes_of(source, read(source))
            return found.columns() | ({} if isinstance(found.obs, dict) else {"obs": found.obs})

        return arrays

    class Demonstrations(data.Demonstrations):
        def __init__(self, args: Any, env: Any) -> None:
            needed = args.algo == "gail" or script.cloning_epochs(args) > 0
            super().__init__(env, args, needed)
            self.args = args

        def for_training(self, policy: Any, device: torch.device | str) -> dict[str, torch.Tensor]:
            return script.expert_rows(self, policy, self.args, device) if self.rows else {}

    def prepare(agent: Any, demos: Demonstrations, env: Any, run: Any) -> torch.Tensor:
        with run.preparing():
            demos.gather(run.checkpoint)
            script.standardise(agent, demos, env, run)
            rows = script.expert_rows(demos, agent.policy, agent.args, agent.device) if demos.rows else {}
            script.clone(agent, rows, env, run)
        absorbed = demos.terminations() * agent.args.absorbing
        return script.discriminator_inputs(rows, absorbed) if rows else torch.empty(0)

    def score(agent: Any, env: Any) -> dict[str, float]:
        return evaluation.evaluate(env, functools.partial(script.play, agent, env), agent.args.eval_episodes)

    def read_demos(name: str, env: gym.Env) -> tuple[dict[str, torch.Tensor], list[Path]]:
        found = data.read(name, env)
        return episodes.as_rows(found.columns(), env), list(found.files)

    def open_minari(name: str, path: Path) -> tuple[dict[str, Any], list[Path]]:
        found = data.read(str(path) if path.is_dir() else name)
        return under_d4rls_keys(found), list(found.files)

    adapters = (Source, Demonstrations, prepare, score, read_demos, open_minari)
    return (
        {adapter.__name__: adapter for adapter in adapters}
        | {"observation_size": spaces.vector_size}
        | filming(script, lambda agent, env: functools.partial(script.play, agent, env))
        | taken_from("experts", "SCRIPTED Expert")
        | taken_from("data.episodes", "COLUMNS Arrays as_rows")
        | {"read_d4rl": as_arrays(plain.read_plain), "read_baselines": as_arrays(baselines.read_baselines)}
        | {"read_imitation": as_arrays(imitation.read_imitation)}
    )


def diffusion_critic(script: Any) -> Names:
    from folio_envs.data import column, ends, fit, reader, source

    class Source:
        def __init__(self, name: str, file: Mapping[str, Any], env: gym.Env | None, files: Sequence[Path] = ()) -> None:
            self.name, self.file, self.env, self.files = name, file, env, files
            self.source = source.Source(name, file, env, files, offline=True, rules=1)

        def take(self, key: str, rows: int | None = None, width: int | None = 1, columns: int | None = None) -> Any:
            entries = fit.chosen(self.source, self.source.entries(key, rows), ())
            table = column.side_by_side(list(entries.values()), key).load()[:, :columns]
            source.require_shape(column.Column.of(table, f"{self.name}: {key}"), (len(table), width or table.shape[1]))
            if key == "rewards":
                return self.source.take(key, rows)
            return table if key.endswith(("observations", "actions")) else table[:, 0]

        def observations(self, columns: int | None) -> np.ndarray:
            width = script.observation_size(self.env.observation_space) if self.env else None
            return self.take("observations", None, width, columns if width == columns else None)

        def actions(self, rows: int) -> np.ndarray:
            reader.require_continuous(self.name, bool(np.any(self.file.get("discrete_action", False))))
            return self.take("actions", rows, gym.spaces.flatdim(self.env.action_space) if self.env else None)

        def ends(self, obs: np.ndarray, terminal: np.ndarray, limit: int | None) -> np.ndarray:
            self.source.limit = limit or self.source.limit
            self.timeouts = ends.timeouts(self.source, terminal)
            reader.require_order(self.source)
            return terminal | self.timeouts

    class Dataset(script.Transitions):
        def __init__(self, source: Source, dataset: str) -> None:
            super().__init__(reader.episodes_in(source.source, dataset=dataset))

    def read_dataset(name: str, env: gym.Env | None) -> Any:
        data = Dataset.__new__(Dataset)
        script.Transitions.__init__(data, reader.read_offline(name, env))
        return data

    def read_minari(folder: Path) -> Names:
        return under_d4rls_keys(reader.read(str(folder)))

    def blank_obs(space: Any) -> Any:
        return spaces.as_tensors(spaces.blank_obs(space), space)

    tables = "D4RL_URL D4RL_SHIM Task D4RL_TASKS ANT_MAZES KITCHENS"
    return (
        {adapter.__name__: adapter for adapter in (Source, Dataset, read_dataset, read_minari, blank_obs)}
        | filming(script, lambda agent, env: functools.partial(script.play, agent, env))
        | taken_from("data.d4rl", f"{tables} d4rl_file d4rl_task download fetch d4rl_imports prepare_antmaze")
        | taken_from("data.minari", "minari_folder minari_metadata")
    )


def pvn_supervised(script: Any) -> Names:
    def fly(agent: Any, data: Any, tasks: Sequence[Any], style: str) -> list[Any]:
        return agent.fly(data, tasks, style)

    return (
        {"fly": fly}
        | taken_from("drone.data", "words_in make_env")
        | taken_from("drone.scores", "summarise mean flight_scores Before")
        | taken_from("drone.checkpoints", "SIZES FITTED_TO typed take_over")
        | taken_from("drone.showing", "own_task replay")
    )


SCRIPTS: dict[str, Callable[[Any], Names]] = {
    "dreamer": world_model,
    "dreamer_v3": world_model,
    "planet": world_model,
    "dagger": dagger,
    "ctdagger": ctdagger,
    "gail": gail,
    "sac_rnn": with_player,
    "diayn": diayn,
    "diffusion_critic": diffusion_critic,
    "pvn_supervised": pvn_supervised,
}
