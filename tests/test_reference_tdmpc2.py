"""The script's own planner and update, against what the authors' code computed from the same weights and draws."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import tdmpc2

FILES = sorted((Path(__file__).parent / "reference" / "tdmpc2").glob("*.npz"))
each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)

FLAGS = {
    "latent_size": "latent_dim", "simnorm_size": "simnorm_dim", "units": "mlp_dim", "encoder_units": "enc_dim",
    "bins": "num_bins", "consistency_scale": "consistency_coef", "reward_scale": "reward_coef",
    "value_scale": "value_coef", "termination_scale": "termination_coef", "entropy_bonus": "entropy_coef",
    "encoder_lr_scale": "enc_lr_scale", "max_grad_norm": "grad_clip_norm", "candidates": "num_samples",
    "elites": "num_elites", "policy_candidates": "num_pi_trajs",
}  # fmt: skip
SAME_NAME = "num_q horizon batch_size dropout discount_denom rho lr tau iterations temperature"
RANGES = {
    "bin_range": ("vmin", "vmax"),
    "log_std_range": ("log_std_min", "log_std_max"),
    "discount_range": ("discount_min", "discount_max"),
    "std_range": ("min_std", "max_std"),
}


def build(file):
    """An agent with the file's settings and first weights."""
    cfg = {key[4:]: value.item() for key, value in file.items() if key.startswith("cfg/")}
    flags = {ours: cfg[theirs] for ours, theirs in FLAGS.items()} | {name: cfg[name] for name in SAME_NAME.split()}
    flags |= {ours: (cfg[low], cfg[high]) for ours, (low, high) in RANGES.items()}
    layers = max(cfg["num_enc_layers"] - 1, 1)
    flags["policy_pull"] = 0
    args = tdmpc2.Args(**flags, encoder_layers=layers, normalize=False, hard_termination=True, precision="float32")

    spaces = Box(-np.inf, np.inf, (cfg["obs_dim"],)), Box(-1, 1, (cfg["action_dim"],))
    agent = tdmpc2.TDMPC2(*spaces, args, time_limit=cfg["episode_length"])
    agent.model.episodic = bool(cfg["episodic"])
    assert agent.model.gamma == pytest.approx(cfg["discount"])

    with torch.no_grad():
        for key, parts in leaves(agent.model).items():
            for part, value in zip(parts, file[f"init/{key}"].reshape(len(parts), *parts[0].shape), strict=True):
                part.copy_(value)
    agent.model.q_scale.copy_(file["init/scale"])
    return agent, args


def read(path):
    with np.load(path) as file:
        return {key: torch.from_numpy(value) for key, value in file.items() if value.dtype.kind in "fiub"}


def leaves(model):
    """The parameters under the file's names, as lists: of each head's, or of one."""
    nets = {"encoder": model.encoder.nets, "q": model.q, "q_target": model.q_target}
    nets |= {
        name: [getattr(model, name)] for name in ["dynamics", "reward", "policy"] + ["termination"] * model.episodic
    }
    found = defaultdict(list)
    for name, heads in nets.items():
        for head in heads:
            for kind, (weight, bias) in {nn.Linear: ("w", "b"), nn.LayerNorm: ("ln_gain", "ln_bias")}.items():
                for number, layer in enumerate(layer for layer in head if isinstance(layer, kind)):
                    found[f"{name}/{number}/{weight}"].append(layer.weight)
                    found[f"{name}/{number}/{bias}"].append(layer.bias)
    return found


def joined(parts):
    return torch.stack(parts) if len(parts) > 1 else parts[0].clone()


def serve(monkeypatch, draws):
    """The script's random numbers become these (torch.randn or torch.rand, values). Returns those still unused."""

    def noise(draw, like):
        kind, values = draws.pop(0)
        assert kind is draw and values.squeeze().shape == like.squeeze().shape
        return values.reshape(like.shape).float()

    monkeypatch.setattr(tdmpc2, "noise", noise)
    return draws


def pair(heads, args):
    """Uniform numbers whose two largest are at these heads."""
    return torch.rand, torch.zeros(args.num_q).index_fill(0, heads.long(), 0.9)


