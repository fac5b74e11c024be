"""Upgrading what earlier releases stored, as it is read. The rest of the code knows only today's format.

This module alone may name scripts. A change to a checkpoint, to args.json or to a run's files raises FORMAT and adds a
step here. A step records what old weights depend on as ordinary settings, and leaves every other fix to apply.

Format 1 is that of versions 0.1.0 and 0.2.0. The second added keys, among them the setting `rules`.
"""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

FORMAT = 2
Stored = dict[str, Any]


def upgrade_checkpoint(saved: Stored) -> Stored:
    return checkpoint_from_1(saved) if saved["format"] == 1 else saved


def upgrade_args_json(stored: Stored) -> Stored:
    if "format" in stored:
        return stored
    return settings_from_1(stored, stored.get("script", "")) | {"format": 2}


# ---- From format 1: the settings ----

# What 0.1.0 did, under the settings that 0.2.0 added for it.
IMPLIED_FOR_ALL: Stored = {
    "num_envs": 1, "env_processes": False, "eval_envs": 0, "wrappers": [], "log_info": [], "init": None,
    "eval_max_steps": 0, "eval_sampled": False, "onnx": False,
    "track": False, "wandb_project_name": "folio-rl", "wandb_entity": "",
}  # fmt: skip
IMPLIED: dict[str, Stored] = {
    "dagger": {"pixels": False, "stack_frames": 1, "image_size": 48, "cnn_depth": 16},
    "diffusion_critic": {"obs_keys": [], "scale_updates": False},
    "dreamer": {"precision": "float32"},
    "dreamer_v3": {"precision": "float32", "rewarded_windows": 0},
    "gail": {"obs_keys": [], "action_range": []},
    "planet": {"precision": "float32", "transition": "rssm", "correlation": 0.0},
    "pvn_bidomain": {"real_episodes": 0},
    "sac_rnn": {"entropy_share": 0.5, "discrete_alpha": 0.5},
}
RENAMED = {
    "dreamer_v3": {"slow_rate": "tau"},
    "dreamer_v3_nature": {"slow_rate": "tau"},
    "gail": {"demos": "dataset", "policy_lr": "actor_lr"},
    "pvn_bidomain": {"data": "dataset"},
    "pvn_dagger": {"data": "dataset", "oracle_decay": "expert_decay"},
    "pvn_supervised": {"data": "dataset"},
    "pvn_sureal": {"data": "dataset", "entropy": "entropy_bonus"},
    "sac_rnn": {"window": "batch_length", "autotune": "auto_temperature"},
}
NO_LONGER_STORED = {
    "diayn": {"skill"},
    "dreamer": {"sparse_rewards"},
    "dreamer_v3": {"sparse_rewards"},
    "planet": {"sparse_rewards"},
    "pvn_bidomain": {"instruction"},
    "pvn_dagger": {"instruction"},
    "pvn_supervised": {"instruction"},
    "pvn_sureal": {"instruction", "supervised_device"},
    "sac_rnn": {"sparse_rewards"},
}


def is_from_0_1_0(flags: Stored) -> bool:
    """Whether the run began under 0.1.0, even if 0.2.0 resumed it."""
    return flags.get("rules", 1) == 1


