"""What the reference files do not cover: initialisation, replay, the schedule, the loop and the presets."""

import copy
import itertools
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import parallel_envs
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from maths import close
from probe_envs import Probe
from scripts import NATURE, ROOT, Killed, assert_same_run, checkpoint, die, metrics, refused, same_weights

import common
import dreamer_v3_nature as nature

both_kinds_of_space = pytest.mark.parametrize("env_kwargs", [{}, {"actions": "discrete", "observations": "dict"}])


class Unrepeatable(Probe):
    """Its observation is [a number that no other episode has, t], whatever the seed."""

    episodes = itertools.count()

    def observe(self, space):
        if self.steps == 0:
            self.number = next(self.episodes)
        return np.array([self.number, self.steps], float)


def build(flags="", **env_kwargs):
    args = NATURE.args(flags, **env_kwargs)
    with common.make_env(args) as env:
        agent = nature.Dreamer(env.observation_space, env.action_space, args)
        return agent, nature.Replay(agent, env.observation_space)


def fill(replay, steps):
    """Each row's reward and h are its number. Returns the replay."""
    for _ in range(steps):
        number = replay.count + torch.arange(replay.streams, dtype=torch.float32)
        rows = {name: torch.zeros(len(number), *x.shape[1:], dtype=x.dtype) for name, x in replay.columns.items()}
        z = torch.eye(3)[number.long() % 3]
        replay.add(rows | {"reward": number}, torch.cat([number[:, None].expand(-1, 8), z], -1))
    return replay


def starts(replay, batches=1):
    return [int(number) for _ in range(batches) for number in replay.sample()[0][:, 0]]


# ---- Initialisation ----


def test_initial_weights():
    sizes = "--deter-size 256 --hidden 64 --units 256 --groups 8 --cnn-depth 16"
    agent, _ = build(f"{sizes} --no-normalize", observations="dict")
    fans = {
        agent.rssm.prior_net[0]: 256,
        agent.rssm.mix: 256 + 4 * 3 * 64,  # a block layer's fan is its whole input
        agent.rssm.gates: 256,
        agent.encoder.cnn[2]: 25 * 32,
        agent.decoder.cnn[1]: 25 * 64,
        agent.continue_head[0]: 256 + 24,
    }
    for layer, fan in fans.items():
        assert layer.weight.std().item() == pytest.approx(fan**-0.5, rel=0.02)
        assert 1.98 < layer.weight.abs().max() * math.sqrt(fan) / 1.1368 <= 2.0001
    for head, gain in [(agent.actor.mean, 0.01), (agent.actor.std, 0.01), (agent.continue_head[-1], 1)]:
        assert head.weight.std().item() == pytest.approx(gain / 16, rel=0.15)

    for name, weight in agent.named_parameters():
        assert weight.ndim > 1 or (weight == name.endswith("scale")).all(), name
    close(agent.slow_critic.state_dict(), agent.critic.state_dict(), rtol=0, atol=0)
    assert not agent.actor.percentiles.any()
    discrete = build("--units 256", actions="discrete")[0].actor
    assert discrete.net[-1].weight.std().item() == pytest.approx(0.01 / 16, rel=0.15)


def test_new_heads_predict_exactly_0():
    agent, _ = build("--bins 255")
    for head in (agent.reward_head, agent.critic):
        assert not head.net[-1].weight.any() and not head.predict(torch.randn(9, 11)).any()


# ---- Distributions ----


def test_a_target_beyond_the_bins_goes_to_the_last():
    head, logits = build()[0].critic, torch.randn(3, 11)
    close(head.loss(logits, torch.tensor([-1e12, 0, 1e12])), -logits.log_softmax(-1)[[0, 1, 2], [0, 5, 10]])


