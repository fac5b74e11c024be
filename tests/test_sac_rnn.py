"""Recurrent SAC's memory, replay and losses, by value."""

import copy
import math
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import probe_envs
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from maths import close, make_constant, moved
from scripts import SAC_RNN, checkpoint, metrics, refused, same_weights, weights
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import common
import sac_rnn
from common.replay_files import load_rows

CELLS = ["--cell lstm", "--cell gru"]


def build(flags="", episodes=2, **env_kwargs):
    """A tiny agent whose weights and statistics stand still, and a replay of its play. L is 3, B 2 and S 2."""
    args = SAC_RNN.args(f"--buffer-size 1000 {flags}", **env_kwargs)
    envs = common.Envs(common.make_env(args), args)
    agent = sac_rnn.SAC(envs[0].observation_space, envs[0].action_space, args)
    for _ in range(20):
        agent.inputs.track({"obs": 3 * torch.randn(2), "reward": torch.tensor(2.0)})

    replay = sac_rnn.Replay(sac_rnn.blank_row(agent), args)
    decision = sac_rnn.blank_decision(agent)

    def store(decision):
        (row,) = common.each_row(sac_rnn.make_rows(agent, envs, decision))
        replay.add(row, envs[0].ended)

    for episode in range(episodes):
        envs.reset()
        store(decision)  # the last episode's, which must not cross the reset
        while not envs[0].ended:
            decision = sac_rnn.decide(agent, replay.newest(), "random" if episode % 2 else "sample")
            envs.step(agent.actions.to_env(decision["action"]))
            store(decision)
    return agent, replay


def live(replay):
    return replay.tree.values.nonzero()[:, 0]


def every_window(replay):
    slots = live(replay)
    return replay.gather(slots) | {"weight": torch.ones(len(slots))}


def features(agent, batch, name="critic", x=None):
    x = agent.inputs(batch) if x is None else x
    return sac_rnn.unroll(getattr(agent, name).encoder, x, batch[f"{name}_state"][0], batch["burn_in"], agent.args)[0]


def whole_episode(agent, replay, name, length=8):
    """The first episode's features from one unroll. (steps, Z)"""
    x = agent.inputs({key: column[:length, None] for key, column in replay.columns.items()})
    encoder = getattr(agent, name).encoder
    return encoder(x, torch.zeros(1, encoder.state_size))[:, 0]


# ---- Memory ----


@pytest.mark.parametrize("name", ["actor", "critic"])
@pytest.mark.parametrize("flags", [*CELLS, "--reward-input"])
def test_acting_records_the_state_from_before_each_step_and_resets_it(flags, name):
    agent, replay = build(flags)
    rows = {key: column[:8] for key, column in replay.columns.items()}
    encoder, x = getattr(agent, name).encoder, agent.inputs(rows)
    close(encoder.features(x, encoder.advance(x, rows[f"{name}_state"])), whole_episode(agent, replay, name))
    assert replay.columns[f"{name}_state"][:16].any(-1).tolist() == 2 * ([False] + [True] * 7)


@pytest.mark.parametrize("burn_in", [0, 1, 3])
@pytest.mark.parametrize("state_init", ["stored", "zero"])
@pytest.mark.parametrize("cell", CELLS)
def test_a_stored_state_reproduces_the_whole_episode_and_a_zero_one_only_its_start(cell, state_init, burn_in):
    agent, replay = build(f"{cell} --burn-in {burn_in} --state-init {state_init}", episodes=1)
    for name in ("actor", "critic"):
        whole, windows = whole_episode(agent, replay, name), features(agent, every_window(replay), name)
        for start, window in zip(live(replay).tolist(), windows.unbind(1), strict=True):
            expected = whole[start : start + 4]
            same = torch.allclose(window[: len(expected)], expected, atol=1e-5)
            assert same == (state_init == "stored" or start <= burn_in)


def test_burn_in_shapes_the_features_but_takes_no_gradient():
    agent, replay = build()
    batch = replay.gather(torch.tensor([4]))
    x = agent.inputs(batch).requires_grad_()
    z = features(agent, batch, x=x)
    assert torch.autograd.grad(z.sum(), x)[0].any(-1)[:, 0].tolist() == [False] * 2 + [True] * 4
    assert not torch.allclose(features(agent, batch, x=torch.cat([x[:2] + 1, x[2:]]))[0], z[0])


