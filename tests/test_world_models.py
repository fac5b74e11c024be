"""What the world models share. The pieces that they repeat word for word are tested once, in test_dreamer.py."""

import copy
import itertools
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from maths import close, moved
from scripts import DREAMER, DREAMER_V3, PLANET, ROOT, WORLD_MODELS, checkpoint, metrics, only, refused, same_weights

import common
import dreamer
import dreamer_v3
import planet
from examples import candidates, imagine

AGENTS = {"dreamer": dreamer.Dreamer, "dreamer_v3": dreamer_v3.Dreamer, "planet": planet.PlaNet}
both_kinds_of_space = pytest.mark.parametrize("env_kwargs", [{}, {"actions": "discrete", "observations": "dict"}])


def row_of(script, agent, env):
    labels = [planet.collided(env, agent.args)] if script is PLANET else []
    return script.module.make_row(agent, env.obs, env.action, env.reward, env.terminated, *labels)


def build_agent(script, flags="", rows=30, **env_kwargs):
    """A tiny agent, and a replay of its random play."""
    args = script.args(flags, **env_kwargs)
    with common.make_env(args) as env:
        agent = AGENTS[script.name](env.observation_space, env.action_space, args)
        replay = script.module.make_replay(agent, args)
        for seed in range(rows):
            if env.ended:
                env.reset(seed=seed)
            else:
                env.step(agent.actions.random().tolist())
            row = row_of(script, agent, env)
            replay.add(row)
            agent.model.track(row)
    return agent, replay


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
@pytest.mark.parametrize("rows", [30, 107])
@only(WORLD_MODELS)
def test_a_row_is_the_arrival_at_its_observation(script, ending, rows):
    _, replay = build_agent(script, rows=rows, ending=ending)
    batch = replay.sample(300, 6)
    count, first = batch["observation"][..., 0], batch["first"]

    assert first[0].all() and torch.equal(first[1:], count[1:] == 0)
    assert torch.equal(count[1:], (count[:-1] + 1) % 8)  # the last observation is kept; no window jumps
    assert torch.equal(batch["terminal"], (count == 7) & (ending == "terminated"))
    close(batch["reward"][count > 0], 1 + 2 * batch["action"][count > 0][:, 0])  # [-1, 1] is [-1, 3] outside
    assert not batch["action"][count == 0].any() and not batch["reward"][count == 0].any()