def test_samples_have_the_right_distribution():
    probs = torch.tensor([0.6, 0.3, 0.1])
    close(nature.sample_one_hot(probs.expand(20_000, 3)).mean(0), probs, atol=0.015, rtol=0)
    actions = build()[0].actor.act(torch.zeros(20_000, 11))
    assert actions.std().item() == pytest.approx(0.1 + 0.9 / (1 + math.exp(-2)), rel=0.02)


@pytest.mark.parametrize("classes", [3, 16])
def test_latents_are_mixed_with_a_uniform_distribution(classes):
    logits = torch.randn(5, 2 * classes)
    expected = 0.99 * logits.view(5, 2, classes).softmax(-1) + 0.01 / classes
    close(build(f"--classes {classes}")[0].rssm.probs(logits), expected)


# ---- Replay ----


def test_the_online_queue_comes_first_in_order_and_once():
    replay = fill(build("--num-envs 2 --batch-size 3")[1], 12)  # windows of 4 rows, from positions 1 and 5
    assert starts(replay, 2)[:4] == [2, 3, 10, 11]
    assert set(starts(replay, 100)) == set(range(18))  # then every whole window, and no other
    assert starts(fill(replay, 1))[:2] == [18, 19]


def test_evicted_windows_leave_the_queue_and_the_draw():
    replay = fill(build()[1], 50)
    assert starts(replay, 5)[:9] == [*range(13, 46, 4)]
    assert set(starts(replay, 300)) == set(range(10, 47))


def test_a_window_follows_its_stored_context_within_one_stream():
    context, batch, _ = fill(build("--num-envs 3 --batch-size 50")[1], 30).sample()
    close(batch["reward"], context[:, 0] + torch.tensor([[3], [6], [9]]))
    close(context[:, 8:], torch.eye(3)[context[:, 0].long() % 3])


def test_a_step_before_a_reset_is_a_last_step():
    replay = fill(build()[1], 5)
    replay.columns["first"][3] = True
    assert replay.sample()[1]["last"][:, 0].tolist() == [True, False, False]


def test_an_update_overwrites_the_states_of_the_trained_steps_alone():
    replay = fill(build()[1], 9)
    index, states = torch.tensor([[2, 3], [3, 4], [4, 5]]), torch.zeros(3, 2, 11)
    states[..., 0], states[..., 10] = torch.tensor([[-1, -4], [-2, -5], [-3, -6]]), 1
    replay.refresh(index, states)
    assert replay.columns["h"][:9, 0].tolist() == [0, 1, -1, -4, -5, -6, 6, 7, 8]
    assert replay.columns["z"][:9, 0].tolist() == [0, 1, 2, 2, 2, 2, 0, 1, 2]
    assert replay.revised.nonzero().flatten().tolist() == [2, 3, 4, 5]


def test_a_checkpoint_writes_what_changed_and_its_files_stay_bounded(monkeypatch):
    monkeypatch.setattr(common.replay_files, "PIECE_BYTES", 200_000)
    flags, files = "--buffer-size 3000 --batch-size 40 --batch-length 10 --no-normalize", common.replay_files
    replay, chunks, written = build(flags, observations="dict")[1], [], []
    ring_bytes = sum(column.nbytes for column in replay.columns.values())
    for column in replay.columns.values():
        column.zero_()
    replay.count = 3000

    for _ in range(60):
        index = fill(replay, 3).sample()[2]
        replay.refresh(index, torch.randn(*index.shape, 11))
        before, chunks = chunks, files.save_new_rows(replay, chunks, Path())
        sizes = {chunk: files.chunk_path(Path(), chunk).stat().st_size for chunk in chunks}
        written.append(sum(size for chunk, size in sizes.items() if chunk not in before))
        assert sum(sizes.values()) < 2.1 * ring_bytes

    assert sum(size > ring_bytes / 20 for size in written) == 2  # the first checkpoint, and one compaction
    restored = build(flags, observations="dict")[1]
    files.load_rows(restored, chunks, Path())
    assert restored.count == replay.count
    close(restored.columns, replay.columns, rtol=0, atol=0)


