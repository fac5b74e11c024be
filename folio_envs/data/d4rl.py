"""D4RL, by its own tables (github.com/Farama-Foundation/D4RL), so that the package is not needed."""

import http.client
import importlib
import os
import re
import shutil
import urllib.request
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import filelock
import h5py
import numpy as np
from tqdm import tqdm

from .._common import common, require
from .ends import timeouts
from .episodes import Labels
from .plain import read_plain
from .settings import Names, names_in
from .source import Recording, Source

D4RL_URL = "http://rail.eecs.berkeley.edu/datasets/offline_rl/"
D4RL_SHIM = "shimmy:GymV21Environment-v0"


class Task(NamedTuple):
    env: str  # the closest in Gymnasium, if any
    limit: int
    scores: tuple[float, float]  # the returns that count as 0 and as 100
    file: str = ""


D4RL_TASKS = {
    "halfcheetah": Task("HalfCheetah-v5", 1000, (-280.178953, 12135.0)),
    "hopper": Task("Hopper-v5", 1000, (-20.272305, 3234.3)),
    "walker2d": Task("Walker2d-v4", 1000, (1.629008, 4592.3)),  # v5 changes a foot's friction
    "ant": Task("Ant-v4", 1000, (-325.6, 3879.7)),
    "antmaze-umaze": Task("", 700, (0, 1)),
    "antmaze": Task("", 1000, (0, 1)),
    "maze2d-umaze": Task("", 300, (23.85, 161.86)),
    "maze2d-medium": Task("", 600, (13.13, 277.39)),
    "maze2d-large": Task("", 800, (6.7, 273.99)),
    "maze2d-umaze-dense": Task("", 300, (68.537689, 193.662856)),
    "maze2d-medium-dense": Task("", 600, (44.264742, 297.455255)),
    "maze2d-large-dense": Task("", 800, (30.569041, 303.485738)),
    "pen": Task("gymnasium_robotics:AdroitHandPen-v1", 100, (96.262799, 3076.833102)),
    "door": Task("gymnasium_robotics:AdroitHandDoor-v1", 200, (-56.512833, 2880.569309)),
    "hammer": Task("gymnasium_robotics:AdroitHandHammer-v1", 200, (-274.856578, 12794.134825)),
    "relocate": Task("gymnasium_robotics:AdroitHandRelocate-v1", 200, (-6.425911, 4233.877798)),
    "kitchen": Task("", 280, (0, 4)),
}
ANT_MAZES = {"umaze": "u-maze", "medium": "big-maze", "large": "hardest-maze"}
KITCHENS = {
    "complete": "mini_kitchen_microwave_kettle_light_slider",
    "partial": "kitchen_microwave_kettle_light_slider",
    "mixed": "kitchen_microwave_kettle_bottomburner_light",
}


def d4rl_file(dataset: str) -> str | None:
    """Where an id's file lies on D4RL's server."""
    kinds = "random|medium|expert|medium-replay|full-replay|medium-expert"
    if found := re.fullmatch(rf"(halfcheetah|hopper|walker2d|ant)-({kinds})-(v[012])", dataset):
        body, kind, version = (part.replace("-", "_") for part in found.groups())
        if version != "v0":
            return f"gym_mujoco_{version}/{body}_{kind}-{version}.hdf5"
        name = f"{body.removesuffix('2d')}_mixed" if kind == "medium_replay" else f"{body}_{kind}"
        return f"gym_mujoco/{name}.hdf5"
    if found := re.fullmatch(r"maze2d-(umaze|medium|large)(-dense)?-v1", dataset):
        return f"maze2d/maze2d-{found[1]}{found[2] or '-sparse'}-v1.hdf5"
    if re.fullmatch(r"antmaze-(umaze(-diverse)?|(medium|large)-(play|diverse))-v[02]", dataset):
        maze = dataset.split("-")[1]
        folder, mark = ("v2", "_fixed") if dataset.endswith("v2") else ("new", "")
        goals = f"multistart_{dataset.count('-') > 2}_multigoal_{'diverse' in dataset}"
        return f"ant_maze_{folder}/Ant_maze_{ANT_MAZES[maze]}_noisy_{goals}_sparse{mark}.hdf5"
    if re.fullmatch(r"(pen|door|hammer|relocate)-(human|cloned|expert)-v1", dataset):
        return f"hand_dapg_v1/{dataset}.hdf5"
    found = re.fullmatch(r"kitchen-(complete|partial|mixed)-v0", dataset)
    return f"kitchen/{KITCHENS[found[1]]}-v0.hdf5" if found else None