@both_kinds_of_space
@pytest.mark.parametrize("sample", [False, True])
@only(WORLD_MODELS)
def test_acting_filters_as_training_does(monkeypatch, script, sample, env_kwargs):
    monkeypatch.setattr(script.module.Gaussian, "sample", lambda self: self.mean + 0.7 * self.std)
    monkeypatch.setattr(dreamer_v3.Categorical, "sample", lambda self: self.mean.square())
    flags = ""
    if sample:
        flags = "--sample-states" if script is PLANET else "--eval-sampled"
    agent, _ = build_agent(script, flags, **env_kwargs)
    rows = []
    acted = []
    with common.make_env(agent.args) as env:
        for seed in range(2):
            episode = common.play(script.module.make_player(agent), env, seed)
            next(episode)
            for _ in range(5):
                rows.append(row_of(script, agent, env))
                acted.append(next(episode)[: agent.model.state_size])

    batch = {name: torch.stack([row[name] for row in rows])[:, None] for name in rows[0]}
    states = agent.model.rssm.observe(batch["action"], agent.model.observations.encode(batch), batch["first"], sample)
    close(torch.stack(acted), states[:, 0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("num_envs", [1, 3])
@only([DREAMER, DREAMER_V3])
def test_a_sequence_that_carries_on_starts_at_the_next_row_from_the_state_before_it(monkeypatch, script, num_envs):
    seen, observe = [], script.module.RSSM.observe

    def recorded(rssm, actions, embeds, firsts, sample=True, before=None):
        states = observe(rssm, actions, embeds, firsts, sample, before)
        if sample:  # and so not the open-loop diagnostic
            seen[-1] |= {"states": states.detach(), "advanced": rssm.advance(seen[-2]["states"][-1], actions[0])}
        return states

    def batch_of(*inputs, next_batch=script.module.next_batch):
        seen.append(next_batch(*inputs))
        return copy.deepcopy(seen[-1])

    seen.append({"states": torch.zeros(1, 20, 11)})
    monkeypatch.setattr(script.module.RSSM, "observe", recorded)
    monkeypatch.setattr(script.module, "next_batch", batch_of)
    script.train(f"--num-envs {num_envs} --batch-size 20 --batch-length 3 --total-timesteps 90")

    assert seen[1]["first"][0].all()
    carried_on = 0
    for last, batch in itertools.pairwise(seen[1:]):
        goes_on = ~batch["first"][0]
        assert torch.equal(batch["observation"][0, goes_on, 0], last["observation"][-1, goes_on, 0] + 1)
        close(batch["states"][0, goes_on, :8], batch["advanced"][goes_on, :8])
        carried_on += goes_on.sum()
    assert 0.3 < carried_on / (20 * len(seen)) < 0.75


@pytest.mark.parametrize("flags, shares", [("", [1, 5 / 8, 1 / 8]), ("--no-anneal-lr", [1, 1, 1])])
@only([DREAMER, DREAMER_V3])
def test_the_learning_rates_fall_linearly_after_the_first_updates(monkeypatch, script, flags, shares):
    seen, update = [], script.module.Dreamer.update

    def recorded(agent, *inputs):
        for name in ("model", "actor", "critic"):
            seen.append(agent.optimizers[name].param_groups[0]["lr"] / getattr(agent.args, f"{name}_lr"))
        return update(agent, *inputs)

    monkeypatch.setattr(script.module.Dreamer, "update", recorded)
    monkeypatch.setattr(script.module, "FULL_RATE_UPDATES", 1)  # until step 16; updates follow steps 15, 19 and 23
    script.train(f"--total-timesteps 24 {flags}")
    assert seen == pytest.approx(np.repeat(shares, 3))


@only(WORLD_MODELS)
def test_an_update_reaches_each_row_by_that_rows_action(monkeypatch, script):
    agent, replay = build_agent(script)
    rssm, batch, filtered = agent.model.rssm, replay.sample(20, 2), []
    before, observe = copy.deepcopy(rssm), rssm.observe
    monkeypatch.setattr(rssm, "observe", lambda *ins, **more: filtered.append(observe(*ins, **more)) or filtered[-1])
    agent.update(batch)

    same_episode = ~batch["first"][1]
    left, reached = filtered[0][:, same_episode]
    close(reached[:, : agent.args.deter_size], before.advance(left, batch["action"][1, same_episode]))


@pytest.mark.parametrize("actions", ["box", "unbounded"])
@only(WORLD_MODELS)
def test_limited_and_fixed_actions_hold_everywhere(script, spy, actions):
    script.train("--action-low 0.5 2.3 --action-high 1.5 2.3 --export", actions=actions)
    executed = np.array(spy.actions)
    assert (executed[:, 1] == np.float32(2.3)).all()
    assert 0.5 <= executed[:, 0].min() < 0.7 and 1.3 < executed[:, 0].max() <= 1.5

    policy = torch.export.load("run/policy.pt2").module()
    assert policy(torch.zeros(2), torch.zeros(14))[0][1] == torch.tensor(2.3)


@both_kinds_of_space
@only(WORLD_MODELS)
def test_what_is_compiled_is_one_graph_and_stays_so(monkeypatch, script, env_kwargs):
    graphs, outcomes = [], []

    def trace(function, asked, device):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, disable=not asked, backend=lambda g, _: graphs.append(g) or g)

    monkeypatch.setattr(common, "compile_unrolled", trace)
    for flag in ("", "--compile"):
        torch.manual_seed(0)
        agent, replay = build_agent(script, f"--horizon 1 {flag}", **env_kwargs)
        agent.update(replay.sample(3, 2))
        agent.model.track({name: column[0] for name, column in replay.columns.items()})
        outcomes.append(agent.update(replay.sample(3, 2)))
    close(*outcomes)
    assert len(graphs) == (1 if script.name == "planet" else 2)  # the model's loss, and a Dreamer's rollout


@both_kinds_of_space
@only(WORLD_MODELS)
def test_bf16_rounds_the_losses_but_keeps_them_and_the_weights_in_float32(script, env_kwargs):
    losses = []
    for precision in ("float32", "bf16"):
        torch.manual_seed(0)
        agent, replay = build_agent(script, f"--precision {precision}", **env_kwargs)
        logged = agent.update(replay.sample(8, 4))
        losses.append(logged["losses/model"].item())
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.05)
    assert {tensor.dtype for tensor in [*agent.parameters(), *logged.values()]} == {torch.float32}


