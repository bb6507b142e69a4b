"""DICOM's grey-scale pipeline: modality transform, then window or VOI LUT, then inversion."""

import io
import zlib
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue

from jaxcovid.data.files import MAX_FILE_BYTES
from jaxcovid.data.grey import check_size, stretch


def read_dicom(content: bytes) -> tuple[np.ndarray, str]:
    """The samples as a viewer shows them, bone bright, and the patient's id."""
    _refuse_deflate_bomb(content)
    dataset = pydicom.dcmread(io.BytesIO(content), force=True)
    if "PixelData" not in dataset:
        raise ValueError("DICOM with no pixel data: truncated, or not an image")
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise ValueError(f"a volume of {frames} frames; a radiograph has one")
    check_size(dataset.Rows, dataset.Columns)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    samples = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples, dataset)
    elif samples.ndim == 2:
        samples = _display(samples, dataset)
    return samples, str(dataset.get("PatientID") or "").strip()


def _display(samples: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    # Every step maps values to values, so it is worked out once for each value, not each pixel.
    low, high = int(samples.min()), int(samples.max())
    if high - low >= samples.size:
        return _grey_levels(samples, dataset)
    table = _grey_levels(np.arange(low, high + 1).astype(samples.dtype), dataset)
    return table[samples - np.int32(low)]


def _grey_levels(stored: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    values = pixels.apply_modality_lut(stored, dataset)
    centre, width = (_first(dataset.get(key)) for key in ("WindowCenter", "WindowWidth"))
    if dataset.get("VOILUTSequence"):
        depth = dataset.VOILUTSequence[0].LUTDescriptor[2]
        grey = stretch(pixels.apply_voi(np.rint(values).astype(np.int64), dataset), 0, 2**depth - 1)
    elif centre is not None and width is not None and width > 0:
        grey = _window(values, centre, width, dataset.get("VOILUTFunction"))
    elif values.dtype == np.uint8 and dataset.BitsStored == 8:
        grey = values
    else:
        grey = stretch(values, float(values.min()), float(values.max()))
    # A MONOCHROME1 file often says INVERSE as well. Both name the same inversion.
    inverse = dataset.get("PresentationLUTShape") == "INVERSE"
    return 255 - grey if inverse or dataset.PhotometricInterpretation == "MONOCHROME1" else grey


def _window(values: np.ndarray, centre: float, width: float, function: str | None) -> np.ndarray:
    """DICOM PS3.3 C.11.2. pydicom's own gives its result in a range that it does not report."""
    if function == "SIGMOID":
        return stretch(np.tanh(2 * (values - centre) / width), -1, 1)
    last = centre + width / 2 - (function != "LINEAR_EXACT")
    return stretch(values, centre - width / 2, last)


def _first(value: Any) -> float | None:
    value = value[0] if isinstance(value, MultiValue) and value else value
    return None if value in (None, "") else float(value)


def _refuse_deflate_bomb(content: bytes) -> None:
    """pydicom inflates a deflated data set whole, whatever its size."""
    file = io.BytesIO(content)
    read_preamble(file, force=True)
    meta = read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        if len(inflater.decompress(file.read(), MAX_FILE_BYTES)) == MAX_FILE_BYTES:
            raise ValueError(f"inflates past the limit of {MAX_FILE_BYTES >> 20} MB")
