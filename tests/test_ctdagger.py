"""The convexified GNN: its kernel, projection, convexity and online step."""

import gymnasium as gym
import pytest
import torch
from scripts import CTDAGGER, checkpoint, metrics
from swarms import flock, small_swarm
from torch.testing import assert_close

import common
import ctdagger
from common.migrations import online_scores_first


def nuclear(matrix):
    return torch.linalg.svdvals(matrix.detach()).sum(-1)


def swarm(flags="--no-half-convex", **env_kwargs):
    """An agent whose A is random and on the ball's surface."""
    agent, env = small_swarm(CTDAGGER, f"--online {flags}", **env_kwargs)
    agent.policy.matrix.data = ctdagger.project(torch.randn_like(agent.policy.matrix), agent.args.radius)
    return agent, env


def test_the_features_approximate_the_kernel():
    policy = swarm("--random-features 20000 --kernel-gamma 0.1")[0].policy
    inputs = 2 * torch.randn(18)
    features, s = policy.kernel_features(inputs), inputs.view(3, 6).asinh()
    assert_close(features @ features.T, s @ s.T + (-0.1 * torch.cdist(s, s) ** 2).exp(), atol=0.03, rtol=0)


def test_the_output_reads_column_2k_plus_c_and_one_robot_alone():
    policy, inputs = swarm()[0].policy, torch.randn(4, 12, 18)
    features = policy.kernel_features(inputs[2, 5])
    by_hand = [sum(features[k] @ policy.matrix[:, 2 * k + c] for k in range(3)) for c in range(2)]
    assert_close(policy.predict(inputs)[2, 5], torch.stack(by_hand))


def test_the_projection_by_hand():
    u, vh = torch.linalg.qr(torch.randn(7, 3))[0], torch.linalg.qr(torch.randn(3, 3))[0]
    assert_close(ctdagger.project(u * torch.tensor([3, 2, 0.5]) @ vh, 3), u * torch.tensor([2, 1, 0]) @ vh)


def test_the_projection_is_the_nearest_point_of_the_ball():
    matrices = torch.randn(200, 9, 4, dtype=torch.float64) * torch.logspace(-2, 1, 200)[:, None, None]
    projected, inside = ctdagger.project(matrices, 3), nuclear(matrices) <= 3
    assert 20 < inside.sum() < 180
    assert_close(nuclear(projected), nuclear(matrices).clamp(max=3))
    assert_close(projected[inside], matrices[inside])
    assert_close(ctdagger.project(projected, 3), projected)

    # ⟨A - Π(A), B - Π(A)⟩ ≤ 0 over the whole ball, where the largest ⟨R, B⟩ is ρ times R's largest singular value.
    residual = matrices - projected
    assert (3 * torch.linalg.svdvals(residual)[:, 0] <= (residual * projected).sum((1, 2)) + 1e-9).all()


@pytest.mark.parametrize("flags", ["--no-half-convex", "--half-convex"])
def test_every_update_ends_in_the_ball_and_leaves_the_kernel_alone(flags):
    agent, _ = swarm(f"{flags} --lr 0.5 --radius 0.7")
    before = {name: value.clone() for name, value in agent.policy.state_dict().items()}
    for _ in range(5):
        agent.update({"inputs": torch.randn(4, 12, 18), "label": torch.randn(4, 12, 2)})
        assert nuclear(agent.policy.matrix) == pytest.approx(0.7, rel=1e-5)
    kept = {name for name, value in agent.policy.state_dict().items() if torch.equal(value, before[name])}
    assert kept == {"frequencies", "phases"}


def test_half_convex_adds_the_two_branches_unscaled():
    policy, inputs = swarm("--half-convex")[0].policy, torch.randn(12, 18)
    both, net, policy.net = policy.predict(inputs), policy.net, None
    assert_close(both, policy.predict(inputs) + net(inputs))


