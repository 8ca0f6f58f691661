"""Estimate what a language model's learners and samplers hold, from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from rlfuse.config import LanguageConfig
from rlfuse.models import layers
from rlfuse.ops import GPU_CHUNK_ROWS
from rlfuse.rollout import freeze_encoders, locate_model, model_class
from rlfuse.train._lora import add_adapters

_FP32 = 4
_PROMPT_TOKENS = 512  # assumed without `data.max_prompt_length`


@dataclass(frozen=True, kw_only=True)
class LearnerState:
    """Bytes that one learner keeps from step to step."""

    weights: int
    gradients: int
    optimizer: int
    critic: int
    anchor: int
    reference: int
    teacher: int


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Sizes are bytes on one device."""

    parameters: int
    trained: int
    row_tokens: int
    state: LearnerState
    working_copies: int  # of weights: gathered, cast, or their gradients before they are reduced
    activations: int
    sampler_weights: int
    cache_per_row: int
    sampled_rows: int  # at once, by one worker
    loaded: int  # by a learner: at most this much passes through its host memory
    handed_over: int  # to the samplers, at each step


def estimate(config: LanguageConfig) -> Estimate:
    lm = _without_weights(config.model.path)
    with torch.device("meta"):
        parameters = _count(lm)
        if config.model.lora_rank:
            add_adapters(lm, config.model)
    shape = _Shape.of(lm)
    size, parts = getattr(torch, config.model.dtype).itemsize, config.rollout.tensor_parallel_size
    if shape.heads % parts:
        raise ValueError(
            f"rollout.tensor_parallel_size={parts} must divide the model's {shape.heads} heads"
        )
    row_tokens = _row_tokens(config, shape.positions)
    cached_heads = math.ceil(shape.cached_heads / parts)
    return Estimate(
        parameters=parameters,
        trained=_count(lm, trained=True),
        row_tokens=row_tokens,
        state=_state(config, lm),
        working_copies=_working_copies(config, lm, size),
        activations=_activations(config, shape, row_tokens, size),
        sampler_weights=parameters * size // parts,
        cache_per_row=row_tokens * shape.layers * 2 * cached_heads * shape.head_width * size,
        sampled_rows=_sampled_rows(config),
        loaded=_FP32 * _count(lm, shards=config.train.learners),
        handed_over=_count(lm, trained=True) * (_FP32 if config.model.lora_rank else size),
    )


@dataclass(frozen=True, kw_only=True)
class _Shape:
    layers: int
    width: int
    heads: int
    cached_heads: int
    head_width: int
    mlp_width: int  # of all the experts that a token uses
    vocabulary: int
    positions: int  # 0 without a limit

    @classmethod
    def of(cls, lm: Any) -> "_Shape":
        """Families name these differently, and recurrent ones have no heads."""
        config = lm.config.get_text_config()

        def get(name: str, default: int) -> int:
            value = getattr(config, name, None) or default
            return max(value) if isinstance(value, list | tuple) else value

        width, heads = config.hidden_size, get("num_attention_heads", 0)
        mlp_width = get("moe_intermediate_size", get("intermediate_size", 4 * width))
        return cls(
            layers=config.num_hidden_layers,
            width=width,
            heads=heads,
            cached_heads=get("num_key_value_heads", heads),
            head_width=get("head_dim", width // max(heads, 1)),
            mlp_width=mlp_width * get("num_experts_per_tok", 1),
            vocabulary=config.vocab_size,
            positions=get("max_position_embeddings", 0),
        )


def _without_weights(name: str) -> Any:
    from transformers import AutoConfig

    path = locate_model(name)
    with torch.device("meta"):
        return freeze_encoders(model_class(path).from_config(AutoConfig.from_pretrained(path)))


def _count(module: nn.Module, *, trained: bool = False, shards: int = 1) -> int:
    """Count the first shard's elements. FSDP2 cuts along the first dimension, rounding up."""
    return sum(
        math.ceil(len(parameter) / shards) * math.prod(parameter.shape[1:])
        for parameter in module.parameters()
        if parameter.requires_grad or not trained
    )


def _state(config: LanguageConfig, lm: Any) -> LearnerState:
    def held(module: nn.Module, trained: bool = False) -> int:
        return _FP32 * _count(module, trained=trained, shards=config.train.learners)

    algorithm, trained = config.algorithm, held(lm, trained=True)
    source = lm
    if algorithm.critic_path:
        source = _without_weights(algorithm.critic_path)
        if config.model.lora_rank:
            with torch.device("meta"):
                add_adapters(source, config.model)
    critic = held(source.base_model) + 3 * held(source.base_model, trained=True)
    return LearnerState(
        weights=held(lm),
        gradients=trained,
        optimizer=2 * trained,
        critic=critic if algorithm.advantage == "gae" else 0,
        anchor=trained if algorithm.anchor_update_mode != "on_policy" else 0,
        reference=trained if algorithm.kl_coef else 0,
        teacher=_teacher_bytes(config),
    )


def _teacher_bytes(config: LanguageConfig) -> int:
    if config.algorithm.teacher is None:
        return 0
    parameters = _count(_without_weights(config.algorithm.teacher), shards=config.train.learners)
    return parameters * int(getattr(torch, config.model.dtype).itemsize)


def _working_copies(config: LanguageConfig, lm: Any, size: int) -> int:
    model, blocks = config.model, layers(lm)
    layer, everything = max(map(_count, blocks), default=0), _count(lm)
    head_gradient = 0 if model.lora_rank else _FP32 * _count(lm.get_output_embeddings())
    if config.train.learners > 1 or model.offload:
        # What lies outside the layers, a layer at work and the next one being gathered.
        gathered = everything - sum(map(_count, blocks)) + 2 * layer
        return gathered * (size if model.lora_rank else 2 * size + _FP32) + head_gradient
    cast = layer if model.gradient_checkpointing else everything
    return (cast * size if size < _FP32 else 0) + head_gradient


def _activations(config: LanguageConfig, shape: _Shape, row_tokens: int, size: int) -> int:
    tokens = max(config.train.micro_batch_tokens, row_tokens)
    if config.train.micro_batch_rows:
        tokens = min(tokens, config.train.micro_batch_rows * row_tokens)
    # A layer keeps each of two norms' input in fp32, its scaled input and its output; queries,
    # keys, values and attention's output; and the four tensors of a gated MLP.
    norms = 2 * shape.width * (_FP32 + 2 * size)
    layer = norms + (4 * shape.heads * shape.head_width + 4 * shape.mlp_width) * size
    kept = shape.layers * layer
    if config.model.gradient_checkpointing:
        kept = shape.layers * shape.width * _FP32 + layer
    return tokens * kept + min(tokens, GPU_CHUNK_ROWS) * shape.vocabulary * _FP32


def _row_tokens(config: LanguageConfig, positions: int) -> int:
    answer = config.rollout.max_new_tokens or 0
    tokens = (config.data.max_prompt_length or _PROMPT_TOKENS) + answer
    if config.has_episodes:
        tokens = config.episode.max_tokens or positions or tokens
    return min(tokens, positions or tokens)


def _sampled_rows(config: LanguageConfig) -> int:
    rollout, group = config.rollout, config.algorithm.num_generations
    limit = rollout.batch_size if rollout.engine == "vllm" else max(rollout.batch_size, group)
    return min(limit, math.ceil(config.train.prompts_per_step / rollout.workers) * group)
