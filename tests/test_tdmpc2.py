"""What the reference files leave out: initialisation, dropout, replay, the loop, pixels, and the additions."""

import itertools
import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import parallel_envs
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box
from maths import close, make_constant
from probe_envs import Probe
from scripts import ROOT, Killed, Script, assert_same_run, changed, checkpoint, die, metrics, refused, same_weights
from torch import nn

import common
import tdmpc2

SIZES = "--latent-size 16 --units 8 --encoder-units 8 --cnn-depth 2 --bins 11 --batch-size 3 --buffer-size 40"
SEARCH = "--candidates 8 --policy-candidates 2 --elites 3 --iterations 1"
TINY = Script("tdmpc2", f"{SIZES} {SEARCH} --prefill 12 --update-every 4")
NUMBERED = "--env parallel_envs:Numbered-v0 --num-envs 3 --eval-every 0 --eval-episodes 1"


class Unrepeatable(Probe):
    """Its observation is [a number that no other episode has, t], whatever the seed."""

    episodes = itertools.count()

    def observe(self, space):
        if self.steps == 0:
            self.number = next(self.episodes)
        return np.array([self.number, self.steps], float)


def agent_for(args):
    with common.make_env(args) as env:
        return tdmpc2.TDMPC2(env.observation_space, env.action_space, args, time_limit=tdmpc2.time_limit_of(env))


def build(flags="", **env_kwargs):
    return agent_for(TINY.args(flags, **env_kwargs))


def preset(name, env="Pendulum-v1", **flags):
    return agent_for(common.resolve(tdmpc2.Args(preset=name, env=env, **flags), **tdmpc2.PRESETS))


def randomise(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)


def random_batch(windows=4):
    batch = {"vector": torch.randn(4, windows, 2), "action": torch.rand(3, windows, 2), "mask": torch.ones(3, windows)}
    return batch | {"reward": torch.randn(3, windows), "terminal": torch.zeros(3, windows, dtype=torch.bool)}


def replay_of(lengths, flags="", still_open=0):
    """Episodes of these lengths. An observation is [the episode's number, t]."""
    agent = build(flags)
    replay = tdmpc2.Replay(agent.model, agent.args)
    for number, length in enumerate([*lengths, *[still_open] * bool(still_open)]):
        for t in range(length + 1):
            ended = t == length and number < len(lengths)
            row = {"vector": torch.tensor([number, t]), "action": t, "reward": t, "terminal": ended}
            replay.add(row | {"ended": ended, "t": t})
    return replay


def record(monkeypatch, owner, name):
    """The (arguments, result) of each call, with the tensors among them as they were then."""
    calls, function = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        given = [x.clone() if torch.is_tensor(x) else x for x in args]
        calls.append((given, result := function(*args, **kwargs)))
        return result

    monkeypatch.setattr(owner, name, recorded)
    return calls


# ---- The networks ----


def test_mish_is_torchs_in_value_and_gradient():
    x = torch.tensor([-1e4, -30, -5, -1, 0, 0.3, 5, 19, 21, 1e4], requires_grad=True)
    ours, theirs = tdmpc2.Mish()(x), F.mish(x)
    close(ours, theirs)
    close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(theirs.sum(), x))


def test_initialisation():
    model = preset("1M").model
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear)):
        assert not layer.bias.any()
        if layer.out_features == 101:
            assert not layer.weight.any()
        else:
            assert layer.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert model.dynamics[0].weight.abs().max() > 0.07  # not cut at two deviations
    close(model.q_target.state_dict(), model.q.state_dict())
    assert not model.q[0][0].weight.equal(model.q[1][0].weight) and model.q_scale == 1


@pytest.mark.parametrize("name, latent, units, heads", [("1M", 128, 384, 2), ("5M", 512, 512, 5)])
def test_the_presets_have_the_authors_sizes(name, latent, units, heads):
    def body(inputs, outputs):
        return (inputs + 3) * units + (units + 3) * units + (units + 1) * outputs

    agent = preset(name)
    encoder, dynamics = (3 + 3) * 256 + (256 + 3) * latent, body(latent + 1, latent) + 2 * latent
    expected = encoder + dynamics + (1 + heads) * body(latent + 1, 101) + body(latent, 2) + body(latent, 1)
    assert sum(parameter.numel() for parameter in agent.parameters() if parameter.requires_grad) == expected
    assert not agent.args.normalize and agent.args.candidates == 512


