"""A script sees Boxes and Discretes, and its export the environment's own spaces."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from maths import close
from scripts import CTDAGGER, DAGGER, DIAYN, DREAMER, GAIL, ROOT, SAC_RNN, SCRIPTS, TOY, refused
from space_envs import ACTIONS, OBSERVATIONS, Any
from torch.utils._pytree import tree_leaves, tree_map

import common
from common.env.adapter import Actions, Observations

ANY = "--env space_envs:Any --total-timesteps 20 --eval-episodes 1"


def table():
    """(script, the environment's keyword arguments, whether it is taken), for each cell."""
    text = (ROOT / "docs/own-environment.md").read_text().partition("## Spaces")[2]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.split("\n\n")[1].splitlines()]
    columns = [[script for script in SCRIPTS if f"`{script.name}`" in heading] for heading in rows[0][2:]]
    assert sorted(script.name for column in columns for script in column) == sorted(script.name for script in SCRIPTS)
    for kind, space, *cells in rows[2:]:
        for column, cell in zip(columns, cells, strict=True):
            for script in column:
                yield pytest.param(script, {kind.lower(): space}, cell, id=f"{script.name}-{kind}-{space}")


def assert_the_export_repeats_the_evaluation(script, spy, flags, **spaces):
    script.train(f"{ANY} --export {flags}", **spaces)
    if script is DIAYN:  # training scores every skill
        script.cli("--evaluate run/last.pt --device cpu --skill 1")
    evaluated, env = spy.actions[-5:], Any(**spaces)
    policy, facts = torch.export.load("run/policy.pt2").module(), json.loads(Path("run/policy.json").read_text())

    torch.manual_seed(0)
    obs, state = env.reset(seed=1000)[0], torch.zeros(facts["state_size"])
    for expected in evaluated:
        action, state = policy(common.as_tensors(obs, env.observation_space), state)
        close(
            tree_map(torch.Tensor.double, action),
            tree_map(lambda x: torch.tensor(x).double(), expected),
            atol=1e-5,
            rtol=0,
        )
        if "last_action" in facts:
            assert (
                state[slice(*facts["last_action"])].tolist()
                == common.flat(dict(enumerate(tree_leaves(action)))).tolist()
            )
        obs, *_ = env.step(expected)


@pytest.mark.slow
@pytest.mark.parametrize("script, spaces, cell", list(table()))
def test_the_table_in_the_docs_is_true(script, spy, spaces, cell):
    graph = spaces.get("observations") == "Graph"
    if cell == "no":
        with refused():
            script.train(ANY, **spaces)
    elif graph or script is CTDAGGER:
        assert cell == "yes" and (graph or spaces == {"actions": "Box"})
        assert script.train("--env probe_envs:GraphProbe-v0")["steps"] == 60
    else:
        assert cell == "yes"
        assert_the_export_repeats_the_evaluation(script, spy, "", **spaces)


@pytest.mark.parametrize(
    "script, flags, observations, actions",
    [
        (DREAMER, "--eval-sampled", "Dict with images", "MultiDiscrete, MultiBinary"),
        (SAC_RNN, "--eval-sampled", "boxes", "choices"),
        (DIAYN, "--eval-sampled", "one of", "switches"),
        (GAIL, "--eval-sampled", "boxes", "Tuple and Dict of Boxes"),
        (DAGGER, "", "Dict with images", "choices"),
    ],
)
def test_an_export_takes_and_gives_the_environments_own(script, spy, flags, observations, actions):
    assert_the_export_repeats_the_evaluation(script, spy, flags, observations=observations, actions=actions)
    if flags:
        sampled, likeliest = (
            script.cli(f"--evaluate run/last.pt --device cpu --eval-episodes 4 {flag}")
            for flag in ("", "--no-eval-sampled")
        )
        assert sampled["return_mean"] != likeliest["return_mean"]


def test_an_exported_expert_is_told_which_combination_was_taken():
    spaces = {"observations": "Tuple and Dict, nested", "actions": "MultiDiscrete, MultiBinary"}
    DREAMER.train(f"{ANY} --export --run-dir expert", **spaces)
    assert DAGGER.train(f"{ANY} --expert expert/policy.pt2", **spaces)["steps"] == 20
    with refused("policy.pt2 takes observations", "(2,)"):
        DAGGER.train(f"{ANY} --expert expert/policy.pt2 --run-dir other", actions=spaces["actions"])

    policy, facts = torch.export.load("expert/policy.pt2").module(), json.loads(Path("expert/policy.json").read_text())
    assert (facts["action_start"], facts["action_count"]) == ([1, -1], [3, 2])
    space = OBSERVATIONS[spaces["observations"]]
    obs, states = common.as_tensors(space.sample(), space), set()
    _, state = policy(obs, torch.zeros(facts["state_size"]))
    for taken in Actions(ACTIONS[spaces["actions"]]).combinations:
        state[slice(*facts["last_action"])] = torch.tensor(taken)
        states.add(policy(obs, state)[1][0].item())
    assert len(states) == 6


def test_discrete_parts_are_one_hot_and_text_is_left_out():
    adapter = Observations(OBSERVATIONS["Tuple and Dict, nested"])
    obs = {"arm": {"gear": 1, "speed": [0.5, -0.5]}, "parts": ("go", [1, 0, 1], [[1, 2], [3, 4]])}
    expected = [0.5, -0.5, 0, 0, 1, 1, 0, 1, 1, 2, 3, 4]
    assert adapter.convert(obs).tolist() == expected and adapter.convert(obs) in adapter.space
    assert adapter.left_out == ["observation.parts.0"]

    tensors = tree_leaves(common.as_tensors(obs, adapter.own))
    assert [tensor.dtype for tensor in tensors] == [torch.float32, torch.int64, torch.int64, torch.float32]
    assert adapter.convert_tensors([tensor.expand(3, *tensor.shape) for tensor in tensors]).tolist() == [expected] * 3


