"""Fetches files from the Hugging Face Hub."""

from huggingface_hub import errors, hf_hub_download

from tests.support.data import lacking


def hub_file(repository, name):
    """The file's path. The test is skipped if the Hub is out of reach."""
    try:
        return hf_hub_download(repository, name)
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        lacking(f"{repository} is out of reach: {error}")