def test_the_fit_is_convex_and_ends_at_one_loss_from_any_start():
    policy = swarm("--no-half-convex --random-features 4")[0].policy
    batch = {"inputs": torch.randn(10, 12, 18), "label": torch.randn(10, 12, 2)}
    starts = [ctdagger.project(torch.randn_like(policy.matrix), 0.5) for _ in range(2)]
    outputs = [policy.predict(batch["inputs"], matrix) for matrix in (*starts, 0.3 * starts[0] + 2 * starts[1])]
    assert_close(outputs[2], 0.3 * outputs[0] + 2 * outputs[1])

    def loss_at(matrix):
        policy.matrix.data = matrix
        return ctdagger.imitation_loss(policy, batch)

    assert loss_at(starts[0].lerp(starts[1], 0.4)) < 0.6 * loss_at(starts[0]) + 0.4 * loss_at(starts[1])
    ends = []
    for matrix in starts:
        for _ in range(300):
            matrix = ctdagger.project(matrix - 0.3 * torch.autograd.grad(loss_at(matrix), policy.matrix)[0], 0.5)
        ends.append(loss_at(matrix).item())
    assert ends[0] == pytest.approx(ends[1], rel=1e-4) and ends[0] < loss_at(starts[0])


# ---- The online step, on a chain 0 - 1 - 2 with robot 3 alone ----

LINKS, DEGREES = torch.tensor([[0, 1], [1, 0], [1, 2], [2, 1]]), torch.tensor([1, 2, 1, 0])


@pytest.mark.parametrize("flags", ["--no-half-convex", "--half-convex"])
def test_the_online_step_is_mixing_then_autograds_gradient_then_projection(flags):
    agent, _ = swarm(f"{flags} --online-lr 0.7")
    inputs, copies = torch.randn(4, 18), torch.randn(4, 70, 6, requires_grad=True)
    actions = torch.stack([agent.policy.predict(*own) for own in zip(inputs, copies, strict=True)])
    errors = inputs[:3, [0, 3]] / DEGREES[:3, None] + 0.1 * actions[:3]
    gradients = torch.autograd.grad(errors.square().sum() / 2, copies)[0]
    mixing = torch.tensor([[2, 1, 0, 0], [1, 1, 1, 0], [0, 1, 2, 0], [0, 0, 0, 3]]) / 3

    expected = ctdagger.project(torch.einsum("ij,jdc->idc", mixing, copies) - 0.7 * gradients, 5)
    found = ctdagger.online_step(agent.policy, copies, inputs, LINKS, 0.1, agent.args)
    assert_close(found, (actions, expected), atol=1e-4, rtol=1e-4)


def test_a_links_weight_follows_its_own_two_robots():
    links = torch.cat([LINKS, torch.tensor([[3, 4], [4, 3]])])
    mixed = ctdagger.mix(torch.eye(5)[..., None], links, torch.tensor([1, 2, 1, 1, 1]))
    assert_close(mixed[[0, 3], :, 0], torch.tensor([[2 / 3, 1 / 3, 0, 0, 0], [0, 0, 0, 0.5, 0.5]]))


def test_the_online_player_takes_that_step_with_the_environments_links_gain_and_dt():
    agent, env = swarm("--no-half-convex --online-lr 0.7", dt=0.02)
    episode = common.play(ctdagger.make_online_player(agent), env, seed=0)
    start = next(episode)
    links, inputs = torch.tensor(env.obs.edge_links), ctdagger.aggregate(torch.zeros(12, 3, 6), env.obs).flatten(1)
    actions, copies = ctdagger.online_step(agent.policy, start["copies"], inputs, links, 0.2, agent.args)
    after = next(episode)
    assert_close((env.action, after["copies"]), (actions.clamp(-1, 1), copies))


def test_a_robot_is_moved_by_its_neighbours_only():
    agent, _ = swarm()
    inputs, copies = torch.randn(4, 18), torch.randn(4, 70, 6)
    before = ctdagger.online_step(agent.policy, copies, inputs, LINKS, 0.1, agent.args)[1]
    copies[2] += 1
    after = ctdagger.online_step(agent.policy, copies, inputs, LINKS, 0.1, agent.args)[1]
    assert (before != after).any((1, 2)).tolist() == [False, True, True, False]


