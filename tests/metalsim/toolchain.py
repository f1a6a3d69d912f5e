"""Compiles the runtime, the preamble and kernels with the clang inside the ziglang wheel.

Everything is cached on disk under a hash of its inputs. A file appears by renaming, so
processes can share the cache.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import mlx.core as mx
import platformdirs

from tests.metalsim import lint, translate
from tests.metalsim.errors import SimulatorError, origin, quoting
from tests.metalsim.preamble import INCLUDE, preamble

_HERE = Path(__file__).parent
_TARGET = shlex.split(
    "-triple x86_64-unknown-linux-gnu -target-feature +f16c -mrelocation-model pic -pic-level 2 "
    "-mframe-pointer=all -ffp-contract=off"
)
# No optimiser: that compiles fastest, keeps every access, and lays code out in source order.
_LANGUAGE = [
    f"-I{_HERE / 'include'}",
    *shlex.split(
        "-O0 -cl-std=clc++2021 -cl-ext=-cl_khr_fp64,-__opencl_c_fp64 -cl-single-precision-constant "
        "-fbfloat16-excess-precision=none -ffloat16-excess-precision=none -fdeclspec "
        "-fvisibility=hidden -fno-rtti -fgnuc-version=4.2.1 -ftrivial-auto-var-init=pattern "
        "-fsanitize=thread,alignment,array-bounds -fsanitize-recover=alignment,array-bounds "
        "-fstrict-flex-arrays=3 -ferror-limit 3 -fno-caret-diagnostics -Wno-everything "
        "-Werror=return-type -Werror=zero-length-array -Werror=c++11-narrowing "
        "-Werror=c++20-extensions -Werror=macro-redefined"
    ),
]
_EMIT_IR = shlex.split(
    "-emit-llvm -disable-llvm-passes -disable-llvm-verifier -discard-value-names -disable-free "
    "-debug-info-kind=line-tables-only -dwarf-version=4"
)
_EMIT_OBJECT = shlex.split(
    "-emit-obj -O0 -disable-llvm-verifier -disable-free -fsanitize=thread "
    "-mllvm -tsan-instrument-func-entry-exit=0 -mllvm -tsan-instrument-read-before-write"
)
_COPY = re.compile(
    r"  call void @llvm\.memcpy\S*\(ptr align (\d+) (%\d+), ptr align (\d+) (%\d+), "
    r".*?(, !dbg !\d+)"
)
_PLACE = re.compile(rf"^{re.escape(translate.FILE_NAME)}:(\d+)(?=:)", re.MULTILINE)
_LIBC_HEADERS = ("x86-linux-gnu", "generic-glibc", "x86-linux-any", "any-linux-any")


def _unavailable() -> str | None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "the Metal simulator runs only on x86-64 Linux"
    if not {"f16c", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()):
        return "the Metal simulator needs a processor with F16C and FMA"
    if not shutil.which("g++"):
        return "the Metal simulator needs g++"
    return None


UNAVAILABLE = _unavailable()


def build(source: str) -> Path:
    """The shared library for the source that MLX generated."""

    def make(target: Path) -> None:
        text = translate.kernel(source)
        parse = [*_LANGUAGE, "-fno-validate-pch", "-include-pch", _precompiled(), "-xclcpp", "-"]
        lint.check(source, _clang([*parse, "-ast-dump"], text, source))
        code = _clang([*parse, *_EMIT_IR, "-o", "-"], text, source)
        binary = target.with_suffix(".o")
        _clang([*_EMIT_OBJECT, "-o", binary, "-xir", "-"], _check_copies(code))
        _link(target, binary, runtime(), "--undefined=_end")

    return _cached(f"{_digest(source.encode())}.so", make)


@cache
def runtime() -> Path:
    """The shared library that runs kernels."""

    def make(target: Path) -> None:
        library = _zig().parent / "lib"
        folders = [library / "include", *(library / "libc/include" / n for n in _LIBC_HEADERS)]
        flags = ["-O2", "-D_GNU_SOURCE", "-D__GLIBC_MINOR__=17", "-fgnuc-version=4.2.1"]
        flags += ["-target-feature", "+fma", *(f"-isystem{folder}" for folder in folders)]
        # As one unit, the checks are inlined into the hooks.
        text = "".join(f'#include "{path}"\n' for path in sorted(_HERE.glob("runtime/*.c")))
        code = target.with_suffix(".o")
        _clang([*flags, "-emit-obj", "-o", code, "-xc", "-"], text)
        _link(target, code, "-Bsymbolic")

    return _cached("runtime.so", make)


@cache
def primitive() -> Path:
    """The shared library that lets MLX evaluate a kernel on the CPU.

    It must share MLX's C++ library, which zig lacks. MLX needs g++ too, for `mx.compile`.
    """
    source, library = _HERE / "primitive.cpp", INCLUDE.parent / "lib" / "libmlx.so"

    def make(target: Path) -> None:
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{INCLUDE}", "-o", target]
        subprocess.run(["g++", *flags, source, library], check=True)

    return _cached(f"{_digest(source.read_bytes(), mx.__version__.encode())}.so", make)


@cache
def _precompiled() -> Path:
    """The stand-in headers and MLX's preamble, parsed once."""
    text = translate.library(preamble())
    header = _cached("preamble.h", lambda target: target.write_text(text))
    arguments = [*_LANGUAGE, "-emit-pch", "-fpch-instantiate-templates", "-xclcpp", header]
    # It names the headers by their paths, so each checkout has its own. Kernels are shared.
    name = f"{_digest(bytes(_HERE))}.pch"
    return _cached(name, lambda target: _clang([*arguments, "-o", target]))


def _check_copies(code: str) -> str:
    """LLVM code that also checks the alignment of struct copies, as no sanitizer does."""
    check = r"  call void @sim_check_copy(ptr \2, i32 \1, ptr \4, i32 \3)\5\n\g<0>"
    return _COPY.sub(check, code) + "declare void @sim_check_copy(ptr, i32, ptr, i32)\n"


def _clang(arguments: list[str | Path], text: str = "", source: str = "") -> str:
    command = [_zig(), "clang", "-cc1", *_TARGET, *arguments]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if result.returncode:
        log = result.stderr.decode(errors="replace")
        lines = _PLACE.findall(log)
        log = _PLACE.sub(lambda place: origin(source, int(place[1])) or place[0], log)
        summary = "\n".join(log.splitlines()[:20])
        raise SimulatorError("compile", quoting(summary, source, dict.fromkeys(map(int, lines))))
    return result.stdout.decode(errors="replace")


def _link(target: Path, *arguments: str | Path) -> None:
    command = [_zig(), "ld.lld", "-shared", "--threads=1", "-znow", "-o", target, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SimulatorError("compile", result.stderr)


def _cached(name: str, make: Callable[[Path], object]) -> Path:
    path = _folder() / name
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch) / name)
            (Path(scratch) / name).replace(path)
    return path


@cache
def _folder() -> Path:
    """A cache folder for this version of the simulator, the compiler and MLX's preamble."""
    root = os.environ.get("METALSIM_CACHE") or platformdirs.user_cache_dir("mlx-autotune-metalsim")
    patterns = ("include/**/*", "runtime/*", "lint.py", "toolchain.py", "translate.py")
    files = [path for each in patterns for path in sorted(_HERE.glob(each)) if path.is_file()]
    versions = [importlib.metadata.version("ziglang"), preamble()]
    folder = Path(root).absolute() / _digest(
        *map(str.encode, versions), *map(Path.read_bytes, files)
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _zig() -> Path:
    return Path(importlib.util.find_spec("ziglang").origin).parent / "zig"


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
