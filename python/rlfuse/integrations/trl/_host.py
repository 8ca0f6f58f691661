"""The parts of TRL that we override or replace."""

import warnings
from importlib.util import find_spec

from rlfuse.integrations._host import HostLibrary

_SUPPORTED = "1.20"
SCORING = "_get_per_token_logps_and_entropies"
# What TRL's scoring takes from a micro-batch, beside the tokens.
SCORING_INPUTS = (
    "pixel_values image_grid_thw num_images pixel_attention_mask spatial_shapes num_tiles "
    "image_sizes token_type_ids mm_token_type_ids image_position_ids sampling_mask"
)
_METHODS = {
    "_compute_loss": "self model inputs",
    "_prepare_inputs": "self generation_batch",
    "_generate_and_score_completions": "self inputs",
    "_calculate_rewards": "self inputs prompts completions completion_ids_list",
    "_save_checkpoint": "self model trial",
    "_load_optimizer_and_scheduler": "self checkpoint",
    "get_high_entropy_mask": "self entropies mask threshold",
    SCORING: (
        "self model input_ids attention_mask logits_to_keep batch_size compute_entropy "
        f"compute_aux_loss {SCORING_INPUTS}"
    ),
}


def host() -> HostLibrary:
    import trl

    return HostLibrary("TRL", trl.__version__, _SUPPORTED)


def check_trl() -> None:
    if find_spec("trl") is None:
        raise ImportError(f"rlfuse.integrations.trl needs TRL: pip install 'trl=={_SUPPORTED}.*'")
    host().require_version()
    if host().is_newer:
        warnings.warn(
            f"rlfuse follows the losses of TRL {_SUPPORTED}, which may differ from those of the "
            f"installed TRL {host().installed}",
            stacklevel=2,
        )


def check_trainer() -> None:
    import trl

    host().require(trl, "GRPOTrainer", "", exact=False)
    for name, parameters in _METHODS.items():
        host().require(trl.GRPOTrainer, name, parameters)
