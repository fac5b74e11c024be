"""Diffusion Policy's maths by value, its data windows, and its receding horizon."""

import json
import math
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from maths import close
from matplotlib.figure import Figure
from probe_envs import OBSERVATIONS, Probe
from scripts import DIFFUSION_POLICY, TINY_CHUNKS, assert_same_run, checkpoint, metrics, refused, same_weights
from torch import nn

import common
import diffusion_policy as dp
from folio_envs.data import Episodes, read

ARM = Dict({"hand": Box(-99, 99, (2,)), "marks": Box(-99, 99, (2, 2))})


def make_agent(observations=ARM, actions=2, **settings):
    args = dp.Args(**{"units": 8, "layers": 1} | settings)
    return dp.DiffusionPolicy(observations, Box(-99, 99, (actions,)), args)


def unit_clip(x):
    return x.clamp(-1, 1)


def exact(method, actions):
    """The denoiser that is right when the data are one chunk."""

    def denoise(x, k):
        k = torch.as_tensor(k).reshape(-1, 1, 1)
        if method == "flow":
            return (actions - x) / (1 - k / 100)
        alpha_bar = torch.tensor(dp.ALPHA_BAR, dtype=torch.float64)[k]
        return (x - alpha_bar.sqrt() * actions) / (1 - alpha_bar).sqrt()

    return denoise


# ---- Losses and samplers ----


def test_the_cosine_schedule():
    assert [dp.ALPHA_BAR[k] for k in (0, 49, 99)] == pytest.approx([0.999369, 0.493844, 2.4286e-7], rel=1e-5, abs=1e-11)
    assert dp.BETA[99] == 0.999 and len(dp.BETA) == 100


@pytest.mark.parametrize("method, loss, if_silent", [("ddpm", dp.diffusion_loss, 1), ("flow", dp.flow_loss, 1.25)])
def test_the_exact_denoiser_has_no_loss_and_every_step_is_trained(method, loss, if_silent):
    actions, steps = torch.full((4000, 4, 2), 0.5, dtype=torch.float64), []
    assert loss(exact(method, actions), actions).mean() < 1e-6
    assert loss(lambda x, k: steps.append(k) or 0 * x, actions).mean() == pytest.approx(if_silent, rel=0.03)
    assert steps[0].long().unique().tolist() == list(range(100))


def test_regression_is_shown_nothing_of_the_actions():
    assert dp.regression_loss(lambda x, k: x + 1, torch.tensor([[[3.0], [1.0]]])).flatten().tolist() == [4, 0]


@pytest.mark.parametrize("method, steps", [("ddpm", 10), ("ddim", 10), ("ddim", 16), ("flow", 10), ("flow", 1)])
def test_the_exact_denoiser_gives_its_chunk_back_within_the_limits(method, steps):
    actions = torch.tensor([[[0.3, -0.9], [1.7, 0.0]]], dtype=torch.float64)
    args = dp.Args(method=method, sampling_steps=steps)
    close(dp.sample(exact(method, actions), 0 * actions, unit_clip, args), unit_clip(actions), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "method, steps, expected",
    [
        ("ddim", 10, range(90, -1, -10)),
        ("ddim", 16, range(90, -1, -6)),
        ("ddpm", 10, range(99, -1, -1)),
        ("flow", 4, [0, 25, 50, 75]),
        ("regression", 10, [0]),
    ],
)
def test_the_steps_that_a_sampler_visits(method, steps, expected):
    visited, args = [], dp.Args(method=method, sampling_steps=steps)
    dp.sample(lambda x, k: visited.append(k) or x, torch.zeros(1, 1, 1), unit_clip, args)
    assert visited == list(expected)


@pytest.mark.parametrize("method", ["ddpm", "ddim"])
def test_a_sampler_passes_through_the_forward_processs_distributions(method):
    """Given the exact noise, x_k has mean √ᾱ_k a and variance 1 - ᾱ_k."""
    actions, seen = torch.full((10_000, 1, 1), 0.8, dtype=torch.float64), {}
    denoise, args = exact(method, actions), dp.Args(method=method, sampling_steps=100)
    dp.sample(lambda x, k: denoise(seen.setdefault(k, x), k), 0 * actions, unit_clip, args)
    for k in (80, 49, 10, 1):
        assert seen[k].mean() == pytest.approx(0.8 * math.sqrt(dp.ALPHA_BAR[k]), abs=0.04)
        assert seen[k].var() == pytest.approx(1 - dp.ALPHA_BAR[k], rel=0.06)


