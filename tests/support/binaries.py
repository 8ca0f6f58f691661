"""Reading compiled NVIDIA code, with the tools that Triton's wheel carries."""

import os
import re
import subprocess

import triton


def _cuobjdump(option, path):
    tool = triton.knobs.nvidia.cuobjdump.path
    env = os.environ | {"NVDISASM_PATH": os.path.dirname(triton.knobs.nvidia.nvdisasm.path)}
    return subprocess.run(
        [tool, option, path], env=env, capture_output=True, text=True, check=True
    ).stdout


def images(path):
    """Such as `sm_90.cubin` and `sm_90.ptx`."""
    return set(re.findall(r"sm_\d+\.\w+", _cuobjdump("-lelf", path) + _cuobjdump("-lptx", path)))


def spilled_bytes(path):
    """A pair of name and bytes for each kernel and architecture."""
    pattern = r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
    found = re.findall(pattern, _cuobjdump("-res-usage", path))
    return [(name, int(stack) + int(local)) for name, stack, local in found]


WIDE_LOAD, BARRIER = r"LDG\.E\S*\.128", r"BAR\.SYNC"


def in_loops(path, *instructions):
    """For each kernel and architecture, its name and whether it loops over each instruction."""
    answers = []
    for listing in _cuobjdump("-sass", path).split("Function : ")[1:]:
        branches = re.findall(r"/\*([0-9a-f]{4,})\*/[^;\n]*BRA[^;\n]*0x([0-9a-f]+) ?;", listing)
        loops = [range(int(to, 16), int(at, 16)) for at, to in branches]
        places = (re.findall(rf"/\*([0-9a-f]{{4,}})\*/[^;\n]*{x}", listing) for x in instructions)
        looped = (any(int(x, 16) in loop for x in found for loop in loops) for found in places)
        answers.append((listing.split()[0], *looped))
    return answers
