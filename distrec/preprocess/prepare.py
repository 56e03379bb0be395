"""Prepared data for a config: reused if it is there, built if not."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distrec.config import DataConfig
from distrec.data.layout import Manifest
from distrec.errors import InputError
from distrec.preprocess.recipe import Recipe
from distrec.progress import Note, Observer, ignore
from distrec.storage import Place, locked, remove


def prepare_data(
    recipe: Recipe, data: DataConfig, cache: Place, log: Path, observe: Observer = ignore
) -> Place:
    """The prepared folder inside `cache`. Once it has its manifest, it is never changed."""
    if existing_directory := recipe.find_prepared_directory(cache):
        observe(Note(f"Reusing the prepared data in {existing_directory}"))
        return existing_directory
    prepared = cache / recipe.fingerprint
    if isinstance(cache, Path):
        try:
            cache.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"data.cache: {cache} cannot be made a folder: {error.strerror}.") from None
    with locked(cache / f".{recipe.fingerprint}.lock", wait=True, observe=observe):
        if not Manifest.is_in(prepared):  # the lock's last holder may have built it
            from distrec.preprocess.build import Build
            from distrec.preprocess.engine import open_engine, uses_spark

            with (
                _scratch(cache, recipe.fingerprint, uses_spark(data)) as scratch,
                open_engine(data, scratch, log) as engine,
            ):
                Build(recipe, engine, prepared, scratch).run(observe)
    return prepared


@contextmanager
def _scratch(cache: Place, fingerprint: str, is_shared: bool) -> Iterator[Place]:
    """A folder for intermediate files. On a disk, this also clears what a killed or failed job has begun.

    On S3 nothing of another job's is deleted, as that job may be alive: it can only write the same bytes.
    The intermediate files go there only if executors need them.
    """
    with ExitStack() as stack:
        scratch: Place
        if isinstance(cache, Path):
            scratch, prepared = cache / f".{fingerprint}.scratch", cache / fingerprint
            remove(scratch)
            remove(prepared)
            stack.callback(_remove_unless_whole, prepared)
        elif is_shared:
            scratch = cache / f".{fingerprint}.scratch-{secrets.token_hex(4)}"
        else:
            scratch = Path(tempfile.mkdtemp(prefix="distrec-"))
        stack.callback(remove, scratch)
        yield scratch


def _remove_unless_whole(prepared: Place) -> None:
    if not Manifest.is_in(prepared):
        remove(prepared)
