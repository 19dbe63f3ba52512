"""A model on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    hf_hub_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import validate_repo_id

from ..backbones.records import Token
from .card import CARD_NAME, in_utf8, model_card
from .files import Bundle, SavedModel
from .folder import open_folder, with_base_folder, without_base_folder
from .manifest import MANIFEST_NAME, TENSOR_FILE, Manifest

# The Hub counts downloads by requests for one of a few names. Of those, config.json would mislead transformers.
COUNTED_NAME = "config.yaml"
_COUNTED_CONTENT = f"# The Hub counts downloads by this file.\nconfig: {MANIFEST_NAME}\n".encode()
_ABSENT = (
    errors.EntryNotFoundError,
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.OfflineModeIsEnabled,
)


def open_model(path_or_repo: str | Path, revision: str | None = None, token: Token = None) -> SavedModel:
    if _is_repo_id(path_or_repo):
        saved = _open_repository(str(path_or_repo), revision, token)
    else:
        saved = open_folder(Path(path_or_repo).expanduser())
        if revision is not None:
            raise ValueError(f"{path_or_repo} is a folder, which has no revisions. Leave out revision={revision!r}.")
    return saved._replace(manifest=with_base_folder(saved.manifest))


def _open_repository(repo_id: str, revision: str | None, token: Token) -> SavedModel:
    try:
        path = _download(repo_id, revision, token, MANIFEST_NAME)
    except (FileNotFoundError, ConnectionError) as error:
        raise FileNotFoundError(f"The folder {repo_id} does not exist. {error}") from error
    commit = path.parent.name  # every other file comes from the same commit, however much later it is needed
    download = partial(_download, repo_id, commit, token)
    if try_to_load_from_cache(repo_id, COUNTED_NAME, revision=commit) is None:
        with suppress(OSError):  # a repository may lack it
            download(COUNTED_NAME)
    return SavedModel(Manifest.read(path), download, is_local=False)


def push(
    bundle: Bundle, repo_id: str, *, private: bool | None, token: Token, message: str | None, folder_card: bytes = b""
) -> str:
    """Make one commit, and return its URL. What people wrote in `folder_card` joins the repository's card."""
    api = HfApi(token=token)
    private = private is not False
    manifest = without_base_folder(bundle.manifest)
    folder_card = in_utf8(folder_card)
    with _explained(f"push to {repo_id}"):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        info = api.model_info(repo_id)
    present = {file.rfilename for file in info.siblings or ()}
    download = partial(_download, repo_id, info.sha, token)
    if MANIFEST_NAME in present:
        manifest.check_replaces(Manifest.read(download(MANIFEST_NAME)), repo_id)
    elif others := sorted(name for name in present - {CARD_NAME} if not name.startswith((".", "LICENSE"))):
        raise FileExistsError(f"{repo_id} holds something else ({others[0]}). A model needs a new or empty repository.")
    if private and not info.private:
        raise PermissionError(
            f"{repo_id} is public, so nothing was pushed: a model's files tell of the images that it learned. "
            "To publish them, pass private=False or --public. Otherwise choose a new or a private repository."
        )
    existing_card = in_utf8(download(CARD_NAME).read_bytes()) if CARD_NAME in present else b""
    card = model_card(manifest, repo_id, existing_card, folder_card)
    new = {path: bundle.contents[path] for path in bundle.contents if path not in present}
    new |= {MANIFEST_NAME: manifest.to_bytes(), CARD_NAME: card}
    new |= {} if COUNTED_NAME in present else {COUNTED_NAME: _COUNTED_CONTENT}
    stale = sorted(path for path in present.difference(bundle.contents) if TENSOR_FILE.fullmatch(path))
    counts = f"{len(manifest.learned_tasks)} task(s) and {len(manifest.class_names)} class(es)"
    with _explained(f"push to {repo_id}"):
        commit = api.create_commit(
            repo_id,
            [*(CommitOperationAdd(*file) for file in new.items()), *map(CommitOperationDelete, stale)],
            commit_message=message or f"Save {counts}",
            parent_commit=info.sha,
        )
    return commit.commit_url


def _download(repo_id: str, revision: str | None, token: Token, name: str) -> Path:
    with _explained(f"get {name} from the Hub repository {repo_id}"):
        return Path(hf_hub_download(repo_id, name, revision=revision, token=token))


@contextmanager
def _explained(action: str) -> Iterator[None]:
    """Whatever the Hub's client raises becomes an `OSError` of one line, which gives the cause."""
    try:
        yield
    except Exception as error:
        is_wrapper = isinstance(error, errors.LocalEntryNotFoundError | RuntimeError)
        cause = (error.__cause__ if is_wrapper else None) or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = " ".join(str(cause).split())
        kind = FileNotFoundError if isinstance(cause, _ABSENT) else OSError
        if status == 429:
            reason = "the Hub has had too many requests (429). Wait a few minutes, and try again."
        elif status in (409, 412):
            kind, reason = FileExistsError, "Someone else has just pushed to it, so nothing was changed."
        elif status is None and isinstance(cause, errors.HTTPError):
            kind, reason = ConnectionError, f"the connection failed ({reason}). Try again."
        raise kind(f"Cannot {action}: {reason}") from error


def _is_repo_id(path_or_repo: str | Path) -> bool:
    """Whether it reads "owner/name" and is no folder."""
    if not isinstance(path_or_repo, str) or "/" not in path_or_repo or Path(path_or_repo).exists():
        return False
    try:
        validate_repo_id(path_or_repo)
    except errors.HFValidationError:
        return False
    return True
