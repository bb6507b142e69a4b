"""Collections that kagglehub downloads and unpacks."""

import contextlib
import logging
import sys
from pathlib import Path

import filelock

from jaxcovid.errors import InputError
from jaxcovid.runtime import storage


def download(handle: str) -> Path:
    import kagglehub

    # It logs to the standard output that it found on import, which is for results.
    for handler in logging.getLogger("kagglehub").handlers:
        if type(handler) is logging.StreamHandler:
            handler.stream = sys.stderr
    # Processes that share its cache would unpack into one folder at once.
    lock = Path(kagglehub.config.get_cache_folder(), f"jaxcovid-{storage.digest(handle)}.lock")
    try:
        with filelock.FileLock(lock), contextlib.redirect_stdout(sys.stderr):
            return Path(kagglehub.dataset_download(handle))
    except Exception as error:  # it passes on the errors of its transport and archive readers
        raise InputError(
            f"Could not fetch {handle} from Kaggle: {error}\nCheck the name (OWNER/NAME), the "
            "connection and your Kaggle credentials, or download the zip and name that."
        ) from error
