"""The warning about forks reaches just the processes that use Lance after one."""

from tests.support import fill, run_script

PROGRAM = """
import os, sys, warnings
import lance, pyarrow as pa
from lance import write_dataset
from lance.file import LanceFileWriter
from lance.fragment import write_fragments
from torch.utils.data import DataLoader
import rollstore as rs

def show(message, *_):
    if "fork-safe" in str(message) or "fork support" in str(message):
        print(f"warned: {doing}", flush=True)
        if is_leaving:
            os._exit(0)  # The warning comes before the use, which might hang.

warnings.simplefilter("always")
warnings.showwarning, doing, is_leaving = show, "loading", False
store = rs.open(sys.argv[1])
table, own = store.table(), lance.dataset(f"{store.path}/episodes.lance")
data, filters = rs.Transitions(store.select("length > 1")), list(warnings.filters)
for _ in range(2):
    assert sum(len(batch["key"]) for batch in DataLoader(data, 4, num_workers=2, multiprocessing_context="fork")) == 12
assert warnings.filters == filters

fragment, scanner, rows = own.get_fragments()[0], own.scanner(), pa.table({"a": [1]})
new = f"{store.path}-new"
uses = {
    "nothing": lambda: (isinstance(own, int), data.batch([0])),
    "open": lambda: len(rs.open(store.path)),
    "inherited store": lambda: store.sql("from episodes"),
    "table": lambda: table.count_rows(),
    "own dataset": lambda: own.to_table(),
    "fragment": lambda: fragment.count_rows(),
    "scanner": lambda: scanner.to_table(),
    "new dataset": lambda: write_dataset(rows, new),
    "new fragments": lambda: write_fragments(rows, new),
    "new file": lambda: LanceFileWriter(new),
}
for doing, use in uses.items():
    if not (child := os.fork()):
        is_leaving = True
        use()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
doing = "the parent"
assert len(store) == own.count_rows() == table.count_rows()
"""


def test_only_a_child_that_uses_lance_is_warned(store, tmp_path):
    fill(store, [5, 7])
    (tmp_path / "program.py").write_text(PROGRAM)
    result = run_script(tmp_path / "program.py", store.path)
    ours, own = ["open", "inherited store", "table"], ["own dataset", "fragment", "scanner"]
    written = ["new dataset", "new fragments", "new file"]
    assert result.stdout.splitlines() == [f"warned: {use}" for use in ours + own + written]
    assert "fork" not in result.stderr


SERVED = """
import multiprocessing, sys
import rollstore as rs

def count(path):
    return "rollstore.storage.forks" in sys.modules, len(rs.open(path))

if __name__ == "__main__":
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rollstore.store"])
    with context.Pool(1) as pool:
        print(pool.apply(count, [sys.argv[1]]))
"""


def test_the_child_of_a_fork_server_that_has_imported_lance_is_not_warned(store, tmp_path):
    fill(store, [5, 7])
    (tmp_path / "program.py").write_text(SERVED)
    result = run_script(tmp_path / "program.py", store.path)
    assert result.stdout == "(True, 2)\n" and "fork" not in result.stderr
