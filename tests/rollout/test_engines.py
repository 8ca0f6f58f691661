"""All of the engines that needs no vLLM."""

import math
import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from rlfuse.config import ModelSection, RolloutSection, build_config
from rlfuse.rollout._checkpoint import load_skeleton
from rlfuse.rollout._records import Prompt, Sampling
from rlfuse.rollout._vllm import CheckpointFormat, completion, isolated
from rlfuse.rollout._worker import make_sampler
from rlfuse.train import fit
from support.tiny_models import save_checkpoint, tiny_model

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("key", ["tensor_parallel_size", "gpu_memory_utilization"])
def test_vllms_keys_need_vllm(key):
    settings = {f"rollout.{key}": 2 if key == "tensor_parallel_size" else 0.5}
    build_config(settings | {"rollout.engine": "vllm"})
    with pytest.raises(ValueError, match=rf"^rollout\.{key} needs rollout\.engine=vllm"):
        build_config(settings)


def test_the_missing_extra_is_named_before_anything_starts(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("rlfuse.train._actors.ray_cluster", None)
    settings = {"model.path": save_checkpoint(tmp_path), "run.dir": tmp_path / "run"}
    with pytest.raises(ImportError, match=r"install rlfuse\[vllm\]"):
        fit(settings | {"rollout.engine": "vllm"})
    assert not (tmp_path / "run").exists()


def test_the_transformers_sampler_computes_in_the_models_dtype(tmp_path):
    def logprob(dtype):
        model = ModelSection(path=save_checkpoint(tmp_path), dtype=dtype)
        sampler = make_sampler(model, RolloutSection(), device="cpu")
        sampler.load_weights({"model.norm.weight": torch.full([32], 2.0).numpy()})
        greedy = Sampling(max_new_tokens=1, temperature=0)
        return sampler.sample([Prompt([5, 6, 7], 1, seed=0)], greedy)[0][0].logprobs[0]

    assert 1e-5 < abs(logprob("bfloat16") - logprob("float32")) < 0.1


def test_a_logprob_that_vllm_does_not_give_is_nan():
    def given(token, logprob):
        return {token: SimpleNamespace(logprob=logprob)}

    logprobs = [given(5, -1.5), None, given(9, -2.0), given(8, -math.inf)]
    output = SimpleNamespace(token_ids=(5, 6, 7, 8, 9), logprobs=logprobs, finish_reason="length")
    assert completion(output).logprobs == pytest.approx([-1.5] + [math.nan] * 4, nan_ok=True)
    output.logprobs = None
    assert completion(output).logprobs == pytest.approx([math.nan] * 5, nan_ok=True)


def saved(model, folder):
    """Return the checkpoint's tensors, and the model that the vLLM sampler makes of it."""
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), load_skeleton(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_parameters_become_the_checkpoints_tensors(tmp_path, family):
    model = tiny_model(family).requires_grad_(False)
    stored, skeleton = saved(model, tmp_path)
    converted = CheckpointFormat(skeleton, stored).convert(dict(model.named_parameters()))
    torch.testing.assert_close(converted, stored, rtol=0, atol=0)


def test_a_stored_tied_head_follows_the_embedding_and_a_prefix_may_be_absent(tmp_path):
    stored, skeleton = saved(tiny_model("gpt2"), tmp_path)
    names = [name.removeprefix("transformer.") for name in stored]
    new = torch.ones(2)
    converted = CheckpointFormat(skeleton, [*names, "lm_head.weight"]).convert(
        {"transformer.wte.weight": new}
    )
    torch.testing.assert_close(converted, {"wte.weight": new, "lm_head.weight": new})
    with pytest.raises(ValueError, match=r"the checkpoint lacks transformer\.wpe\.weight"):
        CheckpointFormat(skeleton, set(names) - {"wpe.weight"})


def test_neither_vllm_nor_its_children_see_our_triton_kernels(monkeypatch):
    def child_sees():
        code = "import importlib.util as u; print(u.find_spec('triton_kernels') is not None)"
        return subprocess.check_output([sys.executable, "-S", "-c", code], text=True) == "True\n"

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", ["", str(ROOT), str(ROOT / "tests")])
    with patch.dict(os.environ, PYTHONPATH=str(ROOT), VLLM_HOST_IP="0.0.0.0"):
        os.environ.pop("PYTHONSAFEPATH", None)
        assert child_sees()
        with isolated():
            assert not child_sees()
            assert PathFinder.find_spec("triton_kernels") is None
            assert sys.path == [str(ROOT / "tests")]
            assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
        assert "PYTHONSAFEPATH" not in os.environ
