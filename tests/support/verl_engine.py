"""Steps of top-k distillation in verl's own FSDP engine, and what two gloo ranks check of them."""

import ast
import contextlib
import types
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import verl
from tensordict import TensorDict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from verl.models.transformers import dense_common
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils, ulysses
from verl.utils.experimental import torch_functional as fused
from verl.utils.kernel import linear_cross_entropy as parallel
from verl.utils.metric import Metric
from verl.workers.config import ActorConfig, DistillationLossConfig, FSDPEngineConfig
from verl.workers.engine.fsdp import transformer_impl

from rlfuse.integrations.verl import _patch, _plugin
from support.host_batches import assert_same
from support.tiny_models import VOCAB, tiny_model

Engine = transformer_impl.FSDPEngineWithLMHead
PROMPTS, RESPONSES, K = [3, 5, 1], [6, 2, 4], 12


@contextlib.contextmanager
def patched():
    """The patch's heads and engine, undone afterwards."""
    seams = [
        (fused.FusedLinearForPPO, "forward"),
        (parallel, "linear_cross_entropy"),
        (Engine, "forward_step"),
        (Engine, "prepare_model_outputs"),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name in seams:
            stack.enter_context(patch.object(owner, name, getattr(owner, name)))
        _patch._patch_head(_plugin._HOST, fused)
        for module in (parallel, transformer_impl):
            _patch.patch_or_leave(_plugin._HOST, module.__name__, module)
        yield


def make_batch(**flags):
    """As verl's teacher sends it: int32 ids, and zeros at each sequence's last position."""
    torch.manual_seed(1)
    lengths = [p + r for p, r in zip(PROMPTS, RESPONSES, strict=True)]

    def nested(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    ids = [torch.randint(3, VOCAB, (n,)) for n in lengths]
    teacher = [(2 * torch.randn(n - 1, VOCAB)).log_softmax(1).topk(K) for n in lengths]
    last_row = partial(torch.nn.functional.pad, pad=(0, 0, 0, 1))
    fields = {
        "input_ids": ids,
        "position_ids": map(torch.arange, lengths),
        "prompts": (x[:n] for x, n in zip(ids, PROMPTS, strict=True)),
        "responses": (x[n:] for x, n in zip(ids, PROMPTS, strict=True)),
        "response_mask": (torch.arange(n) != 2 for n in RESPONSES),
        "old_log_probs": (0.3 * torch.randn(n) - 4.6 for n in RESPONSES),
        "advantages": map(torch.randn, RESPONSES),
        "teacher_ids": (last_row(x.indices.int()) for x in teacher),
        "teacher_logprobs": (last_row(x.values) for x in teacher),
    }
    batch = TensorDict({key: nested(rows) for key, rows in fields.items()}, batch_size=[3])
    counts = {"dp_size": 1, "batch_num_tokens": 10, "global_batch_size": 3}
    tensordict_utils.assign_non_tensor(
        batch, temperature=0.7, distillation_use_topk=True, **counts, **flags
    )
    return batch


def make_loss(**options):
    options = {"use_policy_gradient": False, "log_prob_min_clamp": None, **options}
    loss = DistillationLossConfig(loss_mode="forward_kl_topk", topk=K, **options)
    actor = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True, entropy_coeff=0.1)
    config = types.SimpleNamespace(distillation_loss=loss)
    return partial(distillation_ppo_loss, config=actor, distillation_config=config)


def step(backend, loss=None, cls=Engine, wrap=lambda x: x, sequence_parallel=False, **flags):
    """The loss, the metrics and the gradients. Without a `backend`, verl forms the logits."""
    model = tiny_model()
    if backend:
        forward = getattr(dense_common, f"forward_with_{backend}_backend")
        model.__class__ = type("Fused", (type(model),), {"forward": forward})
    engine = cls.__new__(cls)  # Its constructor needs a GPU.
    vars(engine).update(
        module=wrap(model),
        engine_config=FSDPEngineConfig(),
        compute_entropy_from_logits=transformer_impl.verl_F.entropy_from_logits,
        get_data_parallel_group=lambda: None,
        pad_to_length=False,
        use_ulysses_sp=sequence_parallel,
        ulysses_sequence_parallel_size=2 if sequence_parallel else 1,
        _autocast_dtype=torch.float32,
    )
    batch = make_batch(use_fused_kernels=bool(backend), **flags)
    with patch.object(transformer_impl, "get_device_id", lambda: "cpu"):
        value, output = engine.forward_step(batch, loss or make_loss(), forward_only=False)
    value.backward()
    metrics = {
        key: float(x.aggregate() if isinstance(x, Metric) else x)
        for key, x in output["metrics"].items()
    }
    gradients = [getattr(x.grad, "to_local", x.grad.clone)() for x in engine.module.parameters()]
    return value.detach(), metrics, gradients


def check_sharded_engines():
    """Pure distillation, where the loss uses none of the outputs that FSDP watches."""
    mesh = init_device_mesh("cpu", (2,))

    def fsdp2(model):
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    fsdp1 = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    ulysses.set_ulysses_sequence_parallel_group(dist.group.WORLD)
    for wrap in (fsdp1, fsdp2):
        options = {"wrap": wrap, "sequence_parallel": True, "distillation_only": True}
        theirs = step(None, make_loss(use_task_rewards=False), **options)
        with patched():
            assert_same(step("torch", make_loss(use_task_rewards=False), **options), theirs)


class _GatherSequence(torch.autograd.Function):
    """What Megatron's sequence parallelism does before the head."""

    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        total = grad.clone()
        dist.all_reduce(total)
        return total.chunk(2)[dist.get_rank()]


def megatron_output_processor():
    """verl's function alone, since the rest of its module needs Megatron."""
    source = Path(verl.__file__).parent / "models/mcore/model_forward_fused.py"
    tree = ast.parse(source.read_text())
    tree.body = [x for x in tree.body if getattr(x, "name", "") == "fused_output_processor"]
    names = {
        "CausalLMOutputForPPO": dense_common.CausalLMOutputForPPO,
        "linear_cross_entropy": parallel.linear_cross_entropy,
        "gather_from_sequence_parallel_region": _GatherSequence.apply,
        "has_config_logger_enabled": lambda config: False,
        "parallel_state": types.SimpleNamespace(
            get_tensor_model_parallel_group=lambda: dist.group.WORLD
        ),
    }
    exec(compile(tree, source, "exec"), names)
    return names["fused_output_processor"]


def check_megatron_head(rank):
    torch.manual_seed(0)
    hidden, weight, upstream = torch.randn(10, 1, 16), torch.randn(64, 16), torch.randn(2, 10)
    labels = torch.randint(64, (1, 10))

    def results(logprobs, entropy, *leaves):
        loss = (torch.stack([logprobs, entropy]) * upstream).sum()
        return [logprobs, entropy, *torch.autograd.grad(loss, leaves)]

    x, w = (leaf.double().requires_grad_() for leaf in (hidden, weight))
    log_p = (x[:, 0] @ w.T / 0.7).log_softmax(1)
    *scores, dx, dw = results(log_p[range(10), labels[0]], -(log_p.exp() * log_p).sum(1), x, w)

    x, w = (leaf.chunk(2)[rank].clone().requires_grad_() for leaf in (hidden, weight))
    with patched():
        out = megatron_output_processor()(
            hidden_states=x,
            output_layer=None,
            output_weight=w,
            labels=labels,
            context=types.SimpleNamespace(temperature=0.7),
            config=types.SimpleNamespace(sequence_parallel=True),
        )
    expected = [*scores, dx.chunk(2)[rank], dw.chunk(2)[rank]]
    for ours, exact in zip(results(out.log_probs, out.entropy, x, w), expected, strict=True):
        assert ours.shape == exact.shape
        assert (ours - exact).norm() < 1e-5 * exact.norm()
