import importlib.util
import io
import struct
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from jaxcovid.data import read_array, read_image
from jaxcovid.errors import UnreadableError
from tests.helpers import chest, save

CHEST = chest()


def deep(bits):
    return np.round(CHEST / 255 * (2**bits - 1)).astype(np.uint16)


def assert_shows_the_chest(path, within=1):
    pixels = read_image(path, len(CHEST))
    assert pixels.dtype == np.uint8
    assert np.abs(pixels.astype(int) - CHEST).mean() <= within / 2


def png(width, height, depth, colour, rows):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    content = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", content)
        + chunk(b"IEND", b"")
    )


def dicom(samples, bits, photometric="MONOCHROME2", **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(samples, photometric, bits)
    dataset.update(elements)
    return dataset


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("L", "RGB", "RGBA", "LA", "P")),
        *((mode, "JPG") for mode in ("L", "RGB", "CMYK")),
        *((mode, "tiff") for mode in ("L", "RGBA", "CMYK")),
        ("P", "bmp"),
        ("RGB", "bmp"),
        ("RGBA", "webp"),
    ],
)
def test_every_mode_and_format(mode, suffix, tmp_path):
    lossy = suffix in ("JPG", "webp")
    Image.fromarray(CHEST).convert(mode).save(
        tmp_path / f"x.{suffix}", **{"quality": 95} if lossy else {}
    )
    assert_shows_the_chest(tmp_path / f"x.{suffix}", 5 if lossy else 0)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize("bits", [8, 10, 11, 12, 14, 16])
def test_sixteen_bit_files(bits, suffix, tmp_path):
    assert_shows_the_chest(save(tmp_path / f"x.{suffix}", deep(bits)))


@pytest.mark.parametrize(("colour", "channels"), [(2, 3), (4, 2), (6, 4)])
def test_sixteen_bit_colour_png(colour, channels, tmp_path):
    samples = deep(12)[..., None].repeat(channels, 2).astype(">u2")
    if channels != 3:
        samples[..., -1] = 65535
    (tmp_path / "x.png").write_bytes(png(96, 96, 16, colour, [row.tobytes() for row in samples]))
    assert_shows_the_chest(tmp_path / "x.png")


def test_white_is_zero_tiff(tmp_path):
    assert_shows_the_chest(save(tmp_path / "x.tiff", 65535 - deep(16), tiffinfo={262: 0}))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_exif_orientation(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_shows_the_chest(save(tmp_path / f"x.{suffix}", np.rot90(CHEST), exif=exif), 8)


def test_format_is_told_from_content(tmp_path):
    assert_shows_the_chest(save(tmp_path / "x.png", CHEST, format="WEBP", lossless=True))


def test_reduced_size_jpeg_decoding_gives_the_same_picture(tmp_path):
    large = np.asarray(Image.fromarray(CHEST).resize((1500, 2000)))
    jpeg, exact = (
        read_image(save(tmp_path / f"x.{suffix}", large), 96) for suffix in ("jpg", "png")
    )
    assert np.abs(jpeg.astype(int) - exact).mean() < 1.5


def test_arrays_read_as_files_do():
    for array in (CHEST, CHEST / 255, CHEST * 1.0, deep(12), np.dstack([CHEST] * 3)):
        np.testing.assert_array_equal(read_array(array, 96), CHEST)


@pytest.mark.parametrize("bits", [10, 12, 14])
@pytest.mark.parametrize("spot", [np.s_[5, 5], np.s_[4:20, 4:20]], ids=["hot pixel", "marker"])
def test_pixels_at_the_limit_do_not_darken_the_rest(bits, spot, tmp_path):
    samples, expected = deep(bits), CHEST.copy()
    samples[spot], expected[spot] = 65535, 255
    pixels = read_image(save(tmp_path / "x.png", samples), 96)
    assert np.abs(pixels.astype(int) - expected).max() <= 1


def test_fractions_may_overshoot_both_ends():
    fractions = np.float32(CHEST / 255)
    fractions[CHEST == 255], fractions[CHEST == 0] = 1.05, -0.03
    np.testing.assert_array_equal(read_array(fractions, 96), CHEST)


@pytest.mark.parametrize("top", [1.0, 1.1, 255, 1023, 2047, 3072, 4095, 32767])
def test_one_more_level_never_dims_a_picture_at_a_stroke(top):
    ramp = np.linspace(0, 1.2, 96 * 96).clip(max=1).reshape(96, 96)
    below, above = (read_array(ramp * high, 96).astype(int) for high in (top, top * 1.002))
    assert np.abs(below - above).max() <= 2
    assert below.max() >= 191


def with_entries(entries, declared, first=0):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, first % 65536, declared])
    table.add_new("LUTData", "OW", entries.tobytes())
    return dicom(
        CHEST.astype(np.int16 if first < 0 else np.uint16) + first, 16, VOILUTSequence=[table]
    )


def ramp(bits, kind="<u2"):
    return np.round(np.linspace(0, 2**bits - 1, 256)).astype(kind)


def with_lookup_table():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 1000, 12])
    table.add_new("LUTData", "US", np.round(np.arange(256) / 255 * 4095).astype(int).tolist())
    return dicom(CHEST.astype(np.uint16) + 1000, 16, VOILUTSequence=[table])


