"""What a report calls a method and a task, and which names from elsewhere mean the same task."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any, TypeVar

from folio_envs.data.d4rl import d4rl_task

T = TypeVar("T")


def method_of(args: dict[str, Any]) -> str:
    """The script's name, unless a flag makes it another algorithm."""
    script, algo = str(args.get("script", "")), args.get("algo")
    if script == "gail" and algo == "rl":
        has_data = args.get("demos") or args.get("expert")
        clones = has_data if args.get("bc_epochs") is None else args["bc_epochs"]
        return "BC + PPO" if clones else "PPO"
    if script == "gail" and algo == "bc":
        return "BC"
    return "SAC" if script == "sac_rnn" and args.get("cell") == "none" else script


def place_of(settings: dict[str, str]) -> str:
    """The environment, or else D4RL's id: hopper-medium and hopper-expert are two tasks in one environment."""
    dataset = settings.get("dataset") or settings.get("demos") or ""
    return dataset if d4rl_task(dataset) or not settings["env"] else settings["env"]


def is_atari(env: str) -> bool:
    return bool(re.search(r"\b(atari100k|ALE)/|NoFrameskip-v\d", env))


def spellings(task: str) -> list[str]:
    """From the fullest to the barest: folio_envs:atari100k/BankHeist-v0 ends as bankheist, and so does bank_heist."""
    name, brace, kwargs = unicodedata.normalize("NFKC", task).partition("{")
    no_module = name.strip().rpartition(":")[2]
    no_suite = no_module.rpartition("/")[2]
    no_version = re.sub(r"(NoFrameskip)?-v\d+$", "", no_suite)

    names = [re.sub(r"[\W_]", "", text.lower()) for text in (name, no_module, no_suite, no_version)]
    return [text.replace("ballincup", "cup") + brace + kwargs.replace(" ", "") for text in names]


def lookup(table: Mapping[str, T], task: str) -> T | None:
    """In a table whose keys are fullest spellings. So a row for CartPole fits CartPole-v1, and one for v0 does not."""
    return next((table[name] for name in spellings(task) if name in table), None)
