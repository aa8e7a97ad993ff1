import functools
import tarfile

import pytest

from tests import tiny
from tests.maxtext import cases


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """The folder of the checkpoints that MaxText wrote."""
    folder = tmp_path_factory.mktemp("maxtext")
    with tarfile.open(cases.FIXTURES) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives the folder of one of `cases.MODELS`: its config and a tokenizer, and its weights if asked."""
    tokenizer = tiny.make_tokenizer()

    @functools.cache
    def save(name, weights=False):
        folder, model = tmp_path_factory.mktemp(name), cases.make_model(name)
        (model if weights else model.config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def keys_of(written, folder_of):
    """Gives the keys that load a fixture, such as `gemma2-scanned`."""
    return lambda fixture: {"model": folder_of(fixture.partition("-")[0]), "load_parameters_path": written / fixture}
