"""TRL's trainers with `patch()` against the same trainers without it."""

import contextlib
from unittest import mock

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer import distillation_trainer, dpo_trainer, utils

from rlfuse.integrations.trl import patch, unpatch
from support.host_batches import assert_same, assert_sampled
from support.tiny_models import (
    VOCAB,
    assert_same_gradients,
    gradients,
    grouped_batch,
    save_checkpoint,
    tiny_model,
    tiny_tokenizer,
)
from support.trl_runs import PLAIN_SGD, PROMPTS, assert_same_run, letters, scored_tokens, train

GOOD, BAD = ["two", "23", "42 it is", "a", "d", "8"], ["x", "no idea", "1", "b b", "abc", "nine"]
PAIRS = {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD}
ANSWERED = {"prompt": [f"Answer in few words. {x}" for x in PROMPTS], "completion": GOOD}
SAMPLING = {"max_completion_length": 6, "temperature": 0.8}
LORA = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
# The trainer, its model's family, its data, its config and its other arguments.
RUNS = {
    "sft": ("SFT", "llama", ANSWERED, {}, {}),
    "dpo, softcap, weighting": ("DPO", "gemma2", PAIRS, {"use_weighting": True}, {}),
    "dpo, router": ("DPO", "mixtral", PAIRS, {"router_aux_loss_coef": 0.5}, {}),
    "dpo, lora, scale": ("DPO", "granite", PAIRS, {}, {"peft_config": LORA}),
    "kto": (
        "KTO",
        "llama",
        ANSWERED | {"label": [True, False] * 3},
        {},
        {},
    ),
    "rloo": (
        "RLOO",
        "llama",
        {"prompt": PROMPTS},
        {"num_generations": 4, **SAMPLING},
        {"reward_funcs": letters},
    ),
    "distillation": (
        "Distillation",
        "granite",
        {"prompt": PROMPTS},
        {"beta": 0.3, "learning_rate": 2.0, **SAMPLING},
        {},
    ),
}


@pytest.fixture(autouse=True)
def unpatched():
    yield
    unpatch()


def make_trainer(run, folder):
    name, family, columns, config, arguments = RUNS[run]
    if name == "Distillation":
        arguments = {"teacher_model": tiny_model("gemma2", hidden_size=16)}
    return getattr(trl, f"{name}Trainer")(
        save_checkpoint(folder / family, tiny_model(family)),
        args=getattr(trl, f"{name}Config")(str(folder), **PLAIN_SGD | {"max_steps": 2} | config),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tiny_tokenizer(),
        **arguments,
    )


@contextlib.contextmanager
def without_trls_heads():
    with (
        mock.patch.object(ChunkedLogProbFunction, "apply", side_effect=AssertionError),
        mock.patch.object(ChunkedDivergenceFunction, "apply", side_effect=AssertionError),
    ):
        yield


@pytest.mark.filterwarnings("error:rlfuse", "error:prompts run unshared")
@pytest.mark.parametrize("run", RUNS)
def test_a_patched_trainer_gives_trls_weights_and_logs(tmp_path, run):
    def train_and_count():
        torch.manual_seed(0)
        trainer = make_trainer(run, tmp_path)
        with scored_tokens(trainer.model) as tokens:
            return train(trainer), sum(tokens)

    with patch(), without_trls_heads():
        ours, our_tokens = train_and_count()
    theirs, their_tokens = train_and_count()
    assert_same_run(ours, theirs)
    assert (our_tokens < 0.7 * their_tokens) == (run != "distillation")


def fused(family="llama", **options):
    model = tiny_model(family)
    utils.add_fused_lm_head(model, **options)
    return model


def scores(model, **keywords):
    ids, masks, _, _ = grouped_batch()
    labels = ids.masked_fill(~masks["loss_mask"], -100)
    rows = {"input_ids": ids, "attention_mask": masks["attention_mask"], "labels": labels}
    return model(**rows | keywords, fused_lm_head=True)


@pytest.mark.parametrize("supported", [False, True])
def test_every_output_and_its_gradient(supported):
    """`phi` has a bias. Only the async trainer, which needs vLLM, asks for chosen tokens."""
    ids = grouped_batch()[0]
    sets = torch.randint(VOCAB, (*ids.shape, 4), generator=torch.Generator().manual_seed(0))
    sets[..., 0], sets[::2, :, 3] = ids, -1
    keywords = {"score_ids": sets[..., 1:], "support_ids": sets if supported else None}
    names = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"

    def run():
        model = fused("phi", temperature=0.7, outputs=names)
        out = scores(model, **keywords)
        loss = out.loss + out.entropy.mean() + out.score_log_probs.square().mean()
        return dict(out), gradients(model, loss)

    with patch(), without_trls_heads():
        ours = run()
    theirs = run()
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-4, atol=1e-5)
    assert_same_gradients(ours[1], theirs[1])


