import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import compare, flow_standins, timed_models
from benchmarks.lineup import CONTENDERS
from benchmarks.workload import Workload
from dreamtune.models.flow.rows import FLOW_FAMILIES


@pytest.mark.slow
def test_the_benchmark_reports_the_ratio_of_its_own_medians(tmp_path):
    words = ["sdxl-lora", "--tiny", "--steps", "3", "--rounds", "1", "--device", "cpu", "--models", tmp_path]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *words], cwd=Path(__file__).parents[2], text=True
    )
    stock, ours = ([cell.strip() for cell in line.split("|")] for line in printed.splitlines()[-2:])
    assert (stock[2], ours[2]) == ("stock", "ours")
    assert float(ours[5].rstrip("x")) == pytest.approx(float(stock[3]) / float(ours[3]), rel=0.1)


def test_every_flow_family_has_a_case():
    timed = {flow_standins.KINDS[kind].family for kind in timed_models.CUTS}
    assert timed == {family.name for family in FLOW_FAMILIES}


@pytest.mark.slow
@pytest.mark.parametrize("kind", timed_models.CUTS)
def test_the_stock_loop_and_ours_train_loras_of_one_size(kind, tmp_path):
    model = timed_models.build(kind, tmp_path / "model", "tiny")
    workload = Workload(model, resolution=64, batch_size=2, flow_family=flow_standins.KINDS[kind].family)
    assert CONTENDERS["stock"](workload).adapter_weights == CONTENDERS["ours"](workload).adapter_weights > 0


def test_speeds_are_against_the_first_contender_that_ran(capsys):
    results = {
        "stock": compare.Result(failure="out of memory"),
        "bnb_nf4": compare.Result([3.0, 4.0, 9.0]),
        "ours": compare.Result([2.0]),
    }
    compare.print_results("case", results)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert rows[0][2] == "out of memory"
    assert [row[4] for row in rows[1:]] == ["1.00x", "2.00x"]


def test_loras_of_different_sizes_are_no_comparison():
    results = {"stock": compare.Result([1.0], adapter_weights=8), "ours": compare.Result([1.0], adapter_weights=6)}
    with pytest.raises(SystemExit, match="not of the same work"):
        compare.print_results("case", results)