def d4rl_task(dataset: str) -> Task | None:
    if file := d4rl_file(dataset):
        family = max((name for name in D4RL_TASKS if dataset.startswith(f"{name}-")), key=len)
        return D4RL_TASKS[family]._replace(file=file)
    return None


def download(file: str) -> Path:
    """Into D4RL's own cache, unless it is there. Runs that start together wait for the first."""
    path = Path(os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")).expanduser() / Path(file).name
    try:
        if not path.exists():
            with ExitStack() as lock:
                with suppress(OSError):  # a file system may have no locks, and a marker would outlive a kill
                    lock.enter_context(filelock.FileLock(f"{path}.lock", fallback_to_soft=False))
                if not path.exists():
                    fetch(D4RL_URL + file, path)
    except (OSError, http.client.HTTPException) as error:
        remedy = f"Fetch it another way, and save it as {path}"
        raise common.UserError(f"Cannot download {D4RL_URL}{file}: {error}\n{remedy}") from None
    return path


def fetch(url: str, path: Path) -> None:
    with urllib.request.urlopen(url, timeout=30) as response, common.write_atomically(path) as partial:
        with partial.open("wb") as file, tqdm.wrapattr(file, "write", response.length, desc=path.name) as counted:
            shutil.copyfileobj(response, counted)
        if response.length or not h5py.is_hdf5(partial):
            partial.unlink()
            raise OSError("what came is cut short, or not HDF5")


def d4rl_registers(dataset: str) -> bool:
    """The package hides its own import errors, so it may import and yet have no environment."""
    try:
        importlib.import_module("d4rl")
        importlib.import_module("gym").spec(dataset)
    except Exception:  # without its MuJoCo, d4rl raises a bare Exception; the old gym has its own Error
        return False
    return True


def is_locomotion(dataset: Names) -> bool:
    return any(re.fullmatch(r"(halfcheetah|hopper|walker2d)-.*-v\d", name) for name in names_in(dataset))


def read_task(source: Source, task: Task) -> Recording:
    """With the repairs that its family needs."""
    source.limit = task.limit
    recording = replace(read_plain(source), format="D4RL", discrete=False)
    rows = len(recording.end)

    if task.env == "Ant-v4" and source.env and source.env.observation_space.shape == (27,):
        wide = recording.obs[""]  # the environment lacks the contact forces, which are all 0 here
        blocks = wide.reshaped((wide.width,)).blocks
        recording.obs = {"": replace(wide, shape=(rows, 27), blocks=lambda: (block[:, :27] for block in blocks()))}
    if source.name.startswith("maze2d"):
        source.note("It is one unbroken path, whose timeouts only mark waypoints.")
        kept = np.arange(rows) < rows - 1
        return replace(recording.select(kept), end=np.arange(rows - 1) == rows - 2)
    if source.name.startswith("antmaze"):
        source.note("The rows that repeat a goal are left out.")
        return without_repeated_goals(source, recording)
    return recording


def without_repeated_goals(source: Source, recording: Recording) -> Recording:
    """The ant stays at the goal, where every row is terminal. Dropping pieces under 5 rows removes those repeats."""
    reward = recording.reward
    terminal = recording.terminal
    timeout = timeouts(source, terminal)
    if source.name == "antmaze-medium-play-v2":  # it also pays in a wrong place
        position = recording.obs[""].load()[:, :2]
        false_goal = (reward > 0) & ~(position > 19).all(1)
        reward = np.where(false_goal, 0.0, reward)
        terminal = terminal & ~false_goal

    kept = np.zeros_like(terminal)
    end = np.zeros_like(terminal)
    for before, last in pairwise([-1, *(terminal | timeout).nonzero()[0]]):
        if last - before >= 5:
            if not terminal[last]:  # a timeout's own row is left out
                last -= 1
            kept[before + 1 : last + 1] = True
            end[last] = True
    require(kept.any(), f"{source.name} has no episode of 5 rows or more.")
    at_goal = end & (reward > 0)
    return replace(recording, reward=reward, terminal=at_goal, end=end, labels=Labels(at_goal[end])).select(kept)
