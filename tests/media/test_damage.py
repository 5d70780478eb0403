import functools
from fractions import Fraction

import numpy as np
import pytest

from polytape_media import AudioReader, AudioWriter, MediaError, VideoReader
from tests.media.clips import contents, encode, packets, pictures, remux

COUNT = 48
OPEN_GOP = {"x264-params": "open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
# For each file name: the encoder, its options and the muxer's options.
CLIPS = {
    "h264.mp4": ("libx264", OPEN_GOP, {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", {}, {"movflags": "frag_keyframe+empty_moov"}),
    "h264.mkv": ("libx264", OPEN_GOP, {}),
    "h264.ts": ("libx264", OPEN_GOP, {}),
    "h264.avi": ("libx264", OPEN_GOP, {}),
    "h264.flv": ("libx264", {}, {}),
    "hevc.mkv": ("libx265", {"x265-params": "log-level=none", "preset": "ultrafast"}, {}),
    "vp8.webm": ("libvpx", {}, {}),
    "live.webm": ("libvpx", {}, {"live": "1"}),
    "mpeg4.avi": ("mpeg4", {"bf": "2"}, {}),
    "mpeg2.ts": ("mpeg2video", {"bf": "2"}, {}),
    "gif.gif": ("gif", {}, {}),
}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")

    @functools.cache
    def made(name):
        codec, options, muxer = CLIPS[name]
        return encode(folder / name, codec, pictures(COUNT), options=options, muxer=muxer)

    return made


def damaged(path, folder, kind):
    data = bytearray(path.read_bytes())
    middle = len(data) // 2 + 1
    if kind == "hole":
        data[middle : middle + 6000] = bytes(6000)
    elif kind == "lost":
        del data[middle : middle + 188 * 25]
    elif kind == "flipped":
        data[middle] ^= 0xFF
    else:
        del data[middle:]
    (copy := folder / f"{kind}.{path.name}").write_bytes(data)
    return copy


# GIF has no sizes or checksums that would show bytes lost from within a picture.
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in CLIPS for kind in ("hole", "cut")]
    + [(name, "lost") for name in CLIPS if name != "gif.gif"],
)
def test_damage_is_an_error_unless_it_is_skipped(clip, tmp_path, caplog, name, kind):
    path = damaged(clip(name), tmp_path, kind)
    with pytest.raises(MediaError, match=f"{path.name} .* skip_damage=True"):
        list(VideoReader(path))
    left = contents(VideoReader(path, skip_damage=True))
    assert left[:6] == contents(VideoReader(clip(name)))[:6] and len(left) <= COUNT
    assert caplog.text.count("the damage is skipped") == 1


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "vp8.webm", "mpeg4.avi", "h264.avi"])
def test_truncation_before_the_last_frame_is_an_error(clip, tmp_path, name):
    (path := tmp_path / name).write_bytes(clip(name).read_bytes()[: packets(clip(name))[-1][0]])
    with pytest.raises(MediaError, match="truncated"):
        list(VideoReader(path))


@pytest.mark.parametrize("number", [0, 12, 13, COUNT - 1])
@pytest.mark.parametrize("name", ["h264.mp4", "fragments.mp4", "h264.mkv", "mpeg4.avi"])
def test_zeros_inside_one_frame_are_an_error(clip, tmp_path, name, number):
    data, (position, size) = bytearray(clip(name).read_bytes()), packets(clip(name))[number]
    data[position + size * 3 // 4 : position + size * 7 // 8] = bytes(size * 7 // 8 - size * 3 // 4)
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(MediaError):
        list(VideoReader(path))


@pytest.mark.parametrize("fill", [b"\0", b"\x55"])
def test_a_lost_first_frame_is_not_mistaken_for_a_late_start(clip, tmp_path, fill):
    data, (position, size) = bytearray(clip("h264.mp4").read_bytes()), packets(clip("h264.mp4"))[0]
    data[position : position + size] = fill * size
    (path := tmp_path / "a.mp4").write_bytes(data)
    with pytest.raises(MediaError, match="damaged frame"):
        list(VideoReader(path))


def test_a_checksum_detects_one_flipped_byte(clip, tmp_path):
    with pytest.raises(MediaError, match="damaged cluster"):
        list(VideoReader(damaged(clip("hevc.mkv"), tmp_path, "flipped")))


@pytest.mark.parametrize("name", ["h264.mp4", "h264.ts", "hevc.mkv"])
def test_a_lost_reference_frame_is_an_error_in_a_valid_container(clip, tmp_path, name):
    with pytest.raises(MediaError):
        list(VideoReader(remux(clip(name), tmp_path / name, lambda number: number != 1)))


def test_frames_after_a_hole_are_read_when_it_is_skipped(clip, tmp_path):
    whole, path = contents(VideoReader(clip("h264.ts"))), damaged(clip("h264.ts"), tmp_path, "hole")
    assert contents(VideoReader(path, skip_damage=True))[-6:] == whole[-6:]


@pytest.mark.parametrize("name", CLIPS)
def test_seeking_is_frame_accurate(clip, name):
    whole = contents(VideoReader(clip(name)))
    assert len(whole) == COUNT
    for first in (1, 10, 11, 12, 13, 23, 24, 26, COUNT - 1):
        assert contents(VideoReader(clip(name), start=whole[first][0])) == whole[first:]


@pytest.mark.parametrize("first", [5, 12, 17])
@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "hevc.mkv", "mpeg2.ts"])
def test_a_stream_copy_can_begin_at_any_frame(clip, tmp_path, name, first):
    whole = [pixels for _, pixels in contents(VideoReader(clip(name)))]
    cut = remux(clip(name), tmp_path / name, lambda number: number >= first)
    left = [pixels for _, pixels in contents(VideoReader(cut))]
    assert len(left) >= COUNT - 24 and left == whole[-len(left) :]


