"""Put runs' videos side by side, as the README's animation.

    python dreamer.py --video --run-dir runs/dreamer
    python dagger.py --video --run-dir runs/dagger
    python examples/gallery.py runs/dreamer runs/dagger

Each video is stretched to the same length, and headed by its script's name.
"""

import json
from pathlib import Path

import imageio.v2 as imageio
import tyro
from PIL import Image, ImageDraw

HEIGHT = 200  # of a video, in pixels
HEADING = 22  # pixels above it
FRAMES = 100


def panel(run: Path) -> list[Image.Image]:
    with imageio.get_reader(run / "video.mp4") as video:
        frames = [Image.fromarray(frame) for frame in video.iter_data()]
    width = frames[0].width * HEIGHT // frames[0].height
    script = json.loads((run / "args.json").read_bytes())["script"]

    panels = []
    for index in range(FRAMES):
        picture = Image.new("RGB", (width + 8, HEADING + HEIGHT), "white")
        picture.paste(frames[index * len(frames) // FRAMES].resize((width, HEIGHT), Image.Resampling.BOX), (4, HEADING))
        ImageDraw.Draw(picture).text((picture.width / 2, 3), f"{script}.py", "black", anchor="ma", font_size=14)
        panels.append(picture)
    return panels


def main(runs: tuple[Path, ...], /, out: Path = Path("runs/gallery.gif")) -> None:
    """Writes a GIF.

    Args:
        runs: folders with a video.mp4
        out: the file to write
    """
    frames = []
    for pictures in zip(*map(panel, runs), strict=True):
        frame = Image.new("RGB", (sum(picture.width for picture in pictures), HEADING + HEIGHT))
        left = 0
        for picture in pictures:
            frame.paste(picture, (left, 0))
            left += picture.width
        frames.append(frame)

    palette = frames[FRAMES // 2].quantize(128, Image.Quantize.MAXCOVERAGE)  # shared, so only what moves is stored
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(out, save_all=True, append_images=rest, duration=70, loop=0)
    print(out)


if __name__ == "__main__":
    tyro.cli(main)
