"""Every kind of image gives Pillow's upright pixels: on the host, in the graph and in the scan."""

import io
import re
import struct
import zlib

import cv2
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

from kdet import InputError, load_dataset
from kdet.pipelines.datasets.scan import scan_images
from kdet.pipelines.images.decoding import decode, decode_in_graph, pixels_of
from kdet.pipelines.images.pillow_files import upright_size
from tests.helpers.datasets import example, write, write_voc

RAMP = np.stack([*np.mgrid[0:240:10, 0:240:6], np.full((24, 40), 90)], axis=-1).astype("uint8")

BYTES = [tf.TensorSpec([], tf.string)]
on_host = tf.function(decode, input_signature=BYTES, autograph=False)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    module, folder = tf.Module(), str(tmp_path_factory.mktemp("served"))
    module.decode = tf.function(decode_in_graph, input_signature=BYTES, autograph=False)
    tf.saved_model.save(module, folder)
    return tf.saved_model.load(folder).decode


def encoded(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x010F: "a camera", 0x0112: orientation, 0x0131: "software"})
    return tags


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


@pytest.fixture
def assert_reads(served, tmp_path):
    def check(data, expected=None, in_graph=True):
        if expected is None:
            upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
            expected = np.asarray(upright.convert("RGBA").convert("RGB"))
        (path := tmp_path / "a.jpg").write_bytes(data)  # whatever its format
        assert upright_size(path) == expected.shape[:2]
        assert scan_images([path], tmp_path)[path][:3] == ("", *expected.shape[:2])
        assert_allclose(pixels := on_host(data), expected.astype(int), atol=1)
        if in_graph:
            assert_array_equal((decoded := served(data)).pixels, pixels)
            assert decoded.error == ""
        else:
            assert re.search(rb"convert TIFF .* to PNG", served(data).error.numpy())

    return check


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientations(orientation, format, assert_reads):
    for endian in "<>" if format != "TIFF" else "<" * (1 <= orientation <= 8):
        data = encoded(Image.fromarray(RAMP), format, exif=exif(orientation, endian))
        assert_reads(data, in_graph=format != "TIFF")


@pytest.mark.parametrize(
    ("format", "modes", "options", "in_graph"),
    [
        ("JPEG", "L CMYK", {}, True),
        ("JPEG", "RGB", {"progressive": True}, True),
        ("PNG", "1 L LA P RGB RGBA", {}, True),
        ("PNG", "L P", {"transparency": 3}, True),
        ("GIF", "L P", {}, True),
        ("WEBP", "RGB", {}, True),
        ("WEBP", "RGBA", {"lossless": True}, True),
        ("WEBP", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (40, 24))]}, False),
        ("BMP", "L P RGB RGBA", {}, True),
        ("BMP", "1", {}, False),
        ("TIFF", "1 L P RGB RGBA CMYK", {}, False),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, False),
        ("PPM", "L RGB", {}, False),
    ],
)
def test_kinds_of_image(format, modes, options, in_graph, assert_reads):
    for mode in modes.split():
        picture = Image.fromarray(RAMP[:, :39]).convert(mode)
        if "A" in mode:
            picture.putalpha(128)
        if "append_images" in options:
            picture = picture.resize((40, 24))
        assert_reads(data := encoded(picture, format, **options), in_graph=in_graph)
        assert_array_equal(decode(data), on_host(data))


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_16_bits(channels, suffix, assert_reads):
    data = cv2.imencode(suffix, RAMP[..., channels[::-1]].astype("uint16") * 257)[1].tobytes()
    assert_reads(data, np.broadcast_to(RAMP[..., channels], RAMP.shape), suffix == ".png")


def test_what_is_transparent_in_a_gif_is_black(assert_reads):
    picture = Image.fromarray(RAMP).convert("P")
    clear = np.asarray(picture) == (index := picture.getpixel((9, 9)))
    assert_reads(
        encoded(picture, "GIF", transparency=index), picture.convert("RGB") * ~clear[..., None]
    )


def test_unusual_exif(assert_reads):
    png, turned = encoded(Image.fromarray(RAMP), "PNG"), np.rot90(RAMP, -1)
    tags = exif(6).tobytes()[6:]
    decoy = chunk(b"tEXt", b"note\0eXIf is a chunk")
    assert_reads(png[:-12] + decoy + chunk(b"eXIf", tags) + png[-12:], turned)
    as_long = b"MM\0*" + struct.pack(">IHHHIII", 8, 1, 0x0112, 4, 1, 6, 0)
    assert_reads(png[:33] + chunk(b"eXIf", as_long) + png[33:], turned)
    assert_reads(png[:33] + chunk(b"eXIf", b"nonsense") + png[33:], RAMP)


def png_stating(width, height):
    png = encoded(Image.fromarray(RAMP), "PNG")
    return png[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]


def test_the_graph_refuses_an_image_past_the_limit_and_what_is_no_image(served):
    assert b"160 megapixels" in served(png_stating(20_000, 10_000)).error.numpy()
    for data in (b"", b"text"):
        assert b"must be a JPEG" in served(data).error.numpy()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(159_000_000, 1), (1, 159_000_000), (100_001, 1)])
def test_a_side_past_the_limit_is_refused_from_the_header(size, served, tmp_path):
    message = "the image has a side of more than the limit of 100,000 pixels"
    (path := tmp_path / "a.png").write_bytes(data := png_stating(*size))
    assert served(data).error == message
    assert scan_images([path], tmp_path)[path].fault == message
    with pytest.raises(InputError, match=f"a.png: {message}"):
        pixels_of(path)


