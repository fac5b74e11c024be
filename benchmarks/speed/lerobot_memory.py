"""Measure the peak memory of diffusion_policy.py on a LeRobot data set of the size that a beginner records.

python benchmarks/speed/lerobot_memory.py    # needs the extra lerobot; writes benchmarks/results/lerobot-memory.csv

It has fifty 15-second episodes at 30 fps from two 640 x 480 cameras. The run must stay within 3 GB.
"""

import argparse
import json
import shlex
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.shared import RESULTS, run_script, write_table

EPISODES = 50
SECONDS = 15
FPS = 30
LENGTH = SECONDS * FPS
HEIGHT, WIDTH = 480, 640
CAMERAS = ("observation.images.front", "observation.images.wrist")
JOINTS = 6
UPDATES = 5
TARGET_MB = 3000
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def write_video(path: Path) -> None:
    """One episode, in which a square crosses the picture."""
    with av.open(path, "w") as video:
        stream = video.add_stream("libx264", FPS, {"preset": "ultrafast", "threads": "1"})
        stream.height = HEIGHT
        stream.width = WIDTH
        for step in range(LENGTH):
            pixels = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
            pixels[200:280, step : step + 80] = (230, 120, 30)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())


def write_dataset(folder: Path, episodes: int, video: Path) -> None:
    """Version 3, in which each episode of each camera is a copy of `video`."""
    episode, frame = np.divmod(np.arange(episodes * LENGTH), LENGTH)
    joints = np.sin(np.outer(frame / FPS + episode, 1 + np.arange(JOINTS)), dtype=np.float32)
    steps = {"observation.state": joints, "action": np.roll(joints, -1, 0), "timestamp": np.float32(frame / FPS)}
    steps |= {"episode_index": episode, "frame_index": frame}
    features = {key: {"dtype": str(rows.dtype), "shape": rows.shape[1:] or (1,)} for key, rows in steps.items()}

    numbers = np.arange(episodes)
    listing: dict[str, Any] = {"episode_index": numbers}
    place = {"chunk_index": 0 * numbers, "file_index": numbers}
    place |= {"from_timestamp": np.zeros(episodes), "to_timestamp": np.full(episodes, SECONDS)}
    for camera in CAMERAS:
        features[camera] = {"dtype": "video", "shape": (HEIGHT, WIDTH, 3)}
        listing |= {f"videos/{camera}/{key}": column for key, column in place.items()}
        for number in numbers:
            path = folder / VIDEO_PATH.format(video_key=camera, chunk_index=0, file_index=number)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(video, path)

    for name, columns in {"data": steps, "meta/episodes": listing}.items():
        (folder / name / "chunk-000").mkdir(parents=True)
        table = pa.table({key: list(rows) for key, rows in columns.items()})
        parquet.write_table(table, folder / name / "chunk-000/file-000.parquet")
    info = {"codebase_version": "v3.0", "fps": FPS, "total_episodes": episodes, "video_path": VIDEO_PATH}
    (folder / "meta/info.json").write_text(json.dumps(info | {"features": features}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=EPISODES, help="another number is tried, but not recorded")
    episodes = parser.parse_args().episodes

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_video(folder / "episode.mp4")
        write_dataset(folder / "dataset", episodes, folder / "episode.mp4")
        flags = f"--dataset {shlex.quote(str(folder / 'dataset'))} --total-timesteps {UPDATES}"
        peak = run_script("diffusion_policy", flags, folder / "run")["peak_mb"]

    frames = episodes * LENGTH * len(CAMERAS)
    row = {"episodes": episodes, "cameras": len(CAMERAS), "frames": frames, "height": HEIGHT, "width": WIDTH}
    row |= {"full_size_mb": round(frames * HEIGHT * WIDTH * 3 / 1e6), "updates": UPDATES, "peak_mb": peak}
    print(json.dumps(row))
    if episodes == EPISODES:
        write_table([row], RESULTS / "lerobot-memory.csv")
    if peak > TARGET_MB:
        sys.exit(f"The peak of {peak:,} MB is over the target of {TARGET_MB:,}.")


if __name__ == "__main__":
    main()
