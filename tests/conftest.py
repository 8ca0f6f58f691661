import importlib.util
import os
import sys

import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if sanitized := os.environ.get("RLFUSE_TEST_NATIVE"):  # See `make test-sanitized`.
    spec = importlib.util.spec_from_file_location("rlfuse._native", sanitized)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

settings.register_profile(
    "rlfuse",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("rlfuse")
