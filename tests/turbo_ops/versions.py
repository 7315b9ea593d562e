"""Forges the file that a later version of the kernel library would write."""

import io
import zipfile

from support import saved

from jitquant.passes.backend.turbo_library import RESULT_VERSION


def save_for_version(result, path, version):
    """Save a turbo result as one whose check on load, though not its manifest, asks for ``version``."""
    # In the pickle, the check is the first object that is made, from a tuple of one small number.
    state, forged = (b")\x81K%c\x85" % number for number in (RESULT_VERSION, version))
    with zipfile.ZipFile(io.BytesIO(saved(result))) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("/data.pkl"):
                assert state in content
                content = content.replace(state, forged, 1)
            target.writestr(name, content)
