from pathlib import Path

from support import python


def test_models_and_samples_on_a_second_device():
    """A device cannot be unregistered, so its cases run in another process."""
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("cases.py"))
    assert done.returncode == 0, done.stdout + done.stderr
