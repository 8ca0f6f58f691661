"""No code mixes a GPU's tensors with the host's, or waits for the GPU often. No GPU is used."""

import pytest
import torch

import rlfuse
from rlfuse import models
from rlfuse.config import ModelSection, RolloutSection
from rlfuse.rollout import Prompt, Sampling, make_sampler
from support import learner_ranks
from support.accuracy import assert_same, run
from support.batches import THETA, HeadBatch
from support.calls import OPS, leaf_of
from support.learners import episodes, group, learner_of, replayed
from support.simulated_gpu import DEVICE, HOST, moved, simulated_gpu
from support.tiny_models import branching_batch, gradients, save_checkpoint, tiny_model

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    save_checkpoint(folder / "model")
    save_checkpoint(folder / "teacher", tiny_model("gemma2", hidden_size=24))
    return folder


def test_the_simulation_refuses_and_counts_what_torch_would():
    with simulated_gpu() as gpu:
        here, there = torch.ones(3), torch.ones(3, device=DEVICE, requires_grad=True)
        for mistake in (lambda: here * there, lambda: here[there.long()], there.detach().numpy):
            with pytest.raises((RuntimeError, TypeError), match="GPU"):
                mistake()
        (there * here[0]).sum().backward()
        here.to(DEVICE, non_blocking=True)
        assert (there.grad.device, gpu.syncs) == (DEVICE, [])
        assert [here.to(DEVICE).cpu().device, there[0].item(), len(there[there > 0])] == [
            HOST,
            1,
            3,
        ]
        assert len(gpu.syncs) == 4


SPARSE = {
    "sampled": lambda x, h: [
        rlfuse.linear_logprobs(x, h.weight, h.targets, sample_below=THETA).logprobs
    ],
    "support": lambda x, h: [
        rlfuse.linear_logprobs(x, h.weight, h.targets, support=h.targets[..., None]).logprobs
    ],
}


@pytest.mark.parametrize("name", OPS | SPARSE)
def test_ops(name):
    def results(h):
        torch.manual_seed(0)
        return run(
            lambda x: (OPS | SPARSE)[name](x, h), h.hidden if name in SPARSE else leaf_of(name, h)
        )

    h = HeadBatch.peaked() if name in SPARSE else HeadBatch.random()
    with simulated_gpu():
        ours = results(moved(h, DEVICE))
        assert {x.device for x in ours} == {DEVICE}
    assert_same(ours, results(h), scale=1)


def test_a_chunks_rows_are_aligned_for_tensor_cores(monkeypatch):
    def watched(*operands, out):
        strides.append(out.stride(0))
        return mm(*operands, out=out)

    h, mm, strides = HeadBatch.random(vocabulary=67), torch.mm, []
    monkeypatch.setattr(torch, "mm", watched)
    with simulated_gpu():
        h = moved(h, DEVICE)
        rlfuse.linear_logprobs(h.hidden, h.weight, h.targets)
    assert strides == [72]


def test_a_tree_attends_without_cudnn_and_leaves_the_setting_alone(monkeypatch):
    def watched(*args, **options):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **options)

    attend, seen = torch.nn.functional.scaled_dot_product_attention, set()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    ids, masks, _, _ = branching_batch()
    models.score(tiny_model(), ids, **masks, groups="auto").logprobs.sum().backward()
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("groups", [None, "auto"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_models(family, groups):
    def results(device):
        model = tiny_model(family).to(device)
        ids, masks, _, advantages = (moved(x, device) for x in branching_batch())
        out = models.policy_loss(model, ids, None, advantages, **masks, groups=groups)
        return list(gradients(model, out.loss).values())

    with simulated_gpu():
        ours = results(DEVICE)
    assert_same(ours, results(HOST), scale=1)


@pytest.mark.parametrize(
    "case", ["dapo", "gspo", "ppo", "adpo", "lora", "distill", "distill_sampled"]
)
def test_learners(folder, case):
    def norms(device):
        learner = learner_ranks.make(folder, case, device=str(device))
        updates = [learner.update(groups) for groups in (episodes(), replayed())]
        assert all(array.size for array in learner.weights().values())
        learner.save(folder / case)
        return [update.grad_norm for update in updates]

    with simulated_gpu():
        ours = norms(DEVICE)
    assert ours == pytest.approx(norms(HOST), rel=1e-3)


@pytest.mark.parametrize("rows", [1, 2], ids=["rows", "trees"])
@pytest.mark.parametrize("keys", [{}, {"sample_below": THETA, "dtype": "bfloat16"}], ids=str)
def test_a_micro_batch_waits_for_the_device_three_times_at_most(folder, rows, keys):
    def syncs(micro_batches):
        gpu.syncs.clear()
        learner.update([group(1, 0)] * (micro_batches * rows // 2))
        return list(gpu.syncs)

    with simulated_gpu() as gpu:
        learner = learner_of(folder / "model", str(DEVICE), micro_batch_rows=rows, **keys)
        _, few, more = syncs(2), syncs(2), syncs(4)
    assert 0 < len(more) - len(few) <= 2 * 3, more


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_p": 0.8, "with_support": True}])
def test_the_sampler(tmp_path, family, options):
    def answers(device):
        sampler = make_sampler(model, RolloutSection(), device=str(device))
        sampler.sleep()
        sampler.load_weights(learner_of(model.path, lora_rank=2).weights())
        prompts = [Prompt([5, 6, 7], 6, seed=0), Prompt([5, 9], 2, seed=1)]
        groups = sampler.sample(prompts, Sampling(max_new_tokens=20, **options))
        return [one.tokens for group in groups for one in group]

    model = ModelSection(path=save_checkpoint(tmp_path, tiny_model(family)), lora_rank=2)
    with simulated_gpu():
        ours = answers(DEVICE)
    assert ours == answers(HOST)
