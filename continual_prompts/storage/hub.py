"""A model on the Hugging Face Hub."""

from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from .card import CARD_NAME, model_card
from .files import Bundle, SavedModel
from .folder import open_folder
from .local_bases import with_base_folder, without_base_folder
from .manifest import MANIFEST_NAME, TENSOR_FILE, Manifest

Token = str | bool | None


def open_model(path_or_repo: str | Path, revision: str | None = None, token: Token = None) -> SavedModel:
    if not _is_repo_id(path_or_repo):
        return open_folder(Path(path_or_repo).expanduser())
    repo_id = str(path_or_repo)
    try:
        path = _download(repo_id, revision, token, MANIFEST_NAME)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"There is no folder {repo_id}. {error}") from error
    commit = path.parent.name  # every other file comes from the same commit, however much later it is needed
    manifest = with_base_folder(Manifest.read(path))
    return SavedModel(manifest, partial(_download, repo_id, commit, token), is_local=False)


def push(
    bundle: Bundle, repo_id: str, *, private: bool | None, token: Token, message: str | None, folder_card: bytes = b""
) -> str:
    """Make one commit, and return its URL. What people wrote in `folder_card` joins the repository's card."""
    api = HfApi(token=token)
    manifest = without_base_folder(bundle.manifest)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    except Exception as error:  # the kind depends on the HTTP client, which differs between versions
        raise OSError(f"Cannot open {repo_id} on the Hub for writing: {error}") from error
    info = api.model_info(repo_id)
    if private and not info.private:
        raise PermissionError(
            f"{repo_id} is public, so nothing was pushed. Make it private in its settings, or choose a new repository."
        )
    present = {file.rfilename for file in info.siblings or ()}
    download = partial(_download, repo_id, info.sha, token)
    if MANIFEST_NAME in present:
        manifest.check_replaces(Manifest.read(download(MANIFEST_NAME)), repo_id)
    elif others := sorted(name for name in present - {CARD_NAME} if not name.startswith((".", "LICENSE"))):
        raise FileExistsError(f"{repo_id} holds something else ({others[0]}). A model needs a new or empty repository.")
    existing_card = download(CARD_NAME).read_bytes() if CARD_NAME in present else b""
    card = model_card(manifest, repo_id, existing_card, folder_card)
    new = {path: bundle.contents[path] for path in bundle.contents if path not in present}
    new |= {MANIFEST_NAME: manifest.to_bytes(), CARD_NAME: card}
    stale = sorted(path for path in present.difference(bundle.contents) if TENSOR_FILE.fullmatch(path))
    counts = f"{len(manifest.learned_tasks)} task(s) and {len(manifest.class_names)} class(es)"
    try:
        commit = api.create_commit(
            repo_id,
            [*(CommitOperationAdd(*file) for file in new.items()), *map(CommitOperationDelete, stale)],
            commit_message=message or f"Save {counts}",
            parent_commit=info.sha,
        )
    except HfHubHTTPError as error:
        if error.response.status_code in (409, 412):
            raise FileExistsError(f"Someone else has just pushed to {repo_id}, so nothing was changed.") from error
        raise
    return commit.commit_url


def _download(repo_id: str, revision: str | None, token: Token, name: str) -> Path:
    try:
        return Path(hf_hub_download(repo_id, name, revision=revision, token=token))
    except (EntryNotFoundError, HfHubHTTPError) as error:
        raise FileNotFoundError(f"Cannot get {name} from the Hub repository {repo_id}: {error}") from error


def _is_repo_id(path_or_repo: str | Path) -> bool:
    """Whether it reads "owner/name" and is no folder."""
    if not isinstance(path_or_repo, str) or "/" not in path_or_repo or Path(path_or_repo).exists():
        return False
    try:
        validate_repo_id(path_or_repo)
    except HFValidationError:
        return False
    return True
