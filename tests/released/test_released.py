"""Programs written against the first release keep working.

recorded.json holds what that release did, and `sources` what it imported. Never write either of them again: a
difference is a broken promise. The API may only grow.
"""

import json
from pathlib import Path

import pytest

import rollstore as rs
from tests.released import imports, orders, surface

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text(), object_hook=orders.tensor_from_json)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return orders.write(tmp_path_factory.mktemp("released") / "store")


def assert_binds_alike(now, then, place):
    """Every call that the parameters `then` took gives each argument to the same parameter `now`."""
    rest = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now)}
    for position, (name, kind, default) in enumerate(then):
        said = f"{place}: {name}"
        if kind in VARIADIC:
            assert kind in [each[1] for each in now], said
            continue
        if kind == "POSITIONAL_ONLY":
            name = now[position][0]  # Callers cannot use its name, so that may change.
        assert name in rest, said
        position_now, kind_now, default_now = rest.pop(name)
        assert kind_now == kind or (kind, kind_now) == ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"), said
        assert position_now == position or kind not in POSITIONAL, said
        assert default in (None, default_now), said
    required = [name for name, (_, kind, default) in rest.items() if default is None and kind not in VARIADIC]
    assert not required, place


def assert_takes_alike(now, then, place):
    """Whatever an argument or option of a command took, it still takes."""
    assert (now["default"], now["values"]) == (then["default"], then["values"]), place
    assert then["required"] or not now["required"], place


def test_every_name_exists_and_every_call_binds_as_it_did(tmp_path):
    with surface.objects(tmp_path) as objects:
        for kind, members in RECORDED["members"].items():
            for name, then in members.items():
                member = getattr(objects[kind], name)
                if then is not None:
                    assert_binds_alike(surface.parameters(member), then, f"{kind}.{name}")
            if kind in rs.__all__:
                assert isinstance(objects[kind], getattr(rs, kind))
        for part, keys in surface.info_keys(objects["Store"]).items():
            assert set(RECORDED["info"][part]) <= set(keys)
    assert set(RECORDED["members"]["rollstore"]) - {"__version__"} <= set(rs.__all__)


def test_classes_keep_their_bases():
    for name, bases in RECORDED["bases"].items():
        assert set(bases) <= {base.__name__ for base in getattr(rs, name).__mro__}, name


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_a_command_takes_what_it_took(name):
    now, then = surface.commands()[name], RECORDED["commands"][name]
    for position, argument in enumerate(then["arguments"]):
        assert_takes_alike(now["arguments"][position], argument, position)
    for flag, option in then["options"].items():
        assert_takes_alike(now["options"][flag], option, flag)
    added = [each for flag, each in now["options"].items() if flag not in then["options"]]
    assert not any(each["required"] for each in added + now["arguments"][len(then["arguments"]) :])


def test_every_route_answers_as_it_did(tmp_path):
    for now, then in zip(surface.replies(tmp_path), RECORDED["replies"], strict=True):
        assert now | {"body": {key: now["body"][key] for key in then["body"]}} == then


@pytest.mark.parametrize("name", RECORDED["samplers"])
def test_a_sampler_draws_and_resumes_as_it_did(fixed, name):
    make, then = orders.samplers(fixed.select())[name], RECORDED["samplers"][name]
    assert orders.passes(make) == then["passes"]
    assert orders.resumed(make, then["state"]) == then["resumed"]
    assert orders.resumed(make, orders.interrupted(make)) == then["resumed"]


def test_splits_fall_as_they_did(fixed):
    assert orders.splits(fixed.select()) == RECORDED["splits"]


def test_replay_buffers_draw_as_they_did(tmp_path):
    assert orders.replay_draws(tmp_path) == RECORDED["replay"]


def test_batches_have_their_keys_in_the_same_order(fixed):
    assert orders.batch_keys(fixed) == RECORDED["batch keys"]


@pytest.mark.parametrize("name", RECORDED["imports"])
def test_an_importer_derives_the_same_keys_and_groups(tmp_path, name):
    assert imports.of_source(name, tmp_path) == RECORDED["imports"][name]


@pytest.mark.parametrize("name", RECORDED["imports among named groups"])
def test_an_importer_derives_the_same_names_of_groups(tmp_path, name):
    assert imports.of_source(name, tmp_path, named_groups=True) == RECORDED["imports among named groups"][name]


def test_a_merge_derives_the_same_keys_and_groups(fixed, tmp_path):
    assert imports.of_stores(fixed, tmp_path) == RECORDED["merges"]
