"""Teach the maze from the keyboard: while an arrow key is held, you drive, and RLPD learns from those steps too.

    python examples/take_over.py

There is no recording. Drive to the goal a few times, then step in only when the point goes astray. Closing the window
saves the run, and the same command resumes it. At the end, the policy is scored with no help.
"""

import signal
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import gymnasium as gym
import numpy as np
import pygame
import tyro

import rlpd


class Keyboard(gym.Wrapper):
    """For an environment whose action is (right, up), and which shows itself in a pygame window."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        held = pygame.key.get_pressed()
        push = np.array([held[pygame.K_RIGHT] - held[pygame.K_LEFT], held[pygame.K_UP] - held[pygame.K_DOWN]], "f")
        if pygame.event.get(pygame.QUIT):
            signal.raise_signal(signal.SIGINT)
        if not push.any():
            return self.env.step(action)
        obs, reward, terminated, truncated, info = self.env.step(push)
        return obs, reward, terminated, truncated, info | {"intervene_action": push}


def main(steps: int = 3000, run_dir: Path = Path("runs/take_over")) -> dict[str, float]:
    """Train with a window open.

    Args:
        steps: the budget; the window shows 10 steps a second
        run_dir: where the run is kept
    """
    task: dict[str, Any] = {"env": "folio_envs:Zigzag-v0", "env_kwargs": '{"render_mode": "rgb_array"}'}
    wrappers = ("gymnasium.wrappers:HumanRendering", "examples.take_over:Keyboard")
    pace: dict[str, Any] = {"prefill": 100, "update_every": 0.25, "eval_every": 0, "eval_episodes": 1}
    rlpd.train(rlpd.Args(**task, **pace, wrappers=wrappers, total_timesteps=steps, run_dir=run_dir))
    return rlpd.train(rlpd.Args(evaluate=run_dir / "last.pt", wrappers=(), eval_episodes=20))


if __name__ == "__main__":
    tyro.cli(main)
