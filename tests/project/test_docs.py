"""The README and docs/: their `python`, `sh` and `sql` blocks run, in order, in an empty folder.

A `console` block installs something or never ends, so its commands are only checked to exist.
A tutorial must also print its `text` blocks, and its model must learn.
"""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import typer

from rollstore_cli.ingest import with_ray_address
from rollstore_cli.main import app
from tests.support import ROOT, distilgpt2, run_script, sample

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

# The local copies of the files that a page's `console` block downloads.
DOWNLOADS = {
    "tutorial-robots.md": {"pusht.zarr": "public/zarr-pusht/pusht_keypoint_x356_y356.zarr"},
    "tutorial-language.md": {"wordle.jsonl": "public/verifiers-wordle/results.jsonl"},
}


def figures(label, printed):
    return [float(each) for each in re.findall(rf"^{label}: ([\d.]+)", printed, re.M)]


def balances_the_pole(printed):
    random, learnt = figures("(?:random|learnt)", printed)
    assert random < 25 and learnt > 100


def predicts_unseen_demonstrations(printed):
    before, after = figures(r"held-out error \w+", printed)
    assert 60 < before < 70 and after < 43  # Without the pictures it comes to 45.


def makes_a_move_in_an_unseen_game(printed):
    before, after = figures(r"held-out loss \w+", printed)
    assert before > 4 and after < 1.5
    first, last = re.findall("reply: '(.*)'", printed)
    assert "guess" not in first and re.fullmatch(r"<guess>\[\w+\]</guess><\|endoftext\|>", last)


TUTORIALS = {
    "tutorial-games.md": balances_the_pole,
    "tutorial-robots.md": predicts_unseen_demonstrations,
    "tutorial-language.md": makes_a_move_in_an_unseen_game,
}


def blocks(page, *kinds):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert {kind for kind, _ in found} <= {*RUNNERS, "console", "text"}, page
    return [(kind, code) for kind, code in found if kind in kinds]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *RUNNERS)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    if "s3://rollouts" in page.read_text():
        request.getfixturevalue("s3")
    for name, source in DOWNLOADS.get(page.name, {}).items():
        (shutil.copytree if sample(source).is_dir() else shutil.copy)(sample(source), tmp_path / name)
    if 'from_pretrained("distilbert/distilgpt2")' in page.read_text():
        distilgpt2()
    # On a busy machine, PyTorch's threads would spin while they wait for each other.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    (tmp_path / "page.py").write_text("\n".join(RUNNERS[kind].format(code) for kind, code in blocks(page, *RUNNERS)))
    printed = run_script("page.py", cwd=tmp_path).stdout
    assert [sorted(json.loads(rows)) for rows in re.findall("^rows: (.*)", printed, re.M)] == ROWS.get(page.name, [])
    if page.name.startswith("tutorial-"):
        for _, shown in blocks(page, "text"):
            assert shown in printed
        TUTORIALS[page.name](printed)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_that_needs_pygame_says_how_to_install_it(page):
    code = "".join(code for _, code in blocks(page, *RUNNERS))
    if re.search(r"CartPole.*(--pixels|pixels=True|rgb_array)|pettingzoo.classic", code):
        assert re.search(r"pip install .*(pygame|classic-control)", page.read_text())
