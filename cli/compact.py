"""`rollstore compact`"""

import rollstore as rs
from rollstore_cli.options import StorePath
from rollstore_cli.output import print_log, printable, size


def compact(store: StorePath) -> None:
    """Merge small files and free the space of deleted episodes. Writers and readers can carry on."""
    opened = rs.open(store)
    print_log("rollstore.compact")
    freed = opened.compact()
    print(f"freed {size(freed)}" if freed >= 0 else f"grew by {size(-freed)}: the old files are still in use")
    if opened.path.startswith("s3://"):
        print("in a bucket, files stay for ten minutes after they are replaced; compact again then to free them")
    if opened.tags:
        print(printable(f"tags keep what they hold: {', '.join(opened.tags)}"))