def test_dropout_is_on_in_the_two_losses_and_only_in_the_live_heads():
    agent, seen = build("--dropout 0.5 --no-normalize"), []
    for name, layer in agent.model.named_modules():
        if isinstance(layer, nn.Dropout):
            layer.register_forward_hook(lambda _, x, y, name=name: seen.append((name, not y.equal(x[0]))))
    assert [type(layer) for layer in agent.model.q[0][:3]] == [nn.Linear, nn.Dropout, nn.LayerNorm]

    policy, off = tdmpc2.Policy(agent), [("q.0.1", False), ("q.1.1", False)]
    policy(torch.zeros(2), torch.zeros(6)), agent.update(random_batch()), policy(torch.zeros(2), torch.zeros(6))
    update = [("q_target.0.1", False), ("q_target.1.1", False), *[("q.0.1", True), ("q.1.1", True)] * 2]
    assert seen == off + update + off


def test_a_pair_is_two_distinct_heads_drawn_uniformly():
    model = build("--num-q 3").model
    for head, bin_ in zip(model.q, (4, 5, 6), strict=True):
        make_constant(head, *(50.0 * (torch.arange(11) == bin_)).tolist())
    z, action = torch.zeros(900, 2, 16), torch.zeros(900, 2, 2)
    each = model.q_pair(model.q, z, action, per_row=True).round()  # -6, 0 and 6
    assert each[:, 0].equal(each[:, 1]) and (each[..., 0] != each[..., 1]).all()
    assert each[:, 0].sum(-1).unique(return_counts=True)[1].tolist() == pytest.approx([300] * 3, abs=60)
    assert len(model.q_pair(model.q, z, action).round().flatten(0, 1).unique(dim=0)) == 1


@pytest.mark.parametrize(
    "limit, repeat, gamma, prefill",
    [(200, 1, 0.975, 1000), (1000, 2, 0.99, 5000), (20, 1, 0.95, 1000), (5000, 1, 0.995, 25_000), (-1, 2, 0.99, 5000)],
)
def test_the_time_limit_decides_the_discount_and_the_presets_prefill(limit, repeat, gamma, prefill):
    flags = f"--action-repeat {repeat} --prefill None --discount-range 0.95 0.995"
    agent = build(flags, max_episode_steps=limit)
    assert (agent.model.gamma, agent.prefill) == (pytest.approx(gamma), prefill)


# ---- The update ----


def test_masked_steps_teach_nothing():
    agent, batch = build("--no-normalize"), random_batch()
    randomise(agent.model)
    agent.model.episodic, batch["mask"][1:, 0], batch["mask"][2:, 1] = True, 0, 0

    def losses():
        torch.manual_seed(0)
        z, terms = tdmpc2.model_loss(agent.model, batch, agent.args)
        return terms | {"policy": tdmpc2.policy_loss(agent.model, z, batch["mask"], agent.args)["policy"]}

    before, masked = losses(), batch["mask"] == 0
    batch["vector"][1:][masked], batch["action"][masked], batch["reward"][masked] = 9, -1, 9
    batch["terminal"] = masked
    close(losses(), before)
    batch["mask"][1, 0] = 1
    assert all(value != before[name] for name, value in losses().items())


def test_the_reward_unit_is_the_root_mean_square_of_those_that_are_not_0(monkeypatch):
    agent, batch = build(), random_batch()
    for reward in torch.tensor([0.0, 1, 0, 0, -7]):
        agent.model.track({"vector": torch.randn(2), "reward": reward, "terminal": False})
    fits = record(monkeypatch, tdmpc2, "two_hot_loss")
    agent.update(batch)
    close(fits[0][0][1], batch["reward"] / 5)


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_the_termination_head_starts_at_the_first_termination(ending):
    TINY.train("--total-timesteps 30 --keep-every 10 --eval-episodes 1", ending=ending)
    first, last = (checkpoint(f"run/step-{step}.pt")["networks"]["model"] for step in (10, 30))
    assert first["termination.0.weight"].equal(last["termination.0.weight"]) == (ending == "truncated")

    agent = build()
    common.load_weights(agent, Path("run/last.pt"))
    assert agent.model.episodic == (ending == "terminated")


