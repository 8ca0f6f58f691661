import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/ops.md", "docs/losses.md", "docs/objectives.md"]
)
def test_the_first_sample_runs(page):
    sample = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    exec(compile(sample, page, "exec"), {})
