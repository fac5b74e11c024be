"""Write data_files.py's three episodes with a format's own package. README.md says how to install each.

python tests/data/recordings/write.py lerobot|d3rlpy|imitation|robomimic
"""

import runpy
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock, patch

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[1])]

from data_files import ACTIONS, D4RL, END, EPISODES, FRAMES, OBS, REWARDS, TERMINAL  # noqa: E402


def without(*modules: str) -> None:
    """These are imported, but take no part in writing a file."""
    sys.modules.update({name: MagicMock() for name in modules})


def lerobot(scratch: Path) -> None:
    import datasets  # noqa: F401  (first, so that it finds no torchvision)

    without("torchvision", "torchvision.transforms", "torchvision.transforms.v2")
    from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

    camera = {"shape": FRAMES.shape[1:], "names": ["height", "width", "channels"]}
    features = {
        "observation.state": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "observation.images.top": camera | {"dtype": "video"},
        "observation.images.wrist": camera | {"dtype": "image"},
        "action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
        "next.reward": {"dtype": "float32", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("folio/probe", 10, features, root=scratch / "dataset")
    for rows in EPISODES:
        for row in rows:
            values = (
                np.float32(OBS[row]),
                FRAMES[row],
                FRAMES[row],
                np.float32(ACTIONS[row]),
                np.float32([REWARDS[row]]),
            )
            frame = dict(zip(features, values, strict=True))
            dataset.add_frame(*((frame, "count") if CODEBASE_VERSION == "v2.1" else (frame | {"task": "count"},)))
        dataset.save_episode()
    if CODEBASE_VERSION != "v2.1":
        dataset.finalize()
    shutil.rmtree(scratch / "dataset/images", ignore_errors=True)  # its scratch files
    shutil.make_archive(str(HERE / f"lerobot-{CODEBASE_VERSION}"), "zip", scratch / "dataset")


def d3rlpy(scratch: Path) -> None:
    from d3rlpy.dataset import MDPDataset

    for name, obs in {"d3rlpy2": OBS, "d3rlpy2-tuple": [OBS, np.moveaxis(FRAMES[:, :8, :8], -1, 1)]}.items():
        with (HERE / f"{name}.h5").open("w+b") as file:
            MDPDataset(obs, ACTIONS, REWARDS, 1.0 * TERMINAL, 1.0 * (END & ~TERMINAL)).dump(file)


def imitation(scratch: Path) -> None:
    without("stable_baselines3", "stable_baselines3.common", "stable_baselines3.common.vec_env")
    from imitation.data import serialize, types

    choices = np.arange(10) % 3
    for name, (obs, actions) in {"imitation": (OBS, ACTIONS), "imitation-images": (FRAMES[:, :8, :8], choices)}.items():
        episodes = [
            types.TrajectoryWithRew(obs[[*rows, 0]], actions[rows], None, True, REWARDS[rows]) for rows in EPISODES
        ]
        serialize.save(scratch / name, episodes)
        shutil.make_archive(str(HERE / name), "zip", scratch / name)


def robomimic(scratch: Path) -> None:
    """Through its converter from D4RL, which is handed our rows, and its own split into train and valid."""
    without("d4rl", "gym", "robomimic.envs.env_gym")
    arrays = {key: np.concatenate([rows, rows[:1]]) for key, rows in D4RL.items()}  # it drops the last row
    sys.modules["gym"].make().env.get_dataset.return_value = arrays
    sys.modules["robomimic.envs.env_gym"].EnvGym().serialize.return_value = {"env_name": "probe"}
    with patch("sys.argv", ["", "--env", "probe", "--folder", str(scratch)]):
        runpy.run_module("robomimic.scripts.conversion.convert_d4rl", run_name="__main__")

    without("torchvision", "robomimic.algo", "robomimic.utils.obs_utils", "robomimic.utils.env_utils")
    from robomimic.scripts.split_train_val import split_train_val_from_hdf5

    split_train_val_from_hdf5(scratch / "d4rl/converted/probe.hdf5", 0.4)
    shutil.copy(scratch / "d4rl/converted/probe.hdf5", HERE / "robomimic.hdf5")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        {writer.__name__: writer for writer in (lerobot, d3rlpy, imitation, robomimic)}[sys.argv[1]](Path(folder))
