"""Opening an environment from flags, scoring in it, and the mistakes of home-made ones."""

import random
import shlex
from pathlib import Path

import gymnasium as gym
import numpy as np
import probe_envs
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from scripts import DAGGER, DREAMER, PLANET, PVN, SCRIPTS, TOY, checkpoint, metrics, only, refused, same_weights

import common

PAY = "'space_envs:Pay(times=0)'"


def test_a_class_needs_no_registration_and_an_id_comes_first():
    assert TOY.train("--env probe_envs:Probe")["return_mean"] == TOY.train("--run-dir id")["return_mean"]
    assert TOY.train("--env space_envs:Careless --run-dir cut", max_episode_steps=3)["episodes_cut"] == 0
    assert (6, "charts/episodic_length", 3) in metrics("cut")
    with refused("probe_envs:Spy", "gymnasium.Env"):
        TOY.train("--env probe_envs:Spy")
    with refused("--env", "module:Class"):
        TOY.module.train(TOY.module.Args(env=probe_envs.Probe))


def test_a_class_is_not_taken_for_gymnasiums_task_of_the_same_name():
    Path("namesake.py").write_text("import probe_envs\n\nclass Pendulum(probe_envs.Probe):\n    pass")
    with common.make_env(common.RunArgs("namesake:Pendulum")) as env:
        assert type(env.unwrapped).__module__ == "namesake"


def test_wrappers_apply_in_order_and_are_stored():
    wrappers = (
        "--wrappers 'gymnasium.wrappers:ClipReward(0, max_reward=0)' 'space_envs:Pay(plus=1)' 'space_envs:Pay(times=3)'"
    )
    assert TOY.train(wrappers)["return_mean"] == 21 == TOY.cli("--evaluate run/last.pt")["return_mean"]
    assert TOY.train("--total-timesteps 70")["return_mean"] == 21
    with refused("--wrappers"):
        TOY.train(f"--wrappers {PAY}".replace("times=0", "plus=2"))


@pytest.mark.parametrize(
    "text, phrase",
    [
        ("os:mkdir('called')", "no subclass"),
        ("pathlib:Path('called')", "no subclass"),
        ("space_envs:Pay(plus=open('called', 'w'))", "literal"),
        ("space_envs:Pay(plus=1).close()", "literal"),
        ("space_envs:Pay(**{'plus': 1})", "cannot wrap"),
        ("unittest.__main__:Wrapper", "module:Class"),
        ("Pay", "module:Class"),
        ("nowhere:Pay", "no module nowhere"),
        ("space_envs:Pay(minus=1)", "minus"),
        ("gymnasium.wrappers:GrayscaleObservation", "cannot wrap"),
    ],
)
def test_a_checkpoint_can_call_nothing_but_a_wrapper(text, phrase):
    TOY.train("--total-timesteps 1")
    saved = checkpoint()
    saved["args"]["wrappers"] = [text]
    common.files.save(saved, Path("run/last.pt"))
    with refused("--wrappers", phrase):
        TOY.cli("--evaluate run/last.pt")
    assert not Path("called").exists()


def test_a_bug_in_the_users_wrapper_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        TOY.train(f"--wrappers {PAY}")


@only([PVN])
def test_flags_that_would_do_nothing_are_refused(script):
    with refused("drop --wrappers"):
        script.train(f"--wrappers {PAY}")


@pytest.mark.parametrize("key", ["is_success", "success"])
@pytest.mark.parametrize("script, flags", [(TOY, ""), (PLANET, "--action-repeat 4")])
def test_success_on_any_step_counts_and_silence_is_failure(script, flags, key):
    result = script.train(f"--wrappers 'space_envs:Tell(2, {key}=True)' --eval-episodes 4 {flags}")
    assert result["success_rate"] == 0.5 == metrics()[-1][2] and metrics()[-1][1] == "eval/success_rate"
    assert {value for _, tag, value in metrics() if tag == "charts/success_rate"} == {0, 1}


@only(SCRIPTS)
def test_every_script_reports_success_and_the_chosen_info(script):
    tell = "'space_envs:Tell(7, success=1.0, distance=[2.5])'"
    with pytest.warns(UserWarning, match="--log-info distance.*expert_action"):
        result = script.train(f"--wrappers {tell} --log-info distance --total-timesteps 5")
    assert (result["success_rate"], result["distance"]) == (0.5, 2.5)
    assert {(5, "eval/success_rate", 0.5), (5, "eval/distance", 2.5)} <= set(metrics())


