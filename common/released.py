"""Names that a release had in a script, and that have moved since. Each is an alias or a thin adapter.

A script's `__getattr__` comes here only for a name that it lacks. New code has no use for this file.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from . import environment, evaluation, spaces
from .envs import Batch, Envs, Memory
from .flags import RunArgs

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


def filming(script: Any, players: Callable[[Any], Any] | None = None) -> Names:
    def film(agent: Any, args: Any, folder: Path) -> None:
        evaluation.record_video((players or script.make_player)(agent), args, folder, script.make_env)

    return {"film": film}


def playing(script: Any) -> Names:
    def play(agent: Any, env: Any, seed: int) -> Iterator[None]:
        return (None for _ in evaluation.play(script.make_player(agent), env, seed))

    return filming(script) | {"play": play}


def first_of(rows: Names) -> Names:
    return {name: value[0] for name, value in rows.items()}


def world_model(script: Any) -> Names:
    class Player:
        def __init__(self, agent: Any, env: Any) -> None:
            self.agent, self.policy, self.env = agent, script.Policy(agent), env
            self.row, self.info, self.state = Names(), Names(), script.make_player(agent).state

        def reset(self, seed: int) -> None:
            self.row, self.state = script.make_row(self.agent, self.env.reset(seed=seed)[0]), 0 * self.state

        def decide(self, explore: bool) -> torch.Tensor:
            action, self.state = self.policy.act(self.row, self.state, explore)
            return action

        def step(self, action: torch.Tensor) -> None:
            obs, reward, terminated, _, self.info = self.env.step(action.tolist())
            collision = [script.collided(self.env, self.agent.args)] if hasattr(script, "collided") else []
            self.row = script.make_row(self.agent, obs, action, reward, terminated, *collision)

        def play(self, seed: int) -> Iterator[Names]:
            self.reset(seed)
            yield self.row
            while self.env.playing:
                self.step(self.decide(explore=self.agent.args.eval_sampled))
                yield self.row

        def state_dict(self) -> Names:
            return self.row | {"state": self.state}

        def load_state_dict(self, saved: Names) -> None:
            self.row = {name: value.to(self.agent.device) for name, value in saved.items()}
            self.state = self.row.pop("state")

    helpers = (Player, environment.ActionRepeat, spaces.is_image, spaces.by_name, spaces.as_tensors, spaces.blank_obs)
    return filming(script) | {helper.__name__: helper for helper in helpers}


def sac_rnn(script: Any) -> Names:
    class Player:
        def __init__(self, agent: Any, env: Any) -> None:
            self.agent, self.env = agent, env
            self.row = self.blank = script.blank_row(agent)

        def reset(self, seed: int) -> None:
            self.env.reset(seed=seed)
            self.row = first_of(script.make_rows(self.agent, Batch([self.env]), self.blank))

        def decide(self, how: str) -> Names:
            rows = {name: value[None].to(self.agent.device) for name, value in self.row.items()}
            return first_of(script.decide(self.agent, rows, how))

        def step(self, decision: Names) -> None:
            self.env.step(self.agent.actions.to_env(decision["action"]).tolist())
            self.row = first_of(script.make_rows(self.agent, Batch([self.env]), self.blank | decision))

        def play(self, seed: int) -> Iterator[None]:
            self.reset(seed)
            yield
            while self.env.playing:
                self.step(self.decide("sample" if self.agent.args.eval_sampled else "mode"))
                yield

        def state_dict(self) -> Names:
            return self.row

        def load_state_dict(self, saved: Names) -> None:
            self.row = saved

    return filming(script) | {"Player": Player}


def diayn(script: Any) -> Names:
    class Player:
        def __init__(self, agent: Any, env: Any) -> None:
            self.agent, self.env, self.skill = agent, env, 0

        def reset(self, seed: int, skill: int) -> None:
            self.env.reset(seed=seed)
            self.skill = skill

        def decide(self, how: str) -> torch.Tensor:
            return script.decide(self.agent, spaces.flat(self.env.obs)[None], torch.tensor([self.skill]), how)[0]

        def step(self, action: torch.Tensor) -> Names:
            row = {"obs": spaces.flat(self.env.obs), "skill": torch.tensor(self.skill), "action": action}
            obs, _, terminated, _, _ = self.env.step(self.agent.actions.to_env(action).tolist())
            return row | {"next_obs": spaces.flat(obs), "terminal": torch.tensor(terminated)}

        def play(self, seed: int, skill: int, how: str = "mode") -> Iterator[torch.Tensor]:
            self.reset(seed, skill)
            yield spaces.flat(self.env.obs)
            while self.env.playing:
                yield self.step(self.decide(how))["next_obs"]

        def state_dict(self) -> dict[str, int]:
            return {"skill": self.skill}

        def load_state_dict(self, saved: dict[str, int]) -> None:
            self.skill = saved["skill"]

    def each_skill(agent: Any) -> list[Any]:
        return [script.make_player(agent, [skill]) for skill in script.chosen_skills(agent.args)]

    return filming(script, each_skill) | {"Player": Player}


def dagger(script: Any) -> Names:
    class Player:
        def __init__(self, agent: Any, env: Any) -> None:
            self.agent, self.env, self.inputs, self.images = agent, env, torch.zeros(agent.input_shape), Names()

        flock = property(lambda self: self.env.scores, lambda self, scores: setattr(self.env, "scores", scores))

        def reset(self, seed: int) -> None:
            self.inputs = torch.zeros_like(self.inputs)
            self.observe(*self.env.reset(seed=seed))

        def step(self, action: torch.Tensor) -> None:
            obs, *_, info = self.env.step(action.tolist())
            self.observe(obs, info)

        def observe(self, obs: Any, info: Names | None = None) -> None:
            shown: Any = SimpleNamespace(obs=obs, first=False, observation_space=self.env.observation_space)
            self.load_state_dict(first_of(script.observe(self.agent, Batch([shown]), self.inputs[None])))

        def decide(self) -> torch.Tensor:
            return script.decide(self.agent, self.state_dict())

        def play(self, seed: int) -> Iterator[None]:
            self.reset(seed)
            yield
            while self.env.playing:
                self.step(self.decide())
                yield

        def state_dict(self) -> Names:
            return self.images | {"inputs": self.inputs}

        def load_state_dict(self, saved: Names) -> None:
            self.inputs, self.images = (
                saved["inputs"],
                {name: saved[name] for name in saved.keys() - {"inputs", "flock"}},
            )

    def score(player: Any, episodes: int) -> dict[str, float]:
        def finished(seed: int) -> Any:
            list(player.play(seed))
            return player.env

        return evaluation.summarise(finished(evaluation.FIRST_SEED + episode) for episode in range(episodes))

    return filming(script) | {"Player": Player, "score": score}


def ctdagger(script: Any) -> Names:
    names = dagger(script)
    frozen: Any = names["Player"]

    class OnlinePlayer(frozen):
        def reset(self, seed: int) -> None:
            super().reset(seed)
            self.copies = script.make_online_player(self.agent).state["copies"].clone()

        @torch.no_grad()
        def decide(self) -> torch.Tensor:
            actions, self.copies = script.adapt(self.agent, self.env, self.inputs, self.copies)
            return actions

    def expert_label(env: Any) -> torch.Tensor:
        return script.Expert("", env, flags="", trial=False).label()

    return names | {"OnlinePlayer": OnlinePlayer, "expert_label": expert_label}


def gail_players(script: Any) -> Names:
    class Player:
        def __init__(self, agent: Any, env: Any) -> None:
            self.agent, self.env = agent, env
            self.state = np.zeros(agent.policy.net.state_size, np.float32)
            self.critic_state = torch.zeros(agent.critic.state_size, device=agent.device)

        def collect(self, steps: int, run: Any) -> Names:
            memory = Memory(state=torch.from_numpy(self.state)[None].to(self.agent.device))
            counter = SimpleNamespace(step=run.step)

            def log_episodes(envs: Envs) -> None:
                run.step = counter.step
                if self.env.ended:
                    run.log(self.env.episode_metrics())

            counter.log_episodes = log_episodes
            rollout = script.collect(self.agent, Envs(self.env, RunArgs()), memory, steps, counter)
            self.state = memory["state"][0].numpy(force=True)
            rollout["end"] = rollout.pop("ended")
            return rollout

        def state_dict(self) -> Names:
            return {"state": torch.from_numpy(self.state), "critic_state": self.critic_state}

        def load_state_dict(self, saved: Names) -> None:
            self.state, self.critic_state = saved["state"].numpy(), saved["critic_state"].to(self.agent.device)

    def in_numpy(policy: Any) -> tuple[Callable, Callable]:
        def network(obs: np.ndarray, state: np.ndarray) -> tuple[np.ndarray, ...]:
            x, memory = (torch.tensor(array).to(policy.moments.mean)[None] for array in (obs, state))
            return tuple(part[0].numpy(force=True) for part in policy.net.step(policy.moments.standardise(x), memory))

        return network, lambda action: policy.actions.to_env(torch.tensor(action).to(policy.moments.mean)).tolist()

    def flat(obs: Any) -> np.ndarray:
        return spaces.flat(obs).numpy()

    def random_observations(agent: Any, env: Any) -> torch.Tensor:
        return script.random_states(agent, Envs(env, RunArgs()))

    return playing(script) | {adapter.__name__: adapter for adapter in (Player, in_numpy, flat, random_observations)}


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
            script.standardise(agent, demos, Envs(env, RunArgs()), run)
            rows = script.expert_rows(demos, agent.policy, agent.args, agent.device) if demos.rows else {}
            script.clone(agent, rows, Envs(env, RunArgs()), run)
        absorbed = demos.terminations() * agent.args.absorbing
        return script.discriminator_inputs(rows, absorbed) if rows else torch.empty(0)

    def score(agent: Any, env: Any) -> dict[str, float]:
        return evaluation.score(script.make_player(agent), Envs(env, RunArgs()), agent.args.eval_episodes)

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
        | gail_players(script)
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
        | playing(script)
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
    "sac_rnn": sac_rnn,
    "diayn": diayn,
    "diffusion_critic": diffusion_critic,
    "pvn_supervised": pvn_supervised,
}
