"""`rollstore ingest`"""

import json
import re
from contextlib import suppress
from typing import Annotated, Any

import typer

import rollstore as rs
from rollstore_cli.options import Format, StorePath, literal
from rollstore_cli.output import print_rows, printable, shape_of
from rollstore_cli.progress import print_summary, progress_bar, totals


def ingest(
    store: StorePath,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="An environment such as ALE/Pong-v5 or module:Env-v0, or a dataset, a log or a store to import.",
        ),
    ],
    episodes: Annotated[int | None, typer.Option(help="How many episodes to play. Without it and --steps: 10.")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this many steps in all.")] = None,
    seed: Annotated[
        int | None, typer.Option(help="Episode i is played from this seed plus i. Default: random.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="MODULE:CALLABLE", help="A function from observation to action. Default: random."),
    ] = None,
    env_kwarg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A keyword argument to make the environment with. Repeatable."),
    ] = None,
    wrapper: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[(ARGUMENTS)]",
            help="A wrapper of Gymnasium's, as in 'FrameStackObservation(4)', or module:callable. Repeatable.",
        ),
    ] = None,
    pixels: Annotated[bool, typer.Option("--pixels", help="Keep rendered frames, as observation/pixels.")] = False,
    infos: Annotated[bool, typer.Option("--infos", help="Keep the environment's info dicts.")] = False,
    workers: Annotated[
        int | None, typer.Option(help="How many processes work. Default: 1, or with --ray every CPU.")
    ] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]", help="Work on a Ray cluster. Without an address: RAY_ADDRESS, or a local one."
        ),
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="1,29,40-49", help="Import only these episodes.")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Report bad records and go on.")] = False,
    codec: Annotated[
        list[str] | None,
        typer.Option(metavar="[FIELD=]CODEC", help="Store frames as lossless, jpeg or video. Repeatable."),
    ] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=WEIGHT]", help="A column of a log of rollouts to add to total_reward. Repeatable."),
    ] = None,
    map: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATTERN", help="Make a field of these columns, as in action=act_*. Repeatable."),
    ] = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Leave this field out of an import. Repeatable.")
    ] = None,
    attribute: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Give every episode this attribute. Repeatable.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be stored, and store nothing.")] = False,
) -> None:
    """Record or import episodes. The store is made if it is missing."""
    for_all = [each for each in codec or () if "=" not in each]
    codecs = _pairs("--codec", [each for each in codec or () if "=" in each])
    with progress_bar("{} kept") as progress:
        summary = rs.ingest(
            store,
            source,
            episodes=episodes,
            steps=steps,
            seed=seed,
            policy=policy,
            pixels=pixels,
            infos=infos,
            workers=workers,
            ray=ray or ray is not None,
            only=None if only is None else _numbers(only),
            skip_bad=skip_bad,
            codec=for_all[-1] if for_all else None,
            fields={name: rs.Field(codec=each) for name, each in codecs.items()},
            progress=progress,
            rewards=dict(_weighted(each) for each in reward) if reward else None,
            map=_pairs("--map", map) or None,
            without=without or None,
            attributes={name: literal(text) for name, text in _pairs("--attribute", attribute).items()} or None,
            dry_run=dry_run,
            env_kwargs={name: _argument(text) for name, text in _pairs("--env-kwarg", env_kwarg).items()} or None,
            wrappers=wrapper or None,
        )
    if dry_run:
        print(printable(f"layout: {', '.join(summary.layouts)}"))
        print_rows(
            ("field", "from", "axis", "dtype", "shape", "codec"), [_row(each) for each in summary.fields], Format.table
        )
    if dry_run and any(layout.endswith(" environment") for layout in summary.layouts):
        print_summary(f"played {totals(summary)} as a trial, and added nothing to {store}", summary)
    else:
        print_summary(f"{'would add' if dry_run else 'added'} {totals(summary)} to {store}", summary)


def _argument(text: str) -> Any:
    """As an attribute's value, but environments also take lists and dicts."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return literal(text)


def _row(field: dict[str, Any]) -> tuple[str, ...]:
    columns = field["columns"]
    origin = ", ".join(columns) if len(columns) < 4 else f"{columns[0]} to {columns[-1]} ({len(columns)})"
    return field["name"], origin, field["axis"], field["dtype"], shape_of(field), field["codec"]


def _pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in given or ():
        name, is_pair, value = text.partition("=")
        if not (name and is_pair) or name in pairs:
            raise rs.InputError(f"{flag} takes NAME=VALUE, with each name once; got {text!r}")
        pairs[name] = value
    return pairs


def with_ray_address(arguments: list[str]) -> list[str]:
    """Typer has no option whose value may be left out."""
    return [
        "--ray=" if argument == "--ray" and not re.fullmatch(r"auto|local|ray://.+|\S+:\d+", after) else argument
        for argument, after in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def _weighted(text: str) -> tuple[str, float]:
    name, _, weight = text.rpartition("=") if "=" in text else (text, "", "1")
    try:
        return name, float(weight)
    except ValueError:
        raise rs.InputError(
            f"--reward takes a column and perhaps its weight, such as format=0.2, got {text!r}"
        ) from None


def _numbers(text: str) -> list[int]:
    parts = [re.fullmatch(r"\s*(\d{1,7})(?:-(\d{1,7}))?\s*", part) for part in text.split(",")]
    spans = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(spans) < len(parts) or not all(spans):
        raise rs.InputError(f"--only takes episode numbers such as 1,29,40-49, got {text!r}")
    return [number for span in spans for number in span]
