"""ADPO's anchor, as a file in one of TRL's checkpoints."""

from pathlib import Path

import torch

from rlfuse.models import Anchor

_FILE = "adpo_anchor.pt"
_FORMAT_VERSION = 1


def save_anchor(anchor: Anchor, checkpoint: Path) -> None:
    state = {"weights": anchor.weights, "window": list(anchor.window)}
    torch.save({"format_version": _FORMAT_VERSION, **state}, checkpoint / _FILE)


def load_anchor(anchor: Anchor, checkpoint: Path) -> None:
    path = checkpoint / _FILE
    if not path.exists():
        raise ValueError(
            f"{checkpoint} holds no anchor, so it can only be resumed with "
            "anchor_update_mode='on_policy'"
        )
    state = torch.load(path, map_location="cpu", weights_only=True)
    if (found := state.get("format_version", 1)) != _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {found}, but this rlfuse reads {_FORMAT_VERSION}: "
            "upgrade rlfuse"
        )
    for name, weight in anchor.weights.items():
        weight.copy_(state["weights"][name])
    anchor.window.clear()
    anchor.window.extend(state["window"])
