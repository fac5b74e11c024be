"""Draw the README's animation, docs/images/agents.gif, from a good episode of each of four benchmark runs.

python benchmarks/figures/agents.py    # after the tasks and seeds in PANELS have been run
"""

import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import imageio.v2 as imageio
import numpy as np
import tyro
from imageio_ffmpeg import count_frames_and_secs
from PIL import Image, ImageDraw, ImageFont, ImageOps

from benchmarks.shared import IMAGES, ROOT, RUNS

SIDE = 200  # of a panel, in pixels
CAPTION = 26  # its height
FRAMES = 80
MILLISECONDS = 70  # a frame


class Panel(NamedTuple):
    script: str
    run: str
    caption: str
    shown: int  # the video's first frames, at most
    episode: int = 1  # of the evaluation


PANELS = [
    Panel("dreamer", "scoreboard/dreamer/LunarLander/seed-12", "Dreamer", 200, episode=3),
    Panel("tdmpc2", "scoreboard/tdmpc2/walker-walk/seed-11", "TD-MPC2", 120),
    Panel("fql", "fql/cube/seed-1", "Flow Q-learning", 100),
    Panel("diffusion_policy", "diffusion_policy/pusht/seed-1", "Diffusion Policy", 300),
]


def film(panel: Panel, runs: Path) -> list[Image.Image]:
    """FRAMES square pictures, spread evenly over what is shown."""
    folder = runs / panel.run
    flags = ["--evaluate", str(folder / "last.pt"), "--video", "--eval-episodes", str(panel.episode)]
    subprocess.run([sys.executable, ROOT / f"{panel.script}.py", *flags], check=True)
    length, _ = count_frames_and_secs(folder / "video.mp4")
    last = min(panel.shown, length) - 1
    with imageio.get_reader(folder / "video.mp4") as video:
        frames = [video.get_data(index) for index in np.linspace(0, last, FRAMES, dtype=int)]
    return [ImageOps.fit(Image.fromarray(frame), (SIDE, SIDE)) for frame in frames]


def side_by_side(pictures: tuple[Image.Image, ...]) -> Image.Image:
    pitch = SIDE + 8
    frame = Image.new("RGB", (pitch * len(pictures) - 8, SIDE + CAPTION), "white")
    pen = ImageDraw.Draw(frame)
    for index, (picture, panel) in enumerate(zip(pictures, PANELS, strict=True)):
        frame.paste(picture, (index * pitch, 0))
        centre = (index * pitch + SIDE // 2, SIDE + CAPTION // 2)
        pen.text(centre, panel.caption, "black", ImageFont.load_default(15), anchor="mm")
    return frame


def main(runs: Path = RUNS) -> None:
    films = [film(panel, runs) for panel in PANELS]
    frames = [side_by_side(pictures) for pictures in zip(*films, strict=True)]
    # With one palette for all frames, the file holds only what moves.
    palette = frames[FRAMES // 2].quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=3)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(IMAGES / "agents.gif", save_all=True, append_images=rest, duration=MILLISECONDS, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
