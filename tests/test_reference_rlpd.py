"""The script's own policy and update, against what the authors' code computed from the same weights and draws."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from maths import assert_matches, serve

import rlpd

FILES = sorted((Path(__file__).parent / "reference" / "rlpd").glob("*.npz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)

FLAGS = {"num_q": "num_qs", "num_min_q": "num_min_qs", "gamma": "discount", "alpha": "init_temperature"}
FLAGS |= {"alpha_lr": "temp_lr"}
SAME_NAME = "backup_entropy actor_lr critic_lr tau batch_size utd_ratio"


def read(path):
    with np.load(path) as file:
        return {key: torch.from_numpy(value) for key, value in file.items() if value.dtype.kind in "fiub"}


def build(file):
    """An agent with the file's settings and first weights."""
    cfg = {key[4:]: value.tolist() for key, value in file.items() if key.startswith("cfg/")}
    assert cfg["critic_layer_norm"] and (cfg["log_std_min"], cfg["log_std_max"]) == (-20, 2)  # the script has no other
    (units,) = set(cfg["hidden_dims"])
    flags = {ours: cfg[theirs] for ours, theirs in FLAGS.items()} | {name: cfg[name] for name in SAME_NAME.split()}
    flags |= {"units": units, "layers": len(cfg["hidden_dims"]), "normalize": False, "precision": "float32"}
    args = rlpd.Args(**flags, target_entropy=cfg["target_entropy"] / cfg["action_dim"])

    agent = rlpd.RLPD(Box(-np.inf, np.inf, (cfg["obs_dim"],)), Box(-1, 1, (cfg["action_dim"],)), args)
    assert agent.log_alpha.exp().item() == pytest.approx(cfg["init_temperature"])
    assert {f"init/{key}" for key in leaves(agent)} == {key for key in file if key.startswith("init/")}
    for key, leaf in leaves(agent).items():
        leaf.copy_(file[f"init/{key}"])
    return agent


def leaves(agent, of=torch.Tensor.detach):
    """Views of the parameters, or of their gradients, under the file's names and in its shapes."""
    found = {"log_temp": (agent.log_alpha, torch.Tensor.detach)}
    layers = dict(enumerate(agent.actor.hidden[::2])) | {"mean": agent.actor.mean, "log_std": agent.actor.log_std}
    for name, layer in layers.items():
        found[f"actor/{name}/w"] = layer.weight, torch.Tensor.detach
        found[f"actor/{name}/b"] = layer.bias, torch.Tensor.detach
    for net, critics in (("q", agent.critics), ("q_target", agent.targets)):
        for index, layer in enumerate([*critics.hidden[::3], critics.output]):
            found[f"{net}/{index}/w"] = layer.weight, lambda x: x.mT
            found[f"{net}/{index}/b"] = layer.bias, lambda x: x[:, 0]
        for index, norm in enumerate(critics.hidden[1::3]):
            found[f"{net}/{index}/ln_gain"] = norm.gain, lambda x: x[:, 0]
            found[f"{net}/{index}/ln_bias"] = norm.bias, lambda x: x[:, 0]
    assert len(found) == len(list(agent.parameters()))
    return {key: view(of(leaf)) for key, (leaf, view) in found.items() if of(leaf) is not None}


def test_there_are_files():
    assert FILES


@each_file
def test_acting(path, monkeypatch):
    file = read(path)
    agent = build(file)
    serve(monkeypatch, "randn", [file["act/draw/noise"]])
    mean, log_std = agent.actor(file["act/obs"])
    assert_matches(mean, file, "act/mean")
    assert_matches(log_std, file, "act/log_std")
    assert_matches(agent.act({"vector": file["act/obs"]}, explore=True), file, "act/action")
    assert_matches(agent.act({"vector": file["act/obs"]}, explore=False), file, "act/action_eval")


@each_file
def test_updates(path, monkeypatch):
    file = read(path)
    agent = build(file)
    seen = defaultdict(list)
    gradients = {}
    sample, critic_loss, descend = rlpd.sample, rlpd.critic_loss, agent.descend

    def watched_descend(name, loss):
        metrics = descend(name, loss)
        seen[name].append(loss.detach())
        for key, gradient in leaves(agent, lambda leaf: leaf.grad).items():
            gradients.setdefault(key, gradient.clone())
        return metrics

    monkeypatch.setattr(rlpd, "sample", lambda *args: seen["sample"].append(sample(*args)) or seen["sample"][-1])
    monkeypatch.setattr(rlpd, "critic_loss", lambda q, target: seen["q"].append(q) or critic_loss(q, target))
    agent.descend = watched_descend

    for number in range(file["cfg/num_updates"]):
        update = f"update{number}"
        given = {key.rpartition("/")[2]: x for key, x in file.items() if key.startswith(f"{update}/batch/")}
        batch = rlpd.transitions(
            {"vector": given["obs"]},
            given["action"],
            given["reward"],
            given["mask"] == 0,
            {"vector": given["next_obs"]},
        )
        noises = serve(monkeypatch, "randn", [*file[f"{update}/draw/next_noise"], file[f"{update}/draw/actor_noise"]])
        ones = torch.ones(agent.args.num_q)  # the critics with the least numbers are chosen
        choices = serve(monkeypatch, "rand", [ones.index_fill(0, x.long(), 0) for x in file[f"{update}/draw/heads"]])

        seen.clear()
        metrics = agent.update(batch)
        assert not noises and not choices

        next_action, next_log_prob = map(torch.stack, zip(*seen["sample"][:-1], strict=True))
        ours = {"next_action": next_action, "next_log_prob": next_log_prob, "q": torch.stack(seen["q"])}
        ours |= {"loss/critic": torch.stack(seen["critic"]), "loss/actor": metrics["losses/actor"]}
        ours |= {"loss/temp": metrics["losses/temperature"], "entropy": metrics["losses/entropy"]}
        ours |= {f"after/{key}": leaf for key, leaf in leaves(agent).items()}
        if number == 0:
            ours |= {f"grad/{key}": gradient for key, gradient in gradients.items()}

        outputs = {key for key in file if key.startswith(f"{update}/") and key.split("/")[1] not in ("batch", "draw")}
        assert outputs == {f"{update}/{key}" for key in ours}
        for key, value in ours.items():
            assert_matches(value, file, f"{update}/{key}")
