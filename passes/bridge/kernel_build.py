"""Compiles the turbo target's kernel library.

It uses only LibTorch's stable ABI, so one build serves every version of torch. ``setup.py`` runs this too,
where torch's files can be found but not imported.
"""

import os
import platform
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import toolchain

FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-I."]

_AVX512_VNNI = ["-mfma", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
# Oldest ISA first: the linker keeps the first copy of an inline function, and every CPU must run that copy.
X86_ISAS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx_vnni": ["-mavx2", "-mfma", "-mf16c", "-mavxvnni"],
    "avx512_vnni": _AVX512_VNNI,
    "amx": [*_AVX512_VNNI, "-mamx-tile", "-mamx-int8"],
}
ARM_ISAS = {"neon_dot": ["-march=armv8.2-a+dotprod"]}
_ISAS_BY_MACHINE = {"x86_64": X86_ISAS, "amd64": X86_ISAS, "aarch64": ARM_ISAS, "arm64": ARM_ISAS}


def file_name() -> str:
    root = toolchain.sources("kernels")
    files = [path for path in root.rglob("*.[ch]*") if path.suffix in (".h", ".cpp")]
    settings = f"{sys.platform} {platform.machine()} {FLAGS} {_wanted_isas()}"
    digest = toolchain.digest(settings, (path for path in files if path.parent != root / "tests"))
    return f"libjitquant_turbo_{digest}.{'dylib' if sys.platform == 'darwin' else 'so'}"


def build(destination: Path, torch_home: Path, all_isas: bool = False) -> None:
    """Compile to ``destination``, which appears whole or not at all, against the torch in that folder.

    With ``all_isas`` it is an error to leave an instruction set out.
    """
    compiler, root = toolchain.compiler(), toolchain.sources("kernels")
    print("jitquant: building the kernel library, once", file=sys.stderr)
    isas = {name: flags for name, flags in _wanted_isas().items() if _can_compile(compiler, name, flags)}
    missing = [name for name in _machine_isas() if name not in isas]
    if all_isas and missing:
        raise toolchain.BuildError(f"the library would have no kernels for {', '.join(missing)}")
    absent = [f"-DJITQUANT_WITHOUT_{name.upper()}" for name in missing]
    units = [[*absent, f"layers/{path.name}"] for path in sorted(root.glob("layers/*.cpp"))]
    for path in sorted(root.glob("ops/*.cpp")):
        units.append(["-isystem", str(torch_home / "include"), f"ops/{path.name}"])
    for name, flags in {"plain": [], **isas}.items():
        units.append([f"-DJITQUANT_ISA_{name.upper()}", *flags, "compute/kernels.cpp"])

    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        objects = [Path(scratch, f"{index}.o") for index in range(len(units))]

        def compile_unit(unit: list[str], output: Path) -> None:
            # Relative names keep the builder's folders out of the binary, and out of ccache's keys.
            toolchain.run([*compiler, *FLAGS, "-c", *unit, "-o", output], root)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_unit, units, objects))
        # There is no run path: whoever loads the library has loaded torch, from wherever theirs is.
        library = Path(scratch, destination.name)
        libraries = [f"-L{torch_home / 'lib'}", "-ltorch_cpu", "-pthread"]
        toolchain.run([*compiler, "-shared", *objects, "-o", library, *libraries])
        toolchain.install(library, destination)


def _machine_isas() -> dict[str, list[str]]:
    return _ISAS_BY_MACHINE.get(platform.machine().lower(), {})


def _wanted_isas() -> dict[str, list[str]]:
    """Every ISA of this architecture, unless a developer lists fewer for a quicker build."""
    isas = _machine_isas()
    names = os.environ.get("JITQUANT_BUILD_SETS", "").replace(",", " ").split() or list(isas)
    if unknown := set(names) - {"plain", *isas}:
        raise toolchain.BuildError(
            f"JITQUANT_BUILD_SETS names {min(unknown)}, which is not one of {', '.join(['plain', *isas])}"
        )
    return {name: flags for name, flags in isas.items() if name in names}


def _can_compile(compiler: list[str], name: str, flags: list[str]) -> bool:
    """Whether the compiler knows an ISA's flags. It prints a note if not, and raises if it is broken."""
    empty_unit = ["-fsyntax-only", "-x", "c++", os.devnull]
    try:
        toolchain.run([*compiler, *flags, *empty_unit])
    except toolchain.BuildError:
        toolchain.run([*compiler, *empty_unit])
        print(f"jitquant: the compiler is too old for {name}, so slower kernels run there", file=sys.stderr)
        return False
    return True