@pytest.mark.filterwarnings("ignore:--log-info")
def test_log_info_is_logged_in_training_and_stored():
    result = TOY.train("--wrappers 'space_envs:Tell(7, distance=3, word=\"a\")' --log-info distance word collision")
    assert {value for _, tag, value in metrics() if tag == "charts/distance"} == {3}
    assert "word" not in result and result["collision"] == 0 and "success_rate" not in result
    assert TOY.cli("--evaluate run/last.pt") == result
    with refused("--log-info steps"):
        TOY.train("--log-info steps")


def test_an_environment_may_sum_its_scores_up(monkeypatch):
    monkeypatch.setattr(probe_envs.Probe, "summarise_scores", lambda _, means: {"twice": 2 * means["x"]}, raising=False)
    assert TOY.train("--wrappers 'space_envs:Tell(1, episode_scores={\"x\": 4})'")["twice"] == 8


def test_a_long_episode_is_played_to_its_end():
    result = TOY.train("--total-timesteps 1 --eval-episodes 1 --log-info collision", length=10_100, bonus=1e6)
    assert result["episodes_cut"] == 0 and round(result["return_mean"] / 1e6) == 10_100


def test_draws_from_the_global_generators_repeat_and_resume():
    def train(flags):
        args = TOY.args(f"--run-dir run --env space_envs:Careless {flags}", max_episode_steps=7)
        np.random.seed(), random.seed()
        before = np.random.get_state()[1].tolist(), random.getstate()
        result = TOY.module.train(args)
        assert before == (np.random.get_state()[1].tolist(), random.getstate())
        return result["return_mean"]

    train("--total-timesteps 25")
    assert (
        train("")
        == train("--run-dir whole")
        == train("--run-dir quiet --eval-every 0")
        != train("--run-dir b --seed 2")
    )
    assert same_weights("run/last.pt", "whole/last.pt") and same_weights("run/last.pt", "quiet/last.pt")


def test_a_programs_own_draws_are_left_alone_outside_a_run():
    def draws():
        with common.make_env(TOY.args()) as env:
            env.reset(seed=0)
            return np.random.rand(), random.random()

    assert all(first != second for first, second in zip(draws(), draws(), strict=True))


def test_an_id_that_the_class_is_registered_under_keeps_its_settings():
    lines = ["import functools, gymnasium, probe_envs", "class Twin(probe_envs.Probe): pass"]
    lines += ["gymnasium.register('Twin-v0', functools.partial(Twin), max_episode_steps=3)"]
    Path("registered.py").write_text("\n".join(lines))
    with common.make_env(common.RunArgs("registered:Twin")) as env:
        assert env.spec.max_episode_steps == 3
    del gym.registry["Twin-v0"]


class Homemade(gym.Env):
    observation_space, action_space, obs = Box(-1, 1, (1,)), Box(-1, 1, (1,)), np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, True, {}


def train_on(**members):
    gym.registry.pop("Homemade-v0", None)
    gym.register("Homemade-v0", type("Changed", (Homemade,), members))
    return TOY.train("--env Homemade-v0 --total-timesteps 3 --overwrite")


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    "members, phrases",
    [
        ({"reset": lambda self: self.obs}, ["old API", "reset", "shimmy"]),
        ({"reset": lambda self, seed, options: self.obs}, ["old API", "(obs, info)"]),
        ({"step": lambda self, action: (self.obs, 0, False, {})}, ["old API", "truncated"]),
        ({"obs": {"position": np.zeros(1)}}, ["type dict", "Box"]),
        ({"obs": None}, ["type NoneType", "Box"]),
        ({"observation_space": Dict(position=Box(-1, 1, (1,)))}, ["type ndarray", "Dict"]),
        ({"observation_space": Dict(a=Discrete(2), b=Discrete(2)), "obs": {"a": 1}}, ["observation.b"]),
        ({"observation_space": Discrete(2), "obs": -1}, ["-1", "Discrete(2)"]),
        ({"obs": np.float32([np.inf])}, ["not finite", "sensor's range"]),
    ],
)
def test_a_home_made_environments_mistake_is_named_and_costs_no_run(members, phrases):
    train_on()
    before = Path("run/last.pt").read_bytes()
    with refused(*phrases):
        train_on(**members)
    assert Path("run/.replaced/last.pt").read_bytes() == before


