"""Small seeded TRL runs, alone and on two ranks."""

import contextlib
import copy
import os
from unittest import mock

import torch
import trl
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from peft import get_peft_model
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, TrainerCallback
from trl.kernels import ChunkedLogProbFunction

import rlfuse
from rlfuse.integrations.trl import ADPOConfig, ADPOTrainer, GRPOTrainer
from rlfuse.models import causal_lm
from support.tiny_models import VOCAB, grouped_batch, own_scores

PROMPTS = ["1+1=", "What is 20+3?", "7*6", "Say a.", "abc", "12-4 is"]
PLAIN_SGD = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 1,
    "max_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "per_device_train_batch_size": 4,
}


def letters(completions, **_):
    return [sum(map(str.isalpha, text)) / 3 for text in completions]


def digits(completions, **_):
    return [None if "a" in text else float(sum(map(str.isdigit, text))) for text in completions]


def only_for(*prompts):
    """A reward that gives no advantage to the answers to any other prompt."""
    chosen = prompts

    def reward(prompts, completion_ids, **_):
        pairs = zip(prompts, completion_ids, strict=True)
        return [sum(ids) / 100 * (prompt in chosen) for prompt, ids in pairs]

    return reward


def neighbours(token):
    """A sampler's kept set, which depends on the token alone so that a replay can find it."""
    return [(token + step) % VOCAB for step in range(1 + token % 5)]


def with_sampling_mask(cls):
    """Stands in for vLLM, the one sampler from which TRL takes kept sets."""

    class Masked(cls):
        def _generate_single_turn(self, *args, **kwargs):
            ids, logprobs, _ = super()._generate_single_turn(*args, **kwargs)
            return ids, logprobs, [[neighbours(token) for token in row] for row in ids]

    return Masked


def make_trainer(cls, checkpoint, folder, rewards=letters, masked=False, **options):
    own = "peft_config", "sample_below", "objective", "processing_class"
    keywords = {name: options.pop(name) for name in own & options.keys()}
    config = ADPOConfig if issubclass(cls, ADPOTrainer) else trl.GRPOConfig
    defaults = {
        **PLAIN_SGD,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": 0.8,
        "generation_kwargs": {"sequence_bias": [[[2], 2.5]]},  # answers of many lengths
    }
    data = Dataset.from_dict({"prompt": PROMPTS})
    args = config(str(folder), **defaults | options)
    cls = with_sampling_mask(cls) if masked else cls
    return cls(checkpoint, rewards, args, data, data.select([0, 1]), **keywords)


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def train(trainer, **options):
    """The change in the weights, and the logged metrics less the timings."""
    before = weights(trainer.model)
    trainer.train(**options)
    change = {name: p - before[name] for name, p in weights(trainer.model).items()}
    steps = [log for log in trainer.state.log_history if "loss" in log]
    return change, [{k: v for k, v in log.items() if "time" not in k} for log in steps]


def assert_same_change(ours, theirs):
    largest = max(x.abs().max() for x in theirs.values())
    assert largest > 1e-3
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4 * largest)


def assert_same_run(ours, theirs):
    assert_same_change(ours[0], theirs[0])
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def scored_tokens(model, with_gradient=False):
    """How many tokens each pass computes, other than the sampler's."""
    counts, sampling = [], [True]

    def note_cache(_module, _args, keywords):
        sampling[:] = [keywords.get("use_cache")]

    def count(_module, args):
        if not sampling[0] and (torch.is_grad_enabled() or not with_gradient):
            counts.append(args[0].numel())

    with (
        causal_lm(model).base_model.register_forward_pre_hook(note_cache, with_kwargs=True),
        model.get_input_embeddings().register_forward_pre_hook(count),
    ):
        yield counts


class Recorder(TrainerCallback):
    """Keeps each optimizer step's rows, from every rank."""

    def __init__(self, trainer):
        self.trainer, self.steps = trainer, []
        trainer.add_callback(self)

    def on_step_end(self, *_, **__):
        rows = [
            (
                batch["prompt_ids"][i][prompt != 0].tolist(),
                batch["completion_ids"][i][m != 0].tolist(),
            )
            for batch in self.trainer._buffered_inputs
            for i, (prompt, m) in enumerate(
                zip(batch["prompt_mask"], batch["completion_mask"], strict=True)
            )
        ]
        self.steps.append(gather_object(rows))


def scores_over_neighbours(model, ids, live, temperature):
    """Of right-padded rows."""
    kept = torch.tensor([[i in neighbours(token) for i in range(VOCAB)] for token in range(VOCAB)])
    logits = (model(ids).logits.roll(1, 1) / temperature).masked_fill(~kept[ids], -torch.inf)
    return logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0] * live


