"""`rollstore ingest`"""

import re
from typing import Annotated

import typer

import rollstore as rs
from rollstore_cli.options import StorePath
from rollstore_cli.progress import print_summary, progress_bar, totals


def ingest(
    store: StorePath,
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A Gymnasium id such as ALE/Pong-v5, or a path: LeRobot, Minari, Atropos, verl, TRL or a store.",
        ),
    ],
    episodes: Annotated[int | None, typer.Option(help="How many to play. Without it and --steps: 10.")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this many steps in all.")] = None,
    seed: Annotated[int | None, typer.Option(help="Episode i is played from this plus i. Default: random.")] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="MODULE:CALLABLE", help="From observation to action. Default: random.")
    ] = None,
    pixels: Annotated[bool, typer.Option("--pixels", help="Keep rendered frames, as observation/pixels.")] = False,
    infos: Annotated[bool, typer.Option("--infos", help="Keep the environment's info dicts.")] = False,
    workers: Annotated[int | None, typer.Option(help="Processes. Default: 1, or with --ray every CPU.")] = None,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]", help="Work on a Ray cluster. Without an address: RAY_ADDRESS, or a local one."
        ),
    ] = None,
    only: Annotated[str | None, typer.Option(metavar="1,29,40-49", help="Import only these episodes.")] = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Report bad records and go on.")] = False,
    codec: Annotated[str | None, typer.Option(help="Store frames as lossless, jpeg or video.")] = None,
    reward: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=WEIGHT]", help="A column of a TRL or verl log to add to total_reward. Repeatable."),
    ] = None,
) -> None:
    """Record or import episodes. The store is made if it is missing."""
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
            codec=codec,
            progress=progress,
            rewards=dict(map(_weighted, reward)) if reward else None,
        )
    print_summary(f"added {totals(summary)} to {store}", summary)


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