@pytest.mark.parametrize("zeros", [99, 899])
@only(WORLD_MODELS)
def test_a_sparse_reward_keeps_its_size_however_rare_it_is(script, zeros):
    sparse = script.module.RewardMoments()
    for reward in torch.tensor([0.0] * zeros + [5.0]):
        sparse.track(reward)
    close(sparse.standardise(torch.tensor([0.0, 5.0])), torch.tensor([0.0, 50**0.5]), atol=0.05, rtol=0)

    sparse.zeros.zero_()  # where no reward counts as 0, it is plain standardisation
    assert sparse.standardise(torch.tensor(5.0)) == pytest.approx(zeros**0.5, rel=1e-3)


# ---- Without a Run ----


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
@only(WORLD_MODELS)
def test_the_agent_learns_in_a_plain_gymnasium_loop(script, env_id):
    module = script.module
    args = module.Args(batch_size=2, batch_length=4, horizon=2, units=8, buffer_size=50)
    env = gym.make(env_id, max_episode_steps=6)
    agent = AGENTS[script.name](env.observation_space, env.action_space, args)
    policy = module.Policy(agent)
    replay = module.make_replay(agent, args)
    before = {name: weight.clone() for name, weight in agent.state_dict().items()}

    for seed in range(2):
        rows = [module.make_row(agent, env.reset(seed=seed)[0])]
        state = torch.zeros(policy.state_size)
        terminated = truncated = False
        agent.model.track(rows[0])
        while not (terminated or truncated):
            action, state = policy.act(rows[-1], state, explore=True)
            assert env.action_space.contains(action.numpy())
            obs, reward, terminated, truncated, _ = env.step(action.numpy())
            rows.append(module.make_row(agent, obs, action, reward, terminated))
            agent.model.track(rows[-1])
        for row in rows:
            replay.add(row)
        agent.update(replay.sample(args.batch_size, args.batch_length))

    assert moved(agent, before) >= agent.optimizers.keys() - {"temperature"}
    assert not agent.model.rssm.gru.weight_hh.equal(before["model.rssm.gru.weight_hh"])
    assert not list(Path().iterdir())


# ---- Images ----


def image_codec(script, space, flags=""):
    return script.module.ImageCodec(space, 4, script.args(flags))


@only(WORLD_MODELS)
def test_a_shrunk_image_of_bytes_keeps_the_contrast_of_its_bounds(script):
    board = torch.zeros(8, 8, 2, dtype=torch.uint8)
    board[0, 0] = 1
    planes = Box(0, 1, (8, 8, 2), np.uint8)
    assert image_codec(script, planes).prepare(board).unique().tolist() == [0, 255]
    assert image_codec(script, planes, "--image-size 4").prepare(board).unique().tolist() == [0, 64]
    assert image_codec(script, planes, "--no-scale-by-bounds").prepare(board).unique().tolist() == [0, 1]

    low, high = (np.tile(np.uint8(bound), (8, 8, 1)) for bound in ([10, 0, 7], [15, 255, 7]))
    image = torch.tensor([11, 100, 7], dtype=torch.uint8).expand(8, 8, 3)
    assert image_codec(script, Box(low, high, dtype=np.uint8)).prepare(image)[:, 0, 0].tolist() == [51, 100, 0]


