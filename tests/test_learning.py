"""Short real runs on the awkward environments, with default networks and rates."""

import pytest
from scripts import WORLD_MODELS, only


@pytest.mark.parametrize(
    "env, steps, goal",
    [
        ("Lopsided", 2000, 4.5),  # at random about 2; at best 5.85
        pytest.param("Signpost", 2500, 5, marks=pytest.mark.slow),  # at random 2.7; at best 8
        pytest.param("Recall", 2500, 0.9, marks=pytest.mark.slow),  # without memory 0.5; at best 1
    ],
)
@only(WORLD_MODELS)
def test_it_learns(script, env, steps, goal):
    flags = f"--env awkward_envs:{env}-v0 --total-timesteps {steps} --eval-every 0 --device cpu {script.quick}"
    assert script.cli(flags)["return_mean"] >= goal
