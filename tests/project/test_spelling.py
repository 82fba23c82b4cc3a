"""A message names Python's arguments in Python, and flags in a command."""

import ast
import inspect
import re

import numpy as np
import pytest
import typer

import rollstore as rs
from rollstore.schema import spelling
from rollstore_cli.main import app
from tests.support import ROOT, cli

# The one spells flags. The other writes whole commands for a shell, which `findings` give in Python too.
MAY_HAVE_FLAGS = ("rollstore/schema/spelling.py", "rollstore/analysis/findings.py")
FLAG = re.compile(r"(?<![\w-])--([a-z]|$)")


@pytest.fixture(scope="module")
def nodes():
    files = (path for path in ROOT.glob("rollstore/**/*.py") if str(path.relative_to(ROOT)) not in MAY_HAVE_FLAGS)
    return [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]


def calls(nodes, name):
    return [node for _, node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == name]


def test_no_text_of_the_library_has_a_flag_of_its_own(nodes):
    for_commands = {part for call in calls(nodes, "either") for part in ast.walk(call.args[1])}
    texts = [(path, node) for path, node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    flagged = [(path, node) for path, node in texts if FLAG.search(node.value) and node.value != "--"]
    assert [f"{path}:{node.lineno}" for path, node in flagged if node not in for_commands] == []


def test_every_argument_that_a_message_names_exists_both_ways(nodes, monkeypatch):
    functions = (rs.ingest, rs.export, rs.Store.search, rs.Store.render, rs.Store.verify)
    arguments = {name for each in functions for name in inspect.signature(each).parameters}
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for each in command.params for flag in each.opts}
    named = {call.args[0].value for call in calls(nodes, "argument") if isinstance(call.args[0], ast.Constant)}
    assert "map" in named and named <= arguments
    monkeypatch.setattr(spelling, "is_command", lambda: True)
    assert {spelling.argument(name) for name in (*named, "env_kwargs", "wrappers", "attributes")} <= flags


def test_the_same_mistake_is_told_each_way_and_the_users_text_stays(store, tmp_path):
    np.savez(path := tmp_path / "--only map=.npz", observations=np.zeros((3, 2)), actions=np.zeros(3))
    with pytest.raises(rs.InputError, match=re.escape("map={'reward': '--skip-bad'} finds nothing")):
        rs.ingest(store, path, map={"reward": "--skip-bad"})
    said = cli("ingest", store.path, path, "--map", "reward=skip_bad=True", code=1).stderr
    assert "--map reward=skip_bad=True finds nothing" in said
    assert "map={'episode': 'NAME'} tells" in " ".join(rs.ingest(store, path, dry_run=True).notes)
    assert "--map episode=NAME tells" in cli("ingest", store.path, path).stdout


@pytest.mark.parametrize("name", ["env_kwargs", "wrappers", "pixels"])
def test_an_argument_for_environments_is_refused_by_its_own_name(store, name):
    with pytest.raises(rs.InputError, match=f"^{name}= is for environments; an import takes only=$"):
        rs.ingest(store, store, **{name: True})
