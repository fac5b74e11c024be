"""From a name to episodes: a file, a folder, a D4RL id or a Minari id. Nothing is unpickled."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

from .._common import common, require, say
from .aloha import episode_files, is_aloha, read_aloha
from .baselines import read_baselines
from .checks import check, repaired
from .d3rlpy import read_d3rlpy
from .d4rl import d4rl_task, download, read_task
from .diffusion_policy import ENDS, read_replay_buffer, read_zarr
from .episodes import Episodes, Labels
from .fit import episodes_of
from .frames import Shrink
from .imitation import read_imitation, read_imitation_folder
from .lerobot import read_lerobot
from .log import read_csv, read_parquet
from .minari import minari_folder, read_minari
from .npz import columns_in
from .ogbench import is_ogbench, read_ogbench
from .plain import read_plain
from .robomimic import read_robomimic
from .sets import joined, require_known
from .settings import DataArgs, Names, check_settings, names_in
from .source import Recording, Source

# What the formats' libraries raise at a file that is not as it should be.
DAMAGE = (
    OSError,
    EOFError,
    LookupError,
    ValueError,
    TypeError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(
    name: Names | DataArgs, env: gym.Env | None = None, *, keys: Sequence[str] = (), images: bool = True, **flags: Any
) -> Episodes:
    """Checked against the environment and converted as its observations are, if there is one.

    `name` is one recording, several, or a script's Args. `flags` are fields of `DataArgs`; `keys` is `obs_keys`.
    With no environment, `images=False` leaves images undecoded. Whatever had to be assumed is printed.
    """
    args = settings_of(name, keys, flags)
    return episodes_in([Source(each, {}, env, args=args) for each in args.dataset or [""]], images)


def read_offline(name: Names | DataArgs, env: gym.Env | None, keys: Sequence[str] = (), **flags: Any) -> Episodes:
    """Vectors in time order, with rewards. With no name, the data that the environment itself gives, as D4RL's do."""
    episodes = episodes_in(sources_of(settings_of(name, keys, flags), env, offline=True), images=False)
    require_continuous(episodes)
    return episodes


def read_demonstrations(args: DataArgs, env: gym.Env | None, shrink: Shrink | None = None) -> Episodes:
    """Continuous actions in time order, with any images. Rewards are not needed. With no name, as `read_offline`."""
    episodes = episodes_in(sources_of(args, env), shrink=shrink)
    require_continuous(episodes)
    require_ordered(episodes)
    return episodes


def read_transitions(args: DataArgs, env: gym.Env, shrink: Shrink | None = None) -> Episodes:
    """Steps in time order, with rewards and any images. With no name, as `read_offline`."""
    return episodes_in(sources_of(args, env, offline=True), shrink=shrink)


def settings_of(name: Names | DataArgs, keys: Sequence[str], flags: dict[str, Any]) -> DataArgs:
    if isinstance(name, DataArgs):
        given = {field.name: getattr(name, field.name) for field in fields(DataArgs)}
    else:
        given = {"dataset": names_in(name)}
    if keys:
        given["obs_keys"] = tuple(keys)
    return DataArgs(**given | flags)


def sources_of(args: DataArgs, env: gym.Env | None, offline: bool = False) -> list[Source]:
    if not args.dataset:
        return [Source("get_dataset()", own_data(env), env, offline, args)]
    return [Source(name, {}, env, offline, args) for name in args.dataset]


def own_data(env: gym.Env | None) -> Mapping[str, np.ndarray]:
    assert env is not None
    require(env.has_wrapper_attr("get_dataset"), "There is no data. Pass --dataset FILE, or a D4RL or Minari id.")
    arrays = env.get_wrapper_attr("get_dataset")()
    require(arrays, "The environment's get_dataset() gave no arrays.")
    return arrays


def episodes_in(sources: Sequence[Source], images: bool = True, shrink: Shrink | None = None) -> Episodes:
    """Every format passes through here."""
    args = sources[0].args
    check_settings(args)
    sets = []
    labels: list[Labels] = []
    for source in sources:
        with opened(source) as recording:
            labels.append(recording.labels)
            if source is sources[-1]:
                require_known(labels, args)
            kept = repaired(source, recording)
            check(source, kept)
            if source.offline:
                require_returns(source, kept)
            sets.append(episodes_of(source, kept, images, shrink))
        for note in source.notes:
            say(f"{source.name}: {note}")
    return joined(sets)


