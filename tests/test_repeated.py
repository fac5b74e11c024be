"""A piece that scripts repeat is the same word for word, so it is tested once and a diff shows only what differs."""

import importlib
import inspect

import pytest

REPEATED = {
    ("dreamer", "planet"): """Output mlp kl_divergence RSSM open_loop open_loop_error one_hot_max learn
        update_from_replay Moments VectorCodec is_image by_name Observations BoxActions DiscreteActions
        make_actions Replay make_replay
        as_tensors blank_obs make_env film export train Gaussian.sample WorldModel.track WorldModel.reward_units
        WorldModel.reward WorldModel.continues ImageCodec.prepare ImageCodec.decode Player.reset Player.decide
        Player.play""",
    ("dreamer", "dreamer_v3"): """open_loop open_loop_error lambda_return reach_weights Policy learn update_from_replay
        evaluate Moments is_image by_name Observations BoxActions DiscreteActions make_actions Replay make_replay
        make_row as_tensors blank_obs Player ActionRepeat make_env film export RSSM.observe RSSM.observe_step
        WorldModel.reward_units Gaussian.log_prob ImageCodec.prepare ImageCodec.decode ImageCodec.loss""",
    ("dagger", "ctdagger"): """shift aggregate mlp expert_share evaluate score BoxActions Replay make_replay make_env
        film Player.reset Player.step Player.decide Player.play""",
    ("dagger", "gail"): "BoxActions DiscreteActions make_env Expert.label Expert.import_function Expert.ask_program",
    ("dagger", "sac_rnn"): "BoxActions make_env",
    ("dreamer", "sac_rnn"): "Moments",
    ("sac_rnn", "diayn"): """mlp Gaussian TwinQ follow updates_due Moments chosen_entries flat BoxActions make_actions
        make_env""",
    ("pvn_bidomain", "pvn_sureal"): "Critic fresh_features critic_step two_domain_losses",
}


@pytest.mark.parametrize("scripts, name", [(pair, name) for pair, names in REPEATED.items() for name in names.split()])
def test_repeated_pieces_are_the_same(scripts, name):
    original, repeated = (inspect.getsource(eval(name, vars(importlib.import_module(script)))) for script in scripts)
    assert original.replace("Dreamer", "PlaNet") == repeated.replace("Dreamer", "PlaNet")