def test_a_batch_with_no_label_has_gradients_of_zero():
    with patch():
        model = fused("gemma2", outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
        out = scores(model, labels=torch.full_like(grouped_batch()[0], -100))
        found = gradients(model, out.loss)
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("case", ["left padding, learned positions", "a gap", "given positions"])
def test_rows_whose_positions_a_tree_would_move_are_not_shared(case):
    mask = grouped_batch()[1]["attention_mask"]
    mask[:, 6] = case != "a gap"
    keywords = {"attention_mask": mask}
    if case == "given positions":
        keywords["position_ids"] = 2 * torch.arange(mask.shape[1])[None]
    family = "gpt2" if "learned" in case else "llama"
    with patch():
        ours = scores(fused(family), **keywords)
    assert_same(ours.log_probs, scores(fused(family), **keywords).log_probs)


@pytest.mark.slow
def test_a_compiled_model_is_not_compiled_for_each_tree():
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    with patch():
        model = fused()
        compiled, counts = torch.compile(model, backend=count), []
        for prompts in ((9, 5), (11, 7), (14, 6)):
            ids, masks, _, _ = grouped_batch(prompts)
            labels = ids.masked_fill(~masks["loss_mask"], -100)
            rows = {"input_ids": ids, "attention_mask": masks["attention_mask"], "labels": labels}
            assert_same(scores(compiled, **rows).log_probs, scores(model, **rows).log_probs)
            counts.append(len(graphs))
    assert counts[1] == counts[2], counts
    assert any("tree_attention" in graph.code for graph in graphs)


def test_sample_below_changes_only_the_gradient():
    model = fused()
    exact = scores(model).loss

    def draw():
        loss = scores(model).loss
        assert_same(loss, exact)
        return gradients(model, loss)

    with patch(sample_below=0.5):
        assert_sampled(draw, gradients(model, exact))
    with pytest.raises(ValueError, match="sample_below"):
        patch(sample_below=2)


def test_a_weight_that_is_only_whole_inside_trls_block(monkeypatch):
    """A stand-in for ZeRO-3, which frees the weight until backward hands it its gradient."""
    model = fused()
    expected = gradients(model, scores(model).loss)
    weight = model.lm_head.weight
    whole, weight.ds_id = weight.data, 0

    @contextlib.contextmanager
    def gathered(*params):
        weight.data = whole
        yield
        weight.data = whole.new_empty(0)

    monkeypatch.setattr(utils, "maybe_gather_lm_head_ctx", gathered)
    weight.register_hook(lambda _: setattr(weight, "data", whole))
    with patch(), without_trls_heads():
        assert_same_gradients(gradients(model, scores(model).loss), expected)


def test_unpatch_restores_trl_and_the_models_built_meanwhile():
    modules = utils, dpo_trainer, distillation_trainer
    before = [dict(vars(module)) for module in modules]
    patch()
    patch()
    model = fused()
    with scored_tokens(model) as tokens:
        scores(model)
        unpatch()
        scores(model)
    assert tokens[0] < tokens[1] == grouped_batch()[0].numel()
    assert [vars(module) for module in modules] == before


@pytest.mark.parametrize(
    ("owner", "name", "part"),
    [
        (utils, "_ChunkedLogProbFunction", "head"),
        (ChunkedLogProbFunction, "forward", "head"),
        (utils, "add_fused_lm_head", "forward"),
        (distillation_trainer, "_chunked_divergence_loss", "distillation loss"),
    ],
)
def test_a_moved_seam_is_named_and_left_alone(monkeypatch, owner, name, part):
    def moved(renamed):
        pass

    monkeypatch.setattr(owner, name, moved)
    with pytest.warns(UserWarning, match=rf"supports TRL 1\.20.*so TRL's own {part} runs") as said:
        patch()
    assert len(said) == 1
    assert getattr(owner, name) is moved
    assert (utils._ChunkedLogProbFunction in (ChunkedLogProbFunction, moved)) == (part == "head")
    unpatch()
