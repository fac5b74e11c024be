"""From a name to episodes: a file, a D4RL id, or a Minari id or folder. Nothing is unpickled.

Data for offline RL (`offline`) is read under stricter rules than demonstrations are. It must have rewards, terminals
and continuous actions under D4RL's keys, and a jump to `next_observations` ends an episode. It may be a D4RL id, and
have Dict observations.
"""

import zipfile
import zlib
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np

from .._common import common, require
from .d4rl import d4rl_task, download, read_task
from .episodes import Episodes
from .layouts import read_baselines, read_d4rl, read_imitation
from .minari import minari_folder, read_minari
from .source import Source


def read(name: str, env: gym.Env | None, offline: bool = False) -> Episodes:
    """Checked against the environment's spaces, if there is one."""
    if folder := minari_folder(name):
        return episodes_in(Source(name, read_minari(folder, offline), env, sorted(folder.rglob("*")), offline))

    task = d4rl_task(name) if offline else None
    path = download(task.file) if task else Path(name).expanduser()
    ids = "a D4RL id such as hopper-medium-v2, or a Minari id" if offline else "or a Minari id"
    require(path.is_file(), f"--dataset {name} is missing: it is not a file, {ids}.")
    remedy = "Pickles are never opened. Save observations, actions, rewards, terminals and timeouts with numpy.savez."
    require(h5py.is_hdf5(path) or zipfile.is_zipfile(path), f"{path} is damaged, or not HDF5 or .npz.\n{remedy}")
    try:
        with h5py.File(path) if h5py.is_hdf5(path) else np.load(path, allow_pickle=False) as file:
            return episodes_in(Source(name, file, env, [path], offline), name if task else "")
    except (OSError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise common.UserError(f"{path} is damaged or unreadable: {error}") from None


def read_offline(name: str, env: gym.Env | None) -> Episodes:
    """With no name, the data that the environment itself gives, as D4RL's do."""
    if name:
        return read(name, env, offline=True)
    assert env is not None
    require(env.has_wrapper_attr("get_dataset"), "There is no data. Pass --dataset FILE, or a D4RL or Minari id.")
    return episodes_in(Source("get_dataset()", env.get_wrapper_attr("get_dataset")(), env, offline=True))


def episodes_in(source: Source, dataset: str = "") -> Episodes:
    """The layout is known by its keys. `dataset` may be a D4RL id."""
    if task := d4rl_task(dataset):
        columns = read_task(source, dataset, task)
    elif "acts" in source.file and not source.offline:
        columns = read_imitation(source)
    elif "episode_starts" in source.file and not source.offline:
        columns = read_baselines(source)
    else:
        columns = read_d4rl(source)
    return Episodes(**columns, name=source.name, files=source.files)
