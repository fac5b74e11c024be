"""dreamer_v3_nature.py's real update and policy, against numbers from the authors' code. See the folder's README."""

import copy
import json
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import dreamer_v3_nature as script

FILES = sorted((Path(__file__).parent / "reference" / "dreamer_v3_nature").glob("*.npz"))
TOLERANCE, TOLERANCE_OF_CHANGES = 1e-4, 1e-3  # of max |difference| / max |reference|
TERMS = {
    "con": "continue", "dyn": "dynamics", "rep": "representation", "rew": "reward", "policy": "actor",
    "value": "critic", "repval": "replay_value", "vector": "observation.vector", "image": "observation.image",
}  # fmt: skip


def layers_by_their_names(agent):
    rssm, actor, encoder, decoder, layers = agent.rssm, agent.actor, agent.encoder, agent.decoder, {}

    def stack(net, linear, norm, output=None):
        for i in range(len(net) // 2):
            layers[linear.format(i)], layers[norm.format(i)] = net[2 * i], net[2 * i + 1]
        if output:
            layers[output] = net[-1]

    def mlp(net, name, output=None):
        stack(net, name + "/mlp/linear{}", name + "/mlp/norm{}", output and f"{name}/head/{output}")

    for i, net in enumerate(rssm.inputs):
        stack(net, f"dyn/dynin{i}", f"dyn/dynin{i}norm")
    layers |= {"dyn/dynhid0": rssm.mix, "dyn/dynhid0norm": rssm.mix_norm, "dyn/dyngru": rssm.gates}
    stack(rssm.prior_net, "dyn/prior{}", "dyn/prior{}norm", "dyn/priorlogit")
    stack(rssm.posterior_net, "dyn/obs{}", "dyn/obs{}norm", "dyn/obslogit")

    mlp(agent.reward_head.net, "rew", "logits")
    mlp(agent.continue_head, "con", "logit")
    mlp(agent.critic.net, "val", "logits")
    mlp(agent.slow_critic.net, "slowval", "logits")
    if isinstance(actor, script.DiscreteActor):
        mlp(actor.net, "pol", "action/logits")
    else:
        mlp(actor.trunk, "pol")
        layers |= {"pol/head/action/mean": actor.mean, "pol/head/action/stddev": actor.std}

    if encoder.vectors:
        stack(encoder.mlp, "enc/mlp{}", "enc/mlp{}norm")
        mlp(decoder.mlp, "dec")
        layers["dec/vec/vector/pred"] = decoder.outputs[0]
    if encoder.images:
        stack(encoder.cnn, "enc/cnn{}", "enc/cnn{}norm")
        stack(decoder.from_z, "dec/sp1", "dec/sp1norm", "dec/sp2")
        names = ["spnorm", "conv2", "conv2norm", "conv1", "conv1norm", "conv0", "conv0norm", "imgout"]
        layers |= {f"dec/{name}": layer for name, layer in zip(names, decoder.cnn, strict=True)}
        layers["dec/sp0"] = decoder.from_h
    return layers


def their_layout(tensor):
    """A view, so writing to it writes to the tensor."""
    return tensor.T if tensor.ndim == 2 else tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor


def swapped(x):
    """Their windows are (B, T, ...), and ours (T, B, ...)."""
    return x.transpose(0, 1)


class Case:
    """An agent with a file's sizes and weights, which draws the file's noise and keeps what it computes."""

    def __init__(self, path, monkeypatch):
        with np.load(path) as file:
            config = self.config = SimpleNamespace(**json.loads(str(file["config"])))
            self.arrays = {key: torch.from_numpy(file[key]) for key in file if key != "config"}
        self.monkeypatch, self.seen, self.draws = monkeypatch, defaultdict(list), []

        spaces = {"vector": Box(-np.inf, np.inf, (config.vector,))} if config.vector else {}
        spaces |= {"image": Box(0, 255, tuple(config.image), np.uint8)} if config.image else {}
        actions = Discrete(config.action) if config.discrete else Box(-1, 1, (config.action,))
        settings = script.PAPER | {
            "batch_size": config.B, "batch_length": config.T, "horizon": config.imag_length, "bins": config.bins,
            "deter_size": config.deter, "blocks": config.blocks, "hidden": config.hidden, "units": config.units,
            "groups": config.stoch, "classes": config.classes, "cnn_depth": config.depth, "image_size": 256,
            "lr": config.lr, "warmup": config.warmup, "entropy_bonus": config.actent,
        }  # fmt: skip
        self.agent = script.Dreamer(Dict(spaces), actions, script.Args(**settings, precision="float32"))

        self.layers = layers_by_their_names(self.agent)
        self.weights = {
            f"{name}/{kind.replace('weight', 'kernel')}": weight
            for name, layer in self.layers.items()
            for kind, weight in layer.named_parameters()
        }
        assert self.weights.keys() == self.under("param").keys()
        assert len(self.weights) == len(list(self.agent.parameters()))
        for name, value in self.under("param").items():
            assert their_layout(self.weights[name]).shape == value.shape, name
            their_layout(self.weights[name].data).copy_(value)
        self.agent.actor.percentiles.copy_(self.arrays["steps/retnorm"][0])
        monkeypatch.setattr(script, "noise", self.noise)

    def under(self, folder):
        return {key.partition("/")[2]: value for key, value in self.arrays.items() if key.startswith(f"{folder}/")}

    def noise(self, kind, like):
        """argmax(log p + g) is argmax(p / exp(-g)), and exp(-g) is exponential if g is Gumbel."""
        draw = self.draws.pop(0)
        assert draw.shape == like.shape
        return draw if kind == "normal" else (-draw).exp()

    def watch(self, owner, name, label=None):
        function = getattr(owner, name)

        def watched(*inputs):
            result = function(*inputs)
            self.seen[label or name].append(result)
            return result

        self.monkeypatch.setattr(owner, name, watched)

    def rows(self):
        """All T + 1 positions, through the script's own preparation. Each has the action that led to it."""
        theirs = {key: swapped(value) for key, value in self.under("batch").items()}
        obs = {key: theirs[key] for key in ("vector", "image") if key in theirs}
        action = theirs["action"].roll(1, 0)
        action = self.agent.actor.actions.from_env(action) if self.config.discrete else action
        flags = {name: theirs[f"is_{name}"] for name in ("first", "last", "terminal")}
        prepare = torch.vmap(torch.vmap(self.agent.encoder.prepare))
        return prepare(obs) | flags | {"action": action, "reward": theirs["reward"]}

    def our_rollouts(self, x):
        """(B T, steps, ...) -> (steps, T B, ...)"""
        return x.unflatten(0, (self.config.B, self.config.T)).transpose(0, 2).flatten(1, 2)

    def their_rollouts(self, x):
        return x.unflatten(1, (self.config.T, self.config.B)).transpose(0, 2).flatten(0, 1)

    def update(self, number):
        noise = {key: self.arrays[f"noise/{key}"][number] for key in ("post", "prior", "action")}
        self.draws = list(swapped(noise["post"]))
        for action, prior in zip(
            self.our_rollouts(noise["action"])[:-1], self.our_rollouts(noise["prior"]), strict=True
        ):
            self.draws += [action, prior]

        context = torch.cat([self.arrays["context/deter"], self.arrays["context/stoch"].flatten(1)], -1)
        outcome = self.agent.update(context, {name: column[1:] for name, column in self.rows().items()})
        assert not self.draws
        return outcome

    def gradients(self):
        """Collects each gradient as the optimiser receives it."""
        found, step = {}, self.agent.optimizer.step

        def watched():
            found.update({name: weight.grad.clone() for name, weight in self.weights.items() if weight.requires_grad})
            return step()

        self.monkeypatch.setattr(self.agent.optimizer, "step", watched)
        return found


def compare(ours, theirs, tolerance=TOLERANCE):
    assert ours.keys() == theirs.keys()
    errors = {}
    for key, expected in theirs.items():
        assert ours[key].shape == expected.shape, key
        difference = (ours[key].detach().double() - expected.double()).abs().max()
        errors[key] = float(difference / expected.double().abs().max().clamp(min=1e-30))
    print(f"The largest of {len(errors)} errors is {max(errors.values()):.1e}.")  # shown by pytest -s
    assert not {key: error for key, error in errors.items() if not error <= tolerance}


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def case(request, monkeypatch):
    return Case(request.param, monkeypatch)


def test_there_are_files():
    assert FILES


def test_every_intermediate_value(case):
    agent, config, seen = case.agent, case.config, case.seen
    actor, critic, slow, reward_head = copy.deepcopy((agent.actor, agent.critic, agent.slow_critic, agent.reward_head))
    for name in ("imagine", "lambda_return", "imagination_losses", "kl_divergence"):
        case.watch(script, name)
    for name in case.layers.keys() & {"dyn/obslogit", "dyn/priorlogit", "dec/vec/vector/pred", "dec/imgout"}:
        case.watch(case.layers[name], "forward", name)
    case.watch(agent.encoder, "forward", "encode")
    states, metrics = case.update(0)

    def grouped(z):
        return z.unflatten(-1, (config.stoch, config.classes))

    h, z = states.split(agent.rssm.sizes, -1)
    replayed = {
        "tokens": seen["encode"][0],
        "deter": h,
        "stoch": grouped(z),
        "post_logit": grouped(torch.stack(seen["dyn/obslogit"])),
        "prior_logit": grouped(seen["dyn/priorlogit"][0]),
        "kl": seen["kl_divergence"][0],
        "replay_value": critic.predict(states),
        "replay_return": seen["lambda_return"][1],
    }
    if config.vector:
        replayed["recon_vector"] = seen["dec/vec/vector/pred"][0]
    if config.image:
        replayed["recon_image"] = seen["dec/imgout"][0].sigmoid().unflatten(0, h.shape[:2])[:, :, ::9, ::9]

    # The authors also compute r_0 and a_H, which enter no loss. Copies from before the update give them here.
    (path, actions, rewards, continues), (returns, losses, _) = seen["imagine"][0], seen["imagination_losses"][0]
    case.draws = [case.our_rollouts(case.arrays["noise/action"][0])[-1]]
    actions, policy = torch.cat([actions, actor.act(path[-1])[None]]), actor.distribution(path)
    h, z = path.split(agent.rssm.sizes, -1)
    imagined = {
        "deter": h,
        "stoch": grouped(z),
        "prior_logit": grouped(torch.stack(seen["dyn/priorlogit"][1:])),
        "action": actions.argmax(-1) if config.discrete else actions,
        "reward": torch.cat([reward_head.predict(path[:1]), rewards]),
        "cont": continues,
        "value": critic.predict(path),
        "slowvalue": slow.predict(path),
        "logp": policy.log_prob(actions),
        "entropy": policy.entropy(),
        "return": returns,
        "policy_loss": losses["actor"],
        "value_loss": losses["critic"],
    }
    if config.discrete:
        imagined["policy_logit"] = actor.net(path)
    else:
        imagined |= {"policy_mean": policy.mean, "policy_std": policy.stddev}

    ours = {name: swapped(value) for name, value in replayed.items()}
    ours |= {f"imag_{name}": case.their_rollouts(value) for name, value in imagined.items()}
    compare(ours | {"bins": critic.bins, "ret_scale": metrics["charts/spread"]}, case.under("mid"))
    torch.testing.assert_close(critic.bins, case.arrays["mid/bins"], rtol=TOLERANCE, atol=0)  # the small ones too


def test_every_loss_at_every_step(case):
    for name in ("model_losses", "imagination_losses", "replay_value_loss"):
        case.watch(script, name)
    states, _ = case.update(0)

    terms = case.seen["model_losses"][0][1] | {"replay_value": case.seen["replay_value_loss"][0]}
    terms |= {name: loss.mean(0).view(states.shape[:2]) for name, loss in case.seen["imagination_losses"][0][1].items()}
    compare({theirs: swapped(terms[ours]) for theirs, ours in TERMS.items() if ours in terms}, case.under("loss"))


def test_every_gradient(case):
    gradients = case.gradients()
    case.update(0)
    compare({name: their_layout(gradient) for name, gradient in gradients.items()}, case.under("grad"))


def test_three_updates(case):
    gradients, steps = case.gradients(), defaultdict(list)
    steps["retnorm"].append(case.agent.actor.percentiles.clone())
    for number in range(len(case.arrays["steps/total"])):
        _, metrics = case.update(number)
        steps["total"].append(metrics["losses/total"])
        steps["grad_norm"].append(metrics["losses/grad_norm"])
        steps["terms"].append(torch.stack([metrics[f"losses/{TERMS[name]}"] for name in sorted(case.under("loss"))]))
        norms = torch.tensor([[case.weights[name].grad.norm(), gradients[name].norm()] for name in sorted(gradients)])
        steps["clip"].append((norms[:, 0] / norms[:, 1]).nan_to_num(1))  # the optimiser clips in place
        steps["retnorm"].append(case.agent.actor.percentiles.clone())
    compare({name: torch.stack(values) for name, values in steps.items()}, case.under("steps"))

    ours = {name: their_layout(weight) for name, weight in case.weights.items()}
    compare(ours, case.under("after"))

    def changes(weights):
        return {name: weights[name].double() - start for name, start in case.under("param").items()}

    compare(changes(ours), changes(case.under("after")), TOLERANCE_OF_CHANGES)


def test_the_acting_policy(case):
    policy, rows, config = script.Policy(case.agent), case.rows(), case.config
    case.watch(policy.actor, "act")
    state, states, actions = torch.zeros(config.B, sum(policy.sizes)), [], []
    for t, first in enumerate(rows["first"]):
        case.draws = [case.arrays["noise/act_post"][:, t], case.arrays["noise/act_action"][:, t]]
        action, state = policy.act({name: rows[name][t] for name in rows}, state * ~first[:, None], sample=True)
        states.append(state[:, : policy.sizes[0]])
        actions.append(action)

    if not config.discrete:  # the file has them before clipping
        torch.testing.assert_close(torch.stack(actions), torch.stack(case.seen["act"]).clamp(-1, 1))
        actions = case.seen["act"]
    h, z = torch.stack(states, 1).split(case.agent.rssm.sizes, -1)
    ours = {"deter": h, "stoch": z.unflatten(-1, (config.stoch, -1)), "action": torch.stack(actions, 1)}
    compare(ours, case.under("act"))