@pytest.mark.parametrize("method", ["flow", "ddim", "regression"])
def test_samples_cover_both_modes_where_regression_takes_their_mean(method):
    chunks = {"obs_horizon": 1, "horizon": 1, "action_horizon": 1}
    agent = make_agent(Box(-1, 1, (1,)), 1, method=method, units=32, lr=1e-2, warmup=10, total_timesteps=400, **chunks)
    obs, actions = torch.zeros(128, 1, 1), torch.tensor([-0.8, 0.8]).repeat(64).view(128, 1, 1)
    agent.fit_scalers(obs, actions)
    for step in range(400):
        agent.update([obs], actions, torch.ones(128, 1), step)

    samples = agent.average.predict(torch.zeros(1000, 1, 1))
    if method == "regression":
        assert samples.abs().max() < 0.1
    else:
        assert (samples > 0.5).float().mean() > 0.3 and (samples < -0.5).float().mean() > 0.3
        assert (samples.abs() < 0.3).float().mean() < 0.08


# ---- Networks ----


def count(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


@pytest.mark.parametrize(
    "preset, block, expected",
    [("paper", Box(0, 1, (9, 2)), 65_783_298), ("paper-images", Box(0, 255, (96, 96, 3), np.uint8), 251_511_938)],
)
def test_the_papers_parameter_counts(preset, block, expected):
    args = common.resolve(dp.Args(preset=preset), **dp.PRESETS)
    observations = Dict({"agent_pos": Box(0, 1, (2,)), "block": block})
    with torch.device("meta"):
        policy = dp.Policy(observations, Box(-99, 99, (2,)), args)
    assert count(policy.denoiser, policy.step_embedding) == expected
    for encoder in policy.encoders:
        assert count(encoder.maps[:-1]) == 11_176_512  # ResNet-18's 11,689,512, less its head of 513,000


def test_the_step_embedding_is_sines_and_then_cosines():
    embedding = dp.StepEmbedding(6)
    embedding.net = nn.Identity()
    angles = torch.tensor([7, 0.07, 0.0007])
    close(embedding(7), torch.cat([angles.sin(), angles.cos()]))
    close(embedding(torch.tensor([0, 7]))[1], embedding(7))


def test_film_multiplies_by_the_scale_itself():
    block = dp.FiLMBlock(8, 8, 1)
    block.first = block.second = block.film = nn.Identity()
    condition = torch.tensor([[3.0] * 8 + [0.5] * 8])
    close(block(torch.full((1, 8, 4), 2.0), condition), torch.full((1, 8, 4), 3 * 2 + 0.5 + 2))


@pytest.mark.parametrize("network", ["mlp", "unet"])
def test_every_weight_gets_a_gradient(network):
    space = Dict({"camera": Box(0, 255, (40, 40, 3), np.uint8), "hand": Box(-1, 1, (2,))})
    policy = make_agent(space, network=network, layers=3, units=16).policy
    inputs = [torch.randn(3, 2, 2), torch.randint(256, (3, 2, 3, 40, 40), dtype=torch.uint8)]
    dp.imitation_loss(policy, inputs, torch.randn(3, 16, 2), torch.ones(3, 16)).backward()
    assert all(weight.grad.any() for name, weight in policy.named_parameters() if name.endswith("weight"))


def test_spatial_softmax():
    maps = torch.zeros(1, 3, 3, 5)
    maps[0, 1, 0, 0] = maps[0, 2, 1, 4] = 100
    close(dp.spatial_softmax(maps), torch.tensor([[[0.0, 0], [-1, -1], [1, 0]]]), atol=1e-6, rtol=0)


def test_crops_are_random_in_training_and_central_when_acting():
    images = torch.arange(96 * 96).view(96, 96).expand(2000, 1, 96, 96)
    assert dp.crop(images[:1], 0.875, at_random=False).equal(images[:1, :, 6:90, 6:90])
    corners = dp.crop(images[..., :16, :16], 0.875, at_random=True)[:, 0, 0, 0]
    assert corners.unique().tolist() == [96 * top + left for top in range(3) for left in range(3)]

    agent, frames = (
        make_agent(Box(0, 255, (32, 32, 3), np.uint8)),
        torch.rand(1, 1, 3, 32, 32).expand(9, -1, -1, -1, -1),
    )
    spreads = [policy.encoders[0](frames).std(0).max() for policy in (agent.policy, agent.average)]
    assert spreads[0] > 1e-3 and spreads[1] < 1e-6


def test_an_image_takes_its_scale_from_its_bounds():
    planes = torch.randint(2, (12, 12, 2), dtype=torch.uint8)

    def prepared(high, image, **settings):
        return make_agent(Box(0, high, planes.shape, np.uint8), image_size=8, **settings).policy.prepare(image)[1]

    assert prepared(1, planes).equal(prepared(255, 255 * planes))
    assert prepared(1, planes, scale_by_bounds=False).equal(prepared(255, planes))


def test_a_benchmarks_images_are_not_shrunk_unasked():
    flags = ["--env", "folio_envs:crafter-v0", "--env-kwargs", '{"size": 128}']
    assert DIFFUSION_POLICY.parse(flags).image_size == 128
    assert DIFFUSION_POLICY.parse([*flags, "--image-size", "96"]).image_size == 96


# ---- Scaling and relative actions ----


@pytest.mark.parametrize("scaling, expected", [("limits", [-1, -1, 1]), ("standard", [-(0.5**0.5)] * 2 + [2**0.5])])
def test_scaling_and_a_constant_dimension(scaling, expected):
    rows, scaler = torch.tensor([[2.0, 7], [2, 7], [8, 7]]), dp.Scaler(2)
    scaler.fit(rows, scaling)
    close(scaler(rows), torch.tensor([expected, [0.0] * 3]).T)
    close(scaler.clip(torch.tensor([[-9.0, -9], [9, 9]])), scaler(rows)[1:])


def test_a_rare_flicker_is_not_magnified():
    rows, scaler = torch.zeros(10_000, 1), dp.Scaler(1)
    rows[0] = 0.1
    scaler.fit(rows, "standard")
    assert scaler(rows).max() == pytest.approx(20, rel=1e-3)  # by its deviation alone, 100


def test_an_entry_that_barely_varied_does_not_wreck_the_policy():
    chunks = {"obs_horizon": 1, "horizon": 1, "action_horizon": 1}
    agent = make_agent(Box(-99, 99, (2,)), 1, method="regression", units=32, lr=1e-2, warmup=10, **chunks)
    agent.args.total_timesteps = 150
    obs = torch.randn(256, 1, 2) * torch.tensor([1, 1e-3]) + torch.tensor([0, 50])
    agent.fit_scalers(obs, obs[..., :1])
    for step in range(150):
        agent.update([obs], obs[..., :1], torch.ones(256, 1), step)

    def error():
        return (agent.average.predict(obs + torch.tensor([0, 0.5])) - obs[..., :1]).abs().mean()

    assert error() < 0.15
    agent.average.args.clip_obs = False
    assert error() > 0.5


@pytest.mark.parametrize("origin", [("hand",), ("0", "1")])
def test_points_are_measured_from_the_latest_position(origin):
    vectors = torch.tensor([[[1.0, 2, 10, 20, 30, 40], [2, 4, 10, 21, 30, 40]]])
    relative = {"relative_to": origin, "relative_obs": ("marks",)}
    seen, origin = make_agent(**relative).policy.reframe(vectors)
    assert seen.tolist() == [[[-1, -2, 0, -1, 0, 0], [2, 4, 8, 17, 28, 36]]] and origin.tolist() == [[[2, 4]]]
    seen, _ = make_agent(**relative, obs_differences=False).policy.reframe(vectors)
    assert seen[0, 0].tolist() == [1, 2, 8, 16, 28, 36]


def test_relative_actions_are_learned_as_offsets_and_follow_the_position():
    policy, offset = make_agent(relative_to=("hand",), method="regression").policy, torch.tensor([3.0, -1])
    vectors = 5 * torch.randint(-5, 5, (50, 2, 6)).float()
    actions = (vectors[:, -1:, :2] + offset).expand(50, 16, 2)
    policy.fit_scalers(vectors, actions)
    close(policy.predict(torch.full((1, 2, 6), 60.0)), (60 + offset).expand(1, 15, 2))

    policy.denoiser.forward = lambda x, condition: 0 * x
    assert dp.imitation_loss(policy, [vectors], actions, torch.ones(50, 16)) == 0


# ---- Windows, and the receding horizon ----


def test_the_authors_windows_are_padded_by_repeating_the_ends():
    args = dp.Args(**dp.PAPER)
    rows = dp.window_rows(100, 120, args) - 100
    assert len(rows) == 20 - 7
    assert rows[0].tolist() == [0, *range(15)] and rows[-1].tolist() == [*range(11, 20), *[19] * 7]
    assert dp.window_rows(5, 7, args).tolist() == [[5, 5, *[6] * 14]]


@pytest.mark.parametrize("masked", [True, False])
def test_every_observation_is_trained_on_and_the_padding_has_no_loss(masked):
    steps = np.arange(5.0)[:, None]
    np.savez("data.npz", observations=steps, actions=steps + 0.5, timeouts=steps[:, 0] == 4)
    agent = make_agent(Box(0, 99, (1,)), 1, horizon=4, action_horizon=2, method="regression", mask_padding=masked)
    data = dp.Windows(read("data.npz"), agent.policy, agent.args)
    (obs,), actions, mask = data.batch(data.training)
    assert obs[:, -1, 0].tolist() == ([0, 1, 2, 3, 4] if masked else [0, 1, 2, 3])
    assert mask[3:].tolist() == ([[1, 1, 1, 0], [1, 1, 0, 0]] if masked else [[1, 1, 1, 1]])

    agent.policy.denoiser.forward = lambda x, condition: 0 * x  # the scaler subtracts 1 until it is fitted
    expected = (2.5**2 + 3.5**2) / 2 if masked else (1.5**2 + 2.5**2 + 2 * 3.5**2) / 4
    assert dp.imitation_loss(agent.policy, [obs[-1:]], actions[-1:], mask[-1:]) == expected


def test_batches_are_aligned_and_whole_episodes_are_held_out():
    steps = np.arange(100.0)[:, None]
    np.savez("data.npz", observations=steps, actions=-steps, timeouts=steps[:, 0] % 10 == 9)
    agent = make_agent(Box(0, 99, (1,)), 1)
    data = dp.Windows(read("data.npz"), agent.policy, agent.args)
    (obs,), actions, _ = data.batch(data.training)
    assert obs.shape == (80, 2, 1) and obs.equal(-actions[:, :2])

    assert (data.training // 10 == data.training[:, :1] // 10).all()
    parts = [(rows // 10).unique().tolist() for rows in (data.training, data.validation, data.held_out)]
    assert list(map(len, parts)) == [8, 1, 1] and set().union(*parts) == set(range(10))


def test_the_environment_gets_entries_1_to_8_and_the_history_slides(monkeypatch):
    policy, histories = make_agent(Box(0, 99, (1,)), 1, candidates=1, fade=False).average, []
    policy.action_scaler.centre.zero_()
    monkeypatch.setattr(dp, "sample", lambda *_: torch.arange(16.0).view(1, 16, 1))
    sample_chunks = policy.sample_chunks
    policy.sample_chunks = lambda history: histories.append(history.flatten().tolist()) or sample_chunks(history)

    state, actions = torch.zeros(sum(policy.state_sizes)), []
    for step in range(17):
        action, state = policy(torch.tensor([10.0 + step]), state)
        actions.append(action.item())
    assert actions == [*range(1, 9), *range(1, 9), 1]
    assert histories == [[10, 10], [17, 18], [25, 26]]


# ---- Joining chunks ----


def sent(chunks, steps, **settings):
    """The actions of a policy whose samples come from `chunks(count)`, and the chunk in its state after each."""
    policy = make_agent(Box(0, 99, (1,)), 1, **settings).average
    policy.sample_chunks = lambda history: chunks(len(history))
    state, actions, ahead = policy.initial_state(), [], []
    for _ in range(steps):
        action, state = policy(torch.zeros(1), state)
        actions.append(action.item())
        ahead.append(state[slice(*policy.facts()["chunk"])].tolist())
    return actions, ahead


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"fade": False}, [8, 8, 8, 8, 16, 16, 16, 16, 24, 24]),
        ({}, [8, 8, 8, 8, 10, 12, 14, 16, 18, 20]),
        ({"obs_horizon": 1}, [8, 8, 8, 8, 10, 12, 14, 16, 18, 20]),
        ({"delay": 2, "fade": False}, [8, 8, 8, 8, 8, 8, 16, 16, 16, 16]),
        ({"delay": 2}, [8, 8, 8, 8, 8, 8, 10, 12, 14, 16]),
        ({"action_horizon": 1}, [8, 16, 24, 32, 40, 48, 56, 64, 72, 80]),
    ],
)
def test_a_new_chunk_takes_over_after_the_delay_and_the_gap_fades(settings, expected):
    levels = iter(range(8, 99, 8))
    actions, ahead = sent(lambda n: torch.full((n, 16, 1), next(levels) * 1.0), 10, **{"action_horizon": 4} | settings)
    assert actions == expected
    delay = settings.get("delay", 0)  # so a control loop can send what a call settled that many steps ago
    assert [chunk[delay] for chunk in ahead[: 10 - delay]] == actions[delay:]


