"""Record, in vLLM's workers, which tokens each answer's tokens were drawn from.

vLLM's own `return_sampling_mask` refuses greedy requests, which validation makes, and top-p without
top-k, and needs its V2 model runner. So `compute_logits` leaves the other tokens at -inf, and this
logits processor, which vLLM tells whose rows they are, notes what is left. It has a module of its
own because its base classes come from vLLM.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from rlfuse.rollout._records import Support
from rlfuse.rollout._sampler import kept_ids

# Each model runner insists on its own base class. Later releases have only the V2 runner.
_BASES = [LogitsProcessor]
with suppress(ImportError):
    from vllm.v1.sample.logits_processor import LogitsProcessor as ProcessorOfV1
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates

    _BASES.append(ProcessorOfV1)


class SupportRecorder(*_BASES):  # type: ignore[misc]
    """Follows the requests that have a number in `extra_args["answer"]`."""

    # By the answer's number and the token's position. vLLM keeps the instance to itself.
    sets: ClassVar[dict[tuple[int, int], np.ndarray]] = {}

    def __init__(self, _config: Any, states: Any, *_: Any) -> None:
        self._states = states  # of V2's requests
        self._slots: dict[int, int | None] = {}  # V2's, with their answers
        self._rows: dict[int, tuple[int, int, list[int]]] = {}  # V1's: answer, prompt, output

    @classmethod
    def take(cls, answers: Sequence[range]) -> list[Support]:
        """Return each answer's sets at these positions."""
        sets, cls.sets = cls.sets, {}
        try:
            return [Support.of([sets[n, at] for at in one]) for n, one in enumerate(answers)]
        except KeyError:
            raise ValueError(
                "rollout.replay_support: this vLLM sampled a token without calling its logits "
                "processors"
            ) from None

    def apply(self, logits: Tensor, context: Any = None) -> Tensor:
        places = self._places_in_v1() if context is None else self._places_in_v2(context)
        if places and get_tensor_model_parallel_rank() == 0:
            kept = kept_ids(logits > -math.inf)
            self.sets.update({place: kept[row] for row, place in places.items()})
        return logits

    def add_request(self, slot: int, parameters: Any) -> bool:
        self._slots[slot] = _number(parameters)
        return self._slots[slot] is not None

    def _places_in_v2(self, context: Any) -> dict[int, tuple[int, int]]:
        """A row that is still being prefilled samples nothing."""
        # A tensor in the runner for CPUs, and a buffer with a copy on the host in that for GPUs.
        prefilled = getattr(self._states.prefill_len, "np", self._states.prefill_len)
        rows = enumerate(zip(context.idx_mapping_np.tolist(), context.pos.tolist(), strict=True))
        return {
            row: (number, last + 1)
            for row, (slot, last) in rows
            if (number := self._slots.get(slot)) is not None and last + 1 >= prefilled[slot]
        }

    def update_state(self, update: Any) -> None:
        def follow(parameters: Any, prompt: list[int], output: list[int]) -> Any:
            number = _number(parameters)
            return None if number is None else (number, len(prompt), output)

        process_dict_updates(self._rows, update, follow)

    def is_argmax_invariant(self) -> bool:
        return True

    def _places_in_v1(self) -> dict[int, tuple[int, int]]:
        """The set of a row that is still being prefilled is replaced once the row samples."""
        rows = self._rows.items()
        return {row: (number, prompt + len(output)) for row, (number, prompt, output) in rows}


def _number(parameters: Any) -> int | None:
    number: int | None = (parameters.extra_args or {}).get("answer")
    return number
