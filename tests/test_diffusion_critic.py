"""The maths of diffusion_critic.py, and its stages."""

import math
import signal
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from maths import close, make_constant
from probe_envs import Probe
from scripts import SFBC, Killed, assert_same_run, checkpoint, die, metrics, refused, same_weights, weights

import common
import diffusion_critic as sfbc
from folio_envs.data import Episodes, read_offline


def build(flags="", **env_kwargs):
    args = SFBC.args(flags, **env_kwargs)
    with common.make_env(args) as env:
        return sfbc.SfBC(env.observation_space, env.action_space, args)


def own_data(env_id):
    return sfbc.Transitions(read_offline("", gym.make(env_id)))


def before_call(monkeypatch, owner, name, actions):
    """Run actions[n] before the nth call of a function, and return the list of all calls' arguments."""
    calls, original = [], getattr(owner, name)

    def watched(*args):
        calls.append(args)
        actions.get(len(calls), dict)()
        return original(*args)

    monkeypatch.setattr(owner, name, watched)
    return calls


def terminate():
    signal.raise_signal(signal.SIGTERM)


# ---- Diffusion ----


def test_the_noise_schedule():
    alpha, sigma = sfbc.noise_level(torch.linspace(1e-5, 1, 1000))
    close(alpha.square() + sigma.square(), torch.ones(1000))
    assert (alpha / sigma).log().diff().max() < 0

    levels = torch.stack(sfbc.noise_level(torch.tensor([1e-3, 0.5, 1])), 1)
    close(levels, torch.tensor([[0.999945, 0.010485], [0.281183, 0.959654], [0.006572, 0.999978]]), atol=1e-6, rtol=0)


def test_the_behaviour_loss_is_the_noises_squared_error_summed_over_dimensions():
    action, times = torch.tensor([0.5, -1, 0]).expand(4000, 3), []

    def off_by_two(noisy, state, t):
        times.append(t)
        alpha, sigma = sfbc.noise_level(t)
        return (noisy - alpha * action) / sigma + state

    assert sfbc.behavior_loss(off_by_two, torch.tensor(2.0), action) == pytest.approx(12, rel=1e-4)
    close(times[0].quantile(torch.tensor([0, 0.25, 1])), torch.tensor([0, 0.25, 1]), atol=0.02, rtol=0)


def test_the_papers_networks_have_its_sizes():
    nets = [sfbc.LargeNoiseNet(17, 6, 256), sfbc.SmallNoiseNet(17, 6, 256), sfbc.Critic(17, 6, (256, 256))]
    assert [sum(weight.numel() for weight in net.parameters()) for net in nets] == [1_634_278, 403_526, 72_193]


def exact_noise(spread, means):
    """ε for an even mixture of Gaussians."""

    def predict(x, t):
        alpha, sigma = sfbc.noise_level(torch.tensor(t, dtype=torch.float64))
        variance, gaps = (spread * alpha) ** 2 + sigma**2, x[:, None] - alpha * torch.tensor(means)
        return sigma * ((-gaps.square() / (2 * variance)).softmax(1) * gaps).sum(1) / variance

    return predict


@pytest.mark.parametrize(
    "calls, grid, ends",
    [
        (15, "time", [0.35861, 0.49951, 0.64041]),
        (150, "time", [0.29975, 0.49932, 0.69889]),
        (150, "lambda", [0.2990, 0.4993, 0.6996]),  # the exact flow
    ],
)
def test_the_solver_on_a_gaussian(calls, grid, ends):
    x = sfbc.solve(exact_noise(0.2, [0.5]), torch.tensor([-1.0, 0, 1]).double(), sfbc.solver_grid(calls, grid))
    assert x.tolist() == pytest.approx(ends, abs=1e-4)


@pytest.mark.parametrize("calls", range(1, 11))
def test_the_solver_calls_the_network_once_at_each_time(calls):
    times = []
    sfbc.solve(lambda x, t: times.append(t) or x, torch.zeros(1), sfbc.solver_grid(calls, "time"))
    assert times == pytest.approx(np.linspace(1, 1e-3, calls + 1)[:-1])


def test_the_other_grid_is_even_in_lambda():
    grid = sfbc.solver_grid(15, "lambda")
    assert (grid[0].t, grid[-1].t) == pytest.approx((1, 1e-3))
    assert np.diff([level.lam for level in grid]).std() < 1e-9


