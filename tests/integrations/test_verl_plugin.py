import dataclasses
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from verl.trainer.ppo import core_algos

from rlfuse.integrations.verl import _patch, _plugin
from support import verl_worker
from support.host_batches import assert_same

TESTS = str(Path(verl_worker.__file__).parents[1])


def python(*arguments, **env):
    env = {**os.environ, "PYTHONPATH": TESTS, "RAY_ADDRESS": "", **env}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=TESTS, env=env, capture_output=True, text=True, timeout=400)


def test_only_the_patch_puts_our_kernels_in_a_ray_actor(tmp_path):
    env = {"RLFUSE_VERL_PATCH": "1", "RLFUSE_SAMPLE_BELOW": str(verl_worker.SAMPLE_BELOW)}
    done = python("-m", "support.verl_worker", tmp_path / "out.pt", **env)
    assert done.returncode == 0, done.stderr
    patched, plain = torch.load(tmp_path / "out.pt"), verl_worker.run_calls()
    assert patched.keys() == plain.keys()

    (*scores, sampled), (*expected, exact) = patched.pop("wide head")[0], plain["wide head"][0]
    assert_same(scores, expected)
    assert sampled[0].any(1).sum() < exact[0].any(1).sum() / 2
    assert (sampled[0] - exact[0]).norm() < 0.25 * exact[0].norm()

    for name, (result, ran_ours) in patched.items():
        assert ran_ours, name
        assert not plain[name][1], name
        assert_same(result, plain[name][0], name)


def test_installing_adds_names_and_replaces_none():
    for registry in (core_algos.POLICY_LOSS_REGISTRY, core_algos.ADV_ESTIMATOR_REGISTRY):
        for name, function in registry.items():
            assert function.__module__.startswith("rlfuse") == name.startswith("rlfuse_")


def test_imports_load_nothing_more_and_a_moved_seam_stops_the_patch():
    script = """
import sys, rlfuse, rlfuse.integrations.liger, rlfuse.integrations.openrlhf
assert not {"verl", "trl", "liger_kernel", "openrlhf", "transformers", "ray"} & set(sys.modules)
import os, verl
assert "rlfuse.integrations.verl._plugin" in sys.modules
assert "verl.trainer" not in sys.modules

verl.utils.torch_functional.logprobs_from_logits = lambda logits, labels, mask: None
os.environ["RLFUSE_VERL_PATCH"] = "1"
del sys.modules["rlfuse.integrations.verl._plugin"]
import rlfuse.integrations.verl._plugin
import verl.trainer.ppo.core_algos
"""
    last_line = python("-c", script).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError: rlfuse supports verl 0.9.1")
    assert "logprobs_from_logits takes (logits, labels, mask)" in last_line


def test_a_moved_seam_fails_our_names_only_when_they_are_used():
    registered = {}
    algos = SimpleNamespace(
        register_policy_loss=lambda name: lambda f: registered.setdefault(name, f),
        register_adv_est=lambda name_or_enum: lambda f: registered.setdefault(name_or_enum, f),
        compute_policy_loss_vanilla=lambda batch, config: None,
    )
    _plugin._register(algos)
    for name in ("rlfuse_vanilla", "rlfuse_grpo"):
        with pytest.raises(ImportError, match=r"supports verl 0\.9\.1.*takes \(batch, config\)"):
            registered[name](batch=None)


def test_an_older_verl_is_refused(monkeypatch):
    monkeypatch.setattr(_plugin, "_HOST", dataclasses.replace(_plugin._HOST, installed="0.9.0"))
    with pytest.raises(ImportError, match=r"supports verl 0\.9\.1, .* 0\.9\.0"):
        _plugin._refusal(core_algos)()


def test_the_head_is_exact_unless_a_threshold_is_set():
    hidden, weight = torch.randn(4, 8), torch.randn(4096, 8, requires_grad=True)
    logprobs, _ = _patch._head_forward(None, 0.1 * hidden, weight, torch.arange(4))
    assert torch.autograd.grad(logprobs.sum(), weight)[0].all()


@pytest.mark.parametrize("text", ["2**-12", "0", "1.5", "nan"])
def test_a_bad_threshold_is_an_error(monkeypatch, text):
    monkeypatch.setenv("RLFUSE_SAMPLE_BELOW", text)
    with pytest.raises(ValueError, match=r"RLFUSE_SAMPLE_BELOW must be a number in \(0, 1\]"):
        _plugin._install()


def test_a_threshold_without_fused_kernels_is_reported(monkeypatch):
    monkeypatch.setenv("RLFUSE_SAMPLE_BELOW", "0.001")
    with pytest.warns(UserWarning, match="RLFUSE_SAMPLE_BELOW is unused.*use_fused_kernels=True"):
        _patch.logprobs_from_logits(torch.zeros(1, 3, requires_grad=True), torch.tensor([0]))


def test_a_threshold_without_the_patch_stops_verl(monkeypatch):
    actions = []
    monkeypatch.setenv("RLFUSE_SAMPLE_BELOW", "0.001")
    monkeypatch.setattr(_patch, "when_imported", lambda name, action: actions.append(action))
    runpy.run_path(_plugin.__file__)
    with pytest.raises(ValueError, match="RLFUSE_SAMPLE_BELOW needs RLFUSE_VERL_PATCH=1"):
        actions[-1](core_algos)


def test_a_mistyped_switch_is_an_error(monkeypatch):
    monkeypatch.setenv("RLFUSE_VERL_PATCH", "yes")
    with pytest.raises(ValueError, match="RLFUSE_VERL_PATCH must be 0 or 1, got 'yes'"):
        _plugin._install()