def require_returns(source: Source, recording: Recording) -> None:
    remedy = "gail.py learns from demonstrations alone."
    require(not np.isnan(recording.reward).any(), f"{source.name} has no rewards, which offline RL needs. {remedy}")
    problem = f"{source.name}: most rows do not lead to the next, so returns cannot be summed."
    require(source.ordered, f"{problem}\nSave the rows in time order, episode by episode.")


def require_continuous(episodes: Episodes) -> None:
    problem = f"{episodes.name} has discrete actions. This script takes continuous ones; gail.py takes both."
    require(episodes.action.dtype.kind != "i", problem)


def require_ordered(episodes: Episodes) -> None:
    problem = f"{episodes.name}: most rows do not lead to the next, so they hold no sequences of actions."
    require(episodes.ordered, f"{problem}\nSave the rows in time order, episode by episode.")


@contextmanager
def opened(source: Source) -> Iterator[Recording]:
    """The recording's columns can be read inside."""
    try:
        with source.closing:
            yield in_arrays(source) if source.file else by_name(source)
    except DAMAGE as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        reason = f"it lacks {reason}" if isinstance(error, KeyError) and " " not in reason else reason
        raise common.UserError(f"{source.name} is damaged or unreadable: {reason:.300}") from None


def by_name(source: Source) -> Recording:
    if folder := minari_folder(source.name):
        return read_minari(source, folder)
    task = d4rl_task(source.name)
    path = download(task.file) if task else Path(source.name).expanduser()
    ids = "a D4RL id such as hopper-medium-v2, or a Minari id"
    require(source.name and path.exists(), f"{source.name} is missing: it is not a file, a folder, {ids}.")
    if path.is_dir():
        return in_folder(source, path)
    return in_file(source, path)


def in_folder(source: Source, folder: Path) -> Recording:
    if (folder / "meta/info.json").is_file():
        return read_lerobot(source, folder)
    if (folder / "state.json").is_file():
        return read_imitation_folder(source, folder)
    if (folder / ENDS).is_dir():
        return read_zarr(source, folder)
    if paths := episode_files(folder):
        return read_aloha(source, paths)
    holds = ", ".join(sorted(path.name for path in folder.iterdir())[:8]) or "nothing"
    formats = "LeRobot, ALOHA, Minari, imitation or Diffusion Policy"
    problem = f"{source.name} is not a folder of {formats}. It holds: {holds}."
    raise common.UserError(f"{problem}\nName the recording itself.")


def in_file(source: Source, path: Path) -> Recording:
    """Its contents say which format it has. Only a text file is known by its suffix."""
    source.files = [path]
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return read_parquet(source, path)
    if h5py.is_hdf5(path):
        source.file = source.closing.enter_context(h5py.File(path))
        if is_aloha(source.file):
            return read_aloha(source, [path])
        return in_arrays(source)

    if zipfile.is_zipfile(path):
        archive = source.closing.enter_context(zipfile.ZipFile(path))
        names = archive.namelist()
        if roots := sorted({name.partition(ENDS)[0] for name in names if f"/{ENDS}/" in f"/{name}"}):
            require(len(roots) == 1, f"{source.name} holds {len(roots)} zarr stores. Unpack it, and name one.")
            return read_zarr(source, path, roots[0])
        is_workbook = "xl/workbook.xml" in names or "content.xml" in names
        require(not is_workbook, f"{source.name} is a spreadsheet's workbook. Save the sheet as CSV.")
        source.file = columns_in(archive)
        return in_arrays(source)

    problem = f"{path} is damaged, or not HDF5 or .npz, Parquet or .csv."
    remedy = "Pickles are never opened. Save observations, actions, rewards, terminals and timeouts with numpy.savez."
    require(path.suffix.lower() in (".csv", ".tsv", ".txt"), f"{problem}\n{remedy}")
    return read_csv(source, path)


def in_arrays(source: Source) -> Recording:
    """The layout is known by D4RL's id, or else by its keys."""
    if task := d4rl_task(source.name):
        return read_task(source, task)
    if "acts" in source.file:
        return read_imitation(source)
    if "episode_starts" in source.file:
        return read_baselines(source)
    if is_ogbench(source):
        return read_ogbench(source)
    if source.has("observations"):
        return read_plain(source)
    if "num_episodes" in source.file:
        return read_d3rlpy(source)
    if "episode_ends" in source.file:
        return read_replay_buffer(source)
    if isinstance(source.file.get("data"), Mapping):
        return read_robomimic(source)
    return read_plain(source)