def test_joins_keep_to_one_of_two_routes_that_the_observations_do_not_tell_apart():
    def routes(count):
        return 9 * torch.randn(count, 1, 1).sign() + 0.1 * torch.randn(count, 16, 1)

    torch.manual_seed(0)
    kept, _ = sent(routes, 80)
    assert max(kept) - min(kept) < 1
    mixed, _ = sent(routes, 80, candidates=1)
    assert min(map(abs, mixed)) < 1


def test_a_sample_on_the_same_route_is_not_passed_over_for_a_nearer_one():
    candidates = torch.tensor([9.0, 1.9, 1]).view(1, 3, 1, 1).expand(1, 3, 16, 1)
    assert dp.same_route(candidates, torch.zeros(1, 16, 1), torch.ones(1), dp.Args()).equal(candidates[:, 1])


@pytest.mark.parametrize("delay, expected", [(0, (5 + 7) / 2 / (7 / 4)), (1, 1 / (18 / 5))])
def test_the_join_ratio_compares_the_largest_steps_at_the_joins_with_the_others(delay, expected):
    lift = torch.tensor([0.0, 1, 2, 7, 8, 12, 19, 99])  # the episode has ended before the last
    chunks = torch.stack([lift, -lift / 2], 1)[None]
    replayed = common.Forecast(chunks, torch.arange(8).clamp(max=6)[None], torch.zeros(7, 2), executed=3)
    assert common.join_scores(replayed, delay) == {"join_ratio": pytest.approx(expected)}


