"""DAgger's loop, its experts and the delayed-aggregation GNN. test_ctdagger.py keeps that file's copies the same."""

import json
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import probe_envs
import pytest
import torch
from gymnasium.spaces import GraphInstance
from scripts import (
    CTDAGGER,
    DAGGER,
    DREAMER,
    SAC_RNN,
    assert_same_run,
    cases,
    checkpoint,
    metrics,
    only,
    refused,
    same_weights,
    shared_file,
)
from swarms import placed, small_swarm

import common
import dagger
from folio_envs import experts


def stored(column, folder="run"):
    chunks = checkpoint(f"{folder}/last.pt")["chunks"]
    return torch.cat([checkpoint(f"{folder}/replay/{start}-{stop}.pt")[column] for start, stop in chunks])


@pytest.fixture
def write_expert(request):
    """Writes `def act(obs)` to a module of its own in the working directory, and returns the flag that names it."""

    def write(body):
        name = f"expert_{abs(hash(request.node.nodeid))}"
        Path(f"{name}.py").write_text(f"import numpy as np, torch\ndef act(obs):\n    {body}\n")
        return f"--expert {name}:act"

    return write


# ---- Aggregation ----


def test_taps_match_the_reference_values():
    golden, taps = np.load(shared_file("flocking_golden.npz")), torch.zeros(12, 3, 6)
    for positions, velocities, expected in zip(
        *map(golden.get, ("positions", "velocities", "aggregated")), strict=True
    ):
        taps = dagger.aggregate(taps, placed(positions, velocities)[1])
        np.testing.assert_allclose(taps, expected, rtol=1e-5, atol=1e-5)


def test_the_newest_graph_makes_the_last_hop_with_the_receivers_weights():
    def graph(nodes, link, weight):
        return GraphInstance(np.array(nodes)[:, None], np.array([[weight]]), np.array([link]))

    taps = torch.zeros(3, 3, 1)
    for step in [graph([8, 0, 0], (0, 2), 1), graph([0, 0, 0], (1, 0), 0.5), graph([1, 2, 3], (2, 1), 0.25)]:
        taps = dagger.aggregate(taps, step)
    assert taps[..., 0].tolist() == [[1, 0, 0], [2, 0, 0], [3, 0, 1]]


@pytest.mark.parametrize("taps", [1, 2, 3])
def test_news_travels_one_hop_a_step_and_no_further_than_the_taps(taps):
    _, path, _ = placed([[0.8 * index, 0] for index in range(5)], np.zeros((5, 2)))
    quiet, state, first_heard = path._replace(nodes=np.zeros((5, 6))), torch.zeros(5, taps, 6), {}
    for t in range(8):
        state = dagger.aggregate(state, quiet._replace(nodes=np.eye(5, 1) * np.ones(6)) if t == 1 else quiet)
        first_heard = dict.fromkeys(state.flatten(1).any(1).nonzero().flatten().tolist(), t) | first_heard
    assert first_heard == {hops: 1 + hops for hops in range(taps)}


@only([DAGGER, CTDAGGER])
def test_taps_start_empty_in_every_episode(script):
    script.train("--env probe_envs:GraphProbe-v0 --total-timesteps 8", length=4)
    filled = stored("inputs").view(8, 3, 3, 2).any((1, 3))
    assert filled.tolist() == 2 * [[k <= t for k in range(3)] for t in range(4)]


@only([DAGGER, CTDAGGER])
def test_relabelling_the_robots_relabels_their_actions(script):
    agent, env = small_swarm(script)
    torch.nn.utils.vector_to_parameters(0.1 * torch.randn(10_000), agent.parameters())
    env.reset(seed=0)
    start, order, outputs = env.unwrapped, torch.randperm(12).numpy(), []
    for index, offset in [(np.arange(12), 0), (order, 3)]:
        swarm, obs, _ = placed(start.positions[index] + offset, start.velocities[index] - offset)
        taps = torch.zeros(12, 3, 6)
        for _ in range(4):
            taps = script.module.aggregate(taps, obs)
            actions = agent.act({"inputs": taps.flatten(1)})
            obs = swarm.step(actions.numpy())[0]
        outputs.append(actions)
    torch.testing.assert_close(outputs[1], outputs[0][order], atol=1e-4, rtol=0)
    assert outputs[0].std() > 0.01


