"""Recording an environment's episode statistics, and restoring the episode in progress when a run resumes."""

import math
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import torch

from .adapter import Actions, Observations, labelled
from .env_checks import MASKS_IGNORED, misfit, notices_about, plainly_fits
from .errors import UserError, say
from .flags import RunArgs

LONG_EPISODE = 10_000  # where --eval-max-steps 0 cuts an episode that has no time limit
SUCCESS = ("is_success", "success")


def seed_globals(seed: int) -> None:
    """Many environments draw from np.random and random."""
    np.random.seed(seed % 2**32)
    random.seed(int(seed))


@contextmanager
def globals_kept() -> Iterator[None]:
    numpys, pythons = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)


@contextmanager
def valid_start(resetting: bool = True) -> Iterator[None]:
    try:
        yield
    except gym.error.InvalidBound as error:  # settings that leave no valid start
        if not resetting:
            raise
        raise UserError(f"{error} Check --env-kwargs.") from None


class Recorder(gym.Wrapper):
    """An environment cannot be saved, so its checkpoint is the reset's seed and the actions since.

    `obs` and `info` are those of the latest reset or step, and `reward` that of the latest step. `scores` are the
    open episode's, beside its return: success, --log-info, the environment's info["episode_scores"] and a script's own.
    With a run's `args` it shows a script only Boxes and Discretes, and `own_obs` is the observation before that.
    """

    def __init__(self, env: gym.Env, args: RunArgs | None = None) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space  # not looked up each step
        self.args, self.own_space = args or RunArgs(eval_max_steps=0), env.observation_space
        self.observations = self.own_actions = None
        if args:
            self.observations = Observations(self.own_space, former=args.rules == 1)
            self.own_actions = Actions(env.action_space)
            self.observation_space = labelled(self.observations, self.own_actions)
            self.action_space = self.own_actions.space

        self.role = "evaluation"  # until a run starts on it
        self.total_steps, self.ended, self.reports_success = 0, True, False
        self.scores: dict[str, float] = {}
        self.notices = notices_about(env, self.observations) if self.observations else []
        self.seeds_globals = False
        self.companions = ExitStack()  # what closes with it: its copies, or their processes
        self.actions: list[Any] = []
        self.reward, self.terminated = 0.0, False

    @property
    def first(self) -> bool:
        """Whether `obs` is a reset's."""
        return not self.ended and not self.actions

    @property
    def action(self) -> Any:
        """The action that led to `obs`, as a tensor, or None after a reset."""
        return torch.tensor(self.actions[-1]) if self.actions else None

    @property
    def playing(self) -> bool:
        """Whether an evaluation episode or a demonstration goes on."""
        return not self.ended and not self.endless

    def close(self) -> None:
        with self.companions:
            super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False  # as Gymnasium's, but it tells a type checker that no exception is swallowed

    @contextmanager
    def seeding_globals(self) -> Iterator[None]:
        """Inside, each reset seeds np.random and random too. So an evaluation leaves training's as they were."""
        before, self.seeds_globals = self.seeds_globals, self.observations is not None
        with globals_kept():
            try:
                yield
            finally:
                self.seeds_globals = before

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self.seeds_globals and seed is not None:
            seed_globals(seed)
        with valid_start():
            self.record_reset(seed, *self.env.reset(seed=seed, options=options))
        return self.obs, self.info

    def record_reset(self, seed: int | None, obs: Any, info: dict[str, Any]) -> None:
        self.episode_seed, self.ended, self.endless = seed, False, False
        self.episode_return, self.episode_length = 0.0, 0
        self.actions, self.reward, self.terminated = [], 0.0, False
        self.scores = {"success_rate": 0.0} if self.reports_success else {}

        self.observe(obs, info)
        if "action_mask" in self.info and self.role != "evaluation" and MASKS_IGNORED not in self.notices:
            self.notices.append(MASKS_IGNORED)
            say(MASKS_IGNORED)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """`action` is a plain number or list. An inner wrapper that repeats it reports info["repeated_steps"]."""
        obs, reward, terminated, truncated, info = self.env.step(self.take(action))
        self.record_step(obs, reward, terminated, truncated, info)
        return self.obs, self.reward, self.terminated, bool(truncated), info

    def take(self, action: Any) -> Any:
        """Note an action, and return it as the environment takes it."""
        self.actions.append(action)
        space = self.action_space
        if isinstance(space, gym.spaces.Box):  # into its own dtype, where float32's bounds may lie a hair outside
            action = np.array(np.minimum(np.maximum(action, space.low), space.high), dtype=space.dtype)
            if math.isnan(sum(action.ravel().tolist())) and np.isnan(action).any():  # the first test is the quicker
                self.stop("the policy's action is not finite. Try a new run with lower learning rates.")
        return self.own_actions.to_env(action) if self.own_actions else action

    def record_step(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]) -> None:
        self.reward = float(np.asarray(reward).item())
        self.episode_return += self.reward
        self.episode_length += info.get("repeated_steps", 1)
        self.total_steps += info.get("repeated_steps", 1)
        self.terminated, self.ended = bool(terminated), bool(terminated or truncated)

        self.observe(obs, info)
        if not math.isfinite(self.reward):
            self.stop("reward is not finite. Check the environment.")
        limit = self.args.eval_max_steps or LONG_EPISODE
        too_long = self.episode_length >= limit and self.playing
        if too_long and (self.args.eval_max_steps or not (self.env.spec and self.env.spec.max_episode_steps)):
            self.endless = True
            remedy = """Raise --eval-max-steps, or set a time limit: --env-kwargs '{"max_episode_steps": 1000}'."""
            warnings.warn(f"An episode reached {limit:,} steps, where evaluation cuts it. {remedy}", stacklevel=1)
        self.keep_scores(info)

    def observe(self, obs: Any, info: dict[str, Any]) -> None:
        if not plainly_fits(obs, self.own_space):
            self.check("observation", obs, self.own_space)
        self.own_obs, self.info = obs, info
        self.obs = self.observations.convert(obs) if self.observations else obs

    def keep_scores(self, info: dict[str, Any]) -> None:
        if isinstance(info.get("episode_scores"), Mapping):
            self.scores |= info["episode_scores"]
        for key in SUCCESS:
            if key in info and not isinstance(info[key], str):
                self.reports_success = True
                self.scores["success_rate"] = float(self.scores.get("success_rate") or np.any(info[key]))

        for key in () if self.playing else self.args.log_info:
            value = np.asarray(info.get(key), dtype=object)
            number = value.item() if value.size == 1 else None
            if isinstance(number, int | float | np.number | np.bool_) and np.isfinite(number):
                self.scores[key] = float(number)
            else:
                problem = f"--log-info {key}: an episode's last info has no such number, so it is left out."
                warnings.warn(f"{problem} The keys are: {', '.join(map(str, info))}.", stacklevel=1)

    def check(self, name: str, value: Any, space: gym.Space) -> None:
        if problem := misfit(name, value, space, exactly=True):
            self.stop(problem)

    def stop(self, problem: str) -> None:
        intact = " The checkpoint is intact." * (self.role == "training")
        raise UserError(f"Stopped at {self.role} step {self.total_steps}: {problem}{intact}")

    def episode_metrics(self) -> dict[str, float]:
        scores = {"episodic_return": self.episode_return, "episodic_length": self.episode_length} | self.scores
        return {f"charts/{name}": value for name, value in scores.items()}

    def state_dict(self) -> dict[str, Any]:
        episode = {} if self.ended else {"seed": self.episode_seed, "actions": torch.from_numpy(np.array(self.actions))}
        return episode | {"total_steps": self.total_steps, "reports_success": self.reports_success}

    def recall(self, saved: dict[str, Any]) -> list[Any]:
        """The actions of a checkpoint's open episode."""
        self.reports_success, self.ended = saved.get("reports_success", False), True
        actions = saved.get("actions", [])
        return actions.tolist() if torch.is_tensor(actions) else actions

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        actions = self.recall(saved)
        if "seed" in saved:
            self.reset(seed=saved["seed"])
        for action in actions:
            if not self.ended:  # it ends early only if it ignores its seed
                self.step(action)
        self.total_steps = saved["total_steps"]
