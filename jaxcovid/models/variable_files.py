"""Nested variables as safetensors files, checked against a digest."""

from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxcovid.backbones import Variables
from jaxcovid.backbones.weights import refuse_erased
from jaxcovid.errors import InputError
from jaxcovid.runtime import storage

NOTICE = (
    "For research only. This model is not a medical device, and must not be used for diagnosis."
)


def write_variables(path: Path, variables: Variables) -> str:
    """Returns the file's digest."""
    tensors = {
        name: np.asarray(v, order="C") for name, v in flatten_dict(variables, sep="/").items()
    }
    with storage.replacing(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode  # safetensors would leave it readable by its owner alone
        try:
            save_file(tensors, draft, {"notice": NOTICE})
        except SafetensorError as error:
            raise OSError(0, str(error)) from error
        draft.chmod(mode)
    return storage.file_digest(path)


def read_variables(path: Path, digest: str | None) -> Variables:
    """Files of format 1 have no digest, and are only checked for tensors that were erased."""
    if digest is not None and storage.file_digest(path) != digest:
        raise InputError(f"{path} is damaged: it is not as it was saved. Copy it again.")
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). Copy it again.") from error
    if digest is None:
        refuse_erased(path, tensors)
    return unflatten_dict(tensors, "/")
