"""What fql.py adds to the authors' code. test_reference_fql.py checks the rest against their numbers."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from maths import close
from scripts import FQL, assert_same_run, checkpoint, metrics, refused, same_weights, weights

import fql


def table(reward, first=(0,), terminal=()):
    """Row i has the observation i, the action i / 100, and the next observation i + 0.5."""
    number = torch.arange(len(reward))
    obs = number[:, None].float()
    flags = {"first": torch.isin(number, torch.tensor(first)), "terminal": torch.isin(number, torch.tensor(terminal))}
    return {"obs": obs, "action": obs / 100, "reward": torch.tensor(reward).float(), "next_obs": obs + 0.5} | flags


def first_chunk(rows, **settings):
    args = fql.Args(horizon=3, gamma=0.5, **settings)
    batch = fql.chunks(rows, torch.tensor([[0, 1, 2]]), torch.ones(1, 3, dtype=torch.bool), args)
    return [batch[name].item() for name in ("reward", "discount", "next_obs", "weight")]


def small_agent(**settings):
    args = fql.Args(horizon=3, units=16, layers=1, batch_size=64, total_timesteps=0, **settings)
    return fql.FQL(Box(-9, 9, (1,)), Box(-1, 1, (1,)), args)


# ---- The flow ----


@pytest.mark.parametrize("steps", [1, 4])
def test_euler_integrates_from_t_0(steps):
    noise = torch.tensor([[-3.0], [0.0], [0.9]])
    close(fql.euler(lambda _, x, t: torch.full_like(x, 2.5), noise, noise, steps), noise + 2.5)
    close(fql.euler(lambda _, x, t: t, noise, noise, steps), noise + (steps - 1) / (2 * steps))


def test_two_draws_give_the_variance_of_the_valid_actions():
    data, sampled = 0.3 * torch.randn(2, 20_000, 2)
    data[:, 1] = 100
    valid = torch.tensor([True, False]).expand(20_000, 2)
    assert fql.variance_given_state(data, sampled, valid).item() == pytest.approx(0.09, rel=0.05)


# ---- Chunks ----


@pytest.mark.parametrize("short_chunks", [True, False])
def test_a_whole_chunk_is_one_transition_of_h_steps(short_chunks):
    assert first_chunk(table([1, 2, 4]), short_chunks=short_chunks) == [3, 1 / 8, 2.5, 1]
    assert first_chunk(table([1, 2, 4], terminal=[2]), short_chunks=short_chunks) == [3, 0, 2.5, 1]


def test_a_short_chunk_stops_at_its_episodes_end_and_bootstraps_at_a_time_limit():
    assert first_chunk(table([1, 2, 4], first=[0, 2], terminal=[2])) == [2, 1 / 4, 1.5, 1]
    assert first_chunk(table([1, 2, 4], first=[0, 2], terminal=[1])) == [2, 0, 1.5, 1]
    assert first_chunk(table([1, 2, 4], first=[0, 2]), short_chunks=False)[-1] == 0


def test_the_next_episodes_actions_reach_no_loss():
    agent = small_agent()
    rows = table([1, 2, 4], first=[0, 2])
    batch = fql.chunks(rows, torch.tensor([[0, 1, 2]]), torch.ones(1, 3, dtype=torch.bool), agent.args)
    losses = []
    for later in (-1, 1):
        batch["action"][:, 2] = later
        torch.manual_seed(0)
        losses.append(agent.losses(batch))
    close(*losses)


def test_episodes_shorter_than_a_chunk_are_valued():
    agent = small_agent(lr=1e-2)
    replay = fql.Replay(table([0.7] * 4, range(4), range(4)), torch.arange(4), agent.args)
    for _ in range(150):
        logged = agent.update(replay.sample())
    assert -logged["losses/q"].item() == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_chunk_of_the_ring_keeps_to_one_environment_and_stops_at_the_newest_row(num_envs):
    args = fql.Args(horizon=3, batch_size=400, buffer_size=7, num_envs=num_envs)
    recorded = table([0] * 4)
    replay = fql.Replay(recorded | {"obs": recorded["obs"] - 10}, torch.arange(4), args)
    replay.add(table([1] * 12))
    batch = replay.sample()

    start = batch["obs"][:, 0]
    is_own = start >= 0
    assert is_own.sum() == 200
    assert set(start.tolist()) == {-10, -9, -8, -7, *range(5, 12)}  # the recording is whole
    numbers = torch.where(is_own, start, start + 10)[:, None] + torch.where(is_own, num_envs, 1)[
        :, None
    ] * torch.arange(3)
    assert batch["valid"].equal(numbers < torch.where(is_own, 12, 4)[:, None])
    close(batch["action"][batch["valid"]][:, 0], numbers[batch["valid"]] / 100)


def test_with_no_ratio_every_row_is_as_likely():
    replay = fql.Replay(table([0] * 30), torch.arange(30), fql.Args(horizon=1, batch_size=100, offline_ratio=None))
    replay.add(table([1] * 10))
    assert replay.sample()["reward"].sum() == 25


# ---- α ----


@pytest.mark.parametrize("distill, change", [(100.0, 0.1), (1.5, 0.1 * math.log(1.5)), (1.0, 0), (0.0, -0.1)])
def test_alpha_rises_while_the_policy_is_too_far_from_the_flow(distill, change):
    agent = small_agent(alpha=1.0, alpha_lr=0.1, target_distance=0.25)
    agent.tune_alpha(torch.tensor(distill), torch.tensor(4.0))
    assert agent.log_alpha.item() == pytest.approx(change)


# ---- Acting ----


def test_a_chunk_runs_open_loop_and_then_another_is_drawn():
    policy = fql.Policy(small_agent())
    policy.onestep.forward = lambda state, noise: state + torch.tensor([0.0, 0.01, 0.02])
    state = torch.zeros(policy.state_size)
    actions = []
    for step in range(5):
        action, state = policy(torch.tensor([step / 10]), state)
        actions.append(action.item())
    assert actions == pytest.approx([0, 0.01, 0.02, 0.3, 0.31], abs=1e-6)


def test_a_reset_drops_the_rest_of_a_chunk(monkeypatch):
    forward = fql.MLP.forward
    monkeypatch.setattr(fql.MLP, "forward", lambda *inputs: 0 * forward(*inputs) + torch.arange(6) / 10)
    FQL.train("--total-timesteps 14 --eval-every 0")
    stored = torch.cat([torch.load(path)["action"] for path in Path("run/replay").iterdir()])
    close(stored[:, 0], torch.tensor([0, 0.2, 0.4, 0, 0.2, 0.4, 0] * 2))


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_the_loop_stores_true_transitions(ending):
    FQL.train("--total-timesteps 14 --eval-every 0", ending=ending)
    (stored,) = map(torch.load, Path("run/replay").iterdir())
    count = torch.arange(14) % 7
    assert stored["obs"][:, 0].tolist() == count.tolist() and stored["next_obs"][:, 0].equal(count + 1.0)
    assert stored["first"].equal(count == 0)
    assert stored["terminal"].equal((count == 6) & (ending == "terminated"))


# ---- The two phases ----

BOTH = "--offline-updates 30 --total-timesteps 30 --prefill 6"


def test_the_environments_steps_follow_the_updates():
    assert FQL.train(f"{BOTH} --log-every 1")["steps"] == 60
    assert [step for step, tag, _ in metrics() if tag == "losses/flow"] == [*range(1, 31), *range(38, 61, 2)]
    assert [step for step, tag, _ in metrics() if tag == "charts/episodic_return"] == [37, 44, 51, 58]

    FQL.train(f"{BOTH} --total-timesteps 0 --run-dir offline")
    assert same_weights("run/offline.pt", "offline/last.pt")


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("stop", [11, 30, 33, 45])
def test_a_run_resumes_exactly_in_either_phase_and_between_them(stop, num_envs, monkeypatch):
    flags = f"{BOTH} --num-envs {num_envs} --checkpoint-every 0"
    FQL.train(f"{flags} --run-dir whole")
    save = fql.common.Run.checkpoint

    def save_and_stop(run):
        save(run)
        if run.step == stop:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(fql.common.Run, "checkpoint", save_and_stop)
        FQL.train(flags)
    FQL.train(flags)
    assert_same_run("run", "whole")


def test_an_offline_run_can_go_on_online():
    assert "prefill" not in fql.Args(total_timesteps=0).fitted_defaults()
    FQL.train(f"{BOTH} --total-timesteps 0 --eval-every 0")
    FQL.train(f"{BOTH} --eval-every 0")
    FQL.train(f"{BOTH} --eval-every 0 --run-dir whole")
    assert same_weights("run/last.pt", "whole/last.pt")


def save_recording(name, scale=1.0, **changes):
    random = np.random.default_rng(0)
    arrays = {"observations": random.normal(size=(60, 2)).cumsum(0), "actions": random.uniform(2, 3, (60, 1))}
    arrays["rewards"] = random.normal(size=60)
    arrays = {key: (scale * x).astype(np.float32) for key, x in arrays.items()}
    arrays |= {"terminals": np.arange(60) % 20 == 19} | changes
    np.savez(name, **{key: x for key, x in arrays.items() if x is not None})


def offline_alone(flags):
    return FQL.cli(f"{FQL.tiny} --device cpu --offline-updates 10 {flags}")


def test_with_no_environment_it_is_offline_alone_and_exports_without_the_data():
    save_recording("data.npz")
    assert offline_alone("--dataset data.npz --run-dir run")["steps"] == 10
    Path("data.npz").unlink()
    FQL.cli("--evaluate run/last.pt --export")
    action, state = torch.export.load("run/policy.pt2").module()(torch.zeros(2), torch.zeros(4))
    assert 2 <= action.item() <= 3 and state[0] == 2


def test_init_keeps_the_scale_of_the_actions_and_a_chosen_alpha():
    angles = np.linspace(0, 3, 60)
    observations = np.stack([np.cos(angles), np.sin(angles), angles], 1)
    save_recording("data.npz", observations=observations, actions=np.linspace(-0.1, 0.2, 60)[:, None])
    offline_alone("--dataset data.npz --run-dir first")
    flags = "--env Pendulum-v1 --init first/last.pt --total-timesteps 0 --alpha 3000 --alpha-lr 0 --eval-episodes 1"
    offline_alone(f"--dataset data.npz {flags} --export --run-dir run")

    facts = json.loads(Path("run/policy.json").read_text())
    assert facts["action_low"] + facts["action_high"] == pytest.approx([-0.1, 0.2])
    assert checkpoint()["networks"][""]["log_alpha"].exp().item() == pytest.approx(3000)


def test_no_default_depends_on_the_units():
    for name, scale in [("plain", 1.0), ("scaled", 1024.0)]:
        save_recording(f"{name}.npz", scale)
        offline_alone(f"--dataset {name}.npz --run-dir {name}")
    plain, scaled = (weights(f"{name}/last.pt") for name in ("plain", "scaled"))
    close(*({key: x for key, x in each.items() if key[0] != "units"} for each in (plain, scaled)))


def test_a_recording_without_rewards_is_refused():
    save_recording("data.npz", rewards=None)
    with refused("rewards"):
        offline_alone("--dataset data.npz --run-dir run")


@pytest.mark.parametrize("period, horizon", [(3, 1), (100, 5)])
def test_only_slow_actions_are_chunked(period, horizon):
    steps = np.arange(600, dtype=np.float32)[:, None]
    actions = np.sin(2 * np.pi * steps / period)
    np.savez("data.npz", observations=steps, actions=actions, rewards=actions[:, 0], terminals=steps[:, 0] % 200 == 199)
    FQL.cli("--dataset data.npz --run-dir run --offline-updates 1 --device cpu")
    assert checkpoint()["args"]["horizon"] == horizon


# ---- Offsets ----


def test_offsets_are_the_linear_fits_errors_in_their_own_units():
    state = torch.tensor([[-1.0], [-1.0], [1.0], [1.0]])
    errors = torch.tensor([[-1.0], [1.0], [-1.0], [1.0]])
    chunk = 0.2 + 0.5 * state + 0.1 * errors
    offsets = fql.Offsets(1, 1)
    assert torch.equal(offsets.from_chunk(state, chunk), chunk)

    offsets.fit(state, chunk)
    close(offsets.from_chunk(state, chunk), errors, atol=1e-3, rtol=0)
    close(offsets.to_chunk(state, errors), chunk, atol=1e-3, rtol=0)
    close(offsets.clip(state, 5 * errors), torch.tensor([[-5.0], [5.0], [-5.0], [3.0]]), atol=1e-2, rtol=0)


def test_the_critics_see_the_datas_chunks_as_offsets():
    agent = small_agent()
    agent.offsets.map[0] = 0.5
    agent.offsets.scale.fill_(0.1)
    seen = []
    agent.critics.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    batch = {"obs": torch.zeros(1, 1), "next_obs": torch.zeros(1, 1), "action": torch.full((1, 3, 1), 0.7)}
    batch |= {"valid": torch.ones(1, 3, dtype=torch.bool)}
    agent.losses(batch | dict.fromkeys(("reward", "discount", "weight"), torch.ones(1)))
    close(seen[-1], torch.full((1, 3), 2.0))


def save_servo(name):
    """A joint follows the position that it is sent, which is 2 ahead of it, give or take 1."""
    random = np.random.default_rng(0)
    ahead = random.uniform(1, 3, (20, 30))
    joint = random.uniform(-100, 100, (20, 1)) + 0.5 * (ahead.cumsum(1) - ahead)
    columns = {"observations": joint, "actions": joint + ahead}
    columns = {key: x.reshape(-1, 1) for key, x in columns.items()}
    np.savez(name, **columns, rewards=np.ones(600), timeouts=np.arange(600) % 30 == 29)


def test_positions_are_learned_as_offsets_and_exported_as_positions():
    save_servo("servo.npz")
    FQL.cli("--dataset servo.npz --run-dir run --offline-updates 200 --device cpu --export")
    assert checkpoint()["args"]["offsets"]
    policy = torch.export.load("run/policy.pt2").module()
    torch.manual_seed(0)
    for joint in (-50.0, 50.0):
        ahead = torch.cat([policy(torch.tensor([joint]), torch.zeros(2))[0] for _ in range(50)]) - joint
        assert ahead.mean().item() == pytest.approx(2, abs=0.7) and ahead.std() < 1.5


def test_init_keeps_the_offsets_that_fit_and_fits_the_others_anew():
    save_servo("servo.npz")
    np.savez("far.npz", **dict(np.load("servo.npz")) | {"actions": np.load("servo.npz")["actions"] + 30})
    offline_alone("--dataset servo.npz --offsets --run-dir first")
    offline_alone("--dataset far.npz --init first/last.pt --run-dir same")
    offline_alone("--dataset far.npz --init first/last.pt --horizon 1 --run-dir shorter")
    first, same, shorter = (
        checkpoint(f"{name}/last.pt")["networks"]["offsets"] for name in ("first", "same", "shorter")
    )
    close(same, first)
    assert shorter["map"][0, 0] > first["map"][0, 0] + 0.1  # in the first run's units, where these actions are larger
    with refused("--offsets"):
        offline_alone("--dataset servo.npz --init first/last.pt --no-offsets --run-dir other")


def test_other_actions_are_learned_as_they_are():
    save_recording("data.npz")
    offline_alone("--dataset data.npz --run-dir run")
    assert not checkpoint()["args"]["offsets"] and not checkpoint()["networks"]["offsets"]["map"].any()


@pytest.mark.slow
def test_offline_it_keeps_the_better_of_the_datas_two_ways():
    assert FQL.cli("--device cpu --eval-every 0 --total-timesteps 0")["success_rate"] >= 0.9  # the flow has about 0.5