class Planes(gym.Env):
    observation_space = Box(0, 1, (8, 8, 2), np.uint8)
    action_space = Box(-1, 1, (1,))

    def look(self):
        return (self.np_random.random((8, 8, 2)) < 0.1).astype(np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        return self.look(), float(action[0]), False, False, {}


def test_an_export_stretches_images_as_training_does():
    DREAMER.train(f"--env {__name__}:Planes --image-size 4 --total-timesteps 20 --export", max_episode_steps=5)
    args = common.resolve(dreamer.Args(evaluate=Path("run/last.pt")))
    agent = dreamer.Dreamer(Planes.observation_space, Planes.action_space, args)
    common.load_weights(agent, Path("run/last.pt"))
    assert agent.model.observations.nets[0].moments.mean.mean().item() == pytest.approx(25.5, abs=4)

    obs, _ = Planes().reset(seed=0)
    state = torch.zeros(13)
    expected = dreamer.Policy(agent).act(dreamer.make_row(agent, obs), state, explore=False)
    close(torch.export.load("run/policy.pt2").module()(torch.tensor(obs), state), expected)


@only(WORLD_MODELS)
def test_fine_tuning_keeps_the_image_scale_of_its_source(script):
    script.train("--no-scale-by-bounds --total-timesteps 1")
    assert script.args().scale_by_bounds and not script.args("--init run/last.pt").scale_by_bounds


# ---- Whole runs ----


@only(WORLD_MODELS)
def test_absurd_sizes_are_refused_before_anything_is_allocated(script):
    with refused("parameters", "Lower"):
        script.train("--units 60000")


@only(WORLD_MODELS)
def test_the_default_prefill_fits_the_budget_and_a_run_without_updates_says_so(script, capsys):
    assert script.parse([]).prefill == 500
    assert script.parse(["--total-timesteps", "400"]).prefill == 240

    script.train("--total-timesteps 20 --prefill 20")
    assert "No update was made in 20 steps" in capsys.readouterr().err
    for _ in range(2):  # the second time it has finished already
        script.train("--total-timesteps 24 --prefill 20")
        assert "No update" not in capsys.readouterr().err


@only(WORLD_MODELS)
def test_a_benchmarks_protocol_holds_unless_a_flag_overrides_it(script, monkeypatch):
    monkeypatch.setattr(common, "protocol_defaults", lambda _: {"action_repeat": 1, "image_size": 64})
    assert script.parse([]).image_size == 64
    assert script.parse(["--preset", "paper"]).action_repeat == 1
    assert script.parse(["--image-size", "32"]).image_size == 32


class SharedSimulator(gym.Env):
    """All copies move one point."""

    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1, 1, (1,))
    position = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position[:] = self.np_random.uniform(-2, 2)
        return self.position.copy(), {}

    def step(self, action):
        self.position += 0.2 * action
        return self.position.copy(), -abs(float(self.position[0])), False, False, {}


@only(WORLD_MODELS)
def test_a_shared_simulator_is_evaluated_between_episodes_and_training_is_undisturbed(script):
    flags = f"--env {__name__}:SharedSimulator --total-timesteps 40"
    script.train(f"{flags} --eval-every 15", max_episode_steps=7)
    script.train(f"{flags} --eval-every 0 --run-dir plain", max_episode_steps=7)
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [21, 35, 40]
    assert same_weights("run/last.pt", "plain/last.pt")


class NeverTheSame(gym.Env):
    """The observation is the episode's number in this process, and the step."""

    observation_space = Box(-np.inf, np.inf, (2,))
    action_space = Discrete(2)
    numbers = itertools.count()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([next(self.numbers), 0])
        return self.obs, {}

    def step(self, action):
        self.obs = self.obs + np.float32([0, 1])
        return self.obs, 1.0, bool(self.obs[1] == 7), False, {}


@pytest.mark.parametrize("count", [1, 2])
@only(WORLD_MODELS)
def test_an_episode_that_cannot_be_repeated_is_closed_as_a_truncation(script, count):
    flags = f"--env {__name__}:NeverTheSame --num-envs {count} --eval-every 0 --buffer-size 100"
    for steps in (10, 20):
        script.train(f"{flags} --total-timesteps {steps * count}")
    chunks = [checkpoint(f"run/replay/{start}-{stop}.pt") for start, stop in checkpoint()["chunks"]]
    rows = {name: torch.cat([chunk[name] for chunk in chunks]).unflatten(0, (-1, count)) for name in chunks[0]}

    episode, step = rows["observation"].unbind(-1)
    assert step[:, 0].tolist() == [*range(8), *range(4), *range(8), *range(4)]
    assert torch.equal(rows["first"][1:], episode.diff(dim=0) != 0)
    assert torch.equal(rows["terminal"], step == 7)


@pytest.mark.parametrize("release", ["format-1", "format-1-v0.2.0"])
@pytest.mark.parametrize("name, example", [("dreamer", imagine), ("planet", candidates)])
def test_the_examples_open_the_checkpoints_of_releases(release, name, example):
    shutil.unpack_archive(ROOT / f"tests/stored_runs/{release}/{name}.zip")
    example.main(Path("run/last.pt"), out=Path("picture.png"))
    assert Path("picture.png").stat().st_size > 0