def test_a_killed_run_resumes_with_its_refreshed_states(spy):
    flags = "--pixels --num-envs 2 --batch-size 3 --eval-every 0 --eval-episodes 1"
    spy.at_step[45] = die
    with pytest.raises(Killed):
        NATURE.train(f"{flags} --checkpoint-every 0")
    assert any(set(torch.load(path)) == {"h", "z", "row numbers"} for path in Path("run/replay").iterdir())
    NATURE.train(flags), NATURE.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")


# ---- The schedule and the loop ----


@pytest.mark.parametrize(
    "ratio, envs, earned",
    [
        (512, 1, {1087: 0, 1088: 1, 1089: 1, 1090: 2, 2088: 501}),
        (1024, 16, {2032: 0, 2048: 1, 2064: 17}),
        (24, 1, {1130: 1, 1131: 2, 1216: 4}),
    ],
)
def test_updates_begin_at_1024_windows_and_fractions_accumulate(ratio, envs, earned):
    args = nature.Args(**nature.PAPER | {"train_ratio": ratio, "num_envs": envs})
    assert {stored: nature.updates_earned(stored, args) for stored in earned} == earned


def test_resets_earn_updates_too():
    NATURE.train("--eval-every 0")  # 60 steps and 9 resets. The first update is at 9 stored steps.
    assert checkpoint()["parts"]["optimizer"]["param_groups"][0]["step"] == 1 + (69 - 9) // 4


@pytest.mark.parametrize(
    "flags, windows",
    [
        ("", None),
        ("--preset paper", None),
        ("--total-timesteps 100", 52),
        ("--total-timesteps 400 --action-repeat 4", 52),
        ("--preset paper --total-timesteps 1000 --num-envs 2", 472),
        ("--total-timesteps 10", 1),
        ("--total-timesteps 100 --start-windows None", None),
    ],
)
def test_the_wait_for_windows_fits_the_budget(flags, windows):
    assert NATURE.parse(flags.split()).start_windows == windows


def test_a_short_run_makes_updates_and_keeps_its_wait_when_extended(capsys):
    for budget, stored in [(20, 23), (40, 46)]:  # a batch has 48 steps, and training starts at 12 stored ones
        NATURE.train(f"--batch-size 16 --train-ratio 12 --eval-every 0 --total-timesteps {budget}")
        assert checkpoint()["parts"]["optimizer"]["param_groups"][0]["step"] == 1 + (stored - 12) // 4
    assert "No update" not in capsys.readouterr().err


def test_a_run_with_no_update_says_so(capsys):
    NATURE.train("--total-timesteps 11 --start-windows 20")
    assert "No update was made in 11 steps" in capsys.readouterr().err


def test_evaluations_in_the_training_environment_leave_training_as_it_was(monkeypatch):
    monkeypatch.setattr(Probe, "metadata", {})  # so it is not known to be independent
    NATURE.train("--total-timesteps 30 --eval-every 10")
    NATURE.train("--total-timesteps 30 --eval-every 0 --run-dir plain")
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [14, 21, 30]
    assert same_weights("run/last.pt", "plain/last.pt")


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1"])
def test_the_classes_learn_from_a_plain_gymnasium_loop(name):
    env = gym.make(name, max_episode_steps=6)
    args = nature.Args(deter_size=8, units=8, batch_size=2, batch_length=3, horizon=2, warmup=0, buffer_size=50)
    agent = nature.Dreamer(env.observation_space, env.action_space, args)
    policy, replay = nature.Policy(agent), nature.Replay(agent, env.observation_space)
    before = agent.rssm.gates.weight.clone()

    for seed in range(2):
        obs, _ = env.reset(seed=seed)
        state, action = torch.zeros(1, sum(policy.sizes)), torch.tensor(env.action_space.sample())[None]
        reward, terminated, truncated = 0.0, False, False
        for t in range(7):
            flags = {"reward": float(reward), "first": t == 0, "last": terminated or truncated, "terminal": terminated}
            rows = agent.encoder.prepare_batch(torch.tensor(obs)[None])
            rows |= {key: torch.tensor([value]) for key, value in flags.items()}
            rows["action"] = agent.actor.actions.from_env(action)
            action, state = policy.act(rows, state, sample=True)
            replay.add(rows, state[:, : policy.sizes[0]])
            assert env.action_space.contains(action[0].numpy())
            if t < 6:
                obs, reward, terminated, truncated, _ = env.step(action[0].numpy())

        context, batch, index = replay.sample()
        states, _ = agent.update(context, batch)
        replay.refresh(index, states)
    assert agent.rssm.gates.weight.isfinite().all() and not agent.rssm.gates.weight.equal(before)


