"""The head on a trained model's hidden states, whose softmax is peaked, unlike random weights'."""

from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace as Inputs

import torch
from torch import Tensor

import rlfuse
from works import linear
from works.base import DEVICE, ON_GPU, TINY, Contestant, Work, clipped_loss, ours, plain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THETA, TOP_P = 2**-12, 0.95
TRAINED = not (ON_GPU or TINY)  # Those runs are offline, and have other shapes than this model's.
SOURCE = "SmolLM2's 1,024 tokens" if TRAINED else "random peaked rows"
QUESTIONS = (
    "A bakery makes 48 rolls each morning and sells three quarters of them by noon. It sells half "
    "of the rest in the afternoon. How many rolls are left?",
    "A train covers 180 km in 2 hours, then 150 km in 3 hours. What is its average speed?",
    "Tickets cost $12 for adults and $7 for children. What do 3 adults and 5 children pay?",
    "A tank holds 600 litres and loses 15 litres an hour. How much is left after a day?",
    "A class of 32 has 6 more girls than boys. How many boys are in it?",
    "A shop cuts the price of an $80 coat by 25%, then adds 10% tax. What does the coat cost?",
    "A gardener plants 9 rows of 14 tulips, and one in six fails to grow. How many grow?",
    "A worker earns $18 an hour, and twice that after 8 hours. What is the pay for 11 hours?",
)
_SAVED = Path(__file__).parents[2] / ".benchmarks" / "hidden_states.pt"


@torch.no_grad()
def _sample_answers() -> tuple[Tensor, Tensor, Tensor]:
    """The model's own answers under top-p: the states before their tokens, its head, the tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    sampling = {"do_sample": True, "top_p": TOP_P, "top_k": 0, "max_new_tokens": linear.LENGTH}
    hidden, targets = [], []
    torch.manual_seed(0)
    while sum(map(len, targets)) < linear.ROWS * linear.LENGTH:
        question = QUESTIONS[len(targets) % len(QUESTIONS)] + " Think step by step."
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        ids, start = model.generate(**prompt, **sampling), prompt["input_ids"].shape[1]
        hidden.append(model.base_model(ids)[0][0, start - 1 : -1])
        targets.append(ids[0, start:])
    shape = linear.ROWS, linear.LENGTH
    states, tokens = (
        torch.cat(x)[: shape[0] * shape[1]].unflatten(0, shape) for x in (hidden, targets)
    )
    return states, model.lm_head.weight.detach(), tokens


def _peaked_inputs(rows: int) -> Inputs:
    """Random logits spread so widely that a few dozen tokens hold nearly all of the probability."""
    x = linear.make_inputs(rows)
    with torch.no_grad():
        hidden, weight = 6 * x.hidden, x.weight.detach()
        targets = torch.stack([(row @ weight.T).argmax(-1) for row in hidden])
    return linear.with_advantages(hidden, weight, targets)


def make_inputs(rows: int = linear.ROWS) -> Inputs:
    """More than `linear.ROWS` rows repeat the first."""
    if not TRAINED:
        return _peaked_inputs(rows)
    if not _SAVED.exists():
        _SAVED.parent.mkdir(exist_ok=True)
        torch.save(_sample_answers(), _SAVED)
    hidden, weight, targets = torch.load(_SAVED)
    times = rows // linear.ROWS
    return linear.with_advantages(hidden.repeat(times, 1, 1), weight, targets.repeat(times, 1))


def with_sets() -> Inputs:
    x = make_inputs()
    with torch.no_grad():
        p, ids = (x.hidden @ x.weight.T).float().softmax(-1).sort(descending=True)
        kept = (p.cumsum(-1) - p < TOP_P) | (ids == x.targets[..., None])
        sizes = kept.sum(-1)
        x.support = ids[kept], torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))
        x.padded = ids.where(kept, -1)[..., : sizes.max()].contiguous()
        x.outside = torch.empty_like(kept).scatter_(-1, ids, ~kept)
        scores = rlfuse.linear_logprobs(x.hidden, x.weight, x.targets, support=x.support)
    x.whole_old, x.old = x.old, scores.logprobs + 0.02 * torch.randn_like(x.old)
    return x


def policy_loss(x: Inputs, **options: object) -> Tensor:
    operands = x.hidden, x.weight, x.targets, x.old, x.advantages, x.mask
    return rlfuse.linear_policy_loss(*operands, **options).loss


def logprobs(x: Inputs, **options: object) -> Tensor:
    return clipped_loss(
        rlfuse.linear_logprobs(x.hidden, x.weight, x.targets, **options).logprobs, x
    )


def adpo_loss(x: Inputs, **options: object) -> Tensor:
    operands = x.hidden, x.weight, x.targets, x.old, x.advantages[:, 0], linear.ROWS, x.mask
    return rlfuse.linear_adpo_loss(*operands, **options).loss


def sampled_and_exact(function: Contestant) -> dict[str, Contestant]:
    return {**ours(partial(function, sample_below=THETA)), "exact rlfuse": function}


@cache
def _logits() -> Tensor:
    return torch.zeros(
        linear.ROWS * linear.LENGTH, linear.VOCABULARY, dtype=linear.DTYPE, device=DEVICE
    )


def one_matmul(x: Inputs) -> Tensor:
    return torch.mm(x.hidden.detach().flatten(0, 1), x.weight.detach().T, out=_logits())


def masked_formula(x: Inputs) -> Tensor:
    log_p = (x.hidden @ x.weight.T).float().masked_fill(x.outside, -torch.inf).log_softmax(-1)
    return clipped_loss(log_p.gather(-1, x.targets[..., None])[..., 0], x)


def whole_vocabulary(x: Inputs) -> Tensor:
    return policy_loss(Inputs(**{**vars(x), "old": x.whole_old}))


def frozen(x: Inputs) -> Tensor:
    loss = policy_loss(Inputs(**{**vars(x), "weight": x.weight.detach()}), support=x.support)
    return torch.autograd.grad(loss, x.hidden)[0]


def sampled_work(op: str, contestants: dict[str, Contestant]) -> Work:
    title = f"`{op}`, sampled gradient (θ = 2^-12), {SOURCE}"
    return Work(title, make_inputs, contestants, tolerance=5e-3 if TRAINED else 3e-2)


WORKS = {
    "sampled": sampled_work(
        "linear_policy_loss",
        {**sampled_and_exact(policy_loss), **linear.peers(), "(one matmul)": one_matmul},
    ),
    "sampled-logprobs": sampled_work("linear_logprobs", sampled_and_exact(logprobs)),
    "sampled-adpo": sampled_work("linear_adpo_loss", sampled_and_exact(adpo_loss)),
    "support": Work(
        f"`linear_policy_loss`, exact over the top-p {TOP_P} sets, {SOURCE}",
        with_sets,
        {
            **ours(lambda x: policy_loss(x, support=x.support)),
            "torch.compile": plain(masked_formula)["torch.compile"],
            "(padded sets)": lambda x: policy_loss(x, support=x.padded),
            "(frozen head)": frozen,
            "(exact rlfuse, whole vocabulary)": whole_vocabulary,
        },
    ),
}