def test_the_default_gnn_has_the_papers_size():
    args = dagger.Args()
    env = common.make_env(args)
    assert sum(map(torch.numel, dagger.DAgger(env.observation_space, env.action_space, args).parameters())) == 1730


# ---- The loop ----


def test_the_experts_share_decays_to_its_floor():
    args = dagger.Args(**dagger.PAPER)
    shares = [dagger.expert_share(1000 * index, args) for index in range(120)]
    assert shares[0] == dagger.expert_share(999, args) == 0.993 and shares.index(0.5) + 1 == 99 and min(shares) == 0.5


@only([DAGGER, CTDAGGER])
@pytest.mark.parametrize(
    "flags, least, most", [("0 --min-expert-share 0", 0, 0), ("0 --min-expert-share 0.5", 12, 28), ("1", 40, 40)]
)
def test_whoever_acts_the_label_is_the_experts_for_the_stored_state(script, spy, flags, least, most):
    script.train(f"--total-timesteps 40 --eval-every 0 --expert-decay {flags}")
    counts = stored("inputs").flatten(1)[:, 0]
    assert counts.tolist() == [step % 7 for step in range(40)]
    torch.testing.assert_close(stored("label").flatten(1).amax(1), counts / 4 - 1)

    space = gym.make(script.env).action_space
    agree = [action == probe_envs.expert_action(space, step % 7) for step, action in enumerate(spy.actions[:40])]
    assert least <= sum(entries.all() for entries in agree) <= most


def test_the_loss_is_unclipped_and_the_action_is_clipped():
    agent, _ = small_swarm(DAGGER, "--layers 0")
    agent.policy.net[0].weight.data.zero_()
    agent.policy.net[0].bias.data = torch.tensor([3.0, 0.5])
    batch = {"inputs": torch.randn(4, 12, 18), "label": torch.ones(4, 12, 2)}
    assert dagger.imitation_loss(agent.policy, batch).item() == pytest.approx((4 + 0.25) / 2)
    assert agent.act(batch)[0].tolist() == [[1, 0.5]] * 12


def test_the_budget_does_not_depend_on_episodes_and_a_last_short_round_is_fitted():
    for length in (1, 1000):
        assert DAGGER.train("--total-timesteps 23 --overwrite --eval-episodes 1", length=length)["steps"] == 23
        assert checkpoint()["parts"]["optimizer"]["state"][0]["step"] == 5 * 2


@only([DAGGER, CTDAGGER])
def test_flocks_log_their_spread_and_a_policy_runs_on_more_robots(script):
    result = script.train("--env folio_envs:Flocking-v0", n_agents=10, max_episode_steps=20)
    assert {"charts/velocity_difference", "charts/min_distance"} <= {tag for _, tag, _ in metrics()}
    larger = script.cli("""--evaluate run/last.pt --env-kwargs '{"n_agents": 150, "max_episode_steps": 5}'""")
    assert larger.keys() == result.keys() >= {"velocity_difference", "min_distance"}


def test_the_smallest_distance_is_the_episodes():
    agent, env = small_swarm(DAGGER, max_episode_steps=60)
    distances = [env.info["min_distance"] for _ in common.play(dagger.make_player(agent), env, seed=0)]
    assert env.scores["min_distance"] == min(distances) < distances[-1]


@only([DAGGER, CTDAGGER])
def test_the_export_is_one_robots_controller(script):
    script.train("--env folio_envs:Flocking-v0 --export", n_agents=12, max_episode_steps=4)
    agent, env = small_swarm(script, max_episode_steps=4)
    common.load_weights(agent, Path("run/last.pt"))
    program = torch.export.load("run/policy.pt2").module()
    *_, inputs = common.play(script.module.make_player(agent), env, seed=0)
    actions = [program(taps.view(3, 6), torch.zeros(0))[0] for taps in inputs]
    torch.testing.assert_close(torch.stack(actions), env.action.float())


