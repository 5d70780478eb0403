from fractions import Fraction

import av
import numpy as np
import pytest

import polytape as pt
from polytape_media import AudioReader, AudioWriter
from tests.media.clips import remux

SINE = 0.9 * np.sin(np.arange(8000) * np.pi / 10)


def written(path, samples, rate=8000, **options):
    with AudioWriter(path, rate, len(samples), **options) as writer:
        writer.write(np.asarray(samples))
    return path


@pytest.mark.parametrize("target", [1, 2, 3, 6, 8])
@pytest.mark.parametrize("source", range(1, 9))
def test_a_signal_in_every_channel_keeps_its_level(tmp_path, source, target):
    samples = (
        AudioReader(written(tmp_path / "a.wav", [SINE] * source), channels=target).read().samples
    )
    audible = samples[np.abs(samples).max(1) > 0]
    assert len(samples) == target and len(audible) and np.abs(audible - SINE).max() < 1e-4
    assert target > 2 or len(audible) == target


def test_a_downmix_keeps_left_and_right_separate(tmp_path):
    path = written(tmp_path / "a.wav", 0.5 * np.eye(6))
    left, right = 2 * AudioReader(path, channels=2).read().samples
    # ITU-R BS.775: the centre and the surround are 3 dB down, and the LFE is left out.
    weights = np.array([1, 0, 0.5**0.5, 0, 0.5**0.5, 0]) / (1 + 2**0.5)
    assert np.allclose(left, weights) and np.allclose(right, weights[[1, 0, 2, 3, 5, 4]])


@pytest.mark.parametrize("channels", range(1, 9))
@pytest.mark.parametrize("suffix", ["flac", "m4a", "opus"])
def test_each_written_channel_keeps_its_position_and_level(tmp_path, suffix, channels):
    levels = np.linspace(0.8, 0.2, channels)
    hertz = [60 if channels > 5 and i == 3 else 500 + 100 * i for i in range(channels)]
    samples = levels[:, None] * np.sin(2 * np.pi * np.outer(hertz, np.arange(24000)) / 48000)
    path = written(tmp_path / f"a.{suffix}", samples, 48000, options={"b": 160_000 * channels})
    found = AudioReader(path).read().samples
    assert np.allclose(found[:, 4000:20000].std(1) * 2**0.5, levels, rtol=0.05)


def test_mono_becomes_the_centre_of_surround_sound(tmp_path):
    found = AudioReader(written(tmp_path / "a.wav", [SINE]), channels=6).read().samples
    assert np.allclose(found[2], SINE, atol=1e-4) and not found[[0, 1, 3, 4, 5]].any()


def test_samples_that_would_be_clipped_are_refused(tmp_path):
    with pytest.raises(pt.ArgumentError, match="would clip"):
        written(tmp_path / "a.wav", [2 * SINE])
    path = written(tmp_path / "a.wav", [2 * SINE], codec="pcm_f32le")
    assert np.allclose(AudioReader(path).read().samples, 2 * SINE)


def vorbis(path, samples, rate):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("vorbis", rate, {"strict": "experimental"})
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", "stereo")
        frame.rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))


@pytest.mark.parametrize(
    "name", ["a.wav", "a.flac", "a.mp3", "a.m4a", "a.aac", "a.opus", "vorbis.ogg", "a.mka"]
)
def test_seeking_is_sample_accurate(tmp_path, name):
    noise, path = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 4 * 44100)), tmp_path / name
    (vorbis if name == "vorbis.ogg" else written)(path, noise, 44100)
    for options in ({}, {"rate": 16001}, {"rate": 48000, "channels": 1}):
        whole = AudioReader(path, **options).read()
        for start in (Fraction(3, 10), Fraction(1777, 1000), Fraction(31, 10), 9):
            first = round((start - whole.time) * whole.rate)
            late = AudioReader(path, start=start, **options).read()
            assert np.array_equal(late.samples, whole.samples[:, first:])
            assert start == 9 or late.time == whole.time + Fraction(first, whole.rate)


def test_a_gap_in_a_file_is_read_as_silence(tmp_path):
    source = written(tmp_path / "a.mka", [np.tile(SINE, 3)], codec="flac")
    path = remux(source, tmp_path / "gap.mka", lambda number: number not in (2, 3))
    whole, found = AudioReader(source).read().samples, AudioReader(path).read().samples
    assert found.shape == whole.shape and np.array_equal(found[:, -4000:], whole[:, -4000:])
    assert not found[found != whole].any() and not np.array_equal(found, whole)
    assert np.array_equal(AudioReader(path, start=2).read().samples, found[:, 16000:])