def test_what_is_compiled_is_whole_graphs_and_gives_the_same_run(monkeypatch):
    graphs, really_compile = [], torch.compile

    def trace(function, disable):
        return really_compile(function, fullgraph=True, disable=disable, backend=lambda g, _: graphs.append(g) or g)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", trace)
    flags = "--total-timesteps 20 --eval-episodes 1 --horizon 1"
    TINY.train(f"{flags} --compile", ending="terminated"), TINY.train(f"{flags} --run-dir plain", ending="terminated")
    assert len(graphs) == 3  # the two losses and the planner
    close(checkpoint()["networks"], checkpoint("plain/last.pt")["networks"])


# ---- The planner ----


@pytest.mark.parametrize(
    "flags, ends, survives", [("", 0.25, 0.75), ("--hard-termination", 0.25, 1), ("--hard-termination", 0.75, 0)]
)
def test_a_plans_value_by_hand(flags, ends, survives):
    agent = build(f"--horizon 2 --bin-range -5 5 {flags}")
    model, step = agent.model, 0.99 * survives
    make_constant(model.reward, *(50.0 * (torch.arange(11) == 6)).tolist())
    for head in model.q:
        make_constant(head, *(50.0 * (torch.arange(11) == 7)).tolist())
    make_constant(model.termination, math.log(ends / (1 - ends)))
    model.episodic = True

    value = tdmpc2.plan_values(model, torch.rand(1, 16), torch.rand(1, 1, 2, 2), agent.args)
    assert value.item() == pytest.approx((1 + step) * math.expm1(1) + step**2 * math.expm1(2), rel=1e-5)
    make_constant(model.reward, *[math.nan] * 11)
    assert tdmpc2.plan_values(model, torch.rand(1, 16), torch.rand(1, 1, 2, 2), agent.args) == 0


@pytest.mark.parametrize(
    "explore, seen, episodic, cost",
    [(False, 30_000, True, 2), (True, 30_000, True, 0), (False, 29_999, True, 0), (False, 30_000, False, 0)],
)
def test_where_episodes_end_a_late_greedy_plan_pays_for_leaving_the_policys(explore, seen, episodic, cost, monkeypatch):
    agent = build("--policy-candidates 2 --policy-pull 0.5")
    agent.model.episodic = episodic
    agent.model.encoder.moments[0].count.fill_(seen)
    agent.model.q_scale.fill_(4)
    proposed = torch.stack([torch.zeros(1, 3, 2), torch.ones(1, 3, 2)], 1)
    monkeypatch.setattr(tdmpc2, "policy_plans", lambda *_: proposed)
    monkeypatch.setattr(tdmpc2, "plan_values", lambda model, start, plans, args: torch.ones(plans.shape[:2]))
    scored, refit = [], tdmpc2.refit
    monkeypatch.setattr(tdmpc2, "refit", lambda *inputs: scored.append(inputs) or refit(*inputs))

    tdmpc2.plan(agent.model, torch.rand(1, 16), torch.zeros(1, 3, 2), explore, agent.args)
    plans, values, _ = scored[0]
    close(values, 1 - cost * (plans - 0.5).square().mean((2, 3)))


def test_the_deviation_is_held_within_its_range():
    args = TINY.args("--elites 2 --std-range 0.1 0.5")
    plans = torch.tensor([[1, 0.3, 0], [0, 0, 0], [-1, -0.3, 0]])[None, :, None]
    close(tdmpc2.refit(plans, torch.tensor([[1.0, 0, 1]]), args)[3], torch.tensor([[[0.5, 0.3, 0.1]]]))