def test_the_agent_learns_from_a_plain_gymnasium_loop():
    env, args = gym.make("Pendulum-v1"), dagger.Args(units=8, batch_size=4)
    agent = dagger.DAgger(env.observation_space, env.action_space, args)
    replay, before = dagger.make_replay(agent, args), agent.policy.net[0].weight.clone()

    obs, _ = env.reset(seed=0)
    for _ in range(10):
        row = agent.policy.prepare(torch.from_numpy(obs))
        replay.add(row | {"label": agent.policy.actions.from_env(torch.tensor([experts.pendulum(obs)]))})
        agent.policy.fit_statistics(replay)
        agent.update(replay.sample(args.batch_size))
        action = agent.act(row).numpy()
        assert action in env.action_space
        obs = env.step(action)[0]
    assert not agent.policy.net[0].weight.equal(before)


@only([DAGGER, CTDAGGER])
def test_a_swarms_agent_learns_from_a_plain_gymnasium_loop(script):
    env, args = gym.make("folio_envs:Flocking-v0", n_agents=10), script.module.Args()
    agent = script.module.DAgger(env.observation_space, env.action_space, args)
    replay, before = script.module.make_replay(agent, args), next(agent.parameters()).clone()

    (graph, info), taps = env.reset(seed=0), torch.zeros(10, args.taps, 6)
    for _ in range(5):
        taps = script.module.aggregate(taps, graph)
        row = {"inputs": taps.flatten(1)}
        replay.add(row | {"label": agent.policy.actions.from_env(torch.tensor(info["expert_action"]))})
        agent.update(replay.sample(4))
        action = agent.act(row).numpy()
        assert action in env.action_space
        graph, _, _, _, info = env.step(action)
    assert not next(agent.parameters()).equal(before)


@only([DAGGER, CTDAGGER])
def test_an_absurd_size_is_refused_before_it_is_built(script):
    with refused("parameters"):
        script.train("--units 60000")


@only([DAGGER, CTDAGGER])
def test_a_run_that_makes_no_update_says_so(script, capsys):
    script.train("--total-timesteps 4 --run-dir source")
    assert "No update" not in capsys.readouterr().err
    script.train("--total-timesteps 4 --init source/last.pt")
    assert "No update was made" in capsys.readouterr().err and same_weights("run/last.pt", "source/last.pt")


@only([DAGGER, CTDAGGER])
def test_a_shared_simulator_is_evaluated_between_episodes_and_trains_as_if_it_were_not(script):
    flags = "--env swarms:Shared-v0 --total-timesteps 40"
    kwargs = {"observations": "graph", "actions": "nodes"} if script is CTDAGGER else {}
    script.train(f"{flags} --eval-every 10", **kwargs)
    script.train(f"{flags} --eval-every 0 --run-dir unwatched", **kwargs)
    assert [step for step, tag, _ in metrics() if tag == "eval/return"] == [14, 21, 35, 40]
    assert same_weights("run/last.pt", "unwatched/last.pt")


@only([DAGGER, CTDAGGER])
def test_an_episode_that_does_not_repeat_leaves_no_taps_and_the_others_go_on(script, spy):
    flags = "--env probe_envs:GraphProbe-v0 --num-envs 2 --eval-every 0"
    script.train(f"{flags} --total-timesteps 8 --run-dir whole")
    script.train(f"{flags} --total-timesteps 6")
    stranger = GraphInstance(np.ones((3, 2)), np.ones((1, 1), np.float32), np.array([[0, 1]]))
    spy.at_step[len(spy.actions) + 1] = lambda: {"obs": stranger}  # the first environment's first repeated step
    script.train(f"{flags} --total-timesteps 8")

    restarted, resumed = stored("inputs")[6:].view(2, 3, 3, 2)
    assert restarted[:, 0, 0].tolist() == [0, 0, 0] and not restarted[:, 1:].any()
    assert resumed.flatten(1).equal(stored("inputs", "whole")[7])


