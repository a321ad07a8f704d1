"""Installs the last commit from a wheel and from a git URL, and runs `train` and `predict` outside the checkout.

python benchmarks/installation.py DATA IMAGE [--reuse-dependencies]

Each installation gets a new virtual environment. --reuse-dependencies takes the dependencies from this interpreter
instead of downloading them.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PIP = sys.executable, "-m", "pip", "--quiet"


def run_command(directory, *command):
    """Run `command` in `directory` without PYTHONPATH, and return its standard output."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


def install_package(source, directory, *, reuse_dependencies):
    """Install `source` into a new environment in `directory`, and return the path of its command."""
    run_command(directory, sys.executable, "-m", "venv", "--without-pip", "venv")
    (site_packages,) = directory.glob("venv/lib/*/site-packages")
    options = ["--no-deps"] if reuse_dependencies else []
    run_command(directory, *PIP, "--python", "venv", "install", *options, source)
    if (
        reuse_dependencies
    ):  # A directory in a .pth file comes after site-packages, and its own .pth files are not read.
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return directory / "venv" / "bin" / "assignkit"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("image", type=os.path.abspath)
    parser.add_argument("--reuse-dependencies", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        url = f"git+{ROOT.as_uri()}"
        run_command(scratch, *PIP, "wheel", "--no-deps", url)
        for name, source in {"wheel": next(Path(scratch).glob("*.whl")), "git": url}.items():
            (directory := Path(scratch, name)).mkdir()
            command = install_package(source, directory, reuse_dependencies=arguments.reuse_dependencies)
            options = "--size", "96", "--set", "steps=3", "--json"
            trained = json.loads(run_command(directory, command, "train", arguments.data, *options))
            options = "--min-score", "0", "--max-detections", "5", "--json"
            predicted = json.loads(
                run_command(directory, command, "predict", trained["run"], arguments.image, *options)
            )
            print(f"{name}: {trained['steps']} steps, {len(predicted['detections'])} detections", flush=True)


if __name__ == "__main__":
    main()
