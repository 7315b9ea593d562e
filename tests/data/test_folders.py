import pytest

from jitquant import CalibrationError
from jitquant.data.audio import SUFFIXES
from jitquant.data.folders import find_files
from jitquant.data.samples import is_among_samples


@pytest.fixture
def folder(tmp_path):
    for name in "b/2.WAV b/1.flac a.wav c.mp3 ._a.wav __MACOSX/a.wav notes/a.txt empty/.DS_Store".split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def test_visible_files_of_the_kind_are_found_in_order(folder):
    expected = [folder / name for name in ("a.wav", "b/1.flac", "b/2.WAV", "c.mp3")]
    assert find_files(folder, SUFFIXES, "audio") == expected
    assert find_files(folder, SUFFIXES, "audio", limit=2) == expected[::2]
    assert find_files(folder / "a.wav", SUFFIXES, "audio") == expected[:1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "no file or folder"),
        ("empty", "no visible files"),
        ("notes", "only files such as a.txt"),
        ("notes/a.txt", "not a kind of file that audio can be read from"),
    ],
)
def test_finding_nothing_says_why(folder, name, message):
    with pytest.raises(CalibrationError, match=message):
        find_files(folder / name, SUFFIXES, "audio")


def test_recordings_count_as_samples_that_an_output_must_not_replace(folder):
    assert is_among_samples(folder / "a.wav", folder)
    assert not is_among_samples(folder / "notes/a.txt", folder)
