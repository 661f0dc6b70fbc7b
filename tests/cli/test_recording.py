"""A recording is read whole, or refused with the cause."""

import io
import struct

import numpy as np
import pytest
import soundfile

from loopwise import FeedError
from loopwise.cli.audio.recording import Recording
from tests.support import noise

# Loud and then silent, so that the first frame of an MP3 file is far larger than the mean.
SOUND = np.concatenate([noise(8000).clip(-3, 3) / 4, np.zeros(24_000), noise(8000) / 16])
LIST = b"LIST\4\0\0\0INFO"
ID3V1 = b"TAG" + b"\xff" * 125


def encoded(kind, samples=SOUND, rate=16_000, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def decoded(data):
    return soundfile.read(io.BytesIO(data), dtype="float32")[0]


def id3v2(content):
    return b"ID3\4\0\0" + bytes(len(content) >> n & 127 for n in (21, 14, 7, 0)) + content


def sized(riff, data):
    return WAV[:4] + struct.pack("<I", riff) + WAV[8:40] + struct.pack("<I", data) + WAV[44:]


WAV, MP3, OGG = map(encoded, ("WAV", "MP3", "OGG"))
SIZE = len(WAV) - 44
BARE_MP3 = MP3[MP3.index(MP3[:2], MP3.index(b"LAME")) :]  # Without its length header.
DELAY = 1105  # Of the encoder and the decoder, which only that header tells.


@pytest.fixture
def read(tmp_path):
    def call(data, name="in.wav"):
        (tmp_path / name).write_bytes(data)
        recording = Recording(tmp_path / name)
        *blocks, last = recording.blocks(7000, np.dtype(np.float32))
        assert all(len(block) == 7000 for block in blocks)
        assert 7000 * len(blocks) + len(last) == recording.length
        return np.concatenate([*blocks, last])[:, 0]

    return call


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("before", [b"", id3v2(bytes(99)), b"the rest of a frame"])
def test_mp3_without_a_length_header(read, before):
    assert len(decoded(BARE_MP3)) < len(SOUND)
    assert_same(read(before + BARE_MP3, "in.mp3")[DELAY:][: len(SOUND)], decoded(MP3))


@pytest.mark.parametrize(
    "tags",
    [b"", ID3V1, ID3V1 + id3v2(MP3[:3000]), bytes(5000), b"x" * 5000 + b"APETAGEX" + bytes(24)],
    ids=["none", "ID3v1", "ID3v2", "padding", "APE"],
)
@pytest.mark.parametrize("second", [MP3, BARE_MP3], ids=["header", "bare"])
def test_joined_mp3_files(read, tags, second):
    expected = np.concatenate([decoded(MP3), read(second)])
    assert_same(read(MP3 + tags + second + tags), expected)


def test_mp3_that_declares_too_few_frames(read):
    at = MP3.index(b"Xing") + 8
    assert_same(read(MP3[:at] + (9).to_bytes(4) + MP3[at + 4 :]), read(BARE_MP3))


@pytest.mark.parametrize("after", [b"", LIST, ID3V1])
@pytest.mark.parametrize(
    "sizes",
    [(0, 0), (36, 0), (0, SIZE), (2**32 - 1,) * 2, (2**31 - 1,) * 2, (SIZE + 80, SIZE + 44)],
)
def test_wav_with_wrong_sizes(read, sizes, after):
    np.testing.assert_array_equal(read(sized(*sizes) + after), decoded(WAV))


def test_wav_with_open_sizes_past_4_gb(tmp_path):
    with (tmp_path / "in.wav").open("wb") as file:
        file.write(sized(0, 0))
        file.truncate(44 + (5 << 30))  # Sparse, so it takes no room.
    assert Recording(tmp_path / "in.wav").length == 5 << 29


KINDS = ["WAV", "RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "OGG"]


@pytest.mark.parametrize("kind", KINDS)
def test_tags_are_not_samples(read, kind):
    data = encoded(kind)
    assert_same(read(id3v2(bytes(20)) + data + ID3V1), decoded(data))


@pytest.mark.parametrize("kind", [*KINDS, "MP3", "NIST"])
def test_a_cut_is_refused(read, kind):
    with pytest.raises(FeedError, match="cut short"):
        read(encoded(kind)[:-1500])


@pytest.mark.parametrize("kind", KINDS)
def test_other_joined_files_are_refused(read, kind):
    with pytest.raises(FeedError, match="chained Ogg" if kind == "OGG" else "joined end to end"):
        read(encoded(kind) * 2)


REFUSED = {
    "it is empty": b"",
    "holds no samples": sized(0, 0)[:44] + LIST,
    "may be audio too": sized(1036, 1000),
    "it joins": MP3 + encoded("MP3", rate=8000),
    "damaged from byte": BARE_MP3[:2000] + bytes(2000) + BARE_MP3[4000:],
    "several tracks": OGG[: OGG.index(b"OggS", 1)] + OGG,
    "MP4": b"\0\0\0\x1cftypM4A " + bytes(99),
    "AAC": id3v2(b"") + b"\xff\xf1" + bytes(99),
    "NumPy": b"\x93NUMPY" + bytes(99),
    "format or encoding": b"These are only words." * 9,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(read, cause):
    with pytest.raises(FeedError, match=cause):
        read(REFUSED[cause], "in.au")  # By this suffix, libsndfile takes any bytes for samples.
