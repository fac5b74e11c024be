"""The Gymnasium environment, which flies one task at a time and lends its parts to programs that fly many."""

import string
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Text
from PIL import Image, ImageDraw

from . import camera, flight, second_domain, templates
from .lani import Corpus
from .scene import SIDE, Pose, Task


class Drone(gym.Env):
    """Observation: `image`, `pose` (x, y, yaw) and `instruction`. Action: m/s, rad/s, and stop if above 0.5.

    The last step pays 1 within 0.47 m of the goal. Seed 1000 + i is task i of `split`; `options={"task": ...}` is any.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 3}
    side = SIDE
    begin = flight.Flight
    variety = 1.0  # from 0 to 1: how much the "real" style differs from one episode to the next

    def __init__(
        self,
        split: str = "test",
        style: str = "sim",
        two_clauses: float = 0.0,
        layouts: int = 4000,
        width: int = 64,
        lani: str = "",
        classes: list[str] | None = None,
        render_mode: str | None = None,
    ) -> None:
        is_share = isinstance(two_clauses, int | float) and 0 <= two_clauses <= 1
        rules = {
            'style must be "sim" or "real"': style in ("sim", "real"),
            "two_clauses is a share from 0 to 1; with LANI, 0 or 1": two_clauses in (0, 1) if lani else is_share,
            "layouts must be a whole number from 1 to 1,000,000": layouts in range(1, 10**6 + 1),
            "width must be a multiple of 32, up to 512": width in range(32, 513, 32),
        }
        for rule, kept in rules.items():
            if not kept:
                raise gym.error.InvalidBound(f"{rule}.")

        self.files = sorted(Path(__file__).parent.glob("*.py"))  # all that decides the tasks
        self.tasks: dict[str, Any]
        if lani:
            corpus = Corpus(Path(lani).expanduser(), 1 + int(two_clauses), classes)
            self.tasks = corpus.splits
            self.classes = corpus.classes
            self.skipped = dict(+corpus.skipped)
            self.corpus = [task.instruction for task in self.tasks["train"]]
            self.files = self.files + corpus.files
        else:
            sizes = dict.fromkeys(templates.SPLITS, 2500) | {"train": int(layouts)}
            self.tasks = {name: templates.Generated(name, size, two_clauses) for name, size in sizes.items()}
            self.classes = [name for name, _ in templates.NAMES]
            self.skipped = {}
            self.corpus = templates.corpus()
        if split not in list(self.tasks):
            raise gym.error.InvalidBound(f"split must be one of {', '.join(self.tasks)}.")

        ids = self.tasks["train"].layout_ids
        if lani and ids.max() >= 6000:
            self.has_real_view = ids >= 6000  # for each training task
        else:
            self.has_real_view = ids % 10 == 0

        self.split = split
        self.style = style
        self.render_mode = render_mode
        self.camera = camera.Camera(int(width))
        low, high = np.array([[0, -flight.TOP_TURN, 0], [flight.TOP_SPEED, flight.TOP_TURN, 1]], np.float32)
        self.action_space = Box(low, high)
        self.observation_space = Dict(
            image=Box(0, 255, (self.camera.height, self.camera.width, 3), np.uint8),
            pose=Box(np.array([0, 0, -2 * np.pi]), np.array([SIDE, SIDE, 2 * np.pi]), dtype=np.float64),
            instruction=Text(2000, min_length=0, charset=frozenset(string.printable).union(*self.corpus)),
        )

    def demonstrate(self, task: Task, style: str) -> flight.Flight:
        """The flight to learn from. With recorded ones, override this and `view`."""
        return self.begin(task).follow_oracle()

    def view(self, task: Task, pose: Pose, style: str) -> np.ndarray:
        if style == "sim":
            return self.camera.view(task.layout, pose)
        return second_domain.look_of(task, self.camera.width, self.variety).view(task.layout, pose)

    def overhead(self, task: Task, pixels: int = 64) -> np.ndarray:
        return camera.overhead(task.layout, pixels)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        tasks = self.tasks[self.split]
        index = self.np_random.integers(len(tasks)) if seed is None else (seed - 1000) % len(tasks)
        self.flight = self.begin((options or {}).get("task") or tasks[index])
        return self.observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.flight.step(np.ravel(action).tolist())
        obs, info = self.observe()
        if self.flight.done:
            info |= self.flight.scores()
        terminated = self.flight.stopped
        truncated = self.flight.done and not terminated
        return obs, float(info.get("is_success", 0)), terminated, truncated, info

    def observe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        task = self.flight.task
        pose = self.flight.poses[-1]
        obs = {"image": self.view(task, pose, self.style), "pose": np.array(pose), "instruction": task.instruction}
        return obs, {"expert_action": np.array(self.flight.labels[-1], np.float32)}

    def render(self) -> Any:
        """The drone's view, the arena with north up and the path so far, and the instruction."""
        if self.render_mode != "rgb_array":
            return None
        task = self.flight.task
        poses = np.array(self.flight.poses)
        frame = Image.new("RGB", (672, 320), "white")
        view = Image.fromarray(self.view(task, self.flight.poses[-1], self.style))
        frame.paste(view.resize((384, 288), Image.Resampling.NEAREST))
        frame.paste(Image.fromarray(np.rot90(self.overhead(task, 288))), (384, 0))

        draw = ImageDraw.Draw(frame)
        points = (384, 288) + poses[:, :2] * (288 / SIDE, -288 / SIDE)
        nose = points[-1] + 14 * np.array([np.cos(poses[-1, 2]), -np.sin(poses[-1, 2])])
        draw.line([*points.ravel(), *nose], "white", 2)
        draw.ellipse([*points[-1] - 5, *points[-1] + 5], "magenta")
        draw.text((8, 296), " ".join(task.instruction.split()), "black", font_size=14)
        return np.array(frame)
