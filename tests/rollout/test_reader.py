"""A checkpoint read by rows must give the model that transformers loads from it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rlfuse.rollout import CheckpointReader, load_model
from support.learners import assert_identical
from support.tiny_models import tiny_model


def assert_read_as_loaded(folder, *, by_rows, dtype="float32"):
    reader, expected = CheckpointReader(str(folder), dtype), load_model(folder, "cpu", dtype=dtype)
    model = reader.blank_model(long_rope=False)
    for name, parameter in model.named_parameters():
        for rows in (slice(0, 3), slice(3, 1000), slice(1000, 2000)):
            parameter.data[rows] = reader.read(name, rows)
    assert_identical(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert_identical(dict(model.named_buffers()), dict(expected.named_buffers()))
    ids = torch.arange(4, 12)[None]
    assert_identical(model(ids).logits, expected(ids).logits)
    assert ("_whole" not in vars(reader)) == by_rows


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_neox", "gemma3", "mixtral", "deepseek_v3", "gpt_oss"]
)
def test_families_whose_tensors_are_renamed_fused_or_tied(tmp_path, family):
    model = tiny_model(family)
    for name, buffer in model.named_buffers():
        if "correction_bias" in name:
            buffer.normal_()
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert_read_as_loaded(tmp_path, by_rows=True)


def test_a_teacher_in_bf16(tmp_path):
    tiny_model("gemma2").save_pretrained(tmp_path)
    assert_read_as_loaded(tmp_path, by_rows=True, dtype="bfloat16")


@pytest.mark.parametrize("factor", [1, 2], ids=["equal", "trained apart"])
def test_a_tied_head_that_is_stored_too(tmp_path, factor):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    stored["lm_head.weight"] = factor * stored["model.embed_tokens.weight"]
    save_file({name: x.clone() for name, x in stored.items()}, file, {"format": "pt"})
    assert_read_as_loaded(tmp_path, by_rows=True)


def test_a_pickled_checkpoint_is_loaded_whole(tmp_path):
    (model := tiny_model(tie_word_embeddings=True)).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_read_as_loaded(tmp_path, by_rows=False)
