"""The package, as pip installs it. `make test-install` runs the tests that need a package index."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.install.three_commands import run_three_commands

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_wheel_holds_every_file_of_the_package_the_licence_and_the_plugin(wheel):
    files = (path for path in (ROOT / "m3q").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        about = {
            name.rpartition("/")[2]: archive.read(name).decode() for name in archive.namelist() if "dist-info" in name
        }
        assert {name for name in archive.namelist() if "dist-info" not in name} == {
            str(f.relative_to(ROOT)) for f in files
        }
    assert "Apache License" in about["LICENSE"] and "vllm.general_plugins" in about["entry_points.txt"]


@pytest.mark.skipif("M3Q_TEST_INSTALL" not in os.environ, reason="it installs torch again; run `make test-install`")
@pytest.mark.parametrize(("way", "vllm"), [("wheel", None), ("git", None), ("wheel", "0.36.0"), ("git", "0.33.0")])
def test_three_commands_work_in_a_new_environment(wheel, trained, tmp_path, way, vllm):
    home, package = tmp_path / "environment", wheel if way == "wheel" else f"git+file://{ROOT}"
    target = [f"VLLM={vllm}", f"{home}/.installed-vllm"] if vllm else [f"{home}/.installed"]
    # Users install without the lock.
    subprocess.run(["make", f"VENV={home}", f"PACKAGE={package}", "LOCK=", *target], cwd=ROOT, check=True)
    assert run_three_commands(home / "bin/m3q", trained("m3"), tmp_path).startswith(str(home))
    shutil.rmtree(home)
