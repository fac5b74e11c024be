"""Give Push-T's demonstrations the rewards of folio_envs:PushTCost-v0, by setting the simulator to each state.

python benchmarks/recordings/pusht_rewards.py runs/data/pusht/pusht_cchi_v7_replay.zarr    # writes runs/data/pusht.npz
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import gymnasium as gym
import numpy as np
import tyro
import zarr

SUCCESS = 0.95  # of coverage


def main(store: Path, /, out: Path = Path("runs", "data", "pusht.npz")) -> None:
    states = np.asarray(zarr.open_array(store / "data" / "state", mode="r"))
    actions = np.asarray(zarr.open_array(store / "data" / "action", mode="r"))
    ends = np.asarray(zarr.open_array(store / "meta" / "episode_ends", mode="r"))
    last = np.isin(np.arange(len(states)), ends - 1)

    with gym.make("folio_envs:PushTCost-v0") as env:
        observations, infos = zip(*(env.reset(options={"state": state}) for state in states), strict=True)
        vectors = np.array([gym.spaces.flatten(env.observation_space, obs) for obs in observations])

    # An action earns the coverage of the next row. None follows an episode's last, so its own stands in.
    coverage = np.array([info["coverage"] for info in infos])[np.arange(len(states)) + ~last]
    print(f"The best coverage is {coverage.max():.3f}, and success is above {SUCCESS}.")
    np.savez(
        out,
        observations=vectors,
        actions=actions,
        rewards=np.minimum(coverage / SUCCESS, 1) - 1,
        terminals=last & (coverage > SUCCESS),
        timeouts=last & (coverage <= SUCCESS),
    )


if __name__ == "__main__":
    tyro.cli(main)