def settings_from_1(old: Stored, script: str) -> Stored:
    renamed = RENAMED.get(script, {})
    dropped = {"rules", *NO_LONGER_STORED.get(script, ())}
    complete = IMPLIED_FOR_ALL | IMPLIED.get(script, {}) | old
    flags = {renamed.get(name, name): value for name, value in complete.items() if name not in dropped}
    if script in ("gail", "diffusion_critic", "diffusion_policy"):
        flags |= data_settings_from_1(flags)

    flags["eval_max_steps"] = flags["eval_max_steps"] or 200_000  # 0 cut long episodes at 10,000 steps
    flags["frames_as_vector"] = is_from_0_1_0(old)
    flags["sort_entries"] = is_from_0_1_0(old)
    flags["keeps_wrappers"] = True
    flags["cuda_graph"] = False
    if script in ("dagger", "diffusion_policy", "dreamer", "dreamer_v3", "dreamer_v3_nature", "planet", "tdmpc2"):
        flags["scale_by_bounds"] = False
    if script in ("diffusion_policy", "tdmpc2"):
        flags["precision"] = "float32"
    if script == "diffusion_policy":
        flags["smallest_map"] = 1
        flags["action_range"] = []
        flags |= {"candidates": 1, "fade": False, "delay": 0}
        flags["clip_obs"] = flags["mask_padding"] = not flags.get("preset")  # no weight depends on these fixes
    is_control = script == "tdmpc2" and flags["env"].startswith("folio_envs:dmc")
    if is_control and "max_episode_steps" not in flags["env_kwargs"]:  # with no limit, γ was for 500 decisions
        low, high = flags["discount_range"]
        flags["discount_range"] = [min(max(1 - flags["discount_denom"] / 500, low), high)] * 2
    if script.startswith("pvn_"):
        flags["variety"] = 0.0
    if script == "sac_rnn":
        flags["gamma_warmup"] = 0.0
    if script == "dreamer_v3_nature":
        flags |= {"start_windows": None, "normalize": False, "prediction_scale": 1.0, "anneal_lr": False}
    if script == "tdmpc2":
        flags["policy_pull"] = 0.0
    if script == "diffusion_critic":
        flags["join_entries"] = is_from_0_1_0(old)
        flags["bootstrap"] = not flags.get("preset")
        flags["clip_states"] = False
    if script in ("dreamer", "dreamer_v3", "dreamer_v3_nature", "planet"):
        flags["seek_signal"] = False
    if script in ("dreamer", "dreamer_v3"):
        flags |= {"carry_on": 0.0, "anneal_lr": False}
    if script == "dreamer_v3":
        flags["pathwise"] = False
    return flags


def data_settings_from_1(flags: Stored) -> Stored:
    """There was one recording. Every entry and row of it was taken unchecked, and matched in sorted order."""
    return {
        "dataset": [flags["dataset"]] if flags.get("dataset") else [], "dataset_weights": [],
        "only_successful": False, "only_tasks": [], "only_mask": "",
        "action_keys": [], "join_entries": False, "flat_order": "sorted", "depth_as_colour": True,
        "accept": ["units", "order", "resets", "env", "tasks", "counters", "integers", "frames"],
    }  # fmt: skip


# ---- From format 1: the rest of a checkpoint ----