def test_the_solver_keeps_two_modes_apart():
    x = sfbc.solve(exact_noise(0.05, [-0.8, 0.8]), torch.randn(20_000), sfbc.solver_grid(15, "time"))
    assert 0.48 < (x > 0).float().mean() < 0.52 and (x.abs() < 0.4).float().mean() < 0.02


# ---- Planning ----


@pytest.mark.parametrize(
    "value, recursion, expected",
    [
        ([-math.inf] * 5, "code", [0.25, 0.5, 1, 0, 0]),
        ([0.1, 0.8, 0.2, 0.3, 0.4], "code", [0.4, 0.8, 1, 0.3, 0.4]),
        ([0.1, 0.8, 0.2, 0.3, 0.4], "paper", [0.4, 0.5, 1, 0.2, 0]),
    ],
)
def test_targets_by_hand(value, recursion, expected):
    reward, end = torch.tensor([0.0, 0, 1, 0, 0]), torch.tensor([0, 0, 1, 0, 1]).bool()
    assert sfbc.planned_returns(reward, end, torch.tensor(value), 0.5, recursion).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_planning_only_lifts_targets_and_stays_inside_an_episode(seed):
    torch.manual_seed(seed)
    reward, value, end = torch.randn(50), torch.randn(50), torch.rand(50) < 0.2
    end[[19, 29, 49]] = True
    planned, plain = (sfbc.planned_returns(reward, end, v, 0.9, "code") for v in (value, value - math.inf))
    assert (planned >= plain).all() and (planned >= value).all() and (planned > plain).any()

    reward[20:30] += 100
    changed = sfbc.planned_returns(reward, end, value, 0.9, "code") != planned
    assert changed.nonzero().flatten().tolist() == list(range(20, 30))


@pytest.mark.parametrize("value, tail", [(-math.inf, 3), (10.0, 5)])
def test_a_time_limit_bootstraps_and_a_termination_does_not(value, tail):
    reward = torch.tensor([9.0, 9, 9, 2, 4])
    end, terminal = torch.tensor([0, 1, 0, 0, 1]).bool(), torch.tensor([0, 1, 0, 0, 0]).bool()
    tailed = sfbc.with_tails(reward, end, terminal, torch.full((5,), value), 0.5)
    assert tailed.tolist() == [9, 9, 9, 2, 4 + tail]


def test_soft_values_and_standardised_targets():
    critic, q = sfbc.Critic(1, 1, ()), torch.tensor([[0, 0.1]])
    assert critic.standardise(torch.tensor([5.0, 15]), floor=0.1).tolist() == [-1, 1]
    assert [critic.soft_value(q, alpha).item() for alpha in (20, 0)] == pytest.approx([10.4404, 10.25], abs=1e-4)

    assert critic.standardise(torch.tensor([0, 0.02]), floor=0.1).tolist() == pytest.approx([-0.1, 0.1])
    assert critic.standardise(torch.full((3,), 7.0), floor=0).tolist() == [0, 0, 0]
    assert critic.std == pytest.approx(0.1)


def test_the_critics_loss_by_hand():
    agent = build()
    make_constant(agent.critic.net, 1.0)
    assert agent.update_critic(torch.randn(2, 2), torch.randn(2, 2), torch.tensor([0.0, 4]))["losses/critic"] == 5


@pytest.mark.parametrize("recursion", ["code", "paper"])
def test_a_rounds_targets_come_from_the_last_critic_and_the_cached_candidates(recursion):
    flags = f"--gamma 0.5 --alpha 3 --critic-lr 0.05 --recursion {recursion}"
    SFBC.train(f"{flags} --total-timesteps 50")
    agent = build()
    data = own_data("probe_envs:Probe-v0")
    common.load_weights(agent, Path("run/last.pt"))
    SFBC.train(flags)

    (cache,) = Path("run/candidates").iterdir()
    with torch.no_grad():
        q = agent.critic(agent.units.standardise(data.obs)[:, None], checkpoint(cache)["candidates"])
    value = agent.critic.soft_value(q, 3)
    reward = data.reward + 0.5 * value * data.end  # the probe's episodes end at its time limit
    returns = sfbc.planned_returns(reward, data.end, value, 0.5, recursion)
    close(checkpoint()["parts"]["data"]["target"], ((returns - returns.mean()) / returns.std(correction=0)).float())