@pytest.mark.parametrize("size, iterations", [(19, 1), (20, 3)])
def test_many_action_dimensions_get_two_more_iterations(size, iterations, monkeypatch):
    args, refits = TINY.args("--policy-candidates 0"), record(monkeypatch, tdmpc2, "refit")
    model = tdmpc2.WorldModel(Box(0, 1, (2,)), Box(-1, 1, (size,)), 0.9, args)
    action, _ = tdmpc2.plan(model, torch.rand(1, 16), torch.zeros(1, 3, size), True, args)
    assert len(refits) == iterations and action.abs().max() == 1


def test_a_batch_is_planned_as_each_of_its_rows_would_be_alone(monkeypatch):
    agent, z, means = build("--num-q 4 --iterations 3"), torch.rand(3, 16), torch.rand(3, 3, 2)
    randomise(agent.model)

    def planned(rows):
        monkeypatch.setattr(common.env.evaluation, "GENERATORS", [torch.Generator().manual_seed(row) for row in rows])
        return tdmpc2.plan(agent.model, z[rows], means[rows], True, agent.args)

    alone = [planned([row]) for row in range(3)]
    close(planned([0, 1, 2]), [torch.cat(part) for part in zip(*alone, strict=True)], atol=1e-4, rtol=0)


# ---- Replay ----


def test_every_transition_starts_a_window_equally_often_however_short_its_episode():
    batch = replay_of([1, 2, 5], still_open=2).sample(10_000)
    number, t = batch["vector"].unbind(-1)
    starts, counts = (10 * number[0] + t[0]).unique(return_counts=True)
    assert len(starts) == 10 and counts.tolist() == pytest.approx([1000] * 10, abs=150)

    length = torch.tensor([1, 2, 5, 2])[number[0].long()]
    reached = t[0] + torch.arange(1, 4)[:, None]
    assert batch["mask"].bool().equal(reached <= length) and (number == number[0]).all()
    assert t[1:].equal(reached.minimum(length)) and batch["reward"].equal(t[1:])


def test_whole_windows_draw_a_finished_episode_and_then_a_window_in_it():
    batch = replay_of([9, 2, 3, 5, 1], "--whole-windows --buffer-size 25", still_open=4).sample(9000)
    starts, counts = (batch["vector"][0] @ torch.tensor([10.0, 1])).unique(return_counts=True)
    assert batch["mask"].all() and starts.tolist() == [20, 30, 31, 32]  # the first episode is overwritten
    assert counts.tolist() == pytest.approx([4500, 1500, 1500, 1500], abs=200)
    with refused("--whole-windows", "--horizon"):
        replay_of([2, 2], "--whole-windows").sample(1)


# ---- The loop ----


@pytest.mark.parametrize("ending, flags", [("terminated", ""), ("truncated", ""), ("terminated", "--whole-windows")])
def test_several_environments_keep_their_windows_and_warm_starts_apart(ending, flags, monkeypatch):
    monkeypatch.setattr(parallel_envs.Numbered, "opened", 0)
    samples, acts = record(monkeypatch, tdmpc2.Replay, "sample"), record(monkeypatch, tdmpc2.Policy, "act")
    TINY.train(f"{NUMBERED} --total-timesteps 90 --prefill 24 --batch-size 16 --no-normalize {flags}", ending=ending)

    batch = {name: torch.cat([each[name] for _, each in samples], 1) for name in samples[0][1]}
    (number, t), real = batch["vector"].unbind(-1), batch["mask"].bool()
    assert (number == number[0]).all() and number.unique().tolist() == [0, 1, 2]
    assert (t[1:] == t[:-1] + real).all() and real[0].all()
    assert batch["terminal"].equal((t[1:] == parallel_envs.length_of(number[1:])) & (ending == "terminated"))
    close(batch["reward"], batch["action"][..., 0])

    training = [(inputs[1]["vector"][:, 1], inputs[2]) for inputs, _ in acts if len(inputs[2]) == 3]
    assert len(training) > 20
    for t, state in training[1:]:
        assert state.any(-1).equal(t > 0)


