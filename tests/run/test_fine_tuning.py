"""--init: starting from another run's weights."""

import shutil
from pathlib import Path

import pytest
from scripts import (
    DAGGER,
    DREAMER,
    GAIL,
    PLANET,
    SAC_RNN,
    TDMPC2,
    TOY,
    assert_same_run,
    changed,
    checkpoint,
    refused,
    weights,
)

import common

SOURCE_AND_RUN = ("start.pt", "run/last.pt")
STATISTICS = ("moments.", "units.mean", "units.std", "scaler.centre", "scaler.scale")


def source(script, flags="", **env_kwargs):
    result = script.train(f"--run-dir source {flags}", **env_kwargs)
    shutil.copy("source/last.pt", "start.pt")
    return result


def statistics(path):
    named = {".".join(key): value for key, value in weights(path).items()}
    return {name: value.tolist() for name, value in named.items() if any(word in name for word in STATISTICS)}


def test_a_few_steps_score_as_the_source_did(script, capsys):
    result = source(script)
    tuned = script.train("--init start.pt --total-timesteps 4 --seed 2")
    assert tuned["return_mean"] == pytest.approx(result["return_mean"], rel=0.03)
    count = len(weights()) - {"diffusion_critic": 2, "diffusion_policy": 8}.get(script.name, 0)
    assert f"took {count} of {len(weights())} tensors" in capsys.readouterr().err


def test_the_weights_move_on_but_not_their_statistics_and_the_run_resumes(script):
    source(script)
    script.train("--init start.pt --seed 2 --total-timesteps 35", bonus=5)
    script.train("--init start.pt --seed 2", bonus=5)
    assert changed() and statistics("run/last.pt") == statistics("start.pt")
    assert statistics("start.pt") or script.name == "ctdagger"
    script.train("--init start.pt --seed 2 --run-dir whole", bonus=5)
    assert not changed(start="whole/last.pt")


def test_the_optimiser_and_the_replay_are_fresh():
    source(TOY)
    TOY.train("--init start.pt --total-timesteps 7")
    assert checkpoint()["parts"]["optimizer"]["state"][0]["step"] == 7 and checkpoint()["chunks"] == [(0, 7)]


def test_with_another_observation_it_names_what_it_leaves_and_refits_those_statistics(capsys):
    source(DREAMER)
    DREAMER.train("--init start.pt", observations="integer")
    told = capsys.readouterr().err
    taken, left = (next(line for line in told.splitlines() if start in line) for start in ("took", "Left as new"))
    assert "actor, critic" in taken and "model.rssm" in taken and "nets.0.moments" in left
    assert "model.observations.nets.0.encoder.0.weight" in left and "rssm" not in left

    now, then = statistics("run/last.pt"), statistics("start.pt")
    assert now["model.observations.nets.0.moments.count"] == checkpoint()["chunks"][-1][1]
    assert now["model.reward_moments.mean"] == then["model.reward_moments.mean"]


def test_statistics_that_never_saw_a_spread_are_fitted():
    source(GAIL, "--algo bc --bc-epochs 2")
    GAIL.train("--init start.pt")
    now, then = statistics("run/last.pt"), statistics("start.pt")
    assert now["reward_moments.count"] == 12 and now["policy.moments.mean"] == then["policy.moments.mean"]


@pytest.mark.parametrize("script", [DREAMER, GAIL, DAGGER], ids=lambda script: script.name)
def test_an_entry_that_was_constant_is_measured_in_its_own_size(script):
    source(script, "--env parallel_envs:Weighed-v0", mass=4)
    script.train("--env parallel_envs:Weighed-v0 --init start.pt", mass=6)
    spreads = [value for name, value in statistics("run/last.pt").items() if name.endswith((".var", ".std"))]
    assert spreads[0][1] == (16 if script is DREAMER else 4)


@pytest.mark.parametrize("script", [DREAMER, TDMPC2], ids=lambda script: script.name)
def test_the_constant_pixels_of_an_image_keep_its_shared_unit(script):
    flags = "--env Pendulum-v1 --pixels --total-timesteps 4 --eval-episodes 1 --eval-max-steps 1"
    with pytest.warns(UserWarning, match="evaluation cuts"):
        source(script, flags), script.train(f"{flags} --init start.pt")
    spreads = [[value for name, value in statistics(path).items() if name.endswith("var")] for path in SOURCE_AND_RUN]
    assert spreads[0] == spreads[1] != []


@pytest.mark.parametrize("script", [DREAMER, PLANET], ids=lambda script: script.name)
def test_a_world_model_inherits_widths_from_its_own_kind_and_with_no_preset(script):
    def units(**settings):
        args = script.module.Args(init=Path("start.pt"), **settings)
        return common.resolve(args, paper=script.module.PAPER).units

    source(DREAMER, "--units 12")
    assert units() == 12
    assert units(preset="paper") == script.module.PAPER["units"]
    source(TDMPC2, "--units 12 --overwrite")
    assert units() == 64


def test_another_scripts_world_model_fits(capsys):
    source(DREAMER)
    PLANET.train("--init start.pt --total-timesteps 4")
    assert "Found no place for: actor, critic, temperature." in capsys.readouterr().err
    assert weights()["model", "rssm.gru.weight_hh"].equal(weights("start.pt")["model", "rssm.gru.weight_hh"])


def test_refusals():
    source(DAGGER)
    with refused("start.pt", "no layer of it fits"):
        SAC_RNN.train("--init start.pt")
    with refused("absent.pt", "missing"):
        DAGGER.train("--init absent.pt")
    assert not Path("run").exists()
    with refused("belongs to the run"):
        DAGGER.train("--run-dir source --init source/last.pt --overwrite")

    DAGGER.train("--init start.pt --total-timesteps 30")
    shutil.copy("run/last.pt", "start.pt")
    with refused("start.pt has changed"):
        DAGGER.train("--init start.pt")


def test_a_checkpoint_scores_without_the_file_that_it_began_from():
    source(TOY)
    result = TOY.train("--init start.pt")
    TOY.train("--init start.pt --run-dir again")
    assert_same_run("run", "again")
    Path("start.pt").unlink()
    assert TOY.cli("--evaluate run/last.pt")["return_mean"] == result["return_mean"]
