"""Where a snapshot came from. It pickles, and loads without Lance."""

from typing import NamedTuple

from rollstore.storage.backends.base import Backend, Lease


class Origin(NamedTuple):
    """tag: the one at which the store was opened, if any.
    versions: the version of each table. Clean-up spares their files while the lease lives.
    """

    folder: Backend
    identity: str
    tag: str | None
    versions: dict[str, int]
    lease: Lease | None