@pytest.mark.parametrize("flags, first, total", [("", 12, 21), ("--action-repeat 3", 4, 7), ("--num-envs 3", 12, 21)])
def test_the_prefills_updates_come_at_its_end_and_then_one_per_decision(flags, first, total, monkeypatch, spy):
    at, update = [], tdmpc2.TDMPC2.update
    monkeypatch.setattr(tdmpc2.TDMPC2, "update", lambda *args: at.append(len(spy.actions)) or update(*args))
    plans = record(monkeypatch, tdmpc2, "plan")
    TINY.train(f"--total-timesteps 21 --update-every None --eval-episodes 1 {flags}", length=12)
    assert (at[0], at.count(12), len(at)) == (12, first, total)
    assert sum(len(inputs[1]) for inputs, _ in plans if inputs[3]) == total - first  # those that explore


@pytest.mark.parametrize("flags, observations", [("--num-envs 3 --dropout 0.1", "vector"), ("", "dict")])
def test_a_killed_run_resumes_exactly_with_its_warm_start(flags, observations, spy):
    flags += " --checkpoint-every 0 --eval-every 0 --eval-episodes 1 --total-timesteps 34"
    env_kwargs = {"ending": "terminated", "observations": observations}
    spy.at_step[26] = die
    with pytest.raises(Killed):
        TINY.train(flags, **env_kwargs)
    assert checkpoint()["step"] >= 24 and checkpoint()["parts"]["player"]["state"][:, :6].all()
    TINY.train(flags, **env_kwargs), TINY.train(f"{flags} --run-dir whole --checkpoint-every 60", **env_kwargs)
    assert_same_run("run", "whole")


def test_every_checkpoint_of_a_run_with_ragged_episodes_resumes_exactly(monkeypatch):
    flags = "--num-envs 3 --total-timesteps 30 --buffer-size 60 --eval-every 0 --eval-episodes 1"
    env_kwargs = {"length": 0, "ending": "terminated"}
    open_episodes, save = [], common.Run.save

    def save_and_copy(run):
        save(run)
        if not run.result:
            shutil.copytree("whole", f"stopped-{len(open_episodes)}")
            open_episodes.append(sum(not env.ended for env in run.env) if run.step >= 12 else None)

    with monkeypatch.context() as patch:
        patch.setattr(common.Run, "save", save_and_copy)
        samples = record(patch, tdmpc2.Replay, "sample")
        TINY.train(f"{flags} --checkpoint-every 0 --run-dir whole", **env_kwargs)
    assert {1, 2} & set(open_episodes)  # the planner meets environments that are about to be reset

    def rows(replay):
        return {name: column[: replay.count] for name, column in replay.columns.items()}

    whole = rows(samples[-1][0][0])
    for number in range(len(open_episodes)):
        with monkeypatch.context() as patch:
            samples = record(patch, tdmpc2.Replay, "sample")
            TINY.train(f"{flags} --checkpoint-every 60 --run-dir stopped-{number}", **env_kwargs)
        assert_same_run(f"stopped-{number}", "whole")
        if samples:
            close(rows(samples[-1][0][0]), whole, rtol=0, atol=0)


def test_a_run_that_version_0_2_0_saved_between_ragged_episodes_resumes(monkeypatch):
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1-v0.2.0-ragged/tdmpc2.zip")
    shutil.copy("run/last.pt", "start.pt")
    saved, rows = common.read_checkpoint(Path("start.pt")), metrics()
    were_open = ["seed" in episode for episode in saved["parts"]["env"]["episodes"]]
    assert any(were_open) and not all(were_open) and saved["step"] > saved["args"]["prefill"]

    samples = record(monkeypatch, tdmpc2.Replay, "sample")
    assert TINY.cli(" ".join(map(repr, json.loads(Path("argv.json").read_text()))))["steps"] >= 60
    assert changed() and metrics()[: len(rows)] == rows and not checkpoint()["args"]["scale_by_bounds"]

    replay = samples[-1][0][0]  # every episode went on from where it was, or began after one that had ended
    t, ended = (replay.columns[name][: replay.count].view(-1, 3) for name in ("t", "ended"))
    assert t[1:].equal(torch.where(ended[:-1], 0, t[:-1] + 1))