@pytest.mark.parametrize("reset", [True, False])
def test_each_round_starts_afresh_and_leaves_the_behaviour_model(monkeypatch, reset):
    starts, begin_round = [], sfbc.begin_round

    def watched(agent, *args):
        begin_round(agent, *args)
        nets = (sfbc.fingerprint(*net.state_dict().values()) for net in (agent.critic.net, agent.behavior))
        starts.append((*nets, len(agent.optimizers["critic"].state)))

    monkeypatch.setattr(sfbc, "begin_round", watched)
    passes = before_call(monkeypatch, sfbc, "state_values", {})
    flag = "--reset-critic" if reset else "--no-reset-critic"
    result = SFBC.train(f"--rounds 7 --critic-updates 3 --total-timesteps 0 {flag}")

    critics, behaviors, optimizer_sizes = zip(*starts, strict=True)
    assert (len(starts), len(passes), result["steps"]) == (7, 6, 25 + 21)
    assert (len(set(critics)), len(set(behaviors)), any(optimizer_sizes)) == (1 if reset else 7, 1, not reset)


def test_the_critic_is_given_each_state_with_its_own_action_and_target(monkeypatch):
    """The probe's first entry counts steps, and its action and reward rise with that count."""
    batches, update_critic = [], sfbc.SfBC.update_critic
    monkeypatch.setattr(sfbc.SfBC, "update_critic", lambda *args: batches.append(args[1:]) or update_critic(*args))
    SFBC.train("--rounds 1 --gamma 0 --critic-updates 10 --total-timesteps 0")
    state, action, target = map(torch.cat, zip(*batches, strict=True))
    close(torch.stack([state[:, 0], action[:, 0], target]).corrcoef(), torch.ones(3, 3))


def test_the_cache_is_missed_when_anything_behind_it_changes():
    run = SimpleNamespace(dir=Path(), file=Path)

    def files_after(flags="", state=0.0, nudge=0.0):
        torch.manual_seed(0)
        agent = build(flags).requires_grad_(False)
        agent.behavior.embed.bias += nudge
        assert sfbc.cached_candidates(agent, torch.full((3, 1, 2), state), run).abs().max() <= 1
        return len(list(Path("candidates").iterdir()))

    assert [files_after(), files_after("--gamma 0.5"), files_after(state=1.0), files_after(nudge=1)] == [1, 1, 2, 3]
    changes = ["--planning-candidates 2", "--solver-calls 3", "--grid lambda", "--seed 2"]
    assert list(map(files_after, changes)) == [4, 5, 6, 7]


def test_the_cache_is_the_runs_own_and_moves_with_it():
    SFBC.train()
    (cached,) = Path("run/candidates").iterdir()
    assert f"candidates/{cached.name}" in Path("run/.written").read_text().split()

    SFBC.train("--overwrite --total-timesteps 1")
    assert not cached.exists() and Path("run/.replaced/candidates", cached.name).exists()
    cached.with_name("mine.pt").write_text("mine")
    with refused("candidates/mine.pt"):
        SFBC.train("--overwrite")


# ---- Acting ----


def test_selection():
    q = torch.stack([0.5 * torch.randperm(32) for _ in range(100)])
    candidates = (q + 100 * torch.arange(100)[:, None])[..., None]  # each tells its row and its value
    for scale in (1, 1e4):
        close(sfbc.select(candidates, scale * q, 100, 1)[:, 0], 100 * torch.arange(100) + 15.5)
        close(sfbc.select(candidates, scale * q, 100, 4)[:, 0], 100 * torch.arange(100) + 14.75)

    q, candidates = torch.tensor([0, math.log(3) / 2]).expand(10_000, 2), torch.tensor([[0.0], [1]])[None]
    assert sfbc.select(candidates, q, 2, 1).mean() == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("network", ["small", "large"])
def test_candidates_depend_on_their_own_state_alone(network):
    state = torch.randn(3, 1, 2, requires_grad=True)
    noise = build(f"--network {network}").behavior(torch.randn(3, 5, 2), state, torch.ones(1))
    noise[1].sum().backward()
    assert state.grad.flatten(1).any(1).tolist() == [False, True, False]


def test_only_d4rls_locomotion_averages_four_picks():
    names = ("hopper-medium-v2", "antmaze-umaze-v2", "hopper.hdf5", "hopper-medium-v2 --picks 2")
    assert [build(f"--dataset {name}").picks for name in names] == [4, 1, 1, 2]


# ---- With no Run ----