# ---- Settings from the data ----


def controlled(kind):
    """Twenty episodes of a machine with two axes."""
    random, rows = np.random.default_rng(0), []
    for _ in range(20):
        position, speed, phase = random.normal(size=(3, 2))
        for step in range(60):
            wave = np.sin(phase + step * {"position": 0.03, "quick": 0.08, "periodic": math.pi / 4}.get(kind, 0.3))
            rows.append({"hand": position, "marks": random.normal(size=(3, 2)), "speed": speed, "action": 9 * wave})
            if kind in ("position", "quick"):
                position = position + 0.7 * (9 * wave - position)
            elif kind == "velocity":
                position = position + wave
            else:
                position, speed = position + speed, speed + wave
    obs = {name: np.float32([row[name] for row in rows]) for name in rows[0]}
    end = np.arange(1200) % 60 == 59
    return Episodes(obs, obs.pop("action"), np.zeros(1200), np.zeros(1200, bool), end)


def chosen(episodes, **given):
    args = common.resolve(dp.Args(**given), **dp.PRESETS)
    common.Run(args, 1).choose(dp.task_defaults(episodes, args))
    return args.horizon, args.action_horizon, args.relative_to, args.relative_obs


@pytest.mark.parametrize(
    "kind, given, expected",
    [
        ("position", {}, (16, 8, ("hand",), ("marks",))),
        ("position", {"relative_to": ()}, (16, 8, (), ())),
        ("position", {"preset": "paper"}, (16, 8, (), ())),
        ("position", {"horizon": 4}, (4, 3, ("hand",), ("marks",))),
        ("quick", {}, (16, 4, ("hand",), ("marks",))),
        ("velocity", {}, (16, 8, (), ())),
        ("force", {}, (4, 1, (), ())),
        ("force", {"action_horizon": 20}, (24, 20, (), ())),
        ("periodic", {}, (4, 1, (), ())),
    ],
)
def test_the_horizons_and_the_origin_follow_from_what_the_actions_do(kind, given, expected):
    assert chosen(controlled(kind), **given) == expected


