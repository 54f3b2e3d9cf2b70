"""Which files a model may read beside its own."""

from pathlib import Path


def is_inside(folder: Path, name: str) -> bool:
    """Whether a path that a model gives stays in its folder once links are followed.

    A snapshot in a Hugging Face cache holds each file as a link to a blob, which counts as inside.
    """
    given, folder = Path(name), folder.resolve()
    if given.anchor or ".." in given.parts:
        return False
    path = folder / given
    target = path.resolve()
    if target.is_relative_to(folder):
        return True
    return path.parent.resolve().is_relative_to(folder) and any(
        _is_blob(path, target, parent.parent)
        for parent in folder.parents
        if parent.name == "snapshots"
    )


def _is_blob(link: Path, target: Path, repository: Path) -> bool:
    """A repository's blob is a file, or a link into the store that the whole cache shares."""
    blob = link.parent / link.readlink()
    own, shared = repository / "blobs", repository.parent / "blobs"
    return blob.parent.resolve() == own and (target.parent == own or target.parent.parent == shared)