def test_the_agent_learns_from_plain_arrays():
    env = gym.make("probe_envs:Probe-v0")
    arrays = env.unwrapped.get_dataset()
    obs, action = (np.float32(arrays[name]) for name in ("observations", "actions"))
    data = sfbc.Transitions(Episodes(obs, action, arrays["rewards"], arrays["terminals"], arrays["timeouts"]))
    args = sfbc.Args(units=8, critic_units=(8,), solver_calls=2)
    agent = sfbc.SfBC(env.observation_space, env.action_space, args)
    before = {name: weight.clone() for name, weight in agent.named_parameters()}

    agent.units.fit(data.obs)
    state = agent.units.standardise(data.obs)
    action = agent.units.from_env(data.action)
    agent.update_behavior(state, action)
    assert agent.candidate_count() == 1

    value = torch.full_like(data.reward, -math.inf)
    for number in (1, 2):
        target = agent.new_critic(number, sfbc.planned_returns(data.reward, data.end, value, 0.9, "code"))
        agent.update_critic(state, action, target)
        with torch.no_grad():
            q = agent.critic(state[:, None], agent.propose(state[:, None], 4))
            value = agent.critic.soft_value(q, args.alpha)

    moved = {name.split(".")[0] for name, weight in agent.named_parameters() if not weight.equal(before[name])}
    assert moved == {"behavior", "critic"} and agent.candidate_count() == 32
    assert agent.act(common.flat(env.reset(seed=0)[0])).numpy() in env.action_space
    assert not list(Path().iterdir())


@pytest.mark.parametrize("flags", ["--units 60000", "--critic-units 60000 60000 --grid lambda"])
def test_absurd_sizes_are_refused_before_they_are_allocated(flags):
    with refused("parameters", "Lower the sizes"):
        SFBC.train(flags)


# ---- Scores ----


def test_stage_scores_are_on_the_final_episodes_and_the_best_is_chosen_on_others(spy):
    result = SFBC.train("--total-timesteps 0 --eval-every 0")
    reported, others = [1000, 1001], [1_000_000, 1_000_001]
    assert spy.seeds == [*reported, *others, *reported, *others, *others, *reported]

    logged = {step: value for step, tag, value in metrics() if tag == "eval/return"}
    assert list(logged) == [25, 50, 75] and checkpoint("run/best.pt")["step"] == max(logged, key=logged.get)
    assert not set(logged.values()) & set(result.values())
    one_round = SFBC.train("--total-timesteps 0 --rounds 1 --run-dir one")
    assert result["round_1_return_mean"] == one_round["return_mean"] and "round_1_return_mean" not in one_round


def test_a_budget_that_ends_with_a_stage_gives_that_policy_one_score(spy):
    spy.at_step[1] = lambda: {"reward": 100.0}  # an environment that does not repeat itself
    result = SFBC.train("--total-timesteps 25")
    assert result["behavior_return_mean"] == result["return_mean"] == SFBC.train()["behavior_return_mean"]


def test_copies_that_may_share_a_simulator_are_evaluated_one_at_a_time(monkeypatch, spy):
    monkeypatch.setitem(Probe.metadata, "independent", False)
    SFBC.train("--eval-every 10")
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [10, 20, 25, 30, 40, 50, 60]
    SFBC.train("--eval-every 0 --run-dir quiet")
    assert spy.most_open == 1 and same_weights("run/last.pt", "quiet/last.pt")


def test_init_keeps_its_statistics_but_not_its_bounds(capsys):
    data = gym.make("probe_envs:Probe-v0").unwrapped.get_dataset()
    data["observations"][:, 1] = 1e-13  # constant but for rounding errors
    data["observations"][0, 1] = 2e-13
    np.savez("first.npz", **data)
    SFBC.cli(f"{SFBC.tiny} --dataset first.npz --run-dir first --device cpu")
    SFBC.train("--init first/last.pt --total-timesteps 1")

    then, now = (checkpoint(path)["networks"]["units"] for path in ("first/last.pt", "run/last.pt"))
    assert now["mean"].equal(then["mean"]) and now["std"].tolist() == [2, then["mean"][1]]
    assert then["high"].tolist() == [2, 4.25] and now["high"].tolist() == [3, 5]
    assert "after 0 of the critic's 2 rounds" in capsys.readouterr().err


# ---- Stages ----


@pytest.mark.parametrize("step", [10, 25, 26, 50, 55])
def test_a_signal_in_any_stage_saves_and_the_rerun_continues(monkeypatch, step):
    updates = before_call(monkeypatch, sfbc.SfBC, "descend", {step: terminate})
    with pytest.raises(SystemExit):
        SFBC.train()
    assert checkpoint()["step"] == step
    result = SFBC.train()
    assert len(updates) == 60
    assert SFBC.train("--run-dir whole") | {"seconds": 0} == result | {"seconds": 0}
    assert_same_run("run", "whole")


def test_a_signal_while_planning_keeps_the_candidates_drawn_so_far(monkeypatch):
    monkeypatch.setattr(sfbc, "SHARD", 10)
    before_call(monkeypatch, sfbc, "cached_candidates", {2: terminate})
    with pytest.raises(SystemExit):
        SFBC.train()
    drawn = {path: path.stat().st_mtime_ns for path in Path("run/candidates").iterdir()}
    SFBC.train()
    assert len(drawn) == 2 and all(path.stat().st_mtime_ns == time for path, time in drawn.items())
    SFBC.train("--run-dir whole")
    assert_same_run("run", "whole")


def test_rows_logged_after_the_last_checkpoint_are_not_logged_twice(monkeypatch):
    before_call(monkeypatch, sfbc.SfBC, "descend", {20: terminate, 58: die})
    for stop in (SystemExit, Killed):
        with pytest.raises(stop):
            SFBC.train()
    assert checkpoint()["step"] == 20 and metrics()[-1][0] == 50
    SFBC.train()
    SFBC.train("--run-dir whole")
    assert_same_run("run", "whole")


def test_a_behaviour_model_is_reused_with_its_candidates():
    first = SFBC.train("--run-dir first")
    assert SFBC.cli("--evaluate first/behavior.pt")["return_mean"] == first["behavior_return_mean"]
    assert SFBC.train("--behavior first/behavior.pt --total-timesteps 0")["steps"] == 50
    for key, value in weights("first/last.pt").items():
        assert key[0] not in ("behavior", "units") or weights()[key].equal(value)
    assert "losses/behavior" not in {tag for _, tag, _ in metrics()} and not Path("run/candidates").exists()

    with refused("behavior.pt", "--units 8"):
        SFBC.train("--behavior first/behavior.pt --units 16 --run-dir other")


def test_units_of_observations_and_rewards_do_not_matter():
    data = gym.make("probe_envs:Probe-v0").unwrapped.get_dataset()
    np.savez("scaled.npz", **data | {"observations": data["observations"] * 1024, "rewards": data["rewards"] / 4096})
    SFBC.train()
    SFBC.train("--dataset scaled.npz --run-dir scaled")
    for key, value in weights().items():
        if key[1].endswith("weight"):
            close(weights("scaled/last.pt")[key], value)


@pytest.mark.slow
def test_planning_joins_two_halves_of_a_way():
    flags = "--behavior-updates 1000 --critic-updates 700 --rounds 3 --units 32 --critic-units 64 64 --solver-calls 9"
    result = SFBC.cli(f"--env folio_envs:Stitch-v0 {flags} --device cpu")
    assert result["round_1_return_mean"] < 0.3 and result["success_rate"] >= 0.9


# ---- The two roads ----


def drive(push):
    env, path = gym.make("folio_envs:Car-v0"), []
    env.reset(seed=0)
    env.unwrapped.x = 0.0
    while not path or not any(path[-1][2:]):
        obs, *outcome, _ = env.step(np.float32([push]))
        path.append((obs[0], *outcome))
    return np.array(path)


def test_the_car():
    right, left, slow = drive(1), drive(-1), drive(0.6)
    assert len(right) == 64 and right[-1] == pytest.approx([10.08, 1, 1, 0]) and right[:, 1].sum() == 1
    assert (left == right * [-1, 1, 1, 1]).all()
    assert len(slow) == 100 and slow[-1, 1:].tolist() == [0, False, True]


def test_the_cars_data_tell_timeouts_from_arrivals():
    data = gym.make("folio_envs:Car-v0", dataset_rows=4000).unwrapped.get_dataset()
    assert len(data["rewards"]) == 4000 and (data["terminals"] == data["rewards"]).all()
    assert data["timeouts"].any() and not (data["terminals"] & data["timeouts"]).any()


def test_no_episode_of_the_stitching_data_goes_from_start_to_goal():
    data = own_data("folio_envs:Stitch-v0")
    starts, goals = data.obs[data.end.roll(1), 0], data.reward[data.end] == 1
    assert goals.sum() == 300 and starts[goals].min() >= 0.4