def test_a_position_with_no_name_is_found_by_its_indices_and_only_in_the_actions_units():
    episodes = controlled("position")
    episodes.obs = np.hstack([episodes.obs["speed"], episodes.obs["hand"][:, ::-1]])
    assert chosen(episodes) == (16, 8, ("3", "2"), ())
    episodes.obs *= 100
    assert chosen(episodes) == (16, 8, (), ())


# ---- The update ----


def test_the_schedules():
    assert [dp.average_decay(n) for n in (0, 1, 2, 16, 10**4, 10**6)] == pytest.approx(
        [0, 0, 0.4054, 0.875, 0.999, 0.9999], abs=1e-5
    )
    args = dp.Args(lr=2, warmup=10, total_timesteps=110)
    assert [dp.learning_rate(step, args) for step in (0, 9, 10, 60, 110)] == pytest.approx([0.2, 2, 2, 1, 0])


def test_the_average_follows_the_weights_and_is_what_acts():
    agent = make_agent(Box(-1, 1, (2,)), warmup=0, lr=0.1, method="regression")
    before = agent.average.denoiser.first.weight.clone()
    agent.update([torch.randn(4, 2, 2)], torch.randn(4, 16, 2), torch.ones(4, 16), step=16)
    close(agent.average.denoiser.first.weight, 0.875 * before + 0.125 * agent.policy.denoiser.first.weight)

    agent.policy.denoiser = None
    env = common.make_env(common.RunArgs("folio_envs:TwoRoutes-v0"))
    agent.average.action_scaler.fit(torch.tensor([[-1.0, -1], [1, 1]]), "limits")
    assert len(list(common.play(dp.make_player(agent), env, seed=0))) > 1


def test_the_agent_learns_from_plain_arrays():
    env = gym.make("probe_envs:Probe-v0")
    arrays = env.unwrapped.get_dataset()
    obs, action = (np.float32(arrays[name]) for name in ("observations", "actions"))
    episodes = Episodes(obs, action, arrays["rewards"], arrays["terminals"], arrays["timeouts"])
    args = dp.Args(units=8, layers=1, batch_size=4, total_timesteps=3)
    agent = dp.DiffusionPolicy(env.observation_space, env.action_space, args)
    before = agent.average.denoiser.first.weight.clone()

    data = dp.Windows(episodes, agent.policy, args)
    agent.fit_scalers(*data.vectors_and_actions())
    for step in range(args.total_timesteps):
        agent.update(*data.sample(agent.batch_size), step)
    assert not agent.average.denoiser.first.weight.equal(before)

    obs, _ = env.reset(seed=0)
    state = agent.average.initial_state()
    for _ in range(7):
        action, state = agent.average(torch.as_tensor(obs), state)
        assert action.numpy() in env.action_space
        obs, *_ = env.step(action.numpy())
    assert not list(Path().iterdir())


