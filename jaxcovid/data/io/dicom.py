"""DICOM's grey-scale pipeline: modality transform, then window or VOI LUT, then inversion."""

import io
import zlib
from typing import Any

import numpy as np
import pydicom
from pydicom import pixels, uid
from pydicom.filereader import read_dataset, read_preamble
from pydicom.multival import MultiValue

from jaxcovid.data.io.files import MAX_FILE_BYTES
from jaxcovid.data.io.grey import check_size, extremes, stretch

# With no window, viewers stretch between the very extremes. So do we, unless those lie far out.
STRAY_REACH = 0.25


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
    _require_decoder(dataset)
    samples = pixels.pixel_array(dataset, index=0)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        samples = pixels.apply_color_lut(samples, dataset)
    elif samples.ndim == 2:
        samples = _display(samples, dataset)
    return samples, str(dataset.get("PatientID") or "").strip()


def _require_decoder(dataset: pydicom.Dataset) -> None:
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
        return
    # Pillow reads JPEG of 8 bits only.
    plugins = set(pixels.get_decoder(syntax).available_plugins)
    if not (plugins if dataset.BitsStored <= 8 else plugins - {"pillow"}):
        raise ValueError(
            f"compressed as {syntax.name}, which needs a decoder under the GPL: install jaxcovid "
            "with its extra `jpeg`, as in `pip install '.[jpeg]'`"
        )


def _display(samples: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    shown = samples[~_is_padding(samples, dataset)] if "PixelPaddingValue" in dataset else samples
    if not shown.size:
        raise ValueError("constant: every pixel is padding")
    # Every step maps values to values, so it is worked out once for each value, not each pixel.
    low, high = int(samples.min()), int(samples.max())
    if high - low >= samples.size:
        return _grey_levels(samples, shown, dataset)
    table = _grey_levels(np.arange(low, high + 1).astype(samples.dtype), shown, dataset)
    return table[samples - np.int32(low)]


def _grey_levels(stored: np.ndarray, shown: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """What some stored values look like, in a picture whose own pixels are `shown`."""
    values = pixels.apply_modality_lut(stored, dataset)
    centre, width = (_first(dataset.get(key)) for key in ("WindowCenter", "WindowWidth"))
    if dataset.get("VOILUTSequence"):
        grey = _look_up(values, dataset.VOILUTSequence[0], dataset)
    elif centre is not None and width is not None and width > 0:
        grey = _window(values, centre, width, dataset.get("VOILUTFunction"))
    elif values.dtype == np.uint8 and dataset.BitsStored == 8:
        grey = values
    else:
        ends = pixels.apply_modality_lut(np.array(extremes(shown, STRAY_REACH), int), dataset)
        grey = stretch(values, float(ends.min()), float(ends.max()))
    # A MONOCHROME1 file often says INVERSE as well. Both name the same inversion.
    inverse = dataset.get("PresentationLUTShape") == "INVERSE"
    grey = 255 - grey if inverse or dataset.PhotometricInterpretation == "MONOCHROME1" else grey
    return np.where(_is_padding(stored, dataset), np.uint8(0), grey)


def _is_padding(stored: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """DICOM PS3.3 C.7.5.1.1.2: pixels that only fill the picture out to a rectangle."""
    ends = [dataset.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(ends[0], int):
        return np.zeros(stored.shape, bool)
    # Writers mix up the signed and the unsigned form of these, which have the same bits.
    limits = np.array([end for end in ends if isinstance(end, int)])
    limits = limits.astype(np.int16 if stored.dtype.kind == "i" else np.uint16)
    return (stored >= limits.min()) & (stored <= limits.max())


def _look_up(values: np.ndarray, table: pydicom.Dataset, dataset: pydicom.Dataset) -> np.ndarray:
    """DICOM PS3.3 C.11.2.1.1. The entries decide their depth, which files often declare wrongly."""
    count, first, _ = table.LUTDescriptor
    count, content = count % (1 << 16) or 1 << 16, table.LUTData
    if isinstance(content, bytes):
        words = np.frombuffer(content, ">u2" if dataset.original_encoding[1] is False else "<u2")
    else:
        words = np.array(content, np.uint16, ndmin=1)
    packed = len(words) == (count + 1) // 2 < count
    entries = (words.astype("<u2").view(np.uint8) if packed else words)[:count]
    if first >= 1 << 15 and (dataset.PixelRepresentation or dataset.get("RescaleIntercept", 0) < 0):
        first -= 1 << 16
    levels = stretch(entries, 0, 2 ** max(int(entries.max()).bit_length(), 8) - 1)
    return levels[(np.rint(values).astype(np.int64) - first).clip(0, len(levels) - 1)]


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
