"""The ids of the standard benchmarks. Registering them imports none of their packages.

docs/benchmark-environments.md describes each protocol.
"""

import re
from itertools import product

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

ATARI_100K_GAMES = (
    "Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand",
    "CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull",
    "KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown",
)  # fmt: skip

DMC_TASKS = {
    "acrobot": ("swingup", "swingup_sparse"),
    "ball_in_cup": ("catch",),
    "cartpole": ("balance", "balance_sparse", "swingup", "swingup_sparse", "two_poles", "three_poles"),
    "cheetah": ("run",),
    "dog": ("stand", "walk", "trot", "run", "fetch"),
    "finger": ("spin", "turn_easy", "turn_hard"),
    "fish": ("upright", "swim"),
    "hopper": ("stand", "hop"),
    "humanoid": ("stand", "walk", "run", "run_pure_state"),
    "humanoid_CMU": ("stand", "walk", "run"),
    "lqr": ("lqr_2_1", "lqr_6_2"),
    "manipulator": ("bring_ball", "bring_peg", "insert_ball", "insert_peg"),
    "pendulum": ("swingup",),
    "point_mass": ("easy", "hard"),
    "quadruped": ("walk", "run", "escape", "fetch"),
    "reacher": ("easy", "hard"),
    "stacker": ("stack_2", "stack_4"),
    "swimmer": ("swimmer6", "swimmer15"),
    "walker": ("stand", "walk", "run"),
}

OGBENCH_LIMITS = {
    "cube-single": 200, "cube-double": 500, "cube-triple": 1000, "cube-quadruple": 1000, "scene": 750,
    "puzzle-3x3": 500, "puzzle-4x4": 500, "puzzle-4x5": 1000, "puzzle-4x6": 1000,
}  # fmt: skip


def register_protocols() -> None:
    for game in ATARI_100K_GAMES:
        rom = re.sub(r"(?<=.)(?=[A-Z])", "_", game).lower()  # UpNDown is up_n_down
        gym.register(f"atari100k/{game}-v0", f"{__package__}.atari:make_atari", kwargs={"game": rom})

    gym.register("crafter-v0", f"{__package__}.crafter:Crafter", max_episode_steps=10_000)

    for domain, tasks in DMC_TASKS.items():
        for task in tasks:
            kwargs = {"domain": domain, "task": task}
            steps = (
                None if domain == "lqr" else 1000
            )  # the task ends itself there, and a script's defaults need to know
            for suite, name in (("dmc", "Control"), ("dmc-pixels", "PixelControl")):
                entry = f"{__package__}.dmc:{name}"
                gym.register(f"{suite}/{domain}-{task}-v0", entry, max_episode_steps=steps, kwargs=kwargs)

    for (domain, limit), number, sparse in product(OGBENCH_LIMITS.items(), range(1, 6), (False, True)):
        name = f"ogbench/{domain}{'-sparse' if sparse else ''}-task{number}-v0"
        settings = {"domain": domain, "task": number, "sparse": sparse}
        gym.register(name, f"{__package__}.ogbench:make_task", max_episode_steps=limit, kwargs=settings)


def benchmark_protocol(spec: EnvSpec) -> dict[str, int]:
    """The settings of a script that an id's protocol fixes. They hold unless a flag overrides them."""
    image_size = {"image_size": spec.kwargs.get("size", 64)}
    if spec.namespace == "atari100k" or spec.name == "crafter":  # a step is a decision already
        return image_size | {"action_repeat": 1}
    return image_size if spec.namespace == "dmc-pixels" else {}