# ---- Whole runs ----


def save_robot(**changes):
    """Ten episodes with a camera, and no rewards."""
    random = np.random.default_rng(0)
    joints = random.normal(size=(60, 2))
    arrays = {"observations/joints": joints, "observations/camera": random.integers(0, 256, (60, 12, 10, 3), np.uint8)}
    np.savez("robot.npz", **arrays | {"actions": joints + 1, "timeouts": np.arange(60) % 6 == 5} | changes)
    return f"--dataset robot.npz --run-dir run --device cpu --total-timesteps 6 --eval-every 3 {TINY_CHUNKS}"


def test_with_no_environment_it_scores_held_out_episodes_and_exports():
    result = DIFFUSION_POLICY.cli(f"{save_robot()} --relative-to joints --relative-obs joints --image-size 8")
    assert "return_mean" not in result and [row[0] for row in metrics() if row[1] == "eval/held_out_error"] == [3, 6]
    assert DIFFUSION_POLICY.cli("--evaluate run/last.pt --device cpu --export") == pytest.approx(result, abs=0.2)

    policy, facts = torch.export.load("run/policy.pt2").module(), json.loads(Path("run/policy.json").read_text())
    obs = {"camera": torch.zeros(12, 10, 3, dtype=torch.uint8), "joints": torch.zeros(2)}
    action, state = policy(obs, torch.zeros(facts["state_size"]))
    assert action.shape == (2,) and state[0] == 1

    random_state = torch.get_rng_state()
    assert policy(obs, state)[0].equal(state[slice(*facts["chunk"])][2:4])
    assert torch.get_rng_state().equal(random_state)  # within a chunk, nothing is sampled


def test_weights_keep_the_image_scale_that_they_were_trained_with(monkeypatch):
    monkeypatch.setitem(OBSERVATIONS, "image", Box(0, 99, (9, 40, 3), np.uint8))
    DIFFUSION_POLICY.train("--total-timesteps 2 --run-dir stretched --export", observations="image")
    assert checkpoint("stretched/last.pt")["args"]["scale_by_bounds"]

    np.savez("data.npz", **Probe(observations="image").get_dataset())
    DIFFUSION_POLICY.cli(f"{TINY_CHUNKS} --dataset data.npz --total-timesteps 2 --run-dir alone --device cpu")
    DIFFUSION_POLICY.train("--total-timesteps 2 --init alone/last.pt", observations="image")
    assert not DIFFUSION_POLICY.parse(["--evaluate", "alone/last.pt", "--env", "probe_envs:Probe-v0"]).scale_by_bounds
    assert not checkpoint()["args"]["scale_by_bounds"]


def test_copies_that_may_share_a_simulator_are_evaluated_one_at_a_time(monkeypatch, spy):
    monkeypatch.setitem(Probe.metadata, "independent", False)
    DIFFUSION_POLICY.train()
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [25, 50, 60]
    assert spy.seeds == [1_000_000, 1_000_001] * 3 + [1000, 1001]
    DIFFUSION_POLICY.train("--eval-every 0 --run-dir quiet")
    assert spy.most_open == 1 and same_weights("run/last.pt", "quiet/last.pt")


def test_the_errors_are_those_of_the_executed_actions_beside_two_trivial_policies():
    actions = torch.arange(32.0)[:, None] % 16 * torch.tensor([1, 10])
    np.savez("data.npz", observations=np.zeros((32, 1)), actions=actions, timeouts=np.arange(32) % 16 == 15)
    agent = make_agent(Box(0, 99, (1,)), 2, horizon=4, action_horizon=2)
    data = dp.Windows(read("data.npz"), agent.policy, agent.args)
    agent.average.predict = lambda history: torch.zeros(len(history), 3, 2)
    forecast = dp.forecast(agent, data, data.held_out[[0, 3, 15]])  # which execute 0 and 1, 3 and 4, and 15 alone
    recording = {"names": {"action": ["lift", "grip"]}, "mean_action": [3, 30]}
    scores = common.error_scores(forecast, [data.split.held_out[0][0]], recording)

    lift = math.sqrt((0 + 1 + 9 + 16 + 225) / 5)
    both = math.sqrt((1 + 100) / 2)  # the second dimension's errors are ten times the first's
    expected = {"held_out_error": both * lift, "held_out_error/lift": lift, "held_out_error/grip": 10 * lift}
    expected["repeat_last_error"] = both * math.sqrt((0 + 1 + 1 + 4 + 1) / 5)
    expected["mean_action_error"] = both * math.sqrt((9 + 4 + 0 + 1 + 144) / 5)
    assert scores == pytest.approx(expected)