def test_the_old_packages_classes_spaces_and_ids():
    old = pytest.importorskip("gym")
    with refused("old gym", "gymnasium"):
        train_on(action_space=old.spaces.Box(-1, 1, (1,)))
    gym.register("OldClass-v0", lambda: type("Task", (old.Env,), {"reset": None, "step": None, "render": None})())
    with refused("old gym", "shimmy"):
        TOY.train("--env OldClass-v0")
    old.register("OldId-v0", entry_point=Homemade)
    with refused("registered with the old gym"):
        TOY.train("--env OldId-v0")


@pytest.mark.parametrize(
    "members",
    [
        {"action_masks": lambda self: [True]},
        {"reset": lambda self, seed, options: (self.obs, {"action_mask": [1]})},
        {"action_masks": None, "reset": lambda self, seed, options: (self.obs, {"action_mask": [1]})},
    ],
)
def test_an_action_mask_is_said_to_be_ignored(members, capsys):
    train_on(**members)
    assert capsys.readouterr().err.count("mask is ignored") == 1


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_wrapper_with_hidden_statistics_is_refused_but_strands_no_run(name):
    with refused(name, "the scripts normalise"):
        DREAMER.train(f"--wrappers gymnasium.wrappers:{name}")
    assert not Path("run").exists()

    args = TOY.args(f"--run-dir run --wrappers gymnasium.wrappers:{name} --total-timesteps 5")
    args.keeps_wrappers = True  # as the migration records it
    with pytest.warns(UserWarning, match="This run keeps it"):
        TOY.module.train(args)
        assert TOY.cli("--run-dir run --total-timesteps 9")["steps"] == 9


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("plus", [0, 10])
def test_an_environment_that_resets_itself_gives_its_true_last_observation(key, plus):
    TOY.train(f"--env space_envs:SelfResetting --wrappers 'space_envs:Shift({plus})' --total-timesteps 9", key=key)
    assert checkpoint("run/replay/0-9.pt")["obs"][:, 0].tolist() == [plus + step for step in (1, 2, 3)] * 3


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("declared", [(2,), (1, 2)])
@pytest.mark.parametrize("script, flags", [(TOY, ""), (DREAMER, "--action-repeat 2"), (DAGGER, "")])
def test_tensors_with_a_leading_axis_of_one_give_what_arrays_do(script, flags, declared):
    flags += " --env space_envs:Tensors --log-info distance --total-timesteps 20"
    tensors = script.train(flags, declared=declared)
    arrays = script.train(f"{flags} --run-dir arrays", declared=(2,), as_tensors=False)
    assert tensors | {"seconds": 0} == arrays | {"seconds": 0} and {"success_rate", "distance"} <= tensors.keys()
    assert same_weights("run/last.pt", "arrays/last.pt")


@pytest.mark.parametrize(
    "flags, repeat, size",
    [
        ("--env Pendulum-v1", 1, 32),
        ("--env Pendulum-v1 --preset paper", 2, 64),
        ("--env folio_envs:crafter-v0", 1, 64),
        ("--env folio_envs:atari100k/Pong-v0 --preset paper", 1, 64),
        ("""--env folio_envs:atari100k/Pong-v0 --env-kwargs '{"size": 84}'""", 1, 84),
        ("--env folio_envs:atari100k/Pong-v0 --action-repeat 2 --image-size 32", 2, 32),
        ("--env folio_envs:dmc-pixels/walker-walk-v0 --preset paper", 2, 64),
        ("--env folio_envs:dmc-pixels/walker-walk-v0", 1, 64),
        ("--env ale_py:ALE/Pong-v5 --preset paper", 1, 64),
    ],
)
def test_a_benchmarks_protocol_holds_unless_a_flag_overrides_it(flags, repeat, size):
    if "ale_py" in flags:
        pytest.importorskip("ale_py")
    args = DREAMER.parse(shlex.split(flags))
    assert (args.action_repeat, args.image_size) == (repeat, size)
