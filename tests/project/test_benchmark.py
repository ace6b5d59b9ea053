import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_benchmark_reports_the_ratio_of_its_own_medians(tmp_path):
    words = ["sdxl-lora", "--tiny", "--steps", "3", "--rounds", "1", "--device", "cpu", "--models", tmp_path]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *words], cwd=Path(__file__).parents[2], text=True
    )
    stock, ours = ([cell.strip() for cell in line.split("|")] for line in printed.splitlines()[-2:])
    assert (stock[2], ours[2]) == ("stock", "ours")
    assert float(ours[5].rstrip("x")) == pytest.approx(float(stock[3]) / float(ours[3]), rel=0.1)