# ---- Experts ----


@pytest.mark.parametrize(
    "answer", ["[9, 2.75]", "np.array([[9, 2.75]])", "torch.tensor([9, 2.75], requires_grad=True)"]
)
def test_a_function_labels_in_the_environments_units_and_may_spoil_its_input(write_expert, spy, answer):
    DAGGER.train(write_expert(f"obs[:] = -1; return {answer}") + " --total-timesteps 10 --expert-decay 1")
    assert stored("label").tolist() == [[1, -0.5]] * 10 and stored("inputs")[:, 0].min() == 0
    assert spy.actions[0].tolist() == [3, 2.75]


def test_editing_the_expert_starts_a_new_run_and_evaluation_needs_none(write_expert):
    for body in ("return [0, 3]", "return [0, 3]  # edited"):
        dagger.train(DAGGER.args(write_expert(body) + " --total-timesteps 5"))
    runs = list(Path("runs").rglob("last.pt"))
    assert len(runs) == 2
    next(Path().glob("expert_*.py")).unlink()
    assert DAGGER.cli(f"--evaluate {runs[0]} --expert gone:act")["steps"] == 5


@pytest.mark.parametrize(
    "body, actions, phrases",
    [
        ("return np.zeros(3)", "box", ["(3,)", "(2,)"]),
        ("return [0, np.nan]", "box", ["not finite"]),
        ("return np.zeros(2), None", "box", ["tuple"]),
        ("pass", "discrete", ["None"]),
        ("return 0", "discrete", ["Discrete(3, start=1)"]),
        ("return 1.5", "discrete", ["1.5"]),
    ],
)
def test_a_bad_label_is_named_before_a_run_begins(write_expert, body, actions, phrases):
    with refused(":act", *phrases):
        DAGGER.train(write_expert(body), actions=actions)
    assert not Path("run").exists()


@only([DAGGER, CTDAGGER])
def test_a_label_that_goes_missing_stops_the_run_at_its_step(script, spy):
    spy.at_step[9] = lambda: {"info": {}}
    with refused('info["expert_action"] is missing'):
        script.train("--checkpoint-every 0")
    assert checkpoint()["step"] == 9


@pytest.mark.parametrize(
    "flags, phrases",
    [
        ("--env Pendulum-v1", ["no expert", "--expert module:function"]),
        ("--expert mine.py", ["mine.py", "module:function"]),
        ("--expert nowhere:act", ["no module nowhere"]),
        ("--expert json:nothing", ["no function nothing"]),
        ("--expert gone.pt2", ["gone.pt2", "missing"]),
    ],
)
def test_a_missing_expert_is_named(flags, phrases):
    with refused(*phrases):
        DAGGER.train(flags)