def test_the_future_and_other_steps_candidates_change_nothing():
    agent, replay = build()
    batch = replay.gather(torch.tensor([2]))
    x, candidates = agent.inputs(batch), torch.zeros(4, 1, 2)

    def changed(x_after, candidates_after):
        before = agent.critic.head(features(agent, batch, x=x), candidates)
        return (agent.critic.head(features(agent, batch, x=x_after), candidates_after) != before).any(0)[:, 0].tolist()

    assert changed(x.index_fill(0, torch.tensor(4), 1), candidates) == [False, False, True, True]
    assert changed(x, candidates.index_fill(0, torch.tensor(1), 1)) == [False, True, False, False]


def test_without_a_cell_only_the_current_observation_counts():
    agent, replay = build("--cell none --reward-input")
    batch = every_window(replay)
    other = batch | {"action": -batch["action"], "reward": batch["reward"] + 1}
    assert features(agent, batch).equal(features(agent, other))


def test_the_memory_reads_the_reward_only_when_asked():
    for flags, reads in [("", False), ("--reward-input", True)]:
        agent, replay = build(flags)
        batch = every_window(replay)
        assert features(agent, batch).equal(features(agent, batch | {"reward": batch["reward"] + 1})) != reads


# ---- The replay ----


@pytest.mark.parametrize("capacity", [1000, 13])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 200])
def test_windows_cover_every_step_within_one_episode_and_leave_with_their_rows(length, capacity):
    def row(number):
        return {"number": torch.tensor(number), "step": torch.tensor(number % (length + 1))}

    replay, trained = sac_rnn.Replay(row(0), SAC_RNN.args(f"--buffer-size {capacity}")), set()
    total = max(2, 30 // length) * (length + 1)
    for number in range(total):
        replay.add(row(number), ended=row(number)["step"] == length)
        slots = live(replay) if capacity < 1000 or number == total - 1 else torch.arange(0)
        batch = replay.gather(slots)
        for numbers, burn_in, mask in zip(batch["number"].T.tolist(), batch["burn_in"], batch["mask"].T, strict=True):
            start, steps = numbers[2], int(mask.sum())
            assert (burn_in, steps) == (min(2, start % (length + 1)), min(3, length - start % (length + 1)))
            assert numbers[2 - burn_in : 3 + steps] == list(range(start - burn_in, start + steps + 1))
            assert numbers[0] == start - burn_in  # whose recorded state the burn-in starts from
            trained.update(range(start, start + steps))
    assert trained == {number for number in range(total) if number % (length + 1) < length}


def test_a_windows_priority_by_hand():
    errors, mask = torch.tensor([[1.0, -3, 4, 99], [-1, 1, 8, 99]])[..., None], torch.tensor([[1.0], [1], [1], [0]])
    assert sac_rnn.window_priority(errors, mask, 0.9).item() == pytest.approx(5.7 + 1e-6)


@pytest.mark.parametrize("exponent", [0, 0.5])
def test_windows_are_drawn_by_priority_and_weights_undo_it(exponent):
    _, replay = build(f"--priority-exponent {exponent} --importance-exponent 1", episodes=1)
    priorities = torch.tensor([1.0, 4, 9, 16])
    replay.prioritise(live(replay), priorities)
    shares = priorities**exponent / (priorities**exponent).sum()

    batch, slots = replay.sample(20_000)
    close(slots.bincount()[live(replay)] / 20_000, shares, atol=0.01, rtol=0)
    close(batch["weight"] * shares[slots // 2], shares.min().expand(20_000))


def test_a_new_window_gets_the_largest_priority_so_far():
    _, replay = build("--priority-exponent 0.5", episodes=1)
    replay.prioritise(torch.tensor([0]), torch.tensor([49.0]))
    replay.prioritise(torch.tensor([0]), torch.tensor([4.0]))
    for step in range(2):
        replay.add({name: column[step] for name, column in replay.columns.items()}, ended=step == 1)
    assert replay.tree.values[live(replay)].tolist() == [2, 1, 1, 1, 7]


def test_the_sum_tree_reaches_every_level():
    tree = sac_rnn.SumTree(300_000)
    tree.set(torch.tensor([0, 4097, 299_999, 70]), torch.tensor([1.0, 2, 5, 9]).double())
    tree.set(70, 0.0)
    found, counts = tree.sample(8000)[0].unique(return_counts=True)
    assert found.tolist() == [0, 4097, 299_999] and counts.tolist() == pytest.approx([1000, 2000, 5000], rel=0.1)


# ---- The losses ----


def test_the_target_and_both_losses_by_hand():
    q = torch.tensor([[[1.0, 8], [5, 8]], [[3, 9], [2, 9]]])[..., None]  # two critics, samples and steps
    log_prob, mask = torch.tensor([[-1.0, 7], [-3, 7]])[..., None], torch.tensor([[1.0], [0]])
    terminal = torch.tensor([[False], [True]])
    target = sac_rnn.soft_target(torch.full((2, 1), 10.0), terminal, q, -0.5 * log_prob, 0.8)
    assert target[:, 0].tolist() == pytest.approx([10 + 0.8 * (1.5 + 1), 10])
    assert sac_rnn.actor_loss(q, log_prob, 0.5, mask) == -1 - 1.5
    assert sac_rnn.critic_loss(q[:, 0], torch.tensor([0.2]), mask) == pytest.approx(0.2 * (1 + 9) / 2)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_an_update_pairs_each_step_with_its_own_action_reward_and_next_features(monkeypatch, ending):
    monkeypatch.setattr(torch, "randn", torch.zeros)
    agent, replay = build("--gamma 0.5 --alpha 0.3 --critic-lr 1e-30 --rnn-lr 1e-30", episodes=1, ending=ending)
    make_constant(agent.target.head.nets[1], 1e6)  # the other target is the smaller
    agent.target.encoder.present.bias += 1
    actor_z, critic_z, target_z = (whole_episode(agent, replay, name)[4:] for name in ("actor", "critic", "target"))

    action, log_prob = agent.actor.head.sample(actor_z)
    value = (agent.target.head(target_z, action)[0] - 0.3 * log_prob)[1:]
    value[-1] *= ending == "truncated"
    target = replay.columns["reward"][5:8] / 2 + 0.5 * value
    errors = agent.critic.head(critic_z[:-1], replay.columns["action"][5:8]) - target
    cost = 0.3 * log_prob - agent.critic.head(critic_z, action).amin(0)

    losses, priority = agent.update(replay.gather(torch.tensor([4])) | {"weight": torch.tensor([0.5])})
    close(losses["losses/critic"], 0.5 * errors.square().sum() / 2 / 3)
    close(losses["losses/actor"], cost[:-1].mean())
    close(losses["losses/temperature"], math.log(0.3) * (2 - log_prob[:-1].mean()))
    close(priority[0], 0.9 * errors.abs().mean(0).max() + 0.1 * errors.abs().mean())


def test_training_rewrites_priorities_and_passes_on_its_flags(monkeypatch):
    calls, sample = set(), sac_rnn.Gaussian.sample
    monkeypatch.setattr(sac_rnn.Gaussian, "sample", lambda *args: calls.add(args[2:]) or sample(*args))
    SAC_RNN.train("--no-reparam --action-samples 3 --anneal-lr")
    parts = checkpoint()["parts"]
    assert calls == {(), ((3,), False)} and len(parts["priorities"]["levels"][-1].unique()) > 8
    assert [group["lr"] for group in parts["critic"]["param_groups"]] == [0, 0]


def test_far_inputs_keep_their_order():
    inputs = build()[0].inputs
    x = inputs({"obs": torch.tensor([[1e2, 0], [1e4, 0]]), "action": torch.zeros(2, 2)})[:, 0]
    assert 10 < x[0] < x[1] < 20


def test_with_time_limits_alone_the_value_is_the_whole_geometric_sum(spy):
    spy.at_step = dict.fromkeys(range(20), lambda: {"reward": 2.0})  # 1 once scaled
    agent, replay = build("--gamma 0.5 --alpha 1e-9 --no-auto-temperature --tau 0.3 --actor-lr 1e-9 --critic-lr 0.02")
    batch = every_window(replay)
    for _ in range(150):
        agent.update(batch)
    q = agent.critic.head(features(agent, batch)[:-1], batch["action"][3:])[:, batch["mask"].bool()]
    close(q, torch.full_like(q, 2), atol=0.1, rtol=0)


@pytest.mark.parametrize("flags", ["--reward-input", "--no-reparam --action-samples 3"])
def test_padding_changes_no_loss_weight_or_priority(flags):
    agent, replay = build(flags)
    batch, twin = every_window(replay), copy.deepcopy(agent)
    position = torch.arange(-2, 4)[:, None]
    padding = (position < -batch["burn_in"]) | (position > batch["mask"].sum(0))
    noisy = {name: batch[name].clone() for name in ("obs", "action", "reward")}
    for column in noisy.values():
        column[padding] = 1e3 * torch.randn_like(column[padding])

    outcomes = []
    for learner, rows in [(agent, batch), (twin, batch | noisy)]:
        torch.manual_seed(1)
        outcomes.append((*learner.update(rows), learner.state_dict()))
    assert padding[0].any() and padding[-1].any()
    close(*outcomes)


def test_each_step_moves_its_own_network_and_the_target_follows(monkeypatch):
    agent, replay = build("--tau 1")
    descend, steps = agent.descend, {}

    def watched(name, loss):
        before = copy.deepcopy(agent.state_dict())
        result = descend(name, loss)
        steps[name] = moved(agent, before)
        return result

    monkeypatch.setattr(agent, "descend", watched)
    agent.update(every_window(replay))
    assert steps == {name: {name} for name in ("critic", "actor", "temperature")}
    close(agent.target.state_dict(), agent.critic.state_dict())
    assert all(norm > 0 for norm in agent.encoder_grad_norms().values())


@pytest.mark.parametrize("log_std, flags, direction", [(-4, "", 1), (0, "", -1), (-4, "--no-auto-temperature", 0)])
def test_alpha_rises_when_the_entropy_is_below_its_target(log_std, flags, direction):
    agent, replay = build(f"--alpha 1 {flags}")
    make_constant(agent.actor.head.net, 0, 0, log_std, log_std)
    agent.update(every_window(replay))
    assert agent.temperature["log_alpha"].sign() == direction


def test_with_a_flat_critic_a_narrow_policy_widens():
    agent, replay = build("--critic-lr 1e-30")
    make_constant(agent.actor.head.net, 0, 0, -4, -4)
    for net in agent.critic.head.nets:
        make_constant(net, 0)
    agent.update(every_window(replay))
    assert (agent.actor.head.net[-1].bias[2:] > -4).all()


def test_log_pi_is_the_squashed_normals_and_stays_finite():
    head = sac_rnn.Gaussian(1, 2, 4)
    make_constant(head.net, 0.5, -1, -1, -0.5)
    action, log_prob = head.sample(torch.zeros(1), (100,))
    normal = Normal(torch.tensor([0.5, -1]), torch.tensor([-1, -0.5]).exp())
    close(log_prob, TransformedDistribution(normal, TanhTransform()).log_prob(action).sum(-1), atol=1e-3, rtol=0)
    make_constant(head.net, 20, -20, -9, -9)
    assert head.sample(torch.zeros(1))[1].isfinite().all()


@pytest.mark.parametrize("samples", [1, 4])
def test_the_score_function_gradient_agrees_with_the_reparameterised_one(samples):
    head, gradients = sac_rnn.Gaussian(1, 1, 2), []
    make_constant(head.net, -0.3, -0.7)
    for reparam, loss_of in [(True, sac_rnn.actor_loss), (False, sac_rnn.score_function_loss)]:
        action, log_prob = head.sample(torch.zeros(1, 100_000, 1), (samples,), reparam)
        q = -(action[None, ..., 0] - 0.5).square()
        loss = loss_of(q, log_prob, 1, torch.ones(1, 100_000))
        gradients.append(torch.autograd.grad(loss, head.net[-1].bias)[0])
    close(*gradients, atol=0.02, rtol=0)
    assert gradients[0].abs().min() > 0.06


def test_the_rates_fall_over_the_second_half_and_the_tags(monkeypatch):
    shares = []
    monkeypatch.setattr(sac_rnn.SAC, "anneal", lambda _, share: shares.append(share))
    SAC_RNN.train("--anneal-lr")
    assert shares == pytest.approx([min(1, (60 - step) / 30) for step in range(14, 61, 2)])
    tags = {"losses/alpha", "losses/q_mean", "losses/actor_encoder_grad_norm", "charts/state_drift"}
    assert tags <= {tag for _, tag, _ in metrics()}


# ---- The tasks, and learning ----


@pytest.mark.parametrize("name", ["CueRecall", "PendulumNoVelocity"])
@pytest.mark.filterwarnings("ignore:.*symmetric")
def test_the_tasks_pass_gymnasiums_checker(name):
    check_env(gym.make(f"folio_envs:{name}-v0").unwrapped, skip_render_check=True)


def test_the_pendulum_is_gymnasiums_without_the_velocity():
    mine, theirs = gym.make("folio_envs:PendulumNoVelocity-v0"), gym.make("Pendulum-v1")
    assert mine.reset(seed=3)[0].tolist() == theirs.reset(seed=3)[0][:2].tolist()
    for step in range(200):
        (obs, *outcome, info), (full, *expected, _) = (env.step([math.sin(step)]) for env in (mine, theirs))
        assert [*obs, info["hidden"]] == full.tolist() and outcome == expected


def test_the_cue_is_shown_once_and_paid_at_the_end():
    env, seen = gym.make("folio_envs:CueRecall-v0"), set()
    for seed in range(200):
        (cue, last), steps = env.reset(seed=seed)[0], []
        while not steps or not steps[-1][-1]:
            obs, reward, terminated, _, _ = env.step([0.5])
            steps.append((*obs, reward, terminated))
        assert last == 0 and steps[-2:] == [(0, 1, 0, False), (0, 0, cue / 2, True)] and not any(map(any, steps[:-2]))
        seen.add((cue, len(steps)))
    assert seen == {(cue, length) for cue in (-1, 1) for length in range(6, 13)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "env, goal",
    [
        ("folio_envs:CueRecall-v0", 0.8),  # without memory 0; at best 1
        ("folio_envs.awkward:Lopsided-v0", 4.5),  # at random about 2; at best 5.85
    ],
)
def test_it_learns(env, goal):
    assert SAC_RNN.cli(f"--env {env} --total-timesteps 2500 --prefill 500 --device cpu")["return_mean"] > goal


# ---- Discrete actions ----


def constant_discrete_agent(flags=""):
    """π = (1/2, 1/4, 1/4), α = 2, and min_i Q_i = (1, 2, 4) everywhere, or 10 more for the target."""
    agent, replay = build(f"--discrete-alpha 2 --gamma 0.5 --tau 0 {flags}", actions="discrete", ending="terminated")
    heads = [agent.actor.head.net, *agent.critic.head.nets, *agent.target.head.nets]
    outputs = [[math.log(2), 0, 0], [1, 3, 4], [2, 2, 5], [11, 13, 14], [12, 12, 15]]
    for net, values in zip(heads, outputs, strict=True):
        net[-1].weight.data.zero_()
        net[-1].bias.data.copy_(torch.tensor(values))
    return agent, every_window(replay)


def test_the_discrete_losses_take_exact_expectations():
    agent, batch = constant_discrete_agent("--critic-lr 1e-12")
    metrics, _ = agent.update(batch)
    entropy, now = 1.5 * math.log(2), slice(agent.args.burn_in + 1, None)

    target = batch["reward"][now] / 2 + 0.5 * ~batch["terminal"][now] * (12 + 2 * entropy)
    q = batch["action"][now] @ torch.tensor([[1.0, 2], [3, 2], [4, 5]])
    errors = 0.5 * (q - target[..., None]).square().sum(-1)
    assert batch["terminal"][now].any()
    assert metrics["losses/critic"] == pytest.approx(errors[batch["mask"].bool()].mean().item(), rel=1e-5)
    assert metrics["losses/actor"] == pytest.approx(-2 * entropy - 2, rel=1e-5)
    assert metrics["losses/entropy"] == pytest.approx(entropy, rel=1e-5)
    assert metrics["losses/temperature"] == pytest.approx(math.log(2) * (entropy - 0.5 * math.log(3)), rel=1e-5)


def test_the_discrete_target_takes_its_expectation_under_the_next_steps_policy():
    agent, batch = constant_discrete_agent()
    logits = torch.randn(agent.args.batch_length + 1, len(batch["weight"]), 3)  # another policy at every step
    agent.actor.head.net.register_forward_hook(lambda net, inputs, output: 0 * output + logits)
    probs, now = logits.softmax(-1), slice(agent.args.burn_in + 1, None)
    value = (probs * (torch.tensor([11.0, 12, 14]) - 2 * probs.log())).sum(-1)

    target = batch["reward"][now] / 2 + 0.5 * ~batch["terminal"][now] * value[1:]
    q = batch["action"][now] @ torch.tensor([[1.0, 2], [3, 2], [4, 5]])
    errors = 0.5 * (q - target[..., None]).square().sum(-1)
    assert agent.update(batch)[0]["losses/critic"] == pytest.approx(
        errors[batch["mask"].bool()].mean().item(), rel=1e-5
    )


def test_the_discrete_actor_tends_to_the_softmax_of_q_over_alpha():
    agent, batch = constant_discrete_agent("--critic-lr 1e-12 --rnn-lr 1e-12 --alpha-lr 1e-12 --actor-lr 0.03")
    for _ in range(120):
        agent.update(batch)
    probs = agent.actor.head.net(features(agent, batch, "actor")[0]).softmax(-1)
    close(probs.mean(0), (torch.tensor([1.0, 2, 4]) / 2).softmax(0), atol=0.01, rtol=0)


def test_discrete_actions_are_drawn_by_their_probabilities():
    agent, _ = constant_discrete_agent()
    action, log_prob = agent.actor.head.sample(torch.zeros(4000, agent.actor.encoder.size))
    close(action.mean(0), torch.tensor([0.5, 0.25, 0.25]), atol=0.03, rtol=0)
    close(log_prob.exp(), 0.25 + 0.25 * action[..., 0])


def test_a_sparse_reward_keeps_its_size():
    inputs = sac_rnn.SAC(probe_envs.VECTOR, probe_envs.ACTIONS["box"], sac_rnn.Args()).inputs
    for reward in torch.tensor([0.0] * 99 + [5.0]):
        inputs.track({"obs": torch.zeros(2), "reward": reward})
    assert inputs.scale(torch.tensor(5.0)) == pytest.approx(1, rel=1e-4)


# ---- In a run, and without one ----


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_it_trains_from_a_plain_gymnasium_loop(name):
    env = gym.make(name, max_episode_steps=9)
    args = sac_rnn.Args(batch_size=4, buffer_size=100)
    agent = sac_rnn.SAC(env.observation_space, env.action_space, args)
    replay = sac_rnn.Replay(sac_rnn.blank_row(agent), args)
    before = copy.deepcopy(agent.state_dict())

    for seed in range(2):
        obs, _ = env.reset(seed=seed)
        row = sac_rnn.blank_row(agent) | {"obs": torch.tensor(obs)}
        ended = False
        while True:
            replay.add(row, ended)
            agent.inputs.track(row)
            if ended:
                break
            (decision,) = common.each_row(sac_rnn.decide(agent, replay.newest(), "sample"))
            action = agent.actions.to_env(decision["action"]).numpy()
            assert env.action_space.contains(action)
            obs, reward, terminated, truncated, _ = env.step(action)
            outcome = {"obs": obs, "reward": reward, "terminal": terminated, "step": int(row["step"]) + 1}
            row = decision | {name: torch.tensor(value) for name, value in outcome.items()}
            ended = terminated or truncated

        batch, slots = replay.sample(args.batch_size)
        losses, priorities = agent.update(batch)
        replay.prioritise(slots, priorities)
        assert all(value.isfinite() for value in losses.values())

    assert moved(agent, before) == {"inputs", "actor", "critic", "target", "temperature"}
    assert not any(Path().iterdir())


def stored_replay(flags):
    args = SAC_RNN.args(flags)
    agent = sac_rnn.SAC(probe_envs.VECTOR, probe_envs.ACTIONS["box"], args)
    replay = sac_rnn.Replay(sac_rnn.blank_row(agent), args)
    load_rows(replay, checkpoint()["chunks"], Path("run"))
    replay.load_state_dict(checkpoint()["parts"]["priorities"])
    return replay


@pytest.mark.parametrize("streams, differing", [(1, [0]), (3, [0, 1, 2]), (3, [1])])
@pytest.mark.parametrize("cut", [1, 2, 5, 6])
def test_an_episode_that_resuming_cannot_repeat_is_closed_and_stays_so(spy, streams, differing, cut):
    flags = f"--num-envs {streams} --buffer-size 200 --eval-every 0"
    SAC_RNN.train(f"{flags} --total-timesteps {streams * (7 + cut)}")  # `cut` steps into the second episodes
    for stream in differing:  # the first repeated action gets another observation
        spy.at_step[len(spy.actions) + 1 + stream] = partial(dict, obs=np.array([-1.0, -1.0]))

    for steps in (8 + cut, 30):  # a checkpoint just after the truncation, and a later one that resumes from it
        SAC_RNN.train(f"{flags} --total-timesteps {streams * steps}")
        replay = stored_replay(flags)
        step = replay.columns["step"][: replay.count].view(-1, streams)
        assert not replay.columns["terminal"][: replay.count].any()
        assert (replay.columns["obs"][: replay.count, 0] == step.flatten()).all()

        trained = torch.zeros(replay.count, dtype=torch.bool)  # the rows whose action some window trains on
        for slot, mask in zip(live(replay), replay.gather(live(replay))["mask"].T, strict=True):
            trained[slot + streams * mask.nonzero()[:, 0]] = True
        trained = trained.view(-1, streams)
        assert not trained[:-1][step[1:] == 0].any()  # no window goes on from an episode's last row

        for stream in range(streams):
            if stream in differing:
                assert step[8 : 10 + cut, stream].tolist() == [*range(cut + 1), 0]
                assert trained[8 : 9 + cut, stream].tolist() == [True] * cut + [False]
            else:
                assert step[9 + cut, stream] == cut + 1


def test_closing_an_episode_twice_keeps_its_priorities():
    _, replay = build("--priority-exponent 1", episodes=1)
    replay.prioritise(live(replay), torch.tensor([9.0, 2, 3, 4]))
    replay.truncate(0)
    assert replay.tree.values[live(replay)].tolist() == [9, 2, 3, 4]


@pytest.mark.parametrize("flags, inherited", [("", True), ("--no-auto-temperature", False)])
def test_fine_tuning_takes_the_temperature_unless_a_flag_fixes_it(flags, inherited):
    SAC_RNN.train("--run-dir source --total-timesteps 20")
    SAC_RNN.train(f"--init source/last.pt --alpha 0.7 --total-timesteps 5 {flags}")
    key = ("temperature", "log_alpha")
    close(weights()[key], weights("source/last.pt")[key] if inherited else torch.tensor(math.log(0.7)))


@pytest.mark.parametrize(
    "flags, updated", [("--total-timesteps 40", True), ("--total-timesteps 40 --prefill 40", False)]
)
def test_the_default_prefill_fits_the_budget_and_a_run_without_updates_says_so(capsys, flags, updated):
    for _ in range(2):  # the second finds the run finished
        SAC_RNN.cli(f"--env probe_envs:Probe-v0 --run-dir run --device cpu --eval-episodes 1 {flags}")
    assert checkpoint()["args"]["prefill"] == (24 if updated else 40)
    assert bool(checkpoint()["parts"]["critic"]["state"]) == updated
    assert capsys.readouterr().err.count("made no update") == (0 if updated else 1)


def test_evaluating_in_the_only_copy_of_an_environment_leaves_training_alone(monkeypatch, spy):
    monkeypatch.setitem(probe_envs.Probe.metadata, "independent", False)
    SAC_RNN.train()
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [28, 56, 60]  # episodes have 7 steps
    assert spy.most_open == 1

    SAC_RNN.train("--run-dir quiet --eval-every 0")
    assert same_weights("run/last.pt", "quiet/last.pt")


@pytest.mark.parametrize("flag", ["--units", "--memory-units"])
def test_absurd_sizes_are_refused(flag):
    with refused("parameters", "Lower the sizes"):
        SAC_RNN.train(f"{flag} 60000")


@pytest.mark.parametrize("actions, expected", [("discrete", [0.5, 0.75, 0.875, 0.9375, 0.9375]), ("box", [0.9375] * 5)])
def test_with_discrete_actions_the_horizon_doubles_its_way_to_the_discounts(actions, expected, monkeypatch):
    used, soft_target = [], sac_rnn.soft_target
    monkeypatch.setattr(sac_rnn, "soft_target", lambda *inputs: used.append(inputs[4].item()) or soft_target(*inputs))
    SAC_RNN.train("--gamma 0.9375 --total-timesteps 80 --eval-every 0", actions=actions)
    args = sac_rnn.Args(**{name: checkpoint()["args"][name] for name in ("gamma", "gamma_warmup", "total_timesteps")})

    assert [sac_rnn.discount_at(step, args) for step in range(0, 81, 20)] == pytest.approx(expected)
    assert used == sorted(used) and (used[0] < used[-1]) == (actions == "discrete")
