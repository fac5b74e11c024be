"""The choice of precision, and what else common/speed.py sets."""

import platform
import resource
import signal

import pytest
import torch
from scripts import DIFFUSION_POLICY, DREAMER, NATURE, TDMPC2, TOY, WORLD_MODELS, assert_same_run, only, same_weights
from torch import nn

import common

WITH_PRECISION = [*WORLD_MODELS, NATURE, TDMPC2, DIFFUSION_POLICY]


@pytest.mark.parametrize(
    "asked, device, has_bf16, width, rows, bf16",
    [
        ("auto", "cpu", True, 512, 256, True),
        ("auto", "cpu", False, 512, 256, False),
        ("auto", "cpu", True, 64, 100_000, False),  # narrow layers, however much they do
        ("auto", "cpu", True, 512, 16, False),
        ("auto", "cuda", True, 512, 256, False),
        ("float32", "cpu", True, 512, 256, False),
        ("bf16", "cpu", False, 64, 16, True),
    ],
)
def test_bf16_is_taken_for_wide_layers_on_a_processor_that_has_it(
    monkeypatch, asked, device, has_bf16, width, rows, bf16
):
    monkeypatch.setattr(common.speed, "cpu_has_bf16", lambda: has_bf16)
    assert common.pick_precision(asked, device, nn.Linear(width, width), rows).bf16 == bf16


@only(WITH_PRECISION)
def test_a_run_that_chose_bf16_says_so_and_resumes_exactly(script, monkeypatch, capsys):
    monkeypatch.setattr(common.speed, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(common.speed, "ENOUGH", 0)
    flags = "--total-timesteps 30 --eval-every 0 --eval-episodes 1"
    script.train(f"{flags} --run-dir whole")
    assert "Updates run in bf16" in capsys.readouterr().err

    checkpoint = common.Run.checkpoint

    def stop_at_20(run):
        if run.step == 20:
            signal.raise_signal(signal.SIGTERM)
        checkpoint(run)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common.Run, "checkpoint", stop_at_20)
        script.train(flags)
    script.train(flags)
    assert_same_run("run", "whole")

    script.train(f"{flags} --run-dir plain --precision float32")
    assert not same_weights("run/last.pt", "plain/last.pt")


def test_a_cpu_does_not_compile_an_unrolled_loop(monkeypatch):
    monkeypatch.delattr(torch, "compile")
    with pytest.warns(UserWarning, match="--compile is left out"):
        assert DREAMER.train("--compile --total-timesteps 20")["steps"] == 20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that returns the memory")
def test_a_large_tensors_memory_is_used_again():
    TOY.train("--total-timesteps 1")
    for _ in range(3):
        torch.ones(2**24)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        torch.ones(2**24)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 3 * 2**14  # each tensor has 2**14 pages


@pytest.mark.parametrize("count", [1, 2, 21, 64, 1000])
@only([TDMPC2, NATURE])
def test_the_percentiles_are_torchs(script, count):
    values = torch.randn(count)
    expected = values.quantile(torch.tensor([0.05, 0.95]))
    torch.testing.assert_close(torch.stack(script.module.percentiles(values)), expected)
