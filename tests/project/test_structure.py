"""Rules for the source that the layers in pyproject.toml cannot state."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import dreamtune

ROOT = Path(dreamtune.__file__).parent
MAY_NAME_FAMILIES = ("models", "formats", "dropin", "settings")
FAMILY_WORDS = re.compile(
    r"u-?net|sdxl|\bsd ?(\d|xl)|stable.?diffusion|models\.sd\b|\bz.?image|flux|klein|qwen|krea|\banima\b", re.IGNORECASE
)
OPTION = "freeze_unet"  # users type it, and stored runs hold it
# What a file may say all the same.
EXCEPTIONS = {
    "__init__.py": "a fine-tuned Stable Diffusion model",  # taglines
    "cli.py": "a fine-tuned Stable Diffusion model",
    "web/pages/home.py": "Teach Stable Diffusion",
    "miniature/__init__.py": "A miniature Stable Diffusion model",
    "report/usage.py": "models/Stable-diffusion",  # A1111's folder, for every family
    "run/migrations/ledger.py": "unet|vae",  # what earlier releases wrote
    "selftest/trial_process.py": "models.sd.standin",  # the self-test needs one model of a real size
}


def test_only_four_packages_name_a_unet_or_a_family():
    found = []
    for path in [*ROOT.rglob("*.py"), *ROOT.rglob("*.html")]:
        name = path.relative_to(ROOT).as_posix()
        if name.split("/")[0] in MAY_NAME_FAMILIES:
            continue
        text = path.read_text(encoding="utf-8").replace(OPTION, "")
        if name in EXCEPTIONS:
            text = text.replace(EXCEPTIONS[name], "")
        found += [f"{name}: {line.strip()}" for line in text.splitlines() if FAMILY_WORDS.search(line)]
    assert found == []


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_each_exception_is_still_needed(name):
    assert EXCEPTIONS[name] in (ROOT / name).read_text(encoding="utf-8")


def imports():
    """Returns the modules that each module imports, be it inside a function or only for its types."""
    paths = {}
    for path in ROOT.rglob("*.py"):
        module = ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)
        paths[module.removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[module] |= {name if name in paths else node.module for name in names}
    # The root hands out the public names lazily, and others read its version.
    return {module: imported & paths.keys() for module, imported in graph.items() if module != "dreamtune"}


def test_no_imports_go_in_a_circle():
    TopologicalSorter(imports()).prepare()  # its error lists the circle


def test_the_general_part_of_the_models_imports_no_family():
    families = ("dreamtune.models.sd", "dreamtune.models.flow")
    for module, imported in imports().items():
        if module.startswith("dreamtune.models.") and not module.startswith((*families, "dreamtune.models.table")):
            assert not any(name.startswith(families) for name in imported), module
