"""Install rollstore as users do, outside the checkout and without extras, and try it: python -m tests.install

With --lowest, run the tests against the lowest versions that pyproject.toml allows.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
CONSTRAINED = ("--constraint", ROOT / "constraints.txt")
LOADER = """
import sys, rollstore as rs
from torch.utils.data import DataLoader
assert rs.__file__.startswith(sys.prefix), rs.__file__
data = rs.Transitions(rs.open("store").select())
assert sum(len(batch["key"]) for batch in DataLoader(data, 16, shuffle=True)) == len(data) > 0
"""
CACHED = (
    "from rollstore.read.kernels import gather_windows as k; assert k.stats.cache_hits and not k.stats.cache_misses"
)
NEEDS = {
    "atari": "ingest other ALE/Pong-v5",
    "video": "ingest other CartPole-v1 --codec video",
    "minari": "export store out --to minari",
    "ray": "ingest other CartPole-v1 --ray",
    "s3": "info s3://bucket/prefix",
    "serve": "serve store --port 0",
    "view": "view store --port 0",
}


def run(*command, cwd=ROOT, code=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True)
    assert result.returncode == code, f"{command}\n{result.stdout[-9000:]}{result.stderr[-3000:]}"
    return result.stdout + result.stderr


def installed(home, python, *arguments):
    run(python, "-m", "venv", home / "venv")
    run(home / "venv/bin/python", "-m", "pip", "install", "--quiet", *arguments)
    return home / "venv/bin"


def use(home, programs):
    run(programs / "rollstore", "ingest", "store", "CartPole-v1", "--episodes", 3, cwd=home)
    query = "select count(*) as n from episodes"
    assert run(programs / "rollstore", "query", "store", query, "--format", "jsonl", cwd=home) == '{"n": 3}\n'
    run(programs / "python", "-c", LOADER, cwd=home)


def use_read_only(home, programs):
    """Kernels are cached in the user's folder. Where that is read-only too, they are compiled each time."""
    for cached in (home / "venv").rglob("*.nb[ic]"):
        cached.unlink()
    (home / "cache").mkdir()
    for folders, codes in (("venv cache", [LOADER]), ("venv", [LOADER, LOADER + CACHED])):
        mounts = f'for each in {folders}; do mount --bind -o ro $each $each; done; XDG_CACHE_HOME="$PWD/cache" "$@"'
        for code in codes:
            run("unshare", "-rm", "sh", "-ec", mounts, "sh", programs / "python", "-c", code, cwd=home)


def check_wheel(home, python):
    run(sys.executable, "-m", "build", "--outdir", home)
    programs = installed(home, python, *CONSTRAINED, *home.glob("*.whl"))
    use(home, programs)
    assert {"index.html", "py.typed"} <= {path.name for path in home.glob("venv/lib/*/*/rollstore/**/*")}
    for extra, command in NEEDS.items():
        said = run(programs / "rollstore", *command.split(), cwd=home, code=1)
        assert f"pip install 'rollstore[{extra}]'" in said and "Traceback" not in said, said
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        print("a read-only install was not tried, since that needs user namespaces")
    else:
        use_read_only(home, programs)


def check_git(home, python):
    """From a repository with the files as they are now, committed or not."""
    git = ("git", "--git-dir", home / "repository/.git", "--work-tree", ROOT)
    run("git", "init", home / "repository")
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=check", "-c", "user.email=check@localhost", "commit", "--no-gpg-sign", "-m", "Check")
    use(home, installed(home, python, *CONSTRAINED, f"git+{(home / 'repository').as_uri()}"))


def check_lowest(home, python):
    """Without the tests that need a peer or a browser, since those ask for newer versions themselves."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    lowest = sorted({re.sub(r">=([\d.]+).*", r"==\1", each) for each in ranges})
    print(*lowest)
    tools = ("httpx", "hypothesis", "jax", "minari", "pygame-ce", "pytest", "pytest-xdist", "transformers<5")
    programs = installed(home, python, *lowest, *tools, ROOT)
    left_out = (f"--ignore=tests/{name}" for name in ("server", "viewer", "project/test_docs.py"))
    print(run(programs / "pytest", "-q", "-n", 2, "--tb=short", *left_out).splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.install")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to install for")
    parser.add_argument("--lowest", action="store_true")
    arguments = parser.parse_args()
    for check in [check_lowest] if arguments.lowest else [check_wheel, check_git]:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder), arguments.python)
        print(f"{check.__name__}: passed", flush=True)