@pytest.mark.parametrize("flags", ["", "--whole-windows"])
def test_an_episode_that_a_resume_cannot_repeat_is_truncated_also_after_later_resumes(flags, monkeypatch):
    monkeypatch.setattr(Unrepeatable, "episodes", itertools.count())
    flags += f" --env {__name__}:Unrepeatable --batch-size 100 --eval-every 0 --eval-episodes 1 --total-timesteps"
    TINY.train(f"{flags} 12"), TINY.train(f"{flags} 19")  # stopped 5 steps into an episode, and then between two
    samples = record(monkeypatch, tdmpc2.Replay, "sample")
    TINY.train(f"{flags} 24")

    batch = {name: torch.cat([each[name] for _, each in samples], 1) for name in samples[0][1]}
    number, t = batch["vector"].unbind(-1)
    assert (number == number[0]).all() and (t[1:] == t[:-1] + batch["mask"]).all() and batch["mask"][0].all()
    assert t[number == number.unique()[1]].unique().tolist() == [0, 1, 2, 3, 4, 5] and not batch["terminal"].any()


def test_evaluations_in_the_training_environment_leave_training_as_it_was(monkeypatch):
    monkeypatch.setattr(Probe, "metadata", {})  # so it is not known to be independent
    (
        TINY.train("--total-timesteps 30 --eval-every 10"),
        TINY.train("--total-timesteps 30 --eval-every 0 --run-dir plain"),
    )
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [14, 21, 30]
    assert same_weights("run/last.pt", "plain/last.pt")


@pytest.mark.parametrize(
    "flags, prefill",
    [
        ("", 2400),
        ("--total-timesteps 2000", 1200),
        ("--total-timesteps 2000 --prefill 2400", 2400),
        ("--preset 1M", 2000),
        ("--preset 1M --total-timesteps 2000", 1200),
        ("""--preset 1M --total-timesteps 8000 --env-kwargs {"max_episode_steps":1000}""", 4800),
    ],
)
def test_the_default_prefill_fits_the_budget(flags, prefill):
    assert agent_for(TINY.parse(flags.split())).prefill == prefill


@pytest.mark.parametrize("preset_flag", ["", "--preset 1M --action-repeat 1"])
def test_a_short_run_makes_updates_and_keeps_its_prefill_when_extended(preset_flag, monkeypatch, capsys):
    flags = f"{SIZES} {SEARCH} {preset_flag} --env probe_envs:Probe-v0 --eval-episodes 1 --device cpu --run-dir run"
    updates = record(monkeypatch, tdmpc2.TDMPC2, "update")
    for budget in (10, 15):
        TINY.cli(f"{flags} --total-timesteps {budget}")
        assert len(updates) == budget and checkpoint()["args"]["prefill"] == 6
    assert "No update" not in capsys.readouterr().err


def test_a_run_with_no_update_says_so(capsys):
    TINY.train("--total-timesteps 11 --eval-episodes 1")
    assert "No update was made in 11 steps" in capsys.readouterr().err


@pytest.mark.parametrize("flags, repeat", [("", 1), ("--action-repeat 2", 2)])
def test_a_preset_repeats_no_action_on_an_id_that_skips_frames(flags, repeat, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Skipping-v0", lambda frameskip: Probe(), kwargs={"frameskip": 4})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert TINY.parse(f"--preset 1M --env Skipping-v0 {flags}".split()).action_repeat == repeat


def test_the_classes_learn_from_a_plain_gymnasium_loop():
    env = gym.make("Pendulum-v1", max_episode_steps=6)
    args = tdmpc2.Args(latent_size=16, units=8, batch_size=4, buffer_size=50, candidates=16, iterations=1)
    agent = tdmpc2.TDMPC2(env.observation_space, env.action_space, args)
    model, policy, replay = agent.model, tdmpc2.Policy(agent), tdmpc2.Replay(agent.model, args)
    before = model.dynamics[0].weight.clone()

    def store(obs, action, reward, terminal, ended, t):
        row = model.encoder.prepare(torch.tensor(obs)) | {"action": action, "reward": torch.tensor(reward)}
        row |= {"terminal": terminal, "ended": ended, "t": t}
        replay.add(row)
        model.track(row)

    for seed in range(2):
        obs, _ = env.reset(seed=seed)
        state = torch.zeros(sum(policy.sizes))
        store(obs, 0, 0.0, False, False, 0)
        for t in range(1, 7):
            action, state = policy(torch.tensor(obs), state)
            assert env.action_space.contains(action.numpy())
            obs, reward, terminated, truncated, _ = env.step(action.numpy())
            store(obs, model.actions.from_env(action), reward, terminated, terminated or truncated, t)
            agent.update(replay.sample(args.batch_size))
    assert model.dynamics[0].weight.isfinite().all() and not model.dynamics[0].weight.equal(before)


def test_the_policy_network_alone_is_exported_with_no_state_and_no_noise(spy):
    TINY.train("--total-timesteps 16 --eval-episodes 1 --action-low 0.5 2.3 --action-high 1.5 2.3")
    assert all(0.5 <= action[0] <= 1.5 and action[1] == pytest.approx(2.3) for action in spy.actions)
    TINY.cli("--evaluate run/last.pt --device cpu --no-mpc --export")
    assert json.loads(Path("run/policy.json").read_text())["state_size"] == 0

    agent, obs = build(), torch.tensor(gym.make("Probe-v0").reset(seed=1000)[0]).float()
    common.load_weights(agent, Path("run/last.pt"))
    action, _ = torch.export.load("run/policy.pt2").module()(obs, torch.zeros(0))
    assert action[0] == pytest.approx(
        1 + 0.5 * agent.model.policy(agent.model.encoder({"vector": obs}))[0].tanh().item()
    )
    assert action.tolist() == pytest.approx(spy.actions[-7].tolist())


@pytest.mark.parametrize(
    "flags, env_kwargs, phrases",
    [
        ("", {"actions": "discrete"}, ["Discrete", "continuous"]),
        ("", {"observations": "graph"}, ["Graph", "dagger.py"]),
        ("--latent-size 24", {"observations": "image"}, ["--latent-size", "16"]),
        ("--latent-size 12", {}, ["--latent-size", "--simnorm-size"]),
        ("--units 60000", {}, ["limit", "parameters"]),
        ("--num-q 1", {}, ["--num-q"]),
        ("--elites 9", {}, ["--elites", "--candidates"]),
        ("--policy-candidates 9", {}, ["--policy-candidates"]),
        ("--bin-range 1 1", {}, ["--bin-range"]),
        ("--discount-range 0.9 1.1", {}, ["--discount-range"]),
        ("--std-range 2 1", {}, ["--std-range"]),
        ("--num-envs 6", {}, ["--buffer-size", "42"]),
    ],
)
def test_refusals(flags, env_kwargs, phrases):
    with refused(*phrases):
        TINY.train(flags, **env_kwargs)
    assert not Path("run").exists()


# ---- Pixels ----


def test_each_image_is_shifted_by_its_own_offsets_with_the_edge_repeated():
    cnn, image = tdmpc2.CNN(1, TINY.args("--image-frames 2")), torch.rand(2, 1, 64, 64)
    cnn.net = nn.Identity()
    padded = F.pad(image, (3, 3, 3, 3), "replicate")
    crops = torch.stack([padded[..., y : y + 64, x : x + 64].flatten() for y in range(7) for x in range(7)])
    shifted = cnn(image.expand(2, 400, -1, -1, -1, -1)).flatten(0, 1)
    assert {x.numpy().tobytes() for x in shifted} == {x.numpy().tobytes() for x in crops}


def test_the_presets_image_encoder_by_hand(monkeypatch):
    monkeypatch.setattr(tdmpc2, "noise", lambda _, like: torch.full_like(like, 0.5))  # no shift
    encoder, frames = preset("1M", pixels=True).model.encoder, torch.randint(256, (1, 3, 3, 64, 64)).byte()
    convs = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert [conv.weight.shape for conv in convs] == [(8, 9, 7, 7), (8, 8, 5, 5), (8, 8, 3, 3), (8, 8, 3, 3)]

    x = frames.reshape(1, 9, 64, 64) / 255 - 0.5
    for conv in convs[:3]:
        x = F.conv2d(x, conv.weight, conv.bias, stride=2).relu()
    expected = F.conv2d(x, convs[3].weight, convs[3].bias).reshape(16, 8).softmax(-1).reshape(1, 128)
    close(encoder({"observation": frames}), expected)


@pytest.mark.parametrize(
    "flags, low, high, dtype, stored",
    [
        ("", 0, 1, np.uint8, [0, 255]),
        ("--no-normalize", 0, 1, np.uint8, [0, 255]),
        ("--no-normalize", -1, 1, np.float32, [0, 255]),
        ("", -1, 1, np.float32, [-1, 1]),  # it will be standardised
        ("--no-scale-by-bounds", 0, 1, np.uint8, [0, 1]),
        ("--no-scale-by-bounds --no-normalize", -1, 1, np.float32, [-1, 1]),
    ],
)
def test_an_image_takes_its_scale_from_its_declared_bounds(flags, low, high, dtype, stored):
    encoder = tdmpc2.Encoder(Box(low, high, (8, 8, 2), dtype), TINY.args(flags))
    board = np.random.default_rng(0).choice([low, high], (8, 8, 2)).astype(dtype)
    assert encoder.prepare(torch.from_numpy(board))["observation"].unique().tolist() == stored


def test_an_unbounded_image_must_be_standardised():
    field = Box(-np.inf, np.inf, (8, 8, 2))
    tdmpc2.Encoder(field, TINY.args()), tdmpc2.Encoder(field, TINY.args("--no-normalize --no-scale-by-bounds"))
    with refused("bounds", "--normalize"):
        tdmpc2.Encoder(field, TINY.args("--no-normalize"))


def test_weights_of_version_0_2_0_keep_the_image_scale_that_they_expect():
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1-v0.2.0/tdmpc2.zip")
    for flags in ("--run-dir run", "--evaluate run/last.pt", "--init run/best.pt"):
        assert not TINY.parse(flags.split()).scale_by_bounds


def test_acting_and_replay_stack_the_same_frames(monkeypatch):
    encoded, samples = record(monkeypatch, tdmpc2.Encoder, "forward"), record(monkeypatch, tdmpc2.Replay, "sample")
    TINY.train("--pixels --prefill 0 --total-timesteps 32 --buffer-size 14 --num-envs 2 --eval-episodes 1")

    def steps(frames):  # the probe's brightness is 30 t
        return frames[..., 0, 0, 0].reshape(-1, 3).div(30).round().long().unique(dim=0).tolist()

    expected = [[max(t - 2, 0), max(t - 1, 0), t] for t in range(8)]
    acted = [inputs[1]["observation"] for inputs, _ in encoded if inputs[1]["observation"].is_floating_point()]
    assert steps(torch.cat(acted)) == expected[:7]
    assert steps(torch.cat([batch["observation"] for _, batch in samples])) == expected


# ---- Learning ----


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--no-mpc"])
def test_it_learns_from_short_episodes_in_odd_units(flags):
    """At random Lopsided gives about 2, and at best 5.85."""
    run = "--env folio_envs.awkward:Lopsided-v0 --prefill 1000 --total-timesteps 1100 --batch-size 32 --device cpu"
    assert TINY.cli(f"{run} {flags}")["return_mean"] >= 4.5


def test_an_older_run_on_deepmind_control_keeps_the_discount_of_its_values():
    old = {"env": "folio_envs:dmc/walker-walk-v0", "env_kwargs": "{}", "discount_range": [0.95, 0.995]}
    stored = common.migrations.settings_from_1(old | {"discount_denom": 5.0}, "tdmpc2")
    assert tdmpc2.discount(1000, tdmpc2.Args(action_repeat=4, discount_range=stored["discount_range"])) == 0.99
