"""A piece that scripts repeat is the same word for word, so it is tested once and a diff shows only what differs."""

import importlib
import inspect

import pytest

REPEATED = {
    ("dreamer", "planet"): """Output mlp kl_divergence RSSM open_loop open_loop_error one_hot_max evaluate
        update_from_replay Moments RewardMoments VectorCodec Observations BoxActions DiscreteActions
        make_actions Replay make_replay
        export train Gaussian.sample WorldModel.track WorldModel.reward_units
        WorldModel.reward WorldModel.continues ImageCodec.prepare ImageCodec.decode""",
    ("dreamer", "dreamer_v3"): """open_loop open_loop_error lambda_return reach_weights Policy learn
        evaluate Moments RewardMoments Observations BoxActions DiscreteActions make_actions Replay.add make_replay
        Replay.__init__ Replay.newest make_row make_player export RSSM.observe RSSM.observe_step
        WorldModel.reward_units Gaussian.log_prob ImageCodec.prepare ImageCodec.decode ImageCodec.loss""",
    ("dagger", "ctdagger"): "shift aggregate mlp expert_share hear make_player evaluate BoxActions Replay make_replay",
    ("dagger", "gail"): "BoxActions DiscreteActions",
    ("dagger", "sac_rnn"): "BoxActions",
    ("dreamer", "sac_rnn"): "Moments",
    ("sac_rnn", "diayn"): """mlp Gaussian Categorical TwinQ DiscreteTwinQ expectation follow updates_due Moments
        chosen_entries BoxActions DiscreteActions make_actions""",
    ("pvn_bidomain", "pvn_sureal"): "Critic fresh_features critic_step two_domain_losses",
}


@pytest.mark.parametrize("scripts, name", [(pair, name) for pair, names in REPEATED.items() for name in names.split()])
def test_repeated_pieces_are_the_same(scripts, name):
    original, repeated = (inspect.getsource(eval(name, vars(importlib.import_module(script)))) for script in scripts)
    assert original.replace("Dreamer", "PlaNet") == repeated.replace("Dreamer", "PlaNet")
