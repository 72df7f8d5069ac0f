"""pyproject.toml and the lock file agree with each other, and with what the package imports."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# The `vllm` extra brings these, some with its build of torch.
OPTIONAL = {"cuda", "humming", "triton", "vllm"}


def imported_modules():
    for path in (ROOT / "m3q").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_package_declares_all_that_it_imports():
    imported = {module.partition(".")[0] for module in imported_modules()} - sys.stdlib_module_names - {"m3q"}
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    imported = {{"yaml": "pyyaml"}.get(module, module) for module in imported}
    assert set(map(canonicalize_name, imported)) - declared == OPTIONAL


def test_lock_pins_each_dependency_within_its_range_and_names_no_index_or_path():
    # An option or a path is no requirement, and a URL has no version, so each of them raises here.
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = [(pin.name, next(iter(pin.specifier)).version) for pin in pins]
    for wanted in map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]):
        pinned = [version for name, version in versions if name == canonicalize_name(wanted.name)]
        assert pinned and all(version in wanted.specifier for version in pinned), f"Run `make lock` for {wanted}."