@pytest.mark.parametrize("size", [(70_000, 20), (1, 100_000)])
def test_a_long_strip_is_read(size, assert_reads):
    assert_reads(encoded(Image.fromarray(RAMP).resize(size), "PNG"))


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGB"), ("WEBP", "RGB"), ("GIF", "P"), ("BMP", "RGB"), ("BMP", "P")],
)
def test_no_damage_makes_the_graph_fail(format, mode, served):
    rng = np.random.default_rng(0)
    picture = Image.fromarray(rng.integers(0, 256, (40, 48, 3), dtype="uint8")).convert(mode)
    data = encoded(picture, format, exif=exif(6))
    assert served(data[: len(data) // 2]).error == "the image is truncated or damaged"
    files = [data[:n] for n in range(0, 70, 3)]
    for n in [*range(60), *rng.integers(0, len(data), 20)]:
        files += [data[:n] + bytes([value]) + data[n + 1 :] for value in (0, data[n] ^ 0x15)]
    for pixels, error in map(served, files):
        assert pixels.shape[2] == 3 and min(pixels.shape) > 0
        assert error == "" or pixels.shape == (1, 1, 3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_what_passes_the_scan_can_be_trained_on(format, tmp_path):
    rng = np.random.default_rng(0)
    data = encoded(Image.fromarray(rng.integers(0, 256, (40, 48, 3), dtype="uint8")), format)
    files = {tmp_path / f"cut{n}": data[:-n] for n in (1, 2, 5, 13, 200, len(data) // 2)}
    files[tmp_path / "unfinished"] = data[:-900] + bytes(900)
    for n in rng.integers(0, len(data), 20).tolist() + list(range(2, 60, 3)):
        files[tmp_path / f"flip{n}"] = data[:n] + bytes([data[n] ^ 0x55]) + data[n + 1 :]
    for path, damaged in files.items():
        path.write_bytes(damaged)
    scans = scan_images(files, tmp_path)
    assert scans[tmp_path / "cut200"].fault and scans[tmp_path / f"cut{len(data) // 2}"].fault
    for path, scan in scans.items():
        if not scan.fault:
            assert on_host(files[path]).shape == (scan.height, scan.width, 3), path


def marked(orientation):
    """A JPEG with a white block, the block's stored box, and its upright box by Pillow."""
    picture = Image.new("L", (96, 48))
    picture.paste(255, box := (56, 8, 88, 24))
    data = encoded(picture, "JPEG", exif=exif(orientation), quality=100)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    return data, box, upright.point(lambda value: 255 * (value > 128)).getbbox()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tfrecord_boxes_turn_with_the_image(orientation, tmp_path):
    data, box, upright = marked(orientation)
    corners = zip(("xmin", "ymin", "xmax", "ymax"), np.divide(box, (96, 48) * 2), strict=True)
    features = {f"object/bbox/{key}": [float(value)] for key, value in corners}
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(example(features | {"encoded": [data], "object/class/text": [b"block"]}))
    assert_allclose(load_dataset(tmp_path).splits["all"][0].truth.boxes, [upright], atol=1e-3)


@pytest.mark.parametrize(
    ("size", "as_stored", "message"),
    [((96, 48), False, ""), ((48, 96), True, "turned with it"), ((48, 96), False, "check them")],
)
def test_voc_boxes_of_a_photo_on_its_side(size, as_stored, message, tmp_path):
    data, box, upright = marked(6)
    write_voc(tmp_path, {"train": {"a": (*size, [(0, box if as_stored else upright)])}})
    (tmp_path / "JPEGImages/a.jpg").write_bytes(data)
    dataset = load_dataset(tmp_path)
    assert_allclose(dataset.splits["all"][0].truth.boxes, [upright])
    assert [message in problem.message for problem in dataset.problems] == [True] * bool(message)


def test_images_without_a_set_range_or_with_code_are_not_read(tmp_path):
    Image.fromarray(RAMP[..., 0].astype("float32")).save(tmp_path / "a.tif")
    write(tmp_path / "b.jpg", "%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    scans = scan_images(sorted(tmp_path.iterdir()), tmp_path)
    assert [scan.fault[:16] for scan in scans.values()] == ["signed or 32-bit", "not a JPEG, PNG,"]


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_more(progressive, served, tmp_path):
    rng = np.random.default_rng(0)
    picture = Image.fromarray(rng.integers(0, 256, (40, 56, 3), "uint8"))
    whole = encoded(picture, "JPEG", progressive=progressive)
    for read in (on_host, lambda data: served(data).pixels):
        assert_array_equal(read(whole[:-2]), Image.open(io.BytesIO(whole)))
    files = {cut: tmp_path / f"{cut}.jpg" for cut in (2, *rng.integers(8, 900, 6))}
    for cut, file in files.items():
        file.write_bytes(whole[:-cut])
    scans = scan_images(files.values(), tmp_path)
    for cut, file in files.items():
        assert bool(scans[file].fault) == bool(served(file.read_bytes()).error.numpy()) == (cut > 2)


@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_12_bits_in_a_16_bit_file(suffix, channels, tmp_path):
    values = RAMP[..., channels[::-1]].astype("uint16") * 16 + 9
    cv2.imwrite(str(file := tmp_path / f"a{suffix}"), values)
    assert scan_images([file], tmp_path)[file].bit_depth == 12
    expected = np.broadcast_to(RAMP[..., channels], RAMP.shape)
    assert_array_equal(pixels_of(file, 12), expected)
    assert_array_equal(pixels_of(file, 10), np.minimum(expected.astype(int) * 4 + 2, 255))
