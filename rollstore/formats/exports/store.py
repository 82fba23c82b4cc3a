"""A store of its own, with the selected episodes, their frames and their annotations."""

from rollstore.formats.exports.job import Job
from rollstore.formats.imports.job import Import
from rollstore.store import open


def write(job: Job) -> None:
    Import(job.snapshot._origin, set(job.snapshot.ids.tolist())).run(open(job.out, create=True), job.tally)