def plain_number(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


# A setting may be a NumPy scalar. It is read as Python's number, and NumPy's unpickler is never called.
NUMPY_SCALARS: list[Any] = [(plain_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
NUMPY_SCALARS += [np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefd"}]


def checkpoint_from_1(saved: Stored) -> Stored:
    script = saved["script"]
    upgraded: Stored = saved | {"format": 2, "args": settings_from_1(saved["args"], script)}
    if script in ("dreamer", "dreamer_v3", "planet"):
        # With no reward counted as 0 so far, the reward's units are those that its head was trained in.
        saved["networks"]["model"].setdefault("reward_moments.zeros", torch.tensor(0))
    if script == "dreamer":  # a reward that is too rare for the next batches may already have been learned
        saved["networks"]["critic"]["best_reward"] = torch.tensor(torch.inf)
    if script == "diffusion_policy" and not (saved["args"]["env"] or saved["args"]["relative_to"]):
        weights = saved["networks"]["average"]  # its actions were clipped to these, within bounds that were not stored
        bounds = torch.cat([weights["action_scaler.low"], weights["action_scaler.high"]])
        upgraded["args"]["action_range"] = bounds.tolist()
    if script == "diffusion_policy":  # the rest is recovered from its data, if they are still these files
        upgraded["recording"] = {"digests": list(saved.get("inputs", {}).values())}
    if "parts" not in saved:  # weights alone
        return upgraded

    identity = hashlib.sha256(repr((saved["args"], saved["seconds"])).encode()).hexdigest()[:12]
    upgraded["tracking"] = {"id": identity, "rows": 0} | saved.get("tracking", {})
    if script == "ctdagger":
        upgraded["result"] = online_scores_first(saved["result"])
    upgraded["inputs"] = saved.get("inputs", {})
    if any(name.lower().endswith((".csv", ".tsv", ".txt", ".parquet")) for name in upgraded["inputs"]):
        upgraded["inputs"] = {}  # a log that was read wrongly may be refused now, and its user must be able to mend it
    upgraded["parts"] = parts_from_1(saved["parts"], script, saved["args"])
    return upgraded


def online_scores_first(result: Stored) -> Stored:
    """The frozen policy's scores had the plain names, and those of the adapting one, which is exported, a prefix."""
    online = {name.removeprefix("online_"): value for name, value in result.items() if name.startswith("online_")}
    others = {name: value for name, value in result.items() if not name.startswith("online_")}
    return others | {f"frozen_{name}": result[name] for name in online} | online


def parts_from_1(old: Stored, script: str, flags: Stored) -> Stored:
    parts = old | {"env": episodes_from_1(old["env"])}
    if "player" in old and "copies" not in old["env"]:  # one environment's values, with no axis for it
        values = {name: value for name, value in old["player"].items() if name != "flock"}
        parts["player"] = {name: torch.as_tensor(value)[None] for name, value in values.items()}

    count = len(parts["env"]["episodes"])
    if script in ("dreamer", "dreamer_v3"):
        rows = flags["batch_size"]
        size = flags["deter_size"] + (flags.get("stoch_size") or flags["groups"] * flags["classes"])
        parts["carried"] = {"starts": torch.full((rows,), 2**62), "states": torch.zeros(rows, size)}
    if script == "dagger":
        parts["expert"] = [old["expert"], *(parts.pop(f"expert_{index}") for index in range(1, count))]
    if script == "gail":
        returns = np.broadcast_to(old["progress"]["surrogate_return"], count).tolist()
        parts["progress"] = old["progress"] | {"surrogate_return": returns}
    if script == "diffusion_critic" and is_from_0_1_0(flags):  # it covered wrongly read rows
        parts["data"] = old["data"] | {"fingerprint": None}
    return parts


def episodes_from_1(first: Stored) -> Stored:
    """The observations of open episodes were not recorded."""
    episodes = []
    for old in (first, *first.get("copies", ())):
        episode = {"total_steps": old["total_steps"], "reports_success": old.get("reports_success", False)}
        if "seed" in old:
            episode |= {"seed": old["seed"], "actions": torch.from_numpy(np.asarray(old["actions"])), "checksums": None}
        episodes.append(episode)
    return {"episodes": episodes}


# ---- From format 1: a run's files ----

FILES_OF_0_1_0 = re.compile(
    r"(args|result|policy)\.json|(last|best|bc|behavior|supervised|step-\d+)\.pt"
    r"|policy\.pt2|metrics\.csv|curve\.png|video\.mp4"
)


def unlisted_files(folder: Path, has_list: bool) -> list[Path]:
    """What a run wrote and did not list. 0.1.0 kept no list, and 0.2.0 left SfBC's cache out of it."""
    cache = [path for path in folder.glob("candidates/*") if re.fullmatch(r"[0-9a-f]{32}\.pt", path.name)]
    if has_list:
        return cache
    if not holds_unlisted_run(folder):
        return []
    return cache + [path for path in folder.iterdir() if FILES_OF_0_1_0.fullmatch(path.name)]


def holds_unlisted_run(folder: Path) -> bool:
    """Either of two files shows it, since the other may be the damaged one that the user wants rid of."""
    with suppress(OSError, ValueError, AttributeError):
        if {"script", "versions", "env", "seed"} <= json.loads((folder / "args.json").read_bytes()).keys():
            return True
    with suppress(Exception), torch.serialization.safe_globals(NUMPY_SCALARS):
        saved = torch.load(folder / "last.pt", map_location="cpu", weights_only=True)
        return {"format", "script", "args", "networks"} <= saved.keys()
    return False