@pytest.mark.parametrize("name", ["MultiDiscrete, MultiBinary", "switches", "choices"])
def test_each_combination_of_choices_has_one_number(name):
    adapter = Actions(ACTIONS[name])
    actions = [adapter.to_env(index) for index in range(adapter.space.n)]
    assert all(action in ACTIONS[name] for action in actions)
    assert len(set(map(str, actions))) == {"MultiDiscrete, MultiBinary": 6, "switches": 16, "choices": 8}[name]
    assert adapter.from_numbers(adapter.combinations).tolist() == list(range(len(actions)))
    with pytest.raises(ValueError):
        adapter.from_numbers(adapter.combinations[-1] + 1)


@pytest.mark.parametrize(
    "spaces, phrases",
    [
        ({"actions": "many"}, ["1,002,540", "1,024"]),
        ({"actions": "countless"}, ["over 10^18", "1,024"]),
        ({"actions": "Boxes mixed with choices"}, ["--wrappers"]),
        ({"observations": "Sequence"}, ["Sequence", "fixed size"]),
        ({"observations": "text"}, ["Text", "no numbers"]),
    ],
)
def test_spaces_that_no_script_takes(spaces, phrases):
    with refused(*phrases):
        TOY.train(ANY, **spaces)


@pytest.mark.parametrize(
    "observations, notice", [("Tuple and Dict, nested", "parts.0 is not"), ("depth", "third axis")]
)
def test_a_part_that_is_left_out_or_flattened_is_named_once(observations, notice, capsys):
    TOY.train(ANY, observations=observations)
    assert capsys.readouterr().err.count(notice) == 1


@pytest.mark.parametrize(
    "shape, expected",
    [
        ((5, 6), (1, 1, 5, 6)),
        ((5, 6, 3), (1, 3, 5, 6)),
        ((4, 8, 9), (1, 4, 8, 9)),
        ((4, 7, 7, 3), (4, 3, 7, 7)),
        ((2, 3, 8, 9), (2, 3, 8, 9)),
    ],
)
def test_an_images_axes(shape, expected):
    assert common.as_frames(torch.empty(shape)).shape == expected


def test_stacked_frames_are_channels_and_stay_apart_in_grey():
    env = common.make_env(args := DREAMER.args(f"{ANY} --grayscale", observations="Stacked frames"))
    frames = (10 * torch.arange(4)[:, None, None, None] + torch.arange(3)).expand(4, 5, 5, 3).byte()
    agent = DREAMER.module.Dreamer(env.observation_space, env.action_space, args)
    row = agent.model.observations.prepare(frames)["observation"]
    assert row.dtype == torch.uint8 and row.shape == (4, 5, 5) and row[:, 0, 0].tolist() == [1, 11, 21, 31]


@pytest.mark.parametrize(
    "env_id", ["Blackjack-v1", "minigrid:MiniGrid-Empty-5x5-v0", "popgym:popgym-BattleshipEasy-v0"]
)
def test_real_suites(env_id):
    pytest.importorskip(env_id.rpartition(":")[0] or "gymnasium")
    assert DREAMER.train(f"--env {env_id} --total-timesteps 20 --eval-episodes 1")["steps"] == 20
    assert isinstance(common.make_env(DREAMER.args(f"--env {env_id}")).action_space, gym.spaces.Discrete)


def test_nested_boxes_may_be_joined_in_sorted_order():
    one = gym.spaces.Box(0, 9, (1,))
    space = gym.spaces.Dict([("robot", gym.spaces.Dict([("pos", one), ("arm", one)])), ("goal", one)])
    obs = {"robot": {"pos": np.float32([3]), "arm": np.float32([2])}, "goal": np.float32([1])}
    adapter = Observations(space, sort_entries=True)
    assert adapter.convert(obs).tolist() == adapter.convert_tensors(list(torch.tensor([[3], [2], [1]]))).tolist()
    assert adapter.convert(obs).tolist() == [1, 2, 3]


def test_box_actions_are_scaled_to_their_bounds_and_back():
    space = gym.spaces.Box(np.float32([[0, 5], [-4, 1]]), np.float32([[2, 5], [4, 3]]))
    every, free = common.BoxActions(space), common.BoxActions(space, (), (), skip_fixed=True)
    assert (every.size, free.size) == (4, 3)
    assert every.to_env(torch.tensor([-1, 0.3, 0.5, 7])).tolist() == [[0, 5], [2, 3]]
    assert free.to_env(torch.tensor([[0, 0.5, 1]])).tolist() == [[[1, 5], [2, 3]]]
    assert free.from_env(torch.tensor([[1, 5], [2, 9]])).tolist() == [0, 0.5, 1]
    narrow = common.BoxActions(space, (0, 5, 0, 1), (1, 5, 0, 3), skip_fixed=True)
    assert narrow.to_env(torch.tensor([1.0, 0])).tolist() == [[1, 5], [0, 2]]


def test_discrete_actions_are_one_hot_from_any_start():
    actions = common.make_actions(gym.spaces.Discrete(3, start=-1))
    assert actions.from_env(torch.tensor([1, -1])).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert actions.to_env(torch.tensor([[0.1, 0.7, 0.2]])).tolist() == [0]
