"""One environment as a script sees it, with a record of the episode in progress."""

import math
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import torch

from ..errors import UserError, say
from ..flags import RunArgs
from .adapter import Actions, Observations
from .checks import MASKS_IGNORED, layers_of, misfit, notices_about, plainly_fits, unconverted_by
from .spaces import blank_obs
from .wrappers import INTERVENTION, ActionRepeat, KeepObservation

SUCCESS = ("is_success", "success")
INDEPENDENT = {"gymnasium", "folio_envs"}  # packages whose environments share nothing, and follow their reset's seed


@contextmanager
def valid_start() -> Iterator[None]:
    try:
        yield
    except gym.error.InvalidBound as error:  # settings that leave no valid start
        raise UserError(f"{error} Check --env-kwargs.") from None


def checksum(obs: Any, running: int = 0) -> int:
    """Of an observation as a script sees it: an array, a dict of them, or a graph."""
    if isinstance(obs, Mapping | tuple):
        entries = [obs[key] for key in sorted(obs)] if isinstance(obs, Mapping) else obs
        for entry in entries:
            running = checksum(entry, running)
        return running
    return running if obs is None else zlib.crc32(np.asarray(obs).tobytes(), running)


class Recorder(gym.Wrapper):
    """It shows a script only Boxes and Discretes. `own_obs` is the observation before that.

    `obs` and `info` are those of the latest reset or step, and `reward` that of the latest step. `scores` are the
    open episode's, beside its return: success, --log-info, the environment's info["episode_scores"] and a script's own.
    `actions` are those that were executed. They differ from `proposals` where a wrapper overruled the agent.
    """

    def __init__(self, env: gym.Env, args: RunArgs | None = None) -> None:
        super().__init__(env)
        self.args = args or RunArgs()
        self.own_space = env.observation_space
        self.observations = Observations(self.own_space, self.args.frames_as_vector, self.args.sort_entries)
        self.own_actions = Actions(env.action_space)
        self.observation_space = self.observations.space
        self.action_space = self.own_actions.space
        self.notices = notices_about(env, self.observations) if args else []

        self.role = "evaluation"  # what its steps are for, in messages
        self.companions = ExitStack()  # what closes with it: its copies, or their processes
        self.total_steps = 0
        self.reports_success = False
        self.reports_interventions = False
        self.begin_episode(None)
        self.obs = blank_obs(self.observation_space)
        self.ended = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False  # as Gymnasium's, but it tells a type checker that no exception is swallowed

    def close(self) -> None:
        with self.companions:
            super().close()

    # ---- What kind of environment it is ----

    def module_names(self) -> list[str]:
        """Of what the id makes, and of --wrappers."""
        entry = getattr(self.unwrapped.spec, "entry_point", None) or type(self.unwrapped)
        entry = getattr(entry, "func", entry)  # inside a functools.partial
        maker = entry if isinstance(entry, str) else entry.__module__
        return [name.partition(":")[0] for name in (maker, *self.args.wrappers)]

    @property
    def independent(self) -> bool:
        """Whether it is known that copies share nothing, and that an episode follows from its reset's seed alone."""
        packages = {name.partition(".")[0] for name in self.module_names()}
        return bool(self.metadata.get("independent", packages <= INDEPENDENT))

    @property
    def time_limit(self) -> int | None:
        """The most decisions in an episode, if a TimeLimit wrapper declares it, as `max_episode_steps` does."""
        limit = None
        for layer in reversed(list(layers_of(self.env))):
            if isinstance(layer, gym.wrappers.TimeLimit):
                limit = min(limit or sys.maxsize, layer._max_episode_steps)
            elif isinstance(layer, ActionRepeat) and limit:
                limit = math.ceil(limit / layer.repeat)
        return limit

    @property
    def modules(self) -> list[Path]:
        """The files that register, define and wrap it."""
        layers = [type(layer).__module__ for layer in layers_of(self.env)]
        others = [name for name in layers if not name.startswith((f"{__package__}.", "gymnasium.wrappers."))]
        names = [self.args.env.partition(":")[0], *self.module_names(), *others]
        files = [getattr(sys.modules.get(name), "__file__", None) for name in names]
        return [Path(file) for file in files if file]

    def kept_space(self, key: str) -> gym.Space | None:
        """The space of an earlier form of the observation that `info` holds, if it does.

        "unwrapped_obs" is that before any --wrappers, and "replaced_obs" that before --pixels or --stack-frames.
        """
        keepers = [layer for layer in layers_of(self.env) if isinstance(layer, KeepObservation) and layer.key == key]
        return keepers[0].observation_space if keepers else None

    # ---- The episode in progress ----

    @property
    def first(self) -> bool:
        """Whether `obs` is a reset's."""
        return not self.ended and not self.actions

    @property
    def action(self) -> Any:
        """The executed action that led to `obs`, as a tensor, or None after a reset."""
        return torch.tensor(self.actions[-1]) if self.actions else None

    @property
    def playing(self) -> bool:
        """Whether an evaluation episode or a demonstration goes on."""
        return not self.ended and self.episode_length < self.args.eval_max_steps

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with valid_start():
            self.record_reset(seed, *self.env.reset(seed=seed, options=options))
        return self.obs, self.info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`action` is a plain number or list. An inner wrapper that repeats it reports info["repeated_steps"]."""
        obs, reward, terminated, truncated, info = self.env.step(self.take(action))
        self.record_step(obs, reward, terminated, truncated, info)
        return self.obs, self.reward, self.terminated, bool(truncated), info

    def begin_episode(self, seed: int | None) -> None:
        self.episode_seed = seed
        self.episode_return = 0.0
        self.episode_length = 0
        self.actions: list[Any] = []
        self.proposals: list[Any] = []
        self.overruled = False  # in the latest step
        self.interventions = 0
        self.checksums: list[int] = []  # of the reset's observation, and of that after each action
        self.reward = 0.0
        self.terminated = False
        self.ended = False
        self.scores: dict[str, float] = {"success_rate": 0.0} if self.reports_success else {}

    def record_reset(self, seed: int | None, obs: Any, info: dict[str, Any]) -> None:
        self.begin_episode(seed)
        self.observe(obs, info)
        if "action_mask" in self.info and self.role != "evaluation" and MASKS_IGNORED not in self.notices:
            self.notices.append(MASKS_IGNORED)
            say(MASKS_IGNORED)

    def take(self, action: Any) -> Any:
        """Note an action, and return it as the environment takes it."""
        self.proposals.append(action)
        space = self.action_space
        if isinstance(space, gym.spaces.Box):  # into its own dtype, where float32's bounds may lie a hair outside
            action = np.array(np.minimum(np.maximum(action, space.low), space.high), dtype=space.dtype)
            if math.isnan(sum(action.ravel().tolist())) and np.isnan(action).any():  # the first test is the quicker
                self.stop("the policy's action is not finite. Try a new run with lower learning rates.")
        return self.own_actions.to_env(action)

    def record_step(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]) -> None:
        self.reward = float(np.asarray(reward).item())
        self.episode_return += self.reward
        self.episode_length += info.get("repeated_steps", 1)
        self.total_steps += info.get("repeated_steps", 1)
        self.terminated = bool(terminated)
        self.ended = bool(terminated or truncated)

        self.overruled = info.get(INTERVENTION) is not None
        self.actions.append(self.correction(info[INTERVENTION]) if self.overruled else self.proposals[-1])

        self.observe(obs, info)
        if not math.isfinite(self.reward):
            self.stop("reward is not finite. Check the environment.")
        self.keep_scores(info)

    def correction(self, reported: Any) -> Any:
        """The action that a wrapper executed in place of the agent's, as `step` would take it."""
        name = f'info["{INTERVENTION}"]'
        if not self.reports_interventions and (wrapper := unconverted_by(self.env)):
            self.stop(f"{name} is not in the actions that {wrapper} makes. Put that before the overruling wrapper.")
        self.reports_interventions = True
        try:
            return self.own_actions.from_env(reported).tolist()
        except (TypeError, ValueError, LookupError):
            shown = " ".join(repr(reported).split())
            self.stop(f"{name} is {shown:.80}, not an action of {self.own_actions.own}. Leave it out on other steps.")

    def observe(self, obs: Any, info: dict[str, Any]) -> None:
        if not plainly_fits(obs, self.own_space) and (problem := misfit("observation", obs, self.own_space, True)):
            self.stop(problem)
        self.own_obs = obs
        self.obs = self.observations.convert(obs)
        self.info = info
        self.checksums.append(checksum(self.obs))

    def keep_scores(self, info: dict[str, Any]) -> None:
        if isinstance(info.get("episode_scores"), Mapping):
            self.scores |= {name: float(np.asarray(value).item()) for name, value in info["episode_scores"].items()}
        for key in SUCCESS:
            if key in info and not isinstance(info[key], str):
                self.reports_success = True
                self.scores["success_rate"] = float(self.scores.get("success_rate") or np.any(info[key]))
        self.interventions += self.overruled
        if self.reports_interventions:
            self.scores["intervention_rate"] = self.interventions / len(self.actions)
        if self.playing:
            return

        for key in self.args.log_info:
            value = np.asarray(info.get(key), dtype=object)
            number = value.item() if value.size == 1 else None
            if isinstance(number, int | float | np.number | np.bool_) and np.isfinite(number):
                self.scores[key] = float(number)
            else:
                problem = f"--log-info {key}: an episode's last info has no such number, so it is left out."
                warnings.warn(f"{problem} The keys are: {', '.join(map(str, info))}.", stacklevel=1)

    def stop(self, problem: str) -> None:
        if self.role == "training":
            problem += " The checkpoint is intact."
        raise UserError(f"Stopped at {self.role} step {self.total_steps}: {problem}")

    def episode_metrics(self) -> dict[str, float]:
        scores = {"episodic_return": self.episode_return, "episodic_length": self.episode_length} | self.scores
        return {f"charts/{name}": value for name, value in scores.items()}

    # ---- For a run that steps no environment, and has this one for its spaces. Any other has an Envs. ----

    def can_evaluate(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": []}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """There is no episode to restore."""
