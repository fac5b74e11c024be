"""What the reference files leave out: the two stores, the loop, images and the defaults."""

import math

import numpy as np
import probe_envs
import pytest
import torch
from gymnasium.spaces import Box
from scripts import RLPD, assert_same_run, checkpoint, refused, weights
from torch.testing import assert_close

import common
import rlpd
from folio_envs import data

SPACES = Box(-np.inf, np.inf, (2,)), Box(-1, 3, (1,))


def agent_of(**flags):
    return rlpd.RLPD(*SPACES, rlpd.Args(**{"units": 8, "batch_size": 8} | flags))


def recording(rows=10):
    """Two episodes, of which the first terminates. An observation is minus its row's number, from -1."""
    obs = -np.arange(1, rows + 1, dtype=np.float32)[:, None].repeat(2, 1)
    end = np.isin(np.arange(rows), (3, rows - 1))
    return data.Episodes(obs, np.full((rows, 1), 2, np.float32), np.arange(rows) / 2, np.arange(rows) == 3, end)


def filled(agent, episodes, rows=1000):
    replay = rlpd.Replay(agent, episodes, agent.args)
    seen = {"vector": torch.rand(rows, 2)}
    never = torch.zeros(rows, dtype=bool)
    replay.add(rlpd.transitions(seen, torch.zeros(rows, 1), torch.rand(rows), never, seen), never)
    return replay


def batches_of(monkeypatch, flags="", **env_kwargs):
    """All that a tiny run gives its updates, with one axis of rows."""
    batches, update = [], rlpd.RLPD.update
    monkeypatch.setattr(rlpd.RLPD, "update", lambda agent, batch: batches.append(batch) or update(agent, batch))
    RLPD.train(f"--eval-every 0 {flags}", **env_kwargs)
    return {name: torch.cat([batch[name].flatten(0, 1) for batch in batches]) for name in batches[0]}


# ---- The networks and losses ----


def test_the_log_probability_is_exact_where_the_action_saturates(monkeypatch):
    monkeypatch.setattr(torch, "randn", torch.zeros)
    mean = torch.tensor([[0.0], [20.0]], requires_grad=True)
    _, log_prob = rlpd.sample(mean, torch.zeros(2, 1))
    assert log_prob.tolist() == pytest.approx([-0.9189, 37.6948], abs=1e-4)
    assert torch.autograd.grad(log_prob.sum(), mean)[0].flatten().tolist() == [0, 2]


def test_the_target_takes_the_least_critic_and_stops_at_a_termination():
    next_q = torch.tensor([[4.0, 4.0], [2.0, 6.0]])
    assert rlpd.td_target(torch.ones(2), torch.tensor([False, True]), next_q, 1.0, 0.5).tolist() == [2.5, 1]


def test_a_subset_is_of_distinct_critics_and_any_may_be_drawn():
    q = torch.arange(4.0)[:, None].expand(4, 3)
    subsets = torch.stack([rlpd.random_subset(q, 2) for _ in range(200)])
    assert (subsets == subsets[..., :1]).all() and len(subsets[..., 0].sort().values.unique(dim=0)) == 6
    assert (subsets[:, 0] != subsets[:, 1]).all()


def test_each_critic_starts_as_its_own_xavier_layer_and_is_bounded():
    critics = agent_of(units=64, num_q=10).critics
    weight = critics.hidden[3].weight
    assert weight.abs().amax((1, 2)).tolist() == pytest.approx([math.sqrt(6 / 128)] * 10, rel=0.01)
    assert not weight[0].equal(weight[1])
    q = critics(1e6 * torch.randn(50, 2), 1e6 * torch.randn(50, 1))
    assert (q.abs() <= 8 * critics.output.weight.norm(dim=1)).all()


def test_bf16_leaves_the_outputs_their_precision():
    agent = agent_of()
    agent.critics.output.bias.data.fill_(-100.2)
    inputs = torch.randn(50, 2), torch.rand(50, 1)
    coarse, fine = agent.critics(*inputs, bf16=True), agent.critics(*inputs)
    assert 0 < (coarse - fine).abs().max() < 0.1


@pytest.mark.parametrize("target, direction", [(-9, -1), (0.69, 1)])
def test_an_update_steps_the_critics_g_times_and_the_rest_once(target, direction):
    agent = agent_of(utd_ratio=3, target_entropy=target, normalize=False)
    agent.update(filled(agent, None, 10).sample())
    steps = {name: {int(x["step"]) for x in each.state.values()} for name, each in agent.optimizers.items()}
    assert steps == {"critic": {3}, "actor": {1}, "temperature": {1}}
    assert agent.log_alpha.item() == pytest.approx(math.log(0.1) + direction * agent.args.alpha_lr)