@pytest.mark.parametrize("rate, failure", [(0, 0), (0.01, 0), (0.01, 1)])
def test_copies_stay_in_the_ball_start_afresh_and_never_touch_the_trained_matrix(rate, failure):
    agent, env = swarm(f"--no-half-convex --online-lr {rate}", max_episode_steps=10, link_failure=failure)
    trained, player = agent.policy.matrix.clone(), ctdagger.make_online_player(agent)
    for state in common.play(player, env, seed=0):
        assert nuclear(state["copies"]).max() <= 5 * (1 + 1e-5)

    online, frozen = common.evaluate(player, agent.args), common.evaluate(ctdagger.make_player(agent), agent.args)
    assert online == common.evaluate(player, agent.args) and torch.equal(agent.policy.matrix, trained)
    assert (online == pytest.approx(frozen, rel=1e-4)) == (rate == 0 or failure == 1)


def test_both_evaluations_run_without_an_expert():
    class Unlabelled(gym.Wrapper):
        def reset(self, **kwargs):
            return self.env.reset(**kwargs)[0], {}

        def step(self, action):
            return *self.env.step(action)[:4], {}

    gym.register("Unlabelled-v0", lambda **kwargs: Unlabelled(flock(**kwargs)))
    trained = CTDAGGER.train("--env folio_envs:Flocking-v0 --online", n_agents=10, max_episode_steps=10)
    again = CTDAGGER.cli("--evaluate run/last.pt --env Unlabelled-v0")
    for name in ("return_mean", "frozen_return_mean"):
        assert again[name] == pytest.approx(trained[name])  # one plays its episodes as a batch, which rounds otherwise


def test_exported_robots_that_pass_messages_fly_as_they_were_scored():
    flags = "--env folio_envs:Flocking-v0 --online --online-lr 0.3 --export --eval-episodes 1"
    result = CTDAGGER.train(flags, n_agents=10, max_episode_steps=10)
    robot = torch.export.load("run/policy.pt2").module()

    env = flock(n_agents=10)
    graph, _ = env.reset(seed=1000)
    taps, states, total = torch.zeros(10, 3, 6), torch.zeros(10, 70 * 6), 0
    for _ in range(10):
        taps = ctdagger.aggregate(taps, graph)
        links = torch.tensor(graph.edge_links)
        degrees = links[:, 0].bincount(minlength=10).float()
        mixed = ctdagger.mix(states[..., None], links, degrees)[..., 0]
        steps = [robot({"degree": degrees[i], "mixed": mixed[i], "taps": taps[i]}, states[i]) for i in range(10)]
        actions, states = map(torch.stack, zip(*steps, strict=True))
        graph, reward, *_ = env.step(actions.numpy())
        total += reward
    assert total == pytest.approx(result["return_mean"], rel=1e-4)
    assert total != pytest.approx(result["frozen_return_mean"], rel=1e-2)


def test_the_online_rate_follows_the_effect_of_an_action():
    CTDAGGER.train("--env folio_envs:Flocking-v0 --online", n_agents=10, max_episode_steps=10, max_acceleration=100)
    assert checkpoint()["args"]["online_lr"] == 1e-5


def test_an_older_result_is_read_as_that_of_the_exported_policy():
    old = {"return_mean": -9, "online_return_mean": -6, "steps": 3}
    assert online_scores_first(old) == {"return_mean": -6, "frozen_return_mean": -9, "steps": 3}
    assert online_scores_first({"return_mean": -9}) == {"return_mean": -9}


@pytest.mark.slow
def test_it_learns_to_flock_and_the_online_step_helps():
    result = CTDAGGER.cli("""--env-kwargs '{"n_agents": 30}' --total-timesteps 1600 --eval-episodes 2 --run-dir run""")
    assert -250 < result["frozen_return_mean"] < result["return_mean"]  # the local controller scores about -700

    logged = [value for step, tag, value in metrics() if step == 1600 and "singular" in tag]
    assert_close(torch.tensor(logged), torch.linalg.svdvals(checkpoint()["networks"]["policy"]["matrix"]))
