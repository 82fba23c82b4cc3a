"""Datasets on the Hugging Face Hub. Their files are fetched into its library's cache, and read as local ones."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from rollstore.formats.progress import Progress
from rollstore.schema.errors import InputError, StorageError, require
from rollstore.storage.database import MARKER
from rollstore.store import Store, open

_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*?))?/*")
_LEROBOT = "meta/info.json"
_DESCRIPTIONS = ("metadata.json", "features.json", "dataset_info.json")  # Minari and RLDS keep these beside their data.
_THREADS = 8
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class HubSource:
    """A file or folder of a dataset at one commit. It pickles, and each machine fetches into its own cache.

    path: within the dataset, or "" for all of it. files: all that an import of it could need.
    """

    endpoint: str
    repository: str
    commit: str
    path: str
    files: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.repository}/{self.path}".rstrip("/")

    @property
    def is_store(self) -> bool:
        return self._within(MARKER) in self.files

    def _within(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))

    def local(self) -> Path | Store:
        """Fetch it. Of a LeRobot dataset that is only the metadata, since its reader asks for the rest."""
        first = sorted(self.files)
        if self._within(_LEROBOT) in self.files:
            folder = self._within("meta") + "/"
            first = [name for name in first if name.startswith(folder) and "stats" not in name.removeprefix(folder)]
        self._download(first, Progress())
        path = self._snapshot() / self.path
        return open(path) if self.is_store else path

    def fetch(self, paths: Iterable[Path], progress: Progress) -> None:
        """paths: under `local()`, perhaps with `*`. One that the dataset lacks is left for its reader to report."""
        snapshot, found = self._snapshot(), set[str]()
        for name in {path.relative_to(snapshot).as_posix() for path in paths if path.is_relative_to(snapshot)}:
            found.update(matching(self.files, name.replace("[", "[[]")) if "*" in name else {name} & self.files)
        self._download(sorted(found), progress)

    def _snapshot(self) -> Path:
        cache = Path(require("huggingface_hub.constants", "hub").HF_HUB_CACHE).expanduser().resolve()
        return cache / f"datasets--{self.repository.replace('/', '--')}" / "snapshots" / self.commit

    def _download(self, names: list[str], progress: Progress) -> None:
        library = require("huggingface_hub", "hub")

        def download(name: str) -> None:
            with _explained(f"hf://datasets/{self.repository}/{name}", self.endpoint):
                library.hf_hub_download(
                    self.repository, name, repo_type="dataset", revision=self.commit, endpoint=self.endpoint
                )

        threads = ThreadPoolExecutor(_THREADS)
        try:
            for _ in threads.map(download, names):
                progress.report(0)
                if progress.is_stopped:
                    raise KeyboardInterrupt
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def find(address: str) -> HubSource:
    """Ask the Hub for the commit that an address means now, and for its files. None is fetched."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise InputError(f"expected hf://datasets/OWNER/NAME as text, perhaps with @REVISION and /PATH; got {address}")
    repository, revision, path = parts[1], parts[2] and unquote(parts[2]), parts[3] or ""
    api = require("huggingface_hub", "hub").HfApi()
    with _explained(address, api.endpoint):
        commit = api.dataset_info(repository, revision=revision, expand=["sha"]).sha
        if not re.fullmatch("[0-9a-f]{40}", str(commit)):
            raise InputError(f"{address}: {api.endpoint} names no commit for it, but {commit!r:.60}")
        listed = api.list_repo_files(repository, repo_type="dataset", revision=commit)
    for name in listed:
        if not {"", ".", ".."}.isdisjoint(re.split(r"[/\\]", name)) or "\0" in name:
            raise InputError(f"{address} has a file {name!r}, which leads outside the dataset's folder")
    return HubSource(api.endpoint, repository, commit, path, frozenset(_files_at(path, listed, address)))


def _files_at(path: str, listed: list[str], address: str) -> list[str]:
    if path in listed:
        file = PurePosixPath(path)
        beside = {str(file.with_name(name)) for name in (f"{file.stem}.json", *_DESCRIPTIONS)}
        return [path, *beside.intersection(listed)]
    prefix = path and f"{path}/"
    if not (files := [name for name in listed if name.startswith(prefix)]):
        raise InputError(f"{address}: the dataset has no {f'file or folder {path!r}' if path else 'files'}")
    nested = [name.removesuffix(f"/{_LEROBOT}") for name in files if name.endswith(f"/{_LEROBOT}")]
    if nested and prefix + _LEROBOT not in files:
        raise InputError(f"{address} holds LeRobot datasets in folders; add the path of one, such as /{nested[0]}")
    return files


@contextmanager
def _explained(address: str, endpoint: str) -> Iterator[None]:
    errors = require("huggingface_hub.errors", "hub")
    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(f"{address} is gated: ask for access on the dataset's page, then {_LOG_IN}") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{address}: {endpoint} has no such dataset. If it is private, {_LOG_IN}") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{address}: the dataset has no such branch, tag or commit") from None
    except errors.HFValidationError as error:
        raise InputError(f"{address}: {error}") from None
    except errors.OfflineModeIsEnabled:
        raise StorageError(f"cannot fetch {address}, since HF_HUB_OFFLINE is set") from None
    except (OSError, ValueError, errors.HTTPError) as error:
        is_unanswered = isinstance(error, errors.HTTPError) and not isinstance(error, errors.HfHubHTTPError)
        reason = f"{endpoint} does not answer ({error}); check the network" if is_unanswered else error
        raise StorageError(f"cannot fetch {address}: {reason}") from None