def test_only_corrections_are_cloned_and_by_their_share():
    mean = torch.tensor([[0.5, 0.0], [0.9, 0.9], [0.9, 0.9], [0.9, 0.9]]).atanh()
    weight = torch.tensor([0.25, 0, 0, 0])
    assert rlpd.correction_loss(mean, -torch.ones(4, 2), weight).item() == pytest.approx((1.5**2 + 1) / 4)


@pytest.mark.parametrize("correction", [-0.7, 0.7])
def test_the_actor_follows_corrections_of_which_the_critics_know_nothing(correction):
    agent = agent_of(normalize=False, actor_lr=0.02)
    batch = filled(agent, None, 10).minibatch() | {"cloning_weight": torch.full((8,), 1 / 8)}
    batch["action"] += correction
    for _ in range(80):
        agent.update_actor(batch["vector"], batch)
    assert agent.act(batch, explore=False).mean().item() == pytest.approx(correction, abs=0.15)


# ---- The two stores ----


@pytest.mark.parametrize("ratio, recorded", [(0.5, 4), (0.25, 2), (0, 0), (1, 8)])
def test_each_minibatch_has_its_share_of_a_small_recording(ratio, recorded):
    batch = filled(agent_of(utd_ratio=50, offline_ratio=ratio), recording()).sample()
    assert (batch["vector"][..., 0] < 0).sum(1).tolist() == [recorded] * 50
    assert len(batch["vector"][batch["vector"] < 0].unique()) == (9 if ratio else 0)  # the last has no outcome


def test_recorded_transitions_cross_no_end_and_keep_every_reward():
    rows = rlpd.recorded_transitions(agent_of(), recording(6))
    assert rows["next_vector"][:, 0].tolist() == [-2, -3, -4, -4, -6, -6]
    assert rows["terminal"].tolist() == [False, False, False, True, False, False]
    assert rows["reward"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5] and (rows["action"] == 0.5).all()


@pytest.mark.parametrize(
    "rewards, known, terminal",
    [
        ([0, 0, 1], [0, 1, 2], True),  # stopped at its goal
        ([-1, -1, 0], [0, 1, 2], True),
        ([0, 0, 0], [0, 1], False),
        ([0, 1, 1], [0, 1], False),
        ([1, 2, 3], [0, 1], False),
    ],
)
def test_a_truncated_episodes_last_row_is_a_transition_only_if_it_reached_a_goal(rewards, known, terminal):
    twice = np.array(rewards * 2, float)
    end = np.arange(len(twice)) % len(rewards) == len(rewards) - 1
    rows, ends = data.Episodes(twice, twice, twice, np.zeros_like(end), end).outcomes()
    assert rows.tolist() == known + [row + len(rewards) for row in known]
    assert ends.tolist() == (end & terminal).tolist()


def test_d4rls_hands_are_not_mixed_with_another_tasks_steps():
    args = rlpd.Args(env="gymnasium_robotics:AdroitHandDoor-v1", dataset=("door-human-v1",))
    with refused("opposite sign", "--accept env"):
        data.require_same_task(args)


def test_a_chosen_temperature_outranks_that_of_init():
    RLPD.train("--eval-every 0")
    RLPD.train("--eval-every 0 --init run/last.pt --alpha 5 --run-dir next")
    assert checkpoint("next/last.pt")["networks"][""]["log_alpha"].exp() > 4


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_the_loop_stores_true_transitions(ending, monkeypatch):
    batch = batches_of(monkeypatch, "--num-envs 2 --batch-size 16", ending=ending)
    step = batch["next_vector"][:, 0]
    assert step.equal(batch["vector"][:, 0] + 1) and step.max() == 7
    assert batch["terminal"].equal((step == 7) & (ending == "terminated"))
    assert_close(batch["reward"], 1 + 2 * batch["action"][:, 0])


def test_an_environments_own_data_are_used_only_when_asked_for(monkeypatch):
    recorded = torch.tensor(probe_envs.Probe().get_dataset()["observations"][:, 1]).float()
    for flags, share in (("", 0), ("--env-dataset", 0.5)):
        batch = batches_of(monkeypatch, f"--batch-size 4 --overwrite {flags}")
        assert torch.isin(batch["vector"][:, 1], recorded).float().mean() == share


