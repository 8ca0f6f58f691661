"""A language model as a policy: it reads the state and picks among named actions."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from rlfuse import models
from rlfuse.config import GymConfig, given
from rlfuse.control._networks import categorical
from rlfuse.control._spaces import Actions, Choices, States
from rlfuse.rollout import load_model, load_tokenizer, locate_model
from rlfuse.train import State

_INSTRUCTION = "Choose the best action for this state."


class LanguageActor:
    """Its distribution is that of decoding restricted to the names of the actions.

    Each token competes only with those that other names have in its place, so a long name is no
    less likely than a short one.
    """

    def __init__(
        self,
        config: GymConfig,
        states: States | None,
        actions: Choices,
        model: Any,
        tokenizer: Any,
        instruction: str | None,
    ) -> None:
        self._model, self._tokenizer = _load(model, tokenizer)
        self.network: nn.Module = self._model
        self.actions: Actions = actions
        self.feature_size: int = self._model.get_output_embeddings().in_features
        self._states, self._names = states, actions.options
        self._instruction = _INSTRUCTION if instruction is None else instruction
        self._batch_size, self._hidden = given(config.train.batch_size), config.model.hidden
        self._name_tokens = _name_tokens(self._tokenizer, self._names)
        self._alternatives = _alternatives(self._name_tokens)
        self._settings = self._model.config.get_text_config()

    def encode(self, state: Any, what: str) -> str:
        if self._states:
            self._states.encode(state, what)
        text = (
            state if isinstance(state, str) else json.dumps(_plain(state, what), ensure_ascii=False)
        )
        self.prompt(text)  # too long a state is refused now, not in the middle of an update
        return text

    @torch.no_grad()
    def choose(self, state: str, rng: np.random.Generator | None) -> np.ndarray:
        logprobs = self.logprobs(np.array([state]))[0].numpy()
        noise = 0 if rng is None else rng.gumbel(size=len(logprobs))
        best: Any = np.argmax(logprobs + noise)
        return best

    def describe(self) -> State:
        shapes = {name: list(x.shape) for name, x in self._model.state_dict().items()}
        facts = {"actions": list(self._names), "hidden": list(self._hidden), "model": shapes}
        return {"language": facts}

    def check_saved(self, state: State) -> None:
        for name, ours in self.describe()["language"].items():
            if state["language"][name] != ours:
                raise ValueError(f"the saved trainer differs from this one in its {name}")

    def prompt(self, state: str) -> list[int]:
        text = (
            f"{self._instruction}\n\nState: {state}\n\nReply with one of: {', '.join(self._names)}"
        )
        templated = bool(self._tokenizer.chat_template)
        if templated:
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        tokens: list[int] = self._tokenizer.encode(
            text if templated else f"{text}\n", add_special_tokens=not templated
        )
        limit = getattr(self._settings, "max_position_embeddings", None)
        if limit and len(tokens) + len(self._name_tokens[0]) > limit:
            raise ValueError(
                f"the state makes a prompt of {len(tokens):,} tokens, which leaves no room for an "
                f"action in the model's {limit:,} positions"
            )
        return tokens

    def logprobs(self, states: np.ndarray) -> Tensor:
        """`[states, actions]`."""
        return self._each_once(self._logprobs, states)

    def evaluate(self, states: np.ndarray, actions: Tensor) -> tuple[Tensor, Tensor]:
        return categorical(self.logprobs(states), actions)

    @torch.no_grad()
    def features(self, states: np.ndarray) -> Tensor:
        return self._each_once(self._last_hidden, states)

    def _each_once(self, function: Any, states: np.ndarray) -> Tensor:
        distinct, places = np.unique(states, return_inverse=True)
        prompts, size = [self.prompt(str(state)) for state in distinct], self._batch_size
        parts = [function(prompts[start : start + size]) for start in range(0, len(prompts), size)]
        return torch.cat(parts)[torch.from_numpy(places)]

    def _logprobs(self, prompts: Sequence[list[int]]) -> Tensor:
        count, depth = len(self._names), len(self._name_tokens[0])
        ids, real = self._pad([[*p, *name] for p in prompts for name in self._name_tokens], "left")
        named = torch.zeros_like(real)
        named[:, -depth:] = True
        scores = models.score(self._model, ids, attention_mask=real, loss_mask=named, groups=count)
        tokens = scores.logprobs[:, -depth:].cpu().view(len(prompts), count, depth)
        allowed = torch.where(self._alternatives, tokens[:, None], -torch.inf).logsumexp(2)
        return (tokens - allowed).sum(2)

    def _last_hidden(self, prompts: Sequence[list[int]]) -> Tensor:
        ids, real = self._pad(prompts, "right")
        output = self._model.get_decoder()(input_ids=ids, attention_mask=real, use_cache=False)
        hidden = output.last_hidden_state[range(len(prompts)), real.sum(1) - 1].float().cpu()
        # Of length 1, or a wide model's features would saturate the critic's tanh within a step.
        return layer_norm(hidden, (self.feature_size,)) / self.feature_size**0.5

    def _pad(self, rows: Sequence[list[int]], side: Any) -> tuple[Tensor, Tensor]:
        padded = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -1, side)
        padded = padded.to(self._model.device)
        return padded.clamp(min=0), padded >= 0


def _load(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    if isinstance(model, str | os.PathLike):
        path = locate_model(os.fspath(model))
        device = "cuda" if torch.cuda.is_available() else "cpu"
        return load_model(path, device), load_tokenizer(path) if tokenizer is None else tokenizer
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a hub name, a folder or a causal model, got {model!r}")
    if tokenizer is None:
        raise ValueError("tokenizer must be given with a loaded model, got None")
    trained = [x for x in model.parameters() if x.requires_grad]
    if len({x.device for x in trained}) > 1 or not all(x.is_contiguous() for x in trained):
        raise ValueError("model must have its trainable parameters contiguous and on one device")
    dtypes = {x.dtype for x in trained}
    if dtypes != {torch.float32}:
        raise ValueError(
            "model must have trainable parameters, all float32, as small steps round away in half "
            f"precision; got {dtypes or 'none'}"
        )
    return model.eval(), tokenizer  # dropout would score another policy than the one that acted


def _name_tokens(tokenizer: Any, names: Sequence[str]) -> list[tuple[int, ...]]:
    """The first tokens of each name, equally many and just enough to tell all apart."""
    whole = [tokenizer.encode(name, add_special_tokens=False) for name in names]
    end = tokenizer.eos_token_id or 0
    for depth in range(1, max(map(len, whole)) + 1):
        prefixes = [tuple((tokens + [end] * depth)[:depth]) for tokens in whole]
        if len(set(prefixes)) == len(names):
            return prefixes
    raise ValueError(f"the tokenizer can't tell the actions {list(names)} apart")


def _alternatives(prefixes: Sequence[tuple[int, ...]]) -> Tensor:
    """`[a, b, d]` marks one name b for each token that may follow a's first d tokens."""
    alternatives = torch.zeros(len(prefixes), len(prefixes), len(prefixes[0]), dtype=torch.bool)
    for a, own in enumerate(prefixes):
        for d, token in enumerate(own):
            tokens = {other[d]: b for b, other in enumerate(prefixes) if other[:d] == own[:d]}
            alternatives[a, list({**tokens, token: a}.values()), d] = True
    return alternatives


def _plain(value: Any, what: str) -> Any:
    """As JSON, with floats cut to the digits that are worth a model's tokens."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(one, what) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one, what) for one in value]
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if not isinstance(value, str | int | None):
        raise TypeError(f"{what} must hold numbers, text, lists and dicts, got {value!r}")
    return value
