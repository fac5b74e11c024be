"""Robots in the plane must agree on a velocity, each hearing only its neighbours.

The task and its expert are from Tolstaya et al., Learning Decentralized Controllers for Robot Swarms with Graph Neural
Networks, CoRL 2019. docs/flocking.md has the equations.
"""

from numbers import Real
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Graph, GraphInstance
from PIL import Image, ImageDraw
from scipy.spatial import KDTree

LEAST_DISTANCE, LEAST_NEIGHBOURS = 0.1, 2  # what a start must have
WHOLE_DRAWS, PARTIAL_DRAWS = 2000, 300  # at N = 100 and R = 1, about one whole start in 150 is valid
MOST_AGENTS = 100_000
FRAME_SIDE = 480


class Flocking(gym.Env):
    """Observation: a Graph. Node i has [α_x, β_x, χ_x, α_y, β_y, χ_y], and each link (i, j) the weight 1 / degree of i.
    Action: (N, 2) accelerations, divided by `max_acceleration`.
    Controllers keep to [-1, 1]; the environment does not clip.
    Reward: minus the variance of the velocities.
    Info: `expert_action`, `local_action`, `velocity_difference` (the mean of |v_i - mean v|) and `min_distance`.
    Its `episode_scores` are the last velocity difference, and the smallest distance since the reset.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    closest = np.inf  # the least distance between two robots in this episode

    def __init__(
        self,
        n_agents: int = 100,
        comm_radius: float = 1.0,
        dt: float = 0.01,
        v_max: float = 3.0,
        variant: Literal["disc", "leader", "two_flocks"] = "disc",
        link_failure: float = 0.0,
        render_mode: str | None = None,
        max_acceleration: float = 10.0,
    ) -> None:
        if not all(isinstance(value, Real) for value in (comm_radius, dt, v_max, link_failure, max_acceleration)):
            raise gym.error.InvalidBound("comm_radius, dt, v_max, link_failure and max_acceleration must be numbers.")
        rules = {
            f"n_agents must be a whole number from 3 to {MOST_AGENTS:,}": n_agents in range(3, MOST_AGENTS + 1),
            "comm_radius and dt must be above 0, and v_max at least 0": comm_radius > 0 and dt > 0 and v_max >= 0,
            'variant must be "disc", "leader" or "two_flocks"': variant in ("disc", "leader", "two_flocks"),
            "two_flocks has 10 rows, so n_agents must be a multiple of 10": variant != "two_flocks"
            or n_agents % 10 == 0,
            "link_failure must lie between 0 and 1": 0 <= link_failure <= 1,
            "max_acceleration must be above 0": max_acceleration > 0,
        }
        for rule, kept in rules.items():
            if not kept:
                raise gym.error.InvalidBound(f"{rule}.")

        self.n_agents = int(n_agents)
        self.comm_radius = comm_radius
        self.dt = dt
        self.v_max = v_max
        self.variant = variant
        self.link_failure = link_failure
        self.gain = float(max_acceleration)  # from an action to an acceleration
        self.render_mode = render_mode
        self.observation_space = Graph(Box(-np.inf, np.inf, (6,), np.float64), Box(0, 1, (1,), np.float64))
        self.action_space = Box(-1, 1, (self.n_agents, 2), np.float64)

    # ---- Starting ----

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """`options={"positions": p, "velocities": v}` sets the state."""
        super().reset(seed=seed)
        uniform = self.np_random.uniform
        n = self.n_agents
        v_max = self.v_max

        if options and "positions" in options:
            self.positions = np.array(options["positions"], dtype=float).reshape(n, 2)
            self.velocities = np.array(options["velocities"], dtype=float).reshape(n, 2)
        elif self.variant == "two_flocks":  # a grid that falls in on itself
            row, column = np.divmod(np.arange(n), n // 10)
            self.positions = 0.8 * np.stack([column - n / 20, row - 5], 1)
            self.velocities = uniform(-v_max / 2, v_max / 2, 2) - self.positions
        else:
            self.positions = self.scatter()
            self.velocities = uniform(-v_max, v_max, 2) + uniform(-v_max, v_max, (n, 2))
            if self.variant == "leader":
                self.velocities[:2] = uniform(-v_max, v_max)

        self.view_radius = 2 * np.abs(self.positions - self.positions.mean(0)).max() + self.comm_radius
        self.closest = np.inf
        return self.observe()

    def scatter(self) -> np.ndarray:
        """Uniform on a disc, drawn anew until valid. Where that is too unlikely, only the offenders are redrawn."""
        n = self.n_agents
        radius = n**0.25 if n <= 100 else (n / 10) ** 0.5  # past 100 robots, the density stays
        whole_draws = WHOLE_DRAWS if n <= 100 else 0
        positions = np.zeros((n, 2))
        redraw = np.arange(n)

        for draw in range(whole_draws + PARTIAL_DRAWS):
            area_share, turns = self.np_random.random((2, len(redraw), 1))
            angle = 2 * np.pi * turns
            positions[redraw] = radius * np.sqrt(area_share) * np.hstack([np.cos(angle), np.sin(angle)])

            tree = KDTree(positions)
            if draw < whole_draws and tree.query_pairs(LEAST_DISTANCE):
                continue  # the usual failure, found quickly
            nearest, _ = tree.query(positions, LEAST_NEIGHBOURS + 1)  # column 0 is the robot itself
            offenders = (nearest[:, 1] < LEAST_DISTANCE) | (nearest[:, -1] >= self.comm_radius)
            if not offenders.any():
                return positions
            if draw >= whole_draws:
                redraw = offenders.nonzero()[0]

        raise gym.error.InvalidBound(
            f"No start of {n} robots was found with {LEAST_NEIGHBOURS} neighbours each within {self.comm_radius}, "
            f"and none closer than {LEAST_DISTANCE}. Raise comm_radius."
        )

    # ---- Moving and sensing ----

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        acceleration = self.gain * np.reshape(action, (self.n_agents, 2)).astype(float)
        if self.variant == "leader":
            acceleration[:2] = 0

        self.positions = self.positions + self.velocities * self.dt + acceleration * self.dt**2 / 2
        self.velocities = self.velocities + acceleration * self.dt
        obs, info = self.observe()
        return obs, -float(self.velocities.var(0).sum()), False, False, info

    def observe(self) -> tuple[GraphInstance, dict[str, Any]]:
        tree = KDTree(self.positions)
        pairs = tree.query_pairs(np.nextafter(self.comm_radius, 0), output_type="ndarray")  # each once, with r < R
        alpha, beta, chi = self.sums_over(pairs)

        # The expert sees everything, so failed links hide nothing from it. Past a gain of 1 / dt it would overshoot.
        disagreement = self.velocities - self.velocities.mean(0)
        expert = self.control(min(self.n_agents, 1 / self.dt) * disagreement, beta, chi)

        if self.link_failure:
            pairs = pairs[self.np_random.random(len(pairs)) >= self.link_failure]
            alpha, beta, chi = self.sums_over(pairs)

        self.pairs = pairs
        links = np.concatenate([pairs, pairs[:, ::-1]])
        weights = 1 / np.bincount(links[:, 0])[links[:, :1]]
        features = np.stack([alpha, beta, chi], -1).reshape(-1, 6)

        difference = float(np.linalg.norm(disagreement, axis=1).mean())
        distance = float(tree.query(self.positions, 2)[0][:, 1].min())
        self.closest = min(self.closest, distance)
        return GraphInstance(features, weights, links), {
            "expert_action": expert,
            "local_action": self.control(alpha, beta, chi),
            "velocity_difference": difference,
            "min_distance": distance,
            "episode_scores": {"velocity_difference": difference, "min_distance": self.closest},
        }

    def sums_over(self, pairs: np.ndarray) -> np.ndarray:
        """α_i = Σ v_ij, β_i = Σ p_ij / r⁴ and χ_i = Σ p_ij / r², each (N, 2). A pair's terms change sign for j."""
        i, j = pairs.T.copy()
        offsets, slips = (x.T.take(i, 1) - x.T.take(j, 1) for x in (self.positions, self.velocities))  # (2, pairs)
        squared = np.maximum(offsets[0] ** 2 + offsets[1] ** 2, 1e-12)
        terms = [*slips, *offsets / squared**2, *offsets / squared]

        sums = [np.bincount(i, term, self.n_agents) - np.bincount(j, term, self.n_agents) for term in terms]
        return np.array(sums, dtype=float).reshape(3, 2, -1).transpose(0, 2, 1)

    def control(self, disagreement: np.ndarray, beta: np.ndarray, chi: np.ndarray) -> np.ndarray:
        """Match velocities, and descend the pair potential 1 / r² + log r²."""
        return np.clip((-disagreement + 2 * beta - 2 * chi) / self.gain, -1, 1)

    # ---- Drawing ----

    def render(self) -> Any:
        """Robots, links, and each velocity's difference from the mean, in a view that follows the flock."""
        if self.render_mode != "rgb_array":
            return None
        scale = np.array([1, -1]) * FRAME_SIDE / (2 * self.view_radius)
        points = FRAME_SIDE / 2 + scale * (self.positions - self.positions.mean(0))
        tips = points + 0.25 * scale * (self.velocities - self.velocities.mean(0))

        frame = Image.new("RGB", (FRAME_SIDE, FRAME_SIDE), "white")
        draw = ImageDraw.Draw(frame)
        for ends in points[self.pairs].reshape(-1, 4):
            draw.line(ends.tolist(), "lightgray")
        for index, (point, tip) in enumerate(zip(points, tips, strict=True)):
            leads = self.variant == "leader" and index < 2
            draw.line([*point, *tip], "darkorange", 2)
            draw.ellipse([*point - 3, *point + 3], "crimson" if leads else "navy")
        return np.array(frame)