def watched_run(monkeypatch, flags, **env_kwargs):
    """The agent, context, batch and resulting states of each update."""
    updates, update = [], nature.Dreamer.update

    def watched(agent, context, batch):
        states, metrics = update(agent, context, batch)
        updates.append((agent, context, batch, states))
        return states, metrics

    monkeypatch.setattr(nature.Dreamer, "update", watched)
    NATURE.train(f"--eval-every 0 {flags}", **env_kwargs)
    assert len(updates) > 10
    return updates


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_a_window_is_one_environments_steps_in_order(monkeypatch, ending):
    monkeypatch.setattr(parallel_envs.Numbered, "opened", 0)
    updates = watched_run(monkeypatch, "--env parallel_envs:Numbered-v0 --num-envs 3 --batch-size 3", ending=ending)
    batch = {name: torch.cat([update[2][name] for update in updates], 1) for name in updates[0][2]}
    number, step = batch["observation"].unbind(-1)
    assert (number == number[0]).all() and number.unique().tolist() == [0, 1, 2]

    last = step == parallel_envs.length_of(number)
    assert step[1:].equal(torch.where(last[:-1], 0, step[:-1] + 1))
    assert batch["first"].equal(step == 0) and batch["last"].equal(last)
    assert batch["terminal"].equal(last & (ending == "terminated"))
    close(batch["reward"], batch["action"][..., 0] * (step > 0))  # the action is the one that earned the reward


def test_an_episode_that_a_resume_cannot_repeat_is_truncated_also_after_later_resumes(monkeypatch):
    monkeypatch.setattr(Unrepeatable, "episodes", itertools.count())
    flags = f"--env {__name__}:Unrepeatable --batch-size 20 --train-ratio 60 --eval-every 0 --total-timesteps"
    NATURE.train(f"{flags} 12"), NATURE.train(f"{flags} 19")  # stopped 5 steps into an episode, and then between two
    updates = watched_run(monkeypatch, f"{flags} 30")

    batch = {name: torch.cat([update[2][name] for update in updates], 1) for name in updates[0][2]}
    number, t = batch["observation"].unbind(-1)
    boundary = number[1:] != number[:-1]
    assert batch["first"][1:].equal(boundary) and batch["last"][:-1].equal(boundary) and not batch["terminal"].any()
    assert t[:-1][boundary].unique().tolist() == [5, 7]


@both_kinds_of_space
def test_stored_states_are_those_that_training_computes(monkeypatch, env_kwargs):
    """With fixed weights and no sampling noise, an update finds in a window the states that the policy stored."""
    monkeypatch.setattr(nature, "noise", lambda kind, like: torch.randn_like(like) if kind == "normal" else 1)
    refreshed = []

    def compare(replay, index, states):
        refreshed.append(index)
        close(replay.packed(states), {name: replay.columns[name][index] for name in "hz"}, atol=1e-5, rtol=0)

    monkeypatch.setattr(nature.Replay, "refresh", compare)
    assert len(watched_run(monkeypatch, "--lr 1e-30 --num-envs 2 --no-normalize", length=0, **env_kwargs)) == len(
        refreshed
    )


