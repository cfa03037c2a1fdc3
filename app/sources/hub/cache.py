"""Find a whole copy of a model in Hugging Face's cache, without the hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from app.sources.hub.files import is_complete


def snapshots_of(name: str) -> Path:
    """The folder in which each commit of a repository has one of its own."""
    repository = repo_folder_name(repo_id=name, repo_type="model")
    return Path(constants.HF_HUB_CACHE).expanduser().resolve().joinpath(repository, "snapshots")


def cached_copy(name: str, revision: str | None) -> Path | None:
    refs_folder = snapshots_of(name).with_name("refs")
    refs = {
        file.relative_to(refs_folder).as_posix(): file.read_text().strip()
        for file in refs_folder.rglob("*")
        if file.is_file()
    }
    revision = revision or constants.DEFAULT_REVISION
    snapshots = {folder.name: folder for folder in snapshots_of(name).glob("*")}
    commits = [refs.get(revision, revision)]
    if revision == constants.DEFAULT_REVISION and revision in refs:
        # Other programs move the branch before they download, and so can leave it on half of a newer commit.
        earlier = snapshots.keys() - refs.values()
        commits += sorted(earlier, key=lambda commit: snapshots[commit].stat().st_mtime, reverse=True)
    for commit in commits:
        if commit in snapshots and is_complete(snapshots[commit], _listed(name, commit)):
            return snapshots[commit]
    return None


def _listed(name: str, commit: str) -> list[str]:
    try:
        return [file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []
