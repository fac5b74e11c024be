"""A piece that scripts repeat is the same word for word, so it is tested once and a diff shows only what differs."""

import importlib
import inspect

import pytest

REPEATED = {
    ("dreamer", "planet"): """Output mlp kl_divergence open_loop open_loop_error one_hot_max has_camera
        RSSM.__init__ RSSM.advance RSSM.prior RSSM.posterior RSSM.imagine_step RSSM.observe_step
        Moments RewardMoments VectorCodec Observations Replay.__init__ Replay.add Replay.newest make_replay
        Gaussian.sample WorldModel.track WorldModel.reward_units held_or_random WorldModel.has_signal
        WorldModel.reward WorldModel.continues ImageCodec.prepare ImageCodec.decode""",
    ("dreamer", "dreamer_v3"): """open_loop open_loop_error lambda_return reach_weights Policy learn
        held_or_random WorldModel.has_signal update_from_replay nothing_carried Dreamer.anneal Replay.read
        Moments RewardMoments Observations Replay.add make_replay
        Replay.__init__ Replay.newest make_row make_player RSSM.observe RSSM.observe_step
        WorldModel.reward_units Gaussian.log_prob ImageCodec.prepare ImageCodec.decode ImageCodec.loss""",
    **{("planet", other): "action_repeat_for" for other in ("dreamer", "dreamer_v3", "dreamer_v3_nature", "tdmpc2")},
    ("dagger", "ctdagger"): "shift aggregate mlp expert_share hear make_player Replay make_replay",
    ("dreamer", "sac_rnn"): "Moments.track Moments.standardise",
    ("sac_rnn", "diayn"): "mlp Categorical TwinQ DiscreteTwinQ expectation follow updates_due Moments chosen_entries",
    ("diayn", "rlpd"): "follow updates_due Moments.std Moments.standardise",
    ("rlpd", "dreamer_v3_nature"): "Moments",
    ("rlpd", "fql"): "linear EnsembleLinear EnsembleNorm follow updates_due",
    ("diffusion_critic", "fql"): "Units.fit Units.inherit Units.standardise",
    ("pvn_bidomain", "pvn_sureal"): "Critic fresh_features critic_step two_domain_losses",
}


@pytest.mark.parametrize("scripts, name", [(pair, name) for pair, names in REPEATED.items() for name in names.split()])
def test_repeated_pieces_are_the_same(scripts, name):
    original, repeated = (inspect.getsource(eval(name, vars(importlib.import_module(script)))) for script in scripts)
    assert original.replace("Dreamer", "PlaNet") == repeated.replace("Dreamer", "PlaNet")