# ---- Observations, presets, compilation ----


def test_images_are_joined_at_one_size_and_an_unbounded_array_is_a_vector():
    boxes = {
        "wide": Box(0, 255, (20, 100, 3), np.uint8),
        "floats": Box(-1, 1, (2, 8, 8)),
        "field": Box(-np.inf, np.inf, (2, 5, 5)),
    }
    encoder = nature.Encoder(Dict(boxes), nature.with_sizes(NATURE.args("--no-normalize")))
    obs = {"wide": torch.full((20, 100, 3), 7, dtype=torch.uint8), "floats": torch.full((2, 8, 8), 0.5)}
    row = encoder.prepare(obs | {"field": torch.ones(2, 5, 5)})
    close(row["observation.wide"], torch.full((32, 64, 3), 7, dtype=torch.uint8))
    close(row["observation.floats"], torch.full((32, 64, 2), 191, dtype=torch.uint8))
    close(row["observation.field"], torch.ones(50))
    assert encoder({name: x[None] for name, x in row.items()}).shape == (1, 8 + 2 * 4 * 4) == (1, encoder.size)


@pytest.mark.parametrize(
    "flags, dtype, top", [("", np.uint8, 255), ("", np.float32, 255), ("--no-scale-by-bounds", np.uint8, 1)]
)
def test_an_image_takes_its_scale_from_its_declared_bounds(flags, dtype, top):
    encoder = nature.Encoder(Box(0, 1, (16, 16, 2), dtype), NATURE.args(flags))
    board = np.random.default_rng(0).integers(2, size=(16, 16, 2)).astype(dtype)
    assert encoder.prepare(torch.from_numpy(board))["observation"].unique().tolist() == [0, top]


def test_a_small_grid_is_a_vector_unless_the_authors_way_is_asked_for():
    grid = Box(0, 255, (7, 7, 3), np.uint8)
    assert nature.Encoder(grid, NATURE.args()).vectors == {"observation": 147}
    assert nature.Encoder(grid, NATURE.args("--no-normalize")).images == {"observation": 3}


def test_no_loss_depends_on_the_units():
    agent, replay = build()
    context, batch, _ = fill(replay, 20).sample()
    batch["observation"] = torch.randn_like(batch["observation"])

    def losses(scale, offset):
        tracking = copy.deepcopy(agent)
        rows = batch | {"observation": scale * batch["observation"] + offset, "reward": scale * batch["reward"]}
        tracking.track({name: x.flatten(0, 1) for name, x in rows.items()})
        torch.nn.init.normal_(tracking.reward_head.net[-1].weight, generator=torch.manual_seed(0))
        return tracking.losses(context, rows)[2]

    close(losses(1, 0), losses(1024, 512), rtol=1e-3, atol=1e-3)


def test_weights_of_version_0_2_0_keep_the_image_scale_that_they_expect():
    shutil.unpack_archive(ROOT / "tests/stored_runs/format-1-v0.2.0/dreamer_v3_nature.zip")
    for flags in ("--run-dir run", "--evaluate run/last.pt", "--init run/best.pt"):
        assert not NATURE.parse(flags.split()).scale_by_bounds


@pytest.mark.parametrize("size, low, high", [("1m", 0.6, 1), ("12m", 9, 12), ("200m", 150, 200), ("400m", 340, 400)])
def test_a_size_has_about_that_many_weights(size, low, high):
    args = NATURE.parse(f"--preset crafter --size {size} --env probe_envs:Probe-v0 --pixels".split())
    with common.make_env(args) as env, torch.device("meta"):
        weights = nature.Dreamer(env.observation_space, Discrete(17), args, "meta").optimizer.param_groups[0]["params"]
    assert low < sum(weight.numel() for weight in weights) / 1e6 < high