def test_an_edit_list_hides_frames(clip, tmp_path):
    path = remux(clip("h264.mp4"), tmp_path / "a.mp4", lambda number: True, Fraction(17, 25))
    assert len(list(VideoReader(path))) == VideoReader(path).frames == COUNT - 17


@pytest.mark.parametrize("name", ["libx264.mp4", "libx264.mkv", "libvpx.webm", "mpeg4.avi"])
def test_a_variable_frame_rate_and_null_frames_are_not_errors(tmp_path, name):
    ticks = [0, 1, 2, 30, 31, 35, 200]
    reader = VideoReader(encode(tmp_path / name, name.partition(".")[0], pictures(7), ticks=ticks))
    assert [frame.time * 25 for frame in reader] == ticks and reader.frames in (7, None)


def test_transport_streams_can_be_concatenated(clip, tmp_path):
    (path := tmp_path / "a.ts").write_bytes(clip("h264.ts").read_bytes() * 2)
    whole = contents(VideoReader(path))
    assert len(whole) == 2 * COUNT
    for first in (30, COUNT + 30):
        assert contents(VideoReader(path, start=whole[first][0])) == whole[first:]


def audio(path):
    with AudioWriter(path, 48000, 2, options={"b": 128_000}) as writer:
        writer.write(np.random.default_rng(0).uniform(-0.3, 0.3, (2, 3 * 48000)))
    return path


COMPRESSED = ["flac", "mp3", "opus", "ogg", "mka", "aac", "wma"]


@pytest.mark.parametrize(
    ("suffix", "kind"),
    [(suffix, kind) for suffix in COMPRESSED for kind in ("hole", "cut")]
    + [(suffix, "cut") for suffix in ("wav", "aiff", "au", "caf", "w64")]
    + [("m4a", "hole"), ("flac", "flipped"), ("opus", "flipped")],
)
def test_damaged_audio_is_an_error_unless_it_is_skipped(tmp_path, suffix, kind):
    whole = AudioReader(healthy := audio(tmp_path / f"a.{suffix}")).read().samples
    with pytest.raises(MediaError, match="skip_damage=True"):
        AudioReader(path := damaged(healthy, tmp_path, kind)).read()
    left = AudioReader(path, skip_damage=True).read().samples
    assert np.array_equal(left[:, :24000], whole[:, :24000])


def test_skipped_audio_becomes_silence_so_the_rest_stays_in_sync(tmp_path):
    whole = AudioReader(healthy := audio(tmp_path / "a.opus")).read().samples
    left = AudioReader(damaged(healthy, tmp_path, "flipped"), skip_damage=True).read().samples
    assert left.shape == whole.shape and not left[:, 60000:90000].any()


@pytest.mark.parametrize("suffix", ["mp3", "ac3"])
def test_constant_bit_rate_audio_stays_in_sync_after_damage(tmp_path, suffix):
    whole = AudioReader(path := audio(tmp_path / f"a.{suffix}")).read().samples
    data = path.read_bytes()
    path.write_bytes(data[:20000] + bytes(3000) + data[23000:])
    left = AudioReader(path, skip_damage=True).read().samples
    after = slice(96000, 120000)
    assert np.corrcoef(left[0, after], whole[0, after])[0, 1] > 0.95
    assert not left[:, 63000:66000].any()
    assert np.array_equal(
        AudioReader(path, start=2.5, skip_damage=True).read().samples[:, -99:], left[:, -99:]
    )


def test_a_tag_between_concatenated_files_has_no_duration(tmp_path):
    data = audio(path := tmp_path / "a.mp3").read_bytes()
    tag = b"ID3\4\0\0\0\1\0\0" + bytes(1 << 14)
    path.write_bytes(data + tag + data)
    assert AudioReader(path, skip_damage=True).read().samples.shape[1] < 6.2 * 48000


def test_a_wav_file_with_a_placeholder_size_is_read_in_full(tmp_path):
    data = bytearray(audio(path := tmp_path / "a.wav").read_bytes())
    for at in (4, data.index(b"data") + 4):
        data[at : at + 4] = b"\xff" * 4
    path.write_bytes(data)
    assert AudioReader(path).read().samples.shape == (2, 3 * 48000)
