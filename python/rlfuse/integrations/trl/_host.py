"""The parts of TRL that our trainers override."""

import warnings
from importlib.util import find_spec

from rlfuse.integrations._host import HostLibrary

_SUPPORTED = "1.20"
_METHODS = {
    "_compute_loss": "self model inputs",
    "_prepare_inputs": "self generation_batch",
    "_generate_and_score_completions": "self inputs",
    "_calculate_rewards": "self inputs prompts completions completion_ids_list",
    "_save_checkpoint": "self model trial",
    "_load_optimizer_and_scheduler": "self checkpoint",
    "_get_per_token_logps_and_entropies": (
        "self model input_ids attention_mask logits_to_keep batch_size compute_entropy "
        "compute_aux_loss pixel_values image_grid_thw num_images pixel_attention_mask "
        "spatial_shapes num_tiles image_sizes token_type_ids mm_token_type_ids image_position_ids "
        "sampling_mask"
    ),
}


def check_trl() -> None:
    if find_spec("trl") is None:
        raise ImportError(f"rlfuse.integrations.trl needs TRL: pip install 'trl=={_SUPPORTED}.*'")
    import trl

    host = HostLibrary("TRL", trl.__version__, _SUPPORTED)
    host.require_version()
    host.require(trl, "GRPOTrainer", "", exact=False)
    for name, parameters in _METHODS.items():
        host.require(trl.GRPOTrainer, name, parameters)
    if host.is_newer:
        warnings.warn(
            f"rlfuse follows the losses of TRL {_SUPPORTED}, which may differ from those of the "
            f"installed TRL {host.installed}",
            stacklevel=2,
        )
