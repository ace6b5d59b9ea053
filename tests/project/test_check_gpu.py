"""What scripts/check_gpu.sh does on a bare machine, with empty packages standing in for the real ones."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from zipfile import ZipFile

import pytest

from scripts import gpu_packages, gpu_wheels
from scripts.gpu_wheels import write_empty_wheel

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_gpu.sh"


@pytest.fixture
def wheels(tmp_path):
    (tmp_path / "wheels").mkdir()
    return tmp_path / "wheels"


@pytest.fixture
def prepare(wheels, tmp_path, monkeypatch):
    """Runs gpu_packages for these requirements, on a machine that has made_up_old 1.0. Returns its exit status."""
    ZipFile(write_empty_wheel(tmp_path, "made_up_old", "1.0")).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")

    def run(*lines, part="doctor"):
        monkeypatch.setattr(gpu_packages, "requirements", lambda: lines)
        monkeypatch.setattr(sys, "argv", ["-", part, "--target", "target", "--wheels", str(wheels)])
        return gpu_packages.main()

    return run


def test_everything_missing_is_named_at_once(prepare, wheels, capsys):
    write_empty_wheel(wheels, "made_up_a", "1.0", ("made-up-b>=2", "made-up-c; extra == 'more'"))
    foreign = write_empty_wheel(wheels, "made_up_d", "1.0")
    foreign.rename(wheels / "made_up_d-1.0-cp27-cp27m-win32.whl")
    assert prepare("made-up-a", "made-up-d", "made-up-old>=2", "lion-pytorch>=999") == 1
    spare, needed, *_ = capsys.readouterr().out.splitlines()
    assert "can run without: lion-pytorch>=999" in spare
    assert needed == "Missing: made-up-b>=2, made-up-d, made-up-old>=2 (this machine has 1.0)"
    assert not Path("target").exists()


@pytest.mark.parametrize(("part", "status"), [("doctor", 0), ("tests", 0), ("step", 1)])
def test_a_part_asks_only_for_what_it_uses(prepare, monkeypatch, part, status):
    monkeypatch.setattr(gpu_packages, "install", lambda *_: None)
    assert prepare("peft>=999", part=part) == status


def test_only_what_is_missing_or_too_old_is_installed_and_never_torch(prepare, wheels, tmp_path):
    write_empty_wheel(wheels, "made_up_a", "1.0", ("torch", "made-up-old>=2", "pytest"))
    for name in ("made_up_old", "torch", "pytest"):
        write_empty_wheel(wheels, name, "99.0")
    before = version("torch")
    assert prepare("made-up-a", "lion-pytorch>=999") == 0
    assert sorted(os.listdir("target")) == ["made_up_a-1.0.dist-info", "made_up_old-99.0.dist-info"]
    assert os.listdir(tmp_path / "site") == ["made_up_old-1.0.dist-info"]
    assert version("torch") == before


def test_a_folder_of_wheels_holds_no_torch(wheels, monkeypatch):
    write_empty_wheel(wheels, "made_up_a", "1.0", ("torch>=2.11",))
    for name in ("torch", "pip"):
        write_empty_wheel(wheels, name, "2.12")
    monkeypatch.setattr(gpu_wheels, "requirements", lambda: ["made-up-a"])
    assert gpu_wheels.main("out", "--no-index", "--find-links", str(wheels)) == 0
    assert sorted(name.partition("-")[0] for name in os.listdir("out")) == ["made_up_a", "pip"]


@pytest.mark.skipif(os.name == "nt", reason="a bash script")
@pytest.mark.parametrize(
    ("words", "said"),
    [(["tests", "stpe"], "named stpe"), (["--wheels", "nowhere"], "--make-wheels"), (["job"], "DIFFUSERS_EXAMPLES")],
)
def test_mistakes_stop_it_before_any_part_runs(monkeypatch, words, said):
    monkeypatch.delenv("DIFFUSERS_EXAMPLES", raising=False)
    process = subprocess.run(["bash", SCRIPT, *words], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (2, "")
    assert said in process.stderr
