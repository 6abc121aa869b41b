import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run_command(*arguments, **options):
    result = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_import_contracts_are_kept():
    report = run_command(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=ROOT)
    assert "6 kept, 0 broken" in report


def test_plugin_directories_do_not_shadow_other_packages():
    assert not (ROOT / "datasets/__init__.py").exists()
    assert not (ROOT / "methods/__init__.py").exists()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(tmp_path, origin):
    source = tmp_path / "source"
    file_list = run_command(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in filter(lambda name: (ROOT / name).exists(), file_list.splitlines()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if origin == "wheel":
        run_command(sys.executable, "-m", "build", "--outdir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in ["init"], ["add", "."], ["commit", "-m", "Copy"]:
            run_command(*git, *step, cwd=source)
        package = f"git+{source.as_uri()}"

    # The new environment shares the dependencies, but not the import hook of the editable install.
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run_command(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", package)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)

    options = {"cwd": tmp_path, "env": os.environ | {"HARNESS_CACHE": str(tmp_path / "cache")}}
    script = "import harness, harness_methods as m; print(harness.__file__, m.__file__)"
    assert run_command(python, "-c", script, **options).count(str(site)) == 2
    table = run_command(
        python, "-m", "harness", "run", "--suite=symsol", "--budget=smoke", **options
    )
    assert "Euler-angle flow" in table
    assert "Published" in (tmp_path / "reports/runs/symsol.html").read_text()
