"""Calls that verl's workers make. `python -m support.verl_worker FILE` runs them in a Ray actor."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from tensordict import TensorDict

from rlfuse import backends
from support.host_batches import token_batch
from support.tiny_models import VOCAB, tiny_model

# Keeps too much of the small vocabulary for sampling to pay, and little of the wide one.
SAMPLE_BELOW = 2**-6
KL_NAMES = ["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "mse+", "k3+", "abs+"]


def calls():
    """Each reaches its function the way that verl's own code does."""
    from verl.models.transformers.dense_common import forward_with_torch_backend
    from verl.trainer.ppo import core_algos
    from verl.utils import tensordict_utils
    from verl.workers.config import FSDPEngineConfig
    from verl.workers.engine.fsdp import transformer_impl as engine
    from verl.workers.utils import losses

    b, model = token_batch(), tiny_model()
    wide = tiny_model(vocab_size=4096)
    logits, ids = 3 * torch.randn(20, VOCAB), torch.randint(VOCAB, (20,))

    def differentiated(function, x):
        leaf = x.clone().requires_grad_()
        out = function(leaf * 1)
        out.backward(torch.rand_like(out))
        return out.detach(), leaf.grad

    def head(model):
        out = forward_with_torch_backend(model, ids.view(2, 10), temperature=0.7, return_dict=True)
        loss = (out.log_probs + 0.3 * out.entropy).mean()
        grads = torch.autograd.grad(loss, [model.lm_head.weight, model.model.norm.weight])
        return out.log_probs.detach(), out.entropy.detach(), grads

    def engine_outputs(x, with_entropy):
        packed = torch.nested.nested_tensor_from_jagged(ids, torch.tensor([0, 7, 20]))
        batch = TensorDict({"input_ids": packed}, batch_size=[2])
        tensordict_utils.assign_non_tensor(batch, calculate_entropy=with_entropy)
        state = SimpleNamespace(
            engine_config=FSDPEngineConfig(entropy_checkpointing=True),
            compute_entropy_from_logits=entropy,
            _gather_and_unpad_packed=lambda values, pad_size: values,
        )
        arguments = {"input_ids_rmpad_rolled": ids, "temperature_rmpad": torch.full((20,), 0.7)}
        outputs = engine.FSDPEngineWithLMHead.prepare_model_outputs(
            state, SimpleNamespace(logits=x[None]), arguments | {"pad_size": 0}, batch, None
        )
        return torch.cat([nested.values() for nested in outputs.values()])

    def gae():
        mask = b.mask.long()
        out = core_algos.compute_gae_advantage_return(b.token_advantages, b.other, mask, 0.9, 0.8)
        return [x * mask for x in out]

    def kl(name):
        return lambda: differentiated(lambda x: losses.kl_penalty(x, b.old, name), 3 * b.logprobs)

    entropy = engine.verl_F.entropy_from_logits
    compiled = torch.compile(entropy, dynamic=True, backend="aot_eager")
    return {
        "logprobs": lambda: differentiated(lambda x: engine.logprobs_from_logits(x, ids), logits),
        "entropy": lambda: differentiated(entropy, logits.view(2, 10, VOCAB)),
        "compiled entropy": lambda: differentiated(compiled, logits),
        "chunked entropy": lambda: differentiated(
            lambda x: engine.verl_F.entropy_from_logits_with_chunking(x, chunk_size=8), logits
        ),
        "engine": lambda: differentiated(lambda x: engine_outputs(x, False), logits),
        "engine with entropy": lambda: differentiated(lambda x: engine_outputs(x, True), logits),
        "head": lambda: head(model),
        "wide head": lambda: head(wide),
        "gae": gae,
        **{f"kl {name}": kl(name) for name in KL_NAMES},
    }


def run_calls():
    """Each call's result, and whether it launched one of our kernels."""
    results = {}
    for name, call in calls().items():
        torch.manual_seed(0)
        with patch.object(backends, "select", wraps=backends.select) as select:
            results[name] = call(), select.called
    return results


class Worker:
    def run(self):
        return run_calls()


def main(path):
    import ray
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    from rlfuse.train._cluster import ray_cluster

    # As on a cluster that was started earlier, only verl's runtime_env can carry the variables.
    env_vars = get_ppo_ray_runtime_env()["env_vars"]
    del os.environ["RLFUSE_VERL_PATCH"], os.environ["RLFUSE_SAMPLE_BELOW"]
    with ray_cluster():
        worker = ray.remote(runtime_env={"env_vars": env_vars})(Worker).remote()
        torch.save(ray.get(worker.run.remote(), timeout=240), path)


if __name__ == "__main__":
    from support import verl_worker  # by name, so that the actor imports it too

    verl_worker.main(sys.argv[1])
