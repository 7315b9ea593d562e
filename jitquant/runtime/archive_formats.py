"""Tells valid TorchScript archives from other kinds of model file, without running any."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from ..passes.program import manifest

File = Path | io.BytesIO

_HOW_TO_SAVE = "jitquant.trace(model.eval(), example).save(path)"
_STATE_DICT = (
    "holds only tensors, as a state dict does, and no code. Build the model in Python, load the weights "
    f"into it, and save it with {_HOW_TO_SAVE}."
)
_EAGER = (
    "is a pickled Python model, not a TorchScript archive. Load it with torch.load where its class can "
    f"be imported, and save it with {_HOW_TO_SAVE}."
)
_EXPORTED = "is a torch.export program (.pt2), and a TorchScript archive is needed here."
_ONNX = (
    "is an ONNX model, not a TorchScript archive. Save the PyTorch model that it came from with "
    f"{_HOW_TO_SAVE}, or quantize it with ONNX Runtime."
)
_UNKNOWN = f"is not a TorchScript archive or a .pt2 file. Save the model with {_HOW_TO_SAVE}."

_ZIP_START = b"PK\x03\x04"
_BY_FIRST_BYTES = {
    rb"\Z": "is empty. Copy or save it again.",
    rb"PK": "is cut short or damaged. Copy or save it again.",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the file itself with git lfs pull.",
    rb"....PTMF": "is a flatbuffer for phones. Give the archive that it was exported from.",
    rb"\x93NUMPY": "is a NumPy array, not a model. Samples go after --calibration or --inputs.",
    rb'.{4}\0{4}\{"': _STATE_DICT,
    rb"\x08[\x01-\x1f][\x12\x3a]": _ONNX,
}


def is_archive(file: File) -> bool:
    return "constants.pkl" in members_of(file)


def is_pt2(file: File) -> bool:
    """Whether this is a file of ``torch.export`` or of AOTInductor, whatever its name."""
    if isinstance(file, Path) and not file.is_file():
        return False
    return bool(members_of(file).keys() & {"archive_format", "serialized_exported_program.json"})


def damage_in(file: File) -> str | None:
    """What is wrong with a zip file, as the rest of a sentence. Torch's reader ignores checksums."""
    with _opened(file) as stream:
        if stream.read(len(_ZIP_START)) != _ZIP_START:
            return None
        try:
            with zipfile.ZipFile(stream) as archive:
                # What is left of a file may end in a zip file that it holds, as a .pt2 holds its inputs.
                if all(member.header_offset for member in archive.infolist()):
                    raise EOFError
                for member in archive.infolist():
                    with archive.open(member) as content:
                        # Torch writes a checksum of 0 when it is told to compute none.
                        while member.CRC and content.read(1 << 20):
                            pass
        except Exception as error:
            # Each field of a header, and each decompressor, fails with a type of its own.
            return f"is cut short or damaged ({str(error) or 'it ends early'}). Copy or save it again."
    return None


def describe_format(file: File) -> str:
    """What a file that is no archive holds, and a remedy, as the rest of a sentence about the file."""
    members = members_of(file)
    if is_pt2(file):
        return _EXPORTED
    if "data.pkl" in members:
        with zipfile.ZipFile(file) as archive, archive.open(members["data.pkl"]) as stream:
            return _describe_pickles(stream.read(1 << 20))
    with _opened(file) as stream:
        head = stream.read(1 << 20)
    if not members:
        for pattern, description in _BY_FIRST_BYTES.items():
            if re.match(pattern, head, re.DOTALL):
                return description
    return _describe_pickles(head) if head.startswith(pickle.PROTO) else _UNKNOWN


def stored_plans(file: File) -> list[dict[str, Any]]:
    """The plan of each quantized module in an archive. It reads no tensors and unpickles nothing."""
    if (member := members_of(file).get("data.pkl")) is None:
        return []
    with zipfile.ZipFile(file) as archive:
        return [content["plan"] for content in manifest.in_pickle(archive.read(member)) if "plan" in content]


def unpacked_size(file: File) -> int:
    with zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def _opened(file: File) -> BinaryIO:
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file.getvalue())


def _describe_pickles(head: bytes) -> str:
    if b"_forward_hooks" in head:
        return _EAGER
    return _STATE_DICT if b"_rebuild_tensor" in head else _UNKNOWN


def members_of(file: File) -> dict[str, str]:
    """A zip file's member names, keyed by their path below torch's top-level folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            return {name.split("/", 1)[-1]: name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return {}
