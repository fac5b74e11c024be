"""The script's own sampler, policy and update, against the authors' code on the same weights and draws."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from maths import assert_matches, serve

import fql

FILES = sorted((Path(__file__).parent / "reference" / "fql").glob("*.npz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)

FLAGS = {"num_q": "num_qs", "gamma": "discount", "horizon": "horizon_length"}
SAME_NAME = "q_agg flow_steps alpha normalize_q_loss batch_size lr tau"


def build(path, **changes):
    """The file's arrays, and an agent with its settings and first weights."""
    with np.load(path) as arrays:
        file = {key: torch.from_numpy(value) for key, value in arrays.items() if value.dtype.kind in "fiub"}
        cfg = {key[4:]: value.tolist() for key, value in arrays.items() if key.startswith("cfg/")}
    assert cfg["layer_norm"] and not cfg["actor_layer_norm"]  # the script has no other
    assert cfg["actor_hidden_dims"] == cfg["value_hidden_dims"]
    (units,) = set(cfg["actor_hidden_dims"])
    flags = {ours: cfg[theirs] for ours, theirs in FLAGS.items()} | {name: cfg[name] for name in SAME_NAME.split()}
    flags |= {"units": units, "layers": len(cfg["actor_hidden_dims"]), "total_timesteps": 0}
    args = fql.Args(**fql.PAPER | flags | changes)

    agent = fql.FQL(Box(-np.inf, np.inf, (cfg["obs_dim"],)), Box(-1, 1, (cfg["action_dim"],)), args)
    assert {f"init/{key}" for key in leaves(agent)} == {key for key in file if key.startswith("init/")}
    for key, leaf in leaves(agent).items():
        leaf.copy_(file[f"init/{key}"])
    return file, agent


def leaves(agent, of=torch.Tensor.detach):
    """Views of the parameters, or of their gradients, under the file's names and in its shapes."""
    found = {}
    for net in ("flow", "onestep"):
        mlp = getattr(agent, net)
        for index, layer in enumerate([*mlp.hidden[::2], mlp.output]):
            found[f"{net}/{index}/w"] = layer.weight, torch.Tensor.detach
            found[f"{net}/{index}/b"] = layer.bias, torch.Tensor.detach
    for net, critics in (("q", agent.critics), ("q_target", agent.targets)):
        for index, layer in enumerate([*critics.hidden[::3], critics.output]):
            found[f"{net}/{index}/w"] = layer.weight, lambda x: x.mT
            found[f"{net}/{index}/b"] = layer.bias, lambda x: x[:, 0]
        for index, norm in enumerate(critics.hidden[2::3]):
            found[f"{net}/{index}/ln_gain"] = norm.gain, lambda x: x[:, 0]
            found[f"{net}/{index}/ln_bias"] = norm.bias, lambda x: x[:, 0]
    assert len(found) == len(list(agent.parameters()))
    return {key: view(of(leaf)) for key, (leaf, view) in found.items() if of(leaf) is not None}


def sample_and_update(agent, file, update, monkeypatch):
    table = {"obs": "observations", "action": "actions", "reward": "rewards", "next_obs": "next_observations"}
    table = {ours: file[f"data/{theirs}"] for ours, theirs in table.items()}
    table |= {"terminal": file["data/masks"] == 0, "first": (file["data/terminals"] == 1).roll(1)}
    replay = fql.Replay(table, torch.arange(len(table["obs"])), agent.args)

    draws = {key.rpartition("/")[2]: x for key, x in file.items() if key.startswith(f"{update}/draw/")}
    starts = serve(monkeypatch, "randint", [draws["start"][:, None].long(), torch.zeros(0, 1).long()])
    noises = serve(monkeypatch, "randn_like", [draws[f"{name}_noise"] for name in ("actor", "next", "flow")])
    times = serve(monkeypatch, "rand_like", [draws["flow_time"][:, None]])
    batch = replay.sample()
    metrics = agent.update(batch)
    assert not (starts or noises or times)
    return batch, metrics


def test_there_are_files():
    assert FILES


@each_file
def test_acting(path, monkeypatch):
    file, agent = build(path)
    obs, noise = file["act/obs"], file["act/draw/noise"]
    flowed = agent.offsets.clip(obs, fql.euler(agent.flow, obs, noise, agent.args.flow_steps))
    assert_matches(flowed.unflatten(1, (agent.args.horizon, -1)), file, "act/flow_action")

    serve(monkeypatch, "randn", [noise, *torch.randn(agent.args.horizon, *noise.shape)])
    policy = fql.Policy(agent)
    state = torch.zeros(len(obs), policy.state_size)
    actions = []
    for _ in range(agent.args.horizon):
        action, state = policy.act(obs, state)
        actions.append(action)
    assert_matches(torch.stack(actions, 1), file, "act/action")


@each_file
def test_updates(path, monkeypatch):
    file, agent = build(path)
    args = agent.args
    seen = defaultdict(list)
    for net in ("flow", "onestep", "critics", "targets"):
        getattr(agent, net).register_forward_hook(lambda _, __, output, net=net: seen[net].append(output))
    agent.euler = lambda *inputs: seen["euler"].append(fql.euler(*inputs)) or seen["euler"][-1]

    for number in range(file["cfg/num_updates"]):
        update = f"update{number}"
        seen.clear()
        batch, metrics = sample_and_update(agent, file, update, monkeypatch)

        ours = {f"batch/{name}": batch[name].float() for name in ("obs", "action", "reward", "valid", "next_obs")}
        ours["batch/mask"] = batch["discount"] / args.gamma**args.horizon
        ours |= {"onestep_action": seen["onestep"][0], "next_action": seen["onestep"][1].clamp(-1, 1)}
        ours |= {"actor_q": seen["critics"][0], "q": seen["critics"][1], "next_q": seen["targets"][0]}
        ours |= {"velocity": seen["flow"][-1], "flow_action": seen["euler"][0].clamp(-1, 1)}
        losses = {f"loss/{name}": metrics[f"losses/{name}"] for name in ("critic", "flow", "distill", "q")}
        ours |= losses | {"loss/total": sum(losses.values()) + (args.alpha - 1) * losses["loss/distill"]}
        ours |= {f"after/{key}": leaf for key, leaf in leaves(agent).items()}
        if number == 0:
            ours |= {f"grad/{key}": gradient for key, gradient in leaves(agent, lambda leaf: leaf.grad).items()}

        outputs = {key for key in file if key.startswith(update) and key.split("/")[1] not in ("draw", "normalized")}
        assert outputs == {f"{update}/{key}" for key in ours}
        for key, value in ours.items():
            assert_matches(value, file, f"{update}/{key}")


def test_the_normalised_q_loss(monkeypatch):
    checked = 0
    for path in FILES:
        file, agent = build(path, normalize_q_loss=True)
        _, metrics = sample_and_update(agent, file, "update0", monkeypatch)
        ours = {f"grad/{key}": gradient for key, gradient in leaves(agent, lambda leaf: leaf.grad).items()}
        ours["loss/q"] = metrics["losses/q"]
        for key in file:
            if key.startswith("update0/normalized/"):
                assert_matches(ours[key.removeprefix("update0/normalized/")], file, key)
                checked += 1
    assert checked
