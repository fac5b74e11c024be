"""The video of an evaluation episode."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np
from imageio_ffmpeg import count_frames_and_secs

from ..errors import say
from ..files import write_atomically
from ..flags import RunArgs
from ..randomness import globals_kept, own_random_state
from .evaluation import FIRST_SEED, Player, play
from .opening import make_env
from .recorder import Recorder


def record_video(
    players: Player | Sequence[Player], args: RunArgs, folder: Path, make: Callable[..., Recorder] = make_env
) -> None:
    """Record the last evaluation episode, played by each player in turn."""
    if isinstance(players, Player):
        players = [players]
    last = args.eval_episodes - 1
    with make(args, "rgb_array") as env, own_random_state(last), globals_kept():
        frames = (env.render() for player in players for _ in play(player, env, FIRST_SEED + last))
        write_video(frames, env.metadata.get("render_fps") or 30, folder)


def write_video(frames: Iterable[Any], fps: float, folder: Path) -> None:
    with write_atomically(folder / "video.mp4") as partial:
        with imageio.get_writer(partial.resolve(), fps=fps, macro_block_size=1, ffmpeg_log_level="quiet") as video:
            for frame in frames:
                zoom = max(1, 256 // max(frame.shape[:2]))  # the codec would blur a tiny frame
                frame = frame.repeat(zoom, 0).repeat(zoom, 1)
                padding = [(0, side % 2 if axis < 2 else 0) for axis, side in enumerate(frame.shape)]
                video.append_data(np.pad(frame, padding, "edge"))  # H.264 needs even sides
        count_frames_and_secs(partial.resolve())  # the writer does not raise when ffmpeg fails, but a reader does
    say(f"Video: {folder / 'video.mp4'}")