PENDULUM = "--env Pendulum-v1 --expert folio_envs.experts:pendulum --total-timesteps 10 --expert-decay 1"
RESCALED = "'gymnasium.wrappers:RescaleObservation(min_obs=-1.0, max_obs=1.0)'"
STACKED = "'gymnasium.wrappers:FrameStackObservation(stack_size=2)'"
OTHER_ACTIONS = "'gymnasium.wrappers:RescaleAction(min_action=0.0, max_action=1.0)'"


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("wrappers", [RESCALED, STACKED, f"{RESCALED} --stack-frames 2"])
def test_a_scripted_controller_reads_the_observation_before_any_wrappers(one_pendulum_start, wrappers):
    DAGGER.train(f"{PENDULUM} --run-dir bare", max_episode_steps=5)
    DAGGER.train(f"{PENDULUM} --wrappers {wrappers}", max_episode_steps=5)
    assert stored("label").equal(stored("label", "bare")) and stored("label").std() > 0


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_users_function_reads_the_observation_after_them(write_expert):
    DAGGER.train(f"{PENDULUM} {write_expert('return 2 * obs[2]')} --wrappers {RESCALED}", max_episode_steps=5)
    torch.testing.assert_close(stored("label")[:, 0], stored("inputs")[:, 2])


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("flags", [PENDULUM, "--stack-frames 2"])
def test_an_expert_that_knows_other_actions_than_a_wrappers_is_refused(flags):
    with refused("RescaleAction", "Drop that wrapper"):
        DAGGER.train(f"{flags} --wrappers {OTHER_ACTIONS}")
    assert not Path("run").exists()


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_later_wrapper_may_give_labels_in_the_new_action_space():
    Path("relabel.py").write_text(
        "import gymnasium as gym\n"
        "class Relabel(gym.Wrapper):\n"
        "    def reset(self, **kwargs): return self.env.reset(**kwargs)[0], {'expert_action': [0.75, 0]}\n"
        "    def step(self, action): return *self.env.step(action)[:4], {'expert_action': [0.75, 0]}\n"
    )
    DAGGER.train(f"--total-timesteps 5 --wrappers {OTHER_ACTIONS} relabel:Relabel")
    assert stored("label").tolist() == [[0.5, -1]] * 5


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_run_that_began_before_that_refusal_goes_on():
    DAGGER.train(f"{PENDULUM} --total-timesteps 5", max_episode_steps=5)
    saved = checkpoint()
    saved["args"] |= {"wrappers": [OTHER_ACTIONS.strip("'")], "keeps_wrappers": True}  # as it is once migrated
    torch.save(saved, "run/last.pt")
    assert DAGGER.train(PENDULUM, max_episode_steps=5)["steps"] == 10


def test_a_bug_in_the_expert_keeps_its_traceback(write_expert):
    with pytest.raises(ValueError, match="mine"):
        DAGGER.train(write_expert("raise ValueError('mine')"))


@pytest.mark.parametrize("script, flags", cases([([DREAMER], "--action-repeat 2"), ([SAC_RNN], "--reward-input")]))
def test_an_exported_teacher_with_memory_is_told_what_was_really_done(spy, script, flags):
    script.train(f"--run-dir teacher --export --total-timesteps 20 {flags}")
    flags = "--expert teacher/policy.pt2 --total-timesteps 20 --eval-every 0 --expert-decay 0"
    spy.actions.clear()
    DAGGER.train(flags)

    teacher = torch.export.load("teacher/policy.pt2").module()
    facts = json.loads(Path("teacher/policy.json").read_text())
    for step, (obs, label) in enumerate(zip(stored("inputs"), stored("label"), strict=True)):
        if step % 7 == 0:
            state = torch.zeros(facts["state_size"])
        else:
            state[slice(*facts["last_action"])] = torch.tensor(spy.actions[step - 1])
            if script is SAC_RNN:
                state[facts["last_reward"]] = float(spy.actions[step - 1][0])
        if step % 7 % facts["action_repeat"] == 0:
            action, state = teacher(obs, state)
        torch.testing.assert_close(label, (action - torch.tensor([1, 3.5])) / torch.tensor([2, 1.5]))

    spy.at_step[len(spy.actions) + 10] = lambda: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        DAGGER.train(f"{flags} --run-dir stopped")
    DAGGER.train(f"{flags} --run-dir stopped")
    assert_same_run("run", "stopped")


def test_an_export_that_does_not_fit_or_is_damaged_is_named():
    DAGGER.train("--run-dir teacher --export --total-timesteps 5")
    with refused("policy.pt2", "(2,)", "(3,)"):
        DAGGER.train("--expert teacher/policy.pt2 --env Pendulum-v1")
    for name in ("policy.pt2", "policy.json"):
        Path("teacher", name).write_text("{")
        with refused(name, "damaged"):
            DAGGER.train("--expert teacher/policy.pt2")


# ---- Learning ----


def test_it_learns_in_odd_units_from_short_episodes():
    expert = "--expert folio_envs.awkward:lopsided_expert"
    result = DAGGER.cli(f"--env folio_envs.awkward:Lopsided-v0 {expert} --total-timesteps 600")
    assert result["return_mean"] > 5.5  # of 5.85