@pytest.mark.parametrize(
    "preset, expected",
    [
        ("atari100k", (8192, 1024, 64, 256, 110_000, 1)),
        ("crafter", (8192, 1024, 64, 512, 1_100_000, 1)),
        ("dmc_proprio", (512, 64, 4, 1024, 1_100_000, 16)),
        ("dmc_vision", (8192, 1024, 64, 256, 1_100_000, 16)),
    ],
)
def test_presets(preset, expected):
    args = nature.with_sizes(NATURE.parse(["--preset", preset]))
    assert (
        args.deter_size,
        args.units,
        args.classes,
        args.train_ratio,
        args.total_timesteps,
        args.num_envs,
    ) == expected
    assert (args.batch_size, args.batch_length, args.horizon, args.groups, args.blocks) == (16, 64, 15, 32, 8)
    assert (args.lr, args.warmup, args.entropy_bonus, args.bins, args.eval_sampled) == (4e-5, 1000, 3e-4, 255, True)


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--blocks 3", "--deter-size"),
        ("--blocks 8 --pixels", "--cnn-depth"),
        ("--units 60000", "parameters"),
        ("--bins 10", "odd"),
        ("--batch-length 1", "--batch-length"),
        ("--num-envs 11", "--buffer-size"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(flags, phrase):
    with refused(phrase):
        NATURE.train(flags)


@both_kinds_of_space
def test_what_is_compiled_is_one_graph_and_stays_so(monkeypatch, env_kwargs):
    graphs, outcomes = [], []

    def trace(function, asked, device):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, disable=not asked, backend=lambda g, _: graphs.append(g) or g)

    monkeypatch.setattr(common, "compile_unrolled", trace)
    for flag in ("", "--compile"):
        torch.manual_seed(0)
        agent, replay = build(f"--horizon 1 --batch-length 2 {flag}", **env_kwargs)
        outcomes.append([agent.update(*fill(replay, 9).sample()[:2]) for _ in range(2)])
    close(*outcomes)
    assert len(graphs) == 1


@both_kinds_of_space
def test_bf16_rounds_the_losses_but_keeps_them_the_states_and_the_weights_in_float32(env_kwargs):
    losses = []
    for precision in ("float32", "bf16"):
        torch.manual_seed(0)
        agent, replay = build(f"--precision {precision}", **env_kwargs)
        states, metrics = agent.update(*fill(replay, 9).sample()[:2])
        losses.append(metrics["losses/total"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    assert {tensor.dtype for tensor in [states, *agent.parameters(), *metrics.values()]} == {torch.float32}


@pytest.mark.slow
def test_it_learns():
    """The cue is found suddenly, at a step that varies with the seed and the processor, so the run is extended."""
    flags = "--env folio_envs.awkward:Recall-v0 --horizon 4 --eval-every 0 --device cpu --run-dir run --total-timesteps"
    returns = (NATURE.cli(f"{flags} {steps}")["return_mean"] for steps in range(2000, 6001, 1000))
    assert any(mean >= 0.9 for mean in returns)  # without memory 0.5; at best 1


@pytest.mark.parametrize("flags, shares", [("", [1, 1, 0.5, 0]), ("--no-anneal-lr", [1, 1, 1, 1])])
def test_the_learning_rate_falls_linearly_after_the_first_updates(monkeypatch, flags, shares):
    rates, learning_rate = {}, NATURE.module.learning_rate
    monkeypatch.setattr(NATURE.module, "FULL_RATE_UPDATES", 5)  # at 4 steps each
    monkeypatch.setattr(NATURE.module, "learning_rate", lambda n, args: rates.setdefault(n, learning_rate(n, args)))
    NATURE.train(f"--lr 0.01 --total-timesteps 40 {flags}")
    assert [rates[step] / 0.01 for step in (5, 20, 30, 40)] == pytest.approx(shares)
    assert checkpoint()["parts"]["optimizer"]["param_groups"][0]["lr"] == rates[40]