def compressed(syntax):
    dataset = dicom(deep(12), 12)
    dataset.compress(syntax)
    return dataset


def baseline_jpeg():
    dataset, content = dicom(CHEST, 8), io.BytesIO()
    Image.fromarray(CHEST).save(content, "JPEG", quality=100)
    dataset.PixelData = encapsulate([content.getvalue()])
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    return dataset


def windowed():
    samples = CHEST.astype(np.int16) * 4 - 300
    samples[-1, :2] = -2000, 2000  # outside the window
    options = {
        "RescaleSlope": 2,
        "RescaleIntercept": 100,
        "WindowCenter": [520, 9],
        "WindowWidth": [2041, 9],
    }
    return dicom(samples, 12, **options)


DICOMS = {
    "8 bits": lambda: dicom(CHEST, 8),
    "12 bits in 16": lambda: dicom(deep(12), 16),
    "monochrome1": lambda: dicom(4095 - deep(12), 12, "MONOCHROME1"),
    "inverted once": lambda: dicom(
        4095 - deep(12), 12, "MONOCHROME1", PresentationLUTShape="INVERSE"
    ),
    "signed, rescaled, windowed": windowed,
    "voi lut": with_lookup_table,
    "lut of 8 bits": lambda: with_entries(ramp(8), 8),
    "lut of 8 bits, packed": lambda: with_entries(ramp(8, "u1"), 8),
    "lut deeper than declared": lambda: with_entries(ramp(16), 12),
    "lut shallower than declared": lambda: with_entries(ramp(12), 16),
    "lut from a negative value": lambda: with_entries(ramp(16), 16, -100),
    "rle": lambda: compressed(uid.RLELossless),
    "jpeg 2000": lambda: compressed(uid.JPEG2000Lossless),
    "jpeg": baseline_jpeg,
}


@pytest.mark.parametrize("kind", DICOMS)
def test_dicom(kind, tmp_path):
    DICOMS[kind]().save_as(tmp_path / "IM0001", enforce_file_format=True)
    assert_shows_the_chest(tmp_path / "IM0001")


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(("kind", "padding"), [(np.int16, -2000), (np.uint16, 5000)])
def test_padding_is_black_and_no_part_of_the_range(kind, padding, photometric, tmp_path):
    expected = np.tile(np.linspace(0, 255, 96).round(), (96, 1))
    samples = (16 * (255 - expected if photometric == "MONOCHROME1" else expected)).astype(kind)
    samples[:20], expected[:20] = padding, 0
    dataset = dicom(samples, 16, photometric, PixelPaddingValue=padding)
    dataset.save_as(tmp_path / "x.dcm", enforce_file_format=True)
    np.testing.assert_array_equal(read_image(tmp_path / "x.dcm", 96), expected)


@pytest.mark.skipif(importlib.util.find_spec("libjpeg") is not None, reason="it is installed")
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGExtended12Bit, uid.JPEGLSLossless])
def test_jpeg_that_needs_the_gpl_decoder_names_the_extra(syntax, tmp_path):
    dataset = baseline_jpeg()
    dataset.update({"BitsAllocated": 16, "BitsStored": 12, "HighBit": 11})
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(tmp_path / "x.dcm", enforce_file_format=True)
    with pytest.raises(UnreadableError, match=r"\.\[jpeg\]"):
        read_image(tmp_path / "x.dcm")


@pytest.mark.parametrize(
    ("name", "spine", "lung"),
    [("RG1_J2KI.dcm", (5, 10), (5, 6)), ("dx_image.dcm", (5, 16), (8, 13))],
)
def test_real_dicom_has_bone_bright(name, spine, lung, real_data):
    pixels = read_image(real_data / "dicom" / name, 20).astype(int)
    assert pixels[spine] > pixels[lung] + 40


def cut_short(path, kind):
    path.write_bytes(save(path, CHEST, format=kind).read_bytes()[:900])


def cut_dicom(path):
    dicom(deep(12), 12).save_as(path, enforce_file_format=True)
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("<html>"), "not an image"),
        (lambda path: save(path, CHEST * 0 + 7), "constant"),
        (lambda path: cut_short(path, "JPEG"), "truncated"),
        (lambda path: cut_short(path, "PNG"), "truncated"),
        (cut_dicom, "truncated|less than expected"),
        (
            lambda path: dicom(np.stack([CHEST] * 3), 8).save_as(path, enforce_file_format=True),
            "3 frames",
        ),
        (
            lambda path: save(
                path, CHEST, format="TIFF", save_all=True, append_images=[Image.fromarray(CHEST)]
            ),
            "frames",
        ),
        (lambda path: path.write_bytes(png(9000, 9000, 8, 0, [])), "limit"),
        (lambda path: path.write_bytes(png(90000, 90000, 8, 0, [])), "limit"),
        (
            lambda path: dicom(CHEST, 8, Rows=60000, Columns=60000).save_as(
                path, enforce_file_format=True
            ),
            "limit",
        ),
    ],
)
def test_bad_files_are_named_with_their_cause(write, cause, tmp_path):
    write(tmp_path / "x.png")
    with pytest.raises(UnreadableError, match=rf"x\.png: .*({cause})"):
        read_image(tmp_path / "x.png")
