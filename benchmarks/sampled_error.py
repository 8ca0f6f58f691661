"""How far a sampled gradient is from the exact one, by norm, on SmolLM2's hidden states.

python benchmarks/sampled_error.py RESULTS.json
"""

import json
import sys
from pathlib import Path

import torch

from works import sparse

DRAWS = (1, 4, 16, 64)


def main(results: Path) -> None:
    torch.manual_seed(0)
    x = sparse.make_inputs()
    exact = torch.autograd.grad(sparse.policy_loss(x), x.leaves)
    with torch.no_grad():
        p = (x.hidden @ x.weight.T).softmax(-1)
    rows = []
    for power in (10, 12, 14):
        theta, sums = 2**-power, [torch.zeros_like(gradient) for gradient in exact]
        facts = {
            "power": power,
            "kept": (p / theta).clamp(max=1).sum(-1).mean().item(),
            "entropy": torch.special.entr(p).sum(-1).mean().item(),
        }
        for draws in range(1, 1 + (DRAWS[-1] if theta == sparse.THETA else 1)):
            drawn = torch.autograd.grad(sparse.policy_loss(x, sample_below=theta), x.leaves)
            for total, ours, expected in zip(sums, drawn, exact, strict=True):
                total += ours - expected
            if draws in DRAWS:
                errors = [
                    (a.norm() / draws / b.norm()).item() for a, b in zip(sums, exact, strict=True)
                ]
                rows.append({**facts, "draws": draws, "hidden": errors[0], "weight": errors[1]})
                print(rows[-1])
    results.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
