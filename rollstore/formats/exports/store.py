"""A store of its own, with the selected episodes, their frames and their annotations."""

from rollstore.formats.exports.job import Job
from rollstore.formats.imports.job import Import
from rollstore.storage.database import Database
from rollstore.store import Store, open


def write(job: Job) -> None:
    origin = job.snapshot.origin
    database = Database(origin.folder)
    database.pin("", origin.versions)
    Import(Store(database), set(job.snapshot.ids.tolist())).run(open(job.out, create=True), job.tally)