def save(path="demos.npz", scale=1.0, without="", **env_kwargs):
    arrays = probe_envs.Probe(**env_kwargs).get_dataset()
    arrays["rewards"] = arrays["rewards"] * scale
    np.savez(path, **{name: array for name, array in arrays.items() if name != without})


def test_recordings_are_drawn_by_their_weights(monkeypatch):
    save("a.npz")
    save("b.npz", scale=0)
    batch = batches_of(monkeypatch, "--dataset a.npz b.npz --dataset-weights 1 9 --offline-ratio 1 --batch-size 32")
    assert (batch["reward"] != 0).float().mean() == pytest.approx(0.1 * 6 / 7, abs=0.04)


def test_a_run_with_a_recording_resumes_and_is_scored_without_it(tmp_path):
    save()
    RLPD.train("--dataset demos.npz --total-timesteps 25")
    result = RLPD.train("--dataset demos.npz")
    RLPD.train("--dataset demos.npz --run-dir whole")
    assert_same_run("run", "whole")
    assert weights()["encoder", "moments.count"] == 35 + 60

    (tmp_path / "demos.npz").unlink()
    assert RLPD.cli("--evaluate run/last.pt")["return_mean"] == result["return_mean"]


def test_what_it_cannot_learn_from_names_a_script_that_can():
    save(without="rewards")
    with refused("no rewards", "gail.py"):
        RLPD.train("--dataset demos.npz")
    with refused("Discrete", "sac_rnn.py"):
        RLPD.train("--dataset demos.npz", actions="discrete")
    with refused("names none", "--env"):
        RLPD.cli("--dataset demos.npz")
    with refused("--num-min-q", "--num-q"):
        RLPD.train("--num-min-q 3")


# ---- Observations ----


def test_moments_do_not_depend_on_how_the_rows_arrive():
    rows = 5 + 3 * torch.randn(20, 2)
    moments = rlpd.Moments((2,))
    for part in rows.split([12, 0, 1, 7]):
        moments.track(part)
    assert_close((moments.var, moments.mean), torch.var_mean(rows, 0, correction=0))


def test_a_shift_moves_each_image_whole_and_by_little():
    rows, columns = torch.meshgrid(torch.arange(20), torch.arange(40), indexing="ij")
    moved = rlpd.random_shift(torch.stack([rows, columns]).expand(300, -1, -1, -1))
    offsets = (moved - torch.stack([rows, columns]))[..., 2:-2, 2:-2].flatten(2)
    assert (offsets == offsets[..., :1]).all()
    assert {tuple(x) for x in offsets[..., 0].tolist()} == {(i, j) for i in range(-1, 2) for j in range(-2, 3)}


def test_recorded_images_are_stored_as_the_agents_own_and_train_the_encoder():
    space = probe_envs.OBSERVATIONS["image"]
    images = np.random.default_rng(0).integers(0, 256, (35, *space.shape), np.uint8)
    np.savez("demos.npz", **probe_envs.Probe().get_dataset() | {"observations": images})
    args = RLPD.args("--dataset demos.npz --image-size 8", observations="image")
    with common.make_env(args) as env:
        agent = rlpd.RLPD(env.observation_space, env.action_space, args)
        rows = rlpd.recorded_transitions(agent, rlpd.read_recording(env, args))
    assert rows["observation"].shape == (35, 3, 8, 8)
    assert rows["next_observation"][0].equal(agent.encoder.prepare(torch.from_numpy(images[1]))["observation"])

    agent.track(rows)
    before = agent.encoder.cnns[0].net[0].weight.clone()
    agent.update({name: x[None] for name, x in rows.items()})
    assert not agent.encoder.cnns[0].net[0].weight.equal(before)


# ---- Defaults, and learning ----


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("", {"env_dataset": True, "num_min_q": 1, "gamma": 0.98, "units": 64}),
        ("--no-env-dataset", {"env_dataset": False, "num_min_q": 2}),
        ("--env Pendulum-v1 --wrappers gymnasium.wrappers:FrameStackObservation(2)", {"gamma": 0.99, "units": 256}),
        ("--preset paper", {"num_min_q": 2, "gamma": 0.99, "units": 256, "num_q": 10}),
    ],
)
def test_defaults_follow_the_task(flags, expected):
    RLPD.cli(f"--run-dir run --total-timesteps 2 --prefill 2 --eval-episodes 1 --device cpu {flags}")
    assert checkpoint()["args"].items() >= expected.items()


@pytest.mark.slow
def test_it_learns_the_maze_from_the_recording():
    assert RLPD.cli("--device cpu --eval-every 0")["success_rate"] >= 0.8
