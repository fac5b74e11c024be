"""What a report calls a method and a task, and which names from elsewhere mean the same task."""

import json
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from folio_envs.data.d4rl import d4rl_task

T = TypeVar("T")


def as_text(value: Any) -> str:
    """4 and 4.0 are one setting, as is JSON in any order."""
    if isinstance(value, str):
        return value

    def number(text: str) -> float:
        return int(float(text)) if text.endswith(".0") else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True, ensure_ascii=False)


def method_of(args: dict[str, Any]) -> str:
    """The script's name, unless a flag makes it another algorithm."""
    script = str(args.get("script", ""))
    algo = args.get("algo")
    if script == "gail" and algo == "rl":
        has_data = args.get("dataset") or args.get("expert")
        clones = has_data if args.get("bc_epochs") is None else args["bc_epochs"]
        return "BC + PPO" if clones else "PPO"
    if script == "gail" and algo == "bc":
        return "BC"
    return "SAC" if script == "sac_rnn" and args.get("cell") == "none" else script


def place_of(settings: dict[str, str]) -> str:
    """The environment, or else D4RL's id: hopper-medium and hopper-expert are two tasks in one environment."""
    dataset = settings.get("dataset") or ""
    return dataset if d4rl_task(dataset) or not settings["env"] else settings["env"]


def is_atari(env: str) -> bool:
    return bool(re.search(r"\b(atari100k|ALE)/|NoFrameskip-v\d", env))


def spellings(task: str) -> list[str]:
    """From the fullest to the barest: folio_envs:atari100k/BankHeist-v0 ends as bankheist, and so does bank_heist."""
    name, brace, kwargs = unicodedata.normalize("NFKC", task).partition("{")
    kwargs = brace + kwargs
    with suppress(ValueError):
        kwargs = as_text(json.loads(kwargs)).removeprefix("{}")

    no_module = name.strip().rpartition(":")[2]
    no_suite = no_module.rpartition("/")[2]
    no_version = re.sub(r"(NoFrameskip)?-v\d+$", "", no_suite)

    names = [re.sub(r"[\W_]", "", text.lower()) for text in (name, no_module, no_suite, no_version)]
    return [text.replace("ballincup", "cup") + kwargs for text in names]


def lookup(table: Mapping[str, T], task: str) -> T | None:
    """In a table whose keys are fullest spellings. So a row for CartPole fits CartPole-v1, and one for v0 does not."""
    return next((table[name] for name in spellings(task) if name in table), None)
