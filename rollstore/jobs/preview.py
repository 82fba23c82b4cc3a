"""A dry run of an ingest. Nothing is written but a scratch store, which has the target's columns."""

import tempfile
from pathlib import Path

from rollstore.envs.play import EnvRunner
from rollstore.formats.preview import Preview
from rollstore.formats.progress import Progress
from rollstore.jobs.tasks import Block, Budget, Import, collect
from rollstore.schema.field import BUILTIN, REFERENCES
from rollstore.store import Store, database_of, open

TRIAL_STEPS = 100  # An environment is played for one episode, which might never end.


def preview(job: EnvRunner | Import, target: Store | None, progress: Progress) -> None:
    with tempfile.TemporaryDirectory(prefix="rollstore-") as folder:
        scratch, keys = open(Path(folder) / "preview", create=True), []
        if target is not None:
            specs = database_of(target).episodes.latest().specs.values()
            database_of(scratch).register(
                [spec for spec in specs if not (spec.name in BUILTIN or spec.name.startswith(REFERENCES))]
            )
            keys = target.sql("select source_key from episodes")["source_key"].drop_null().to_pylist()
        seen = Preview(keys)
        if isinstance(job, Import):
            job.preview(scratch, progress, seen)
        else:
            progress.layouts = [f"{'PettingZoo' if job.is_game else 'Gymnasium'} environment"]
            budget = Budget(Block.whole(job)._replace(episodes=1, steps=min(job.steps, TRIAL_STEPS)))
            collect(job, scratch, progress, budget, lambda: progress.is_stopped)
        progress.fields = seen.fields(scratch.info()["fields"])