def test_it_learns_discrete_actions(write_expert):
    expert = write_expert("return obs @ [0.1, 0.5, 10, 2] > 0")
    assert DAGGER.cli(f"--env CartPole-v1 {expert} --total-timesteps 800 --eval-episodes 3")["return_mean"] > 450


@pytest.mark.slow
def test_three_taps_flock_better_than_one_and_both_lie_between_the_controllers():
    costs = [-DAGGER.cli(f"--taps {taps} --total-timesteps 3000 --eval-episodes 4")["return_mean"] for taps in (3, 1)]
    assert 70 < costs[0] < 120 and 1.15 * costs[0] < costs[1] < 800  # the expert costs about 65, and local about 1000


@only([DAGGER])
def test_it_learns_from_an_image_and_a_vector_together(script):
    """Signpost's right action needs both. At random it scores 2.7, and at best 8."""
    flags = "--env folio_envs.awkward:Signpost-v0 --expert folio_envs.awkward:signpost_expert"
    flags += " --total-timesteps 400 --device cpu"
    assert script.cli(f"{flags} --eval-episodes 5 --batch-size 32 --cnn-depth 4 --lr 3e-3")["return_mean"] >= 7.5


@only([DAGGER])
def test_under_pixels_the_expert_sees_the_state_and_the_data_set_holds_small_frames(script):
    Path("state_expert.py").write_text("def act(obs):\n    return [obs[0] / 4, 2]")
    script.train("--pixels --stack-frames 2 --image-size 4 --expert state_expert:act --total-timesteps 5 --export")
    (rows,) = (torch.load(path, weights_only=True) for path in Path("run/replay").iterdir())
    assert rows["observation"].dtype == torch.uint8 and rows["observation"].shape == (5, 6, 4, 4)
    assert rows["observation"][:, ::3, 0, 0].tolist() == [[0, 0], [0, 30], [30, 60], [60, 90], [90, 120]]
    assert rows["label"][:, 0].tolist() == [step / 8 - 0.5 for step in range(5)]


@pytest.mark.parametrize("flags", ["--pixels --image-size 4", "--stack-frames 2"])
def test_an_exported_expert_is_given_the_state_or_the_frames_that_it_learned_from(flags):
    DAGGER.train("--total-timesteps 5 --export --run-dir state")
    DAGGER.train(f"{flags} --total-timesteps 5 --expert state/policy.pt2 --export --run-dir frames")
    assert DAGGER.train(f"{flags} --total-timesteps 5 --expert frames/policy.pt2")["steps"] == 5


def test_a_graph_cannot_be_stacked():
    with refused("--stack-frames", "Graph"):
        DAGGER.train("--env folio_envs:Flocking-v0 --stack-frames 2", n_agents=10)


@only([DAGGER, CTDAGGER])
def test_a_released_checkpoint_of_a_swarm_continues(script):
    """It has no checksums, no axis for its one environment, and the flock's scores in its player."""
    flags = "--env probe_envs:GraphProbe-v0 --expert-decay 0 --min-expert-share 0"
    script.train(f"{flags} --total-timesteps 25")
    saved = checkpoint() | {"format": 1}
    saved["args"]["rules"] = 2
    parts = saved["parts"]
    parts["env"] = parts["env"]["episodes"][0] | {"actions": parts["env"]["episodes"][0]["actions"].tolist()}
    parts["player"] = {"inputs": parts["player"]["inputs"][0], "flock": {}}
    parts["expert"] = {}
    torch.save(saved, "run/last.pt")
    script.train(flags), script.train(f"{flags} --run-dir whole")
    assert_same_run("run", "whole")


def test_a_lone_cell_of_a_plane_survives_shrinking():
    plane = torch.zeros(8, 8, 1, dtype=torch.uint8)
    plane[0, 0] = 1
    encoder = dagger.ImageEncoder(gym.spaces.Box(0, 1, plane.shape, np.uint8), dagger.Args(image_size=4))
    assert encoder.prepare(plane).unique().tolist() == [0, 64]


def test_a_benchmarks_images_are_not_shrunk_unasked():
    assert DAGGER.parse(["--env", "folio_envs:crafter-v0"]).image_size == 64
