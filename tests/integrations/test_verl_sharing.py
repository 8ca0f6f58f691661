"""verl's FSDP engine on two ranks: the patch's steps against verl's own."""

from types import SimpleNamespace

import pytest
import torch

from rlfuse.integrations.verl import _patch, _plugin
from support import verl_ranks
from support.launch import run_ranks
from support.tiny_models import save_checkpoint, tiny_model

UNSHARED = {
    "pad_to_length": "pad_to_length",
    "ulysses": "ulysses_sequence_parallel_size",
    "dropout": "dropout",
    "positions": "position_ids",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The ranks also check Megatron's head, and distillation under Ulysses."""
    folder = tmp_path_factory.mktemp("ranks")
    save_checkpoint(folder / "model", tiny_model(**verl_ranks.FAMILY))
    run_ranks("verl_ranks", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def unique_tokens(rows):
    return len({tuple((p + a)[: n + 1]) for p, a in rows for n in range(len(p + a))})


@pytest.mark.parametrize("case", [case for case in verl_ranks.CASES if case != "bf16"])
def test_outputs_losses_and_gradients_are_verls(results, case):
    for rank in results:
        ours, theirs = rank[case]
        largest = theirs["gradient"].abs().max()
        assert largest > 1e-3
        for name, atol in (("outputs", 1e-5), ("losses", 1e-5), ("gradient", 1e-5 * largest)):
            torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=atol)


@pytest.mark.parametrize("case", [case for case in verl_ranks.CASES if case not in UNSHARED])
def test_each_token_is_computed_once(results, case):
    for number, rank in enumerate(results):
        (ours, theirs), rows = rank[case], verl_ranks.rows_of(number)
        expected = [unique_tokens(rows)]
        if "top-k" not in case:
            expected = [unique_tokens(rows[:4]) if number == 0 else theirs["tokens"][0]]
            expected.append(unique_tokens(rows[4:]))
        assert ours["tokens"] == expected
        assert not ours["warnings"]


@pytest.mark.parametrize("case", UNSHARED)
def test_where_it_cannot_share_it_says_why(results, case):
    ours, theirs = results[0][case]
    (warning,) = ours["warnings"]
    assert UNSHARED[case] in warning
    assert ours["tokens"] == theirs["tokens"]


@torch.no_grad()
def test_logprobs_against_float64(results):
    model, exact = tiny_model(**verl_ranks.FAMILY).double(), []
    for prompt, answer in verl_ranks.rows_of(0):
        ids = torch.tensor(prompt + answer)
        logprobs = (model(ids[None]).logits[0, :-1] / 0.7).log_softmax(1)
        exact.append(logprobs.gather(1, ids[1:, None])[:, 0])

    def error(run):
        return (torch.cat(run["outputs"]["log_probs"]) - torch.cat(exact)).abs().mean()

    assert error(results[0]["defaults"][0]) < 1e-5
    ours, theirs = results[0]["bf16"]
    assert error(ours) < 2 * error(theirs) < 0.1
    assert (ours["gradient"] - theirs["gradient"]).norm() < 0.05 * theirs["gradient"].norm()


@pytest.mark.parametrize("balance", [True, False])
def test_without_balance_batch_the_v1_trainer_keeps_a_group_on_one_rank(balance, monkeypatch):
    queue = pytest.importorskip("transfer_queue", reason="`make test-verl` has it")
    from verl.trainer.ppo.v1 import trainer_base

    trainer = SimpleNamespace(
        config=SimpleNamespace(trainer=SimpleNamespace(balance_batch=balance)),
        actor_rollout_wg=SimpleNamespace(_dispatch_info={"actor": [0, 1]}),
        tokenizer=SimpleNamespace(eos_token_id=2),
        _get_required_batch_multiple=lambda ranks: ranks,
    )
    lengths = {f"{uid}_{n}_0": (9 if uid == "a" else 50) + n for n in range(4) for uid in "ba"}

    def deal():
        batch = queue.KVBatchMeta(list(lengths), [{"seq_len": n} for n in lengths.values()])
        batch = trainer_base.PPOTrainer._balance_batch(trainer, batch, metrics={})
        assert [tag["seq_len"] for tag in batch.tags] == [lengths[key] for key in batch.keys]
        return ["".join(key[0] for key in part.keys) for part in batch.chunk(2)]

    theirs = deal()
    assert all(set(part) == {"a", "b"} for part in theirs)
    owner = trainer_base.PPOTrainer
    monkeypatch.setattr(owner, "_balance_batch", owner._balance_batch)
    _patch.patch_or_leave(_plugin._HOST, trainer_base.__name__, trainer_base)
    assert deal() == (theirs if balance else ["aaaa", "bbbb"])
