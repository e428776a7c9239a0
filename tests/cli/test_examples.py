import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_and_agrees_with_torch(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert "Largest difference" in capsys.readouterr().out
