"""The DeepMind Control Suite, from states or from pixels, with the observations and cameras of DreamerV3."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

from ._checks import needs_extra, require_whole
from ._opengl import choose_backend, needs_opengl

choose_backend()
with needs_opengl(), needs_extra("dmc", "dm_control", "shimmy"):
    from dm_control import suite
    from shimmy.dm_control_compatibility import DmControlCompatibilityV0

CAMERAS = {"quadruped": 2}  # every other domain uses camera 0
FREE_CAMERA = -1
LARGEST_IMAGE = 480  # the height of MuJoCo's offscreen buffer


class Control(DmControlCompatibilityV0):
    """Observation: a Dict with a float32 vector for each non-empty entry of the task's own. A step is a control step.
    An episode terminates only where the task's discount is 0, so the time limit is a truncation.
    """

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self, domain: str, task: str, camera: int | None = None, render_size: int = 256, render_mode: str | None = None
    ) -> None:
        require_whole("render_size", render_size, 1, LARGEST_IMAGE)
        env = suite.load(domain, task, task_kwargs={"random": 0})  # LQR draws its model here, before any reset's seed
        self.camera = CAMERAS.get(domain, 0) if camera is None else camera
        require_whole("camera", self.camera, FREE_CAMERA, env.physics.model.ncam - 1)

        self.metadata = dict(self.metadata)  # shimmy writes a frame rate into it, which all instances would share
        super().__init__(env, render_mode, {"height": render_size, "width": render_size, "camera_id": self.camera})
        gym.utils.EzPickle.__init__(self, domain, task, camera, render_size, render_mode)
        self.metadata["render_fps"] = 1 / env.control_timestep()
        self.np_random = np.random.RandomState()

        sizes = {key: math.prod(spec.shape) for key, spec in env.observation_spec().items()}
        self.state_keys = [key for key, size in sizes.items() if size]
        vectors = {key: Box(-np.inf, np.inf, (sizes[key],), np.float32) for key in self.state_keys}
        self.observation_space: gym.Space = Dict(dict(vectors))

        if render_mode or (domain, task) == ("quadruped", "escape"):  # whose reset uploads its terrain to OpenGL
            self.start_opengl()

    def start_opengl(self) -> None:
        with needs_opengl():
            self.physics.render(1, 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        state, info = super().reset(seed=seed, options=options)
        return self.observe(state), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = super().step(action)
        return self.observe(state), float(reward), terminated, truncated, info

    def observe(self, state: dict[str, np.ndarray]) -> Any:
        return {key: state[key].astype(np.float32).ravel() for key in self.state_keys}


class PixelControl(Control):
    """Observation: the camera's RGB image alone."""

    def __init__(
        self,
        domain: str,
        task: str,
        size: int = 64,
        camera: int | None = None,
        render_size: int = 256,
        render_mode: str | None = None,
    ) -> None:
        require_whole("size", size, 1, LARGEST_IMAGE)
        super().__init__(domain, task, camera, render_size, render_mode)
        gym.utils.EzPickle.__init__(self, domain, task, size, camera, render_size, render_mode)
        self.size = size
        self.observation_space = Box(0, 255, (size, size, 3), np.uint8)
        self.start_opengl()

    def observe(self, state: dict[str, np.ndarray]) -> Any:
        return self.physics.render(self.size, self.size, self.camera).copy()  # the original has negative strides