def test_the_best_weights_are_chosen_on_episodes_that_are_not_reported(monkeypatch):
    errors, asked, forecast = [3.0, 1.0, 2.0], [], dp.forecast
    monkeypatch.setattr(common.Forecast, "error", lambda _: errors.pop(0))
    monkeypatch.setattr(dp, "forecast", lambda *args: asked.append(set(args[2].flatten().tolist())) or forecast(*args))
    result = train_on_log("--total-timesteps 5 --eval-every 2")
    assert checkpoint("run/best.pt")["step"] == 4 and result["steps"] == 5
    assert asked[0] == asked[2] and asked[0].isdisjoint(asked[-1])
    assert {"held_out_error/grip", "held_out_error/lift"} < result.keys()


def test_the_picture_has_a_panel_for_each_joint_and_evaluating_draws_only_where_asked(monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *args, **options: figures.append(args[0]) or save(*args, **options))
    train_on_log()
    assert [axes.get_ylabel() for axes in figures[0].axes] == ["grip", "lift"]
    recorded, *chunks = figures[0].axes[1].lines
    assert [line.get_xdata().tolist() for line in chunks[1::2]] == [[0, 1, 2], [3, 4]]
    assert recorded.get_ydata().tolist() in read("log.csv").action[:, 1].reshape(20, 5).tolist()

    drawn = Path("run/chunks.png").stat().st_mtime_ns
    DIFFUSION_POLICY.cli("--evaluate run/best.pt")
    DIFFUSION_POLICY.cli("--evaluate run/best.pt --run-dir shown")
    assert Path("run/chunks.png").stat().st_mtime_ns == drawn and Path("shown/chunks.png").exists()


def test_a_stopped_run_resumes_exactly(monkeypatch):
    stops, checkpoint_here = [3, 27], common.Run.checkpoint

    def interrupt(run):
        if stops and run.step == stops[0]:
            signal.raise_signal(signal.SIGTERM)
        checkpoint_here(run)

    monkeypatch.setattr(common.Run, "checkpoint", interrupt)
    flags = "--num-demos 4 --total-timesteps 30"
    while stops:
        with pytest.raises(SystemExit):
            DIFFUSION_POLICY.train(flags, observations="image")
        assert checkpoint()["step"] == stops.pop(0)

    stops.append(3)  # which a run that began again would meet
    DIFFUSION_POLICY.train(flags, observations="image")
    stops.clear()
    DIFFUSION_POLICY.train(f"{flags} --run-dir whole", observations="image")
    assert_same_run("run", "whole")


def test_units_of_observations_and_actions_do_not_matter():
    joints, results = np.random.default_rng(1).normal(size=(60, 2)), []
    for scale in (1, 2**-20):
        flags = save_robot(**{"observations/joints": joints / scale, "actions": joints * scale})
        results.append(
            DIFFUSION_POLICY.cli(f"{flags} --obs-keys joints --overwrite --relative-to")["held_out_error"] / scale
        )
    assert results[0] == pytest.approx(results[1], rel=1e-4)


@pytest.mark.parametrize(
    "flags, phrases",
    [
        ("--action-horizon 4", ["--horizon", "at least 5"]),
        ("--delay 2", ["--horizon", "at least 6", "--delay"]),
        ("--network unet --layers 4", ["--horizon", "8"]),
        ("--network unet --units 12", ["--units", "8"]),
        ("--method ddim --sampling-steps 101", ["--sampling-steps", "100"]),
        ("--units 60000", ["parameters", "Lower the sizes"]),
        ("--network unet --layers 2 --units 60000", ["parameters", "Lower the sizes"]),
        ("--crop 0", ["--crop"]),
        ("--num-demos 6", ["--num-demos", "5 episodes"]),
        ("--relative-to hand", ["hand", "index below 2"]),
        ("--relative-to 0", ["--relative-to", "2 numbers"]),
        ("--relative-obs 0 1", ["--relative-to"]),
        ("--env Pendulum-v1", ["--dataset"]),
        ("--env CartPole-v1", ["Discrete", "continuous"]),
    ],
)
def test_mistakes_are_refused(flags, phrases):
    with refused(*phrases):
        DIFFUSION_POLICY.train(flags)
    assert not list(Path().iterdir())


def test_weights_are_not_read_under_another_method_or_scaling():
    DIFFUSION_POLICY.train("--total-timesteps 2 --method ddpm --eval-episodes 1")
    assert DIFFUSION_POLICY.cli("--evaluate run/last.pt --method ddim")["steps"] == 2
    with refused("--method ddpm, not flow"):
        DIFFUSION_POLICY.cli("--evaluate run/last.pt --method flow")
    with refused("--scaling standard, not limits"):
        DIFFUSION_POLICY.train("--init run/last.pt --run-dir other --method ddpm --scaling limits")


def test_shuffled_rows_are_refused():
    obs, after = np.random.default_rng(0).normal(size=(2, 50, 2))
    np.savez("data.npz", observations=obs, next_observations=after, actions=obs)
    with refused("time order"):
        DIFFUSION_POLICY.cli("--dataset data.npz")


