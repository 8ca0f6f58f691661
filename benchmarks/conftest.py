import importlib.metadata
import os

import torch

from rlfuse.backends import cpu_isa

PACKAGES = [
    "rlfuse",
    "torch",
    "triton",
    "verl",
    "trl",
    "liger_kernel",
    "flash_attn",
    "transformers",
]


def pytest_benchmark_update_machine_info(machine_info):
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    del machine_info["node"]
    kept = "brand_raw", "family", "model", "hz_actual_friendly", "count"
    machine_info["cpu"] = {key: machine_info["cpu"].get(key) for key in kept}
    machine_info.update(
        gpu=torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        isa=cpu_isa(),
        threads=torch.get_num_threads(),
        torch_huge_pages=os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        versions={name: installed[name] for name in PACKAGES if name in installed},
    )
