import numpy as np
import pytest
import soundfile

from jitquant import CalibrationError
from jitquant.data.audio import read_audio


def tone(rate, seconds=2):
    return np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


@pytest.mark.parametrize(
    ("name", "rate"),
    [("a.wav", 16000), ("é.WAV", 8000), ("a.flac", 44100), ("a.ogg", 48000), ("a.mp3", 44100)],
)
def test_a_recording_becomes_mono_at_the_rate_asked_for(name, rate, tmp_path):
    soundfile.write(tmp_path / name, np.outer(tone(rate), [0.8, 0.2]), rate)
    waveform = read_audio(tmp_path / name, 16000)
    assert waveform.dtype == np.float32 and waveform.shape == (32000,)
    assert np.abs(waveform - tone(16000) / 2)[1000:-1000].max() < 0.03


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.wav", b"", "is empty"),
        ("a.wav", b"RIFF and no more", "cannot be read as audio"),
        ("a.m4a", b"\0\0\0 ftypM4A ", "Convert it to WAV or FLAC"),
        ("a.wav", None, "No such file"),
    ],
)
def test_a_file_that_is_not_readable_audio_is_refused(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(CalibrationError, match=f"{name} .*{message}"):
        read_audio(tmp_path / name, 16000)


@pytest.mark.parametrize(
    ("values", "message"), [([], "no sound"), ([0, np.nan], "NaN"), ([0] * 7201, "longer than 120 minutes")]
)
def test_a_recording_that_cannot_be_a_sample_is_refused(values, message, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array(values, np.float32), 1, "FLOAT")
    with pytest.raises(CalibrationError, match=message):
        read_audio(tmp_path / "a.wav", 1)


def test_an_mp3_of_many_blocks_is_decoded_as_one_stream(tmp_path):
    soundfile.write(tmp_path / "a.mp3", tone(44100, seconds=5) / 2, 44100)
    whole, _ = soundfile.read(tmp_path / "a.mp3", dtype="float32")
    assert np.abs(read_audio(tmp_path / "a.mp3", 44100) - whole).max() < 1e-5


@pytest.mark.parametrize("format", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "FLAC"])
def test_a_recording_that_is_cut_short_is_refused(format, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000, format=format)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(CalibrationError, match=r"a\.wav .*cut short"):
        read_audio(path, 16000)


@pytest.mark.parametrize("length", [0xFFFFFFFF, 0x7FFFF000])
def test_a_wav_that_was_written_to_a_pipe_is_whole(length, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000)
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = length.to_bytes(4, "little")
    path.write_bytes(content)
    assert np.abs(read_audio(path, 16000) - tone(16000)).max() < 1e-3