@pytest.mark.slow
def test_it_learns_to_pass_the_obstacle():
    quick = "--total-timesteps 1500 --units 96 --layers 2 --batch-size 128 --lr 5e-3 --warmup 100 --device cpu"
    assert DIFFUSION_POLICY.cli(quick)["success_rate"] >= 0.7  # regression scores 0


@pytest.mark.parametrize("side", [2, 8, 16, 37])
@pytest.mark.parametrize("channels", [(16, 32, 64), dp.PAPER["cnn_channels"]])
def test_the_encoder_sees_an_image_of_any_size(side, channels):
    space = Box(0, 255, (side, side, 3), np.uint8)
    encoder = dp.ImageEncoder(space, dp.Args(cnn_channels=channels)).eval()
    assert encoder(torch.randint(256, (4, 1, 3, side, side), dtype=torch.uint8)).std(0).mean() > 1e-4


def write_log(episodes, name="log.csv"):
    """Each episode's numbers follow from its own seed."""
    rows = [(e, *row) for e in episodes for row in np.random.default_rng(e).normal(size=(5, 4)).round(3)]
    lines = ["episode,obs_0,obs_1,action_lift,action_grip", *(",".join(map(str, row)) for row in rows)]
    Path(name).write_text("\n".join(lines))


def train_on_log(flags=""):
    write_log(range(20))
    return DIFFUSION_POLICY.cli(f"{TINY_CHUNKS} --dataset log.csv --total-timesteps 2 --run-dir run {flags}")


def as_format_1():
    saved = checkpoint()
    saved["args"] |= {"dataset": saved["args"]["dataset"][0], "rules": 2}
    torch.save({name: saved[name] for name in saved.keys() - {"parts", "recording"}} | {"format": 1}, "run/last.pt")


def scored_episodes(monkeypatch, command):
    """The first observed number of each."""
    made, windows = [], dp.Windows
    with monkeypatch.context() as patch:
        patch.setattr(dp, "Windows", lambda *args: made.append(windows(*args)) or made[-1])
        command()
    return {round(data.inputs[0][first, 0].item(), 3) for data in made for first, _ in data.split.held_out}


def test_an_episode_that_the_run_has_seen_is_never_scored(monkeypatch):
    def again():
        return scored_episodes(monkeypatch, lambda: DIFFUSION_POLICY.cli("--evaluate run/last.pt"))

    held_out = scored_episodes(monkeypatch, train_on_log)
    assert len(held_out) == 1 and again() == held_out
    write_log([20, *reversed(range(20))])
    assert again() == held_out | {round(np.random.default_rng(20).normal(), 3)}


def test_it_exports_with_no_data_and_refuses_data_of_another_shape():
    train_on_log()
    Path("other.csv").write_text(Path("log.csv").read_text().replace("obs_1", "note"))
    Path("log.csv").unlink()
    assert "held_out_error" not in DIFFUSION_POLICY.cli("--evaluate run/last.pt --export")
    assert torch.export.load("run/policy.pt2").example_inputs[0][0].shape == (2,)
    with refused("log.csv is missing"):
        DIFFUSION_POLICY.cli("--evaluate run/last.pt")
    with refused("other.csv has", "the policy takes observations (2,)"):
        DIFFUSION_POLICY.cli("--evaluate run/last.pt --dataset other.csv")


def test_an_older_checkpoint_recovers_its_split_only_from_its_own_data(monkeypatch):
    held_out = scored_episodes(monkeypatch, lambda: train_on_log("--relative-to 0 1"))
    as_format_1()
    Path("log.csv").rename("moved.csv")
    with refused("its data are missing"):
        DIFFUSION_POLICY.cli("--evaluate run/last.pt --export")
    moved = "--evaluate run/last.pt --dataset moved.csv"
    assert scored_episodes(monkeypatch, lambda: DIFFUSION_POLICY.cli(moved)) == held_out
    write_log(range(21))
    assert "held_out_error" not in DIFFUSION_POLICY.cli("--evaluate run/last.pt")


@pytest.mark.parametrize("old_format", [False, True])
def test_other_data_do_not_move_the_bounds_of_a_policy_with_no_environment(old_format):
    random = np.random.default_rng(0)
    for name, shift in [("a", 0), ("b", 5)]:
        rows = {"observations": random.normal(size=(100, 2)), "actions": random.uniform(size=(100, 1)) + shift}
        np.savez(name, **rows, timeouts=np.arange(100) % 10 == 9, terminals=np.zeros(100, bool))
    DIFFUSION_POLICY.cli(f"{DIFFUSION_POLICY.tiny} --dataset a.npz --total-timesteps 2 --run-dir run")
    if old_format:
        as_format_1()

    result = DIFFUSION_POLICY.cli("--evaluate run/last.pt --dataset b.npz --export")
    assert result["held_out_error"] == pytest.approx(5, abs=0.7)
    assert json.loads(Path("run/policy.json").read_text())["action_high"][0] <= 1