def replay_adpo(trainer, model, steps, masked):
    """Plain whole-batch ADPO with SGD on recorded rows: the change, the losses, and `anchor_kl`."""
    args, start = trainer.args, weights(model)
    anchor, window, losses, gaps = copy.deepcopy(model), [], [], []
    objective = rlfuse.ADPO(tau=args.tau, beta_anchor_kl=args.beta_anchor_kl)
    for step, rows in enumerate(steps):
        prompts, answers = zip(*rows, strict=True)
        ids = pad_sequence([torch.tensor(p + a) for p, a in rows], batch_first=True)
        column = torch.arange(ids.shape[1])
        real = column < torch.tensor([[len(p + a)] for p, a in rows])
        live = real & (column >= torch.tensor([[len(p)] for p in prompts]))
        texts = trainer.processing_class.batch_decode(list(answers), skip_special_tokens=True)
        if args.anchor_update_mode == "on_policy" and step % args.num_iterations == 0:
            anchor = copy.deepcopy(model)
        scores = [
            scores_over_neighbours(m, ids, live, args.temperature)
            if masked
            else own_scores(m, ids, real, live, args.temperature)[0]
            for m in (model, anchor)
        ]
        groups = [tuple(p) for p in prompts]
        out = rlfuse.adpo_loss(
            *scores, torch.tensor(letters(texts)), groups, live, objective=objective
        )
        model.zero_grad()
        out.loss.backward()
        torch.optim.SGD(model.parameters(), args.learning_rate).step()
        losses.append(out.loss.item())
        gaps.append(out.metrics["anchor_kl"].item())
        window = [*window, gaps[-1]][-10:]
        if args.anchor_update_mode == "ema":
            for a, p in zip(anchor.parameters(), model.parameters(), strict=True):
                a.data = args.ema_alpha * a.data + (1 - args.ema_alpha) * p.data
        full = args.anchor_update_mode == "kl_triggered" and len(window) == 10
        if full and sum(window) / 10 > args.kl_threshold:
            anchor, window = copy.deepcopy(model), []
    return {name: p - start[name] for name, p in weights(model).items()}, losses, gaps


def check_adpo(checkpoint, folder, **options):
    """Returns each step's `anchor_kl`."""
    trainer = make_trainer(ADPOTrainer, checkpoint, folder, **options)
    model, recorder = AutoModelForCausalLM.from_pretrained(checkpoint), Recorder(trainer)
    if options.get("peft_config"):
        model = get_peft_model(model, options["peft_config"])
        model.load_state_dict(trainer.model.state_dict())
    change, logs = train(trainer)
    expected, losses, gaps = replay_adpo(trainer, model, recorder.steps, options.get("masked"))
    assert_same_change(change, expected)
    logged = [[log[name] for log in logs] for name in ("loss", "adpo/anchor_kl")]
    torch.testing.assert_close(logged, [losses, gaps], rtol=1e-3, atol=1e-4)
    return logged[1]


def check_grpo(checkpoint, folder, subclass=lambda cls: cls, **options):
    """Returns the tokens of each of our passes that has a backward."""
    trainer = make_trainer(subclass(GRPOTrainer), checkpoint, folder, **options)
    with scored_tokens(trainer.model, with_gradient=True) as tokens:
        ours = train(trainer)
    theirs = train(make_trainer(subclass(trl.GRPOTrainer), checkpoint, folder, **options))
    assert_same_run(ours, theirs)
    return tokens


def check_sharded(rank, checkpoint, folder, version):
    """Rank 0 skips all its rows. accelerate has no FSDP on the CPU, so this shards by hand."""
    ids, masks, _, advantages = grouped_batch(seed=rank)
    inputs = {"advantages": rank * advantages[:, 0], "num_items_in_batch": torch.tensor(32)}
    for name, x in {"ids": ids, "mask": masks["attention_mask"]}.items():
        inputs[f"prompt_{name}"], inputs[f"completion_{name}"] = x[:, :9], x[:, 9:]
    ours, theirs = (make_trainer(cls, checkpoint, folder) for cls in (GRPOTrainer, trl.GRPOTrainer))
    layers = ours.model.model.layers
    if version == 2:
        for module in (*layers, ours.model):
            fully_shard(module, reshard_after_forward=True)
    else:
        policy, ours.is_fsdp_enabled = ModuleWrapPolicy({type(layers[0])}), True
        ours.model = FSDP1(
            ours.model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device("cpu")
        )

    def backward(trainer):
        trainer.current_gradient_accumulation_steps = 1
        trainer.compute_loss(trainer.model.train(), inputs).backward()

    backward(theirs)
    with mock.patch.object(ChunkedLogProbFunction, "apply", side_effect=AssertionError):
        backward(ours)
    with FSDP1.summon_full_params(ours.model, with_grads=True):
        for sharded, plain in zip(ours.model.parameters(), theirs.model.parameters(), strict=True):
            found = sharded.grad.full_tensor() if version == 2 else sharded.grad
            expected = theirs.accelerator.reduce(plain.grad, "mean")
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours._metrics, theirs._metrics, rtol=1e-4, atol=1e-5)


def main(rank, folder, checkpoint):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # Six rows a rank, so that one group lies across both.
    options = {"per_device_train_batch_size": 3, "ddp_backend": "gloo"}
    check_grpo(checkpoint, folder, beta=0.1, num_iterations=2, epsilon=0.02, **options)
    # A rank has one group, so that it skips all its rows in some steps while the other doesn't.
    skipping = {"rewards": only_for(*PROMPTS[:3]), "per_device_train_batch_size": 2}
    tokens = check_grpo(checkpoint, folder, **options | skipping)
    assert any((a == 1) != (b == 1) for a, b in zip(*gather_object([tokens]), strict=True))
    check_adpo(checkpoint, folder, anchor_update_mode="ema", ema_alpha=0.6, **options)
    for version in (1, 2):
        check_sharded(rank, checkpoint, folder, version)
    assert PartialState().num_processes == 2
