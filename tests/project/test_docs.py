"""The README and docs/: their `python`, `sh` and `sql` blocks run, in order, in an empty folder.

A `console` block installs something or never ends, so its commands are only checked to exist.
"""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import typer

from rollstore_cli.ingest import with_ray_address
from rollstore_cli.main import app
from tests.support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUNNERS = {
    "python": "{}",
    "sh": "import subprocess; subprocess.run(['sh', '-e', '-c', {!r}], check=True)",
    "sql": "import json; print('rows:', json.dumps([list(row.values()) for row in store.sql({!r}).to_pylist()]))",
}
ROWS = {
    "recipes.md": [
        [[0], [1], [2], [3], [8], [9], [10], [11]],
        [[4], [5], [6], [7], [8], [9], [10], [11]],
        [[0], [4], [10]],
        [[0, 1], [10, 8]],
    ]
}


def blocks(page, *kinds):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in found} <= {*RUNNERS, "console", "text"}, page
    return [(kind, code) for kind, code in found if kind in kinds]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *RUNNERS)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    if "s3://rollouts" in page.read_text():
        request.getfixturevalue("s3")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    (tmp_path / "page.py").write_text("\n".join(RUNNERS[kind].format(code) for kind, code in blocks(page, *RUNNERS)))
    printed = run_script("page.py", cwd=tmp_path).stdout
    assert [sorted(json.loads(rows)) for rows in re.findall("^rows: (.*)", printed, re.M)] == ROWS.get(page.name, [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
    for target in re.findall(r"(?:`|\$ )make ([\w-]+)", page.read_text()):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text(), target
    for _, code in blocks(page, "console"):
        for name, *arguments in (shlex.split(line, True) for line in re.findall(r"^\$ rollstore (.*)", code, re.M)):
            typer.main.get_command(app).commands[name].make_context(name, with_ray_address(arguments))