def watch(monkeypatch, owner, name):
    """The (arguments, result) of each call from now on."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append((args, function(*args, **kw))) or calls[-1][1])
    return calls


def compare(file, prefix, ours):
    """Everything that the file has under `prefix`, inputs aside, to 1e-4 of its largest entry."""
    theirs = {key.removeprefix(prefix): value for key, value in file.items() if key.startswith(prefix)}
    theirs = {key: value for key, value in theirs.items() if not key.startswith(("draw/", "batch/", "obs"))}
    assert theirs
    for key, expected in theirs.items():
        actual = ours[key].detach()
        assert actual.shape == expected.shape, prefix + key
        if expected.is_floating_point() and expected.numel():
            assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max(), prefix + key
        else:
            assert actual.tolist() == expected.tolist(), prefix + key


def test_there_are_files():
    assert FILES


@each_file
def test_the_planner(path, monkeypatch):
    file = read(path)
    agent, args = build(file)
    policy = tdmpc2.Policy(agent)
    state = tdmpc2.make_player(agent).state  # a reset's, so init/prev_mean plays no part

    for prefix in sorted({key[: key.index("/") + 1] for key in file if key.startswith("plan")}):
        draw = {key.rpartition("/")[2]: value for key, value in file.items() if key.startswith(f"{prefix}draw/")}
        no_prior = torch.zeros(args.horizon, 0, agent.model.action_size)
        draws = [(torch.randn, noise) for noise in draw.get("prior_noise", no_prior)]
        for sample, value, heads in zip(draw["sample_noise"], draw["value_noise"], draw["value_heads"], strict=True):
            draws += [(torch.randn, sample.transpose(0, 1)), (torch.randn, value), pair(heads, args)]
        draws.append((torch.rand, (-(-draw["gumbel"].double()).exp()).exp()))

        unused = serve(monkeypatch, draws.copy())
        action_eval, _ = policy(file[f"{prefix}obs"], state)
        assert not unused

        unused = serve(monkeypatch, [*draws, (torch.randn, draw["action_noise"])])
        scored, refits = watch(monkeypatch, tdmpc2, "plan_values"), watch(monkeypatch, tdmpc2, "refit")
        action, after = policy.act({"vector": file[f"{prefix}obs"][None]}, state[None], explore=True)
        assert not unused

        plans = torch.cat([inputs[0] for inputs, _ in refits])  # (I, N, H, A)
        values = torch.cat([inputs[1] for inputs, _ in refits])
        elites, weights, mean, std = (torch.cat(part) for part in zip(*(result for _, result in refits), strict=True))
        order = values.topk(args.elites).indices
        assert elites.equal(plans.take_along_dim(order[..., None, None], 1))

        # The starting mean and the chosen rank stay inside plan(), so they are checked by what follows from them.
        start_mean, rank = file[f"{prefix}start_mean"], file[f"{prefix}chosen_rank"]
        first_samples = (start_mean + args.std_range[1] * draw["sample_noise"][0].transpose(0, 1)).clamp(-1, 1)
        torch.testing.assert_close(plans[0, args.policy_candidates :], first_samples, atol=1e-4, rtol=0)
        torch.testing.assert_close(action_eval, elites[-1, rank, 0])

        ours = {"start_mean": start_mean, "chosen_rank": rank, "action": action[0], "action_eval": action_eval}
        ours |= {"z": scored[0][0][1][0], "prior_actions": plans[-1, : args.policy_candidates].transpose(0, 1)}
        ours |= {"value": values, "elite_index": order, "elite_weight": weights, "mean": mean, "std": std}
        compare(file, prefix, ours)
        state = after[0]


@each_file
def test_the_update(path, monkeypatch):
    file = read(path)
    agent, args = build(file)
    model, clip, gradients = agent.model, nn.utils.clip_grad_norm_, {}

    def keep_and_clip(parameters, *rest, **options):
        gradients.update({parameter: parameter.grad.clone() for parameter in parameters if parameter.grad is not None})
        return clip(parameters, *rest, **options)

    monkeypatch.setattr(nn.utils, "clip_grad_norm_", keep_and_clip)
    for prefix in sorted({key[: key.index("/") + 1] for key in file if key.startswith("update")}):
        given = {key.removeprefix(prefix): value for key, value in file.items() if key.startswith(prefix)}
        draws = [(torch.randn, given["draw/td_noise"]), pair(given["draw/td_heads"], args)]
        draws += [(torch.randn, given["draw/pi_noise"]), pair(given["draw/pi_heads"], args)]
        unused = serve(monkeypatch, draws)
        pis, pairs = watch(monkeypatch, model, "pi"), watch(monkeypatch, model, "q_pair")
        fits, policies = watch(monkeypatch, tdmpc2, "two_hot_loss"), watch(monkeypatch, model.policy, "forward")
        terminations = watch(monkeypatch, model.termination, "forward")

        batch = {"vector": given["batch/obs"], "action": given["batch/action"], "reward": given["batch/reward"]}
        batch |= {"terminal": given["batch/terminated"].bool(), "mask": torch.ones_like(batch["reward"])}
        metrics = {tag.removeprefix("losses/"): value for tag, value in agent.update(batch).items()}
        assert not unused

        ((next_z,), (td_action, _)), ((z,), (action, entropy)) = pis
        ((reward_logits, _, _), _), ((q_logits, td_target, _), _) = fits
        ours = {"next_z": next_z, "td_action": td_action, "td_target": td_target, "z": z}
        ours |= {"reward_logits": reward_logits, "q_logits": q_logits}
        if model.episodic:
            ours["termination_logit"] = terminations[0][1][..., 0]
        ours |= {f"loss/{name}": value for name, value in metrics.items()}
        ours |= {"loss/total": metrics["model"], "loss/pi": metrics["policy"], "after/scale": model.q_scale}
        ours |= {"grad_norm": metrics["model_grad_norm"], "pi_grad_norm": metrics["policy_grad_norm"]}
        ours |= {"pi_action": action, "pi_q": pairs[1][1].mean(-1), "pi_scaled_entropy": metrics["entropy"]}

        # The script returns no log σ, and leaves out the tanh correction, which cancels in the scaled entropy.
        low, high = args.log_std_range
        ours["pi_log_std"] = low + (high - low) * (policies[1][1].chunk(2, -1)[1].tanh() + 1) / 2
        squashing = ((1 - given["pi_action"].square()).relu() + 1e-6).log().sum(-1)
        ours["pi_log_prob"] = -entropy / model.action_size - squashing

        for key, parts in leaves(model).items():
            ours[f"after/{key}"] = joined(parts)
            if not key.startswith("q_target"):
                ours[f"grad/{key}"] = joined([gradients[part] for part in parts])
        compare(file, prefix, ours)
