import os

import pytest

# Read when the hosts are first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.pop("RLFUSE_VERL_PATCH", None)
os.environ.pop("RLFUSE_SAMPLE_BELOW", None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support.tiny_models import save_checkpoint

    return save_checkpoint(tmp_path_factory.mktemp("model"))
