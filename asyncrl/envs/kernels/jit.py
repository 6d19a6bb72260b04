"""Compiles and caches kernels. All uses of Numba's private compiler classes are in this module.

With `register_jitable`, Numba optimizes each function together with its callees and generates
machine code for it, then repeats both for its caller. That takes minutes for a deep call graph.
The decorators in this module defer optimization and code generation to the kernel.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from threading import Timer
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numba
from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import overload, register_jitable

from asyncrl import spec
from asyncrl.utils.numba_cache import has_cache_directory

_NOTICE_DELAY_SECONDS = 3  # longer than a load from the disk cache


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM IR that is linked into its callers, without optimization or code generation."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no machine code

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class _KernelLibrary(JITCodeLibrary):
    """Makes callees private, so that LLVM can remove their exception arguments and checks."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                # Internal linkage would keep the symbol, and later modules would link against it.
                function.linkage = Linkage.private
        super()._optimize_final_module()


def _make_compiler_class(library_class: type[JITCodeLibrary]) -> type[Compiler]:
    class LibraryCompiler(Compiler):
        def __init__(self, typing_context: Any, target_context: Any, _: Any, *args: Any) -> None:
            library = library_class(target_context.codegen(), library_class.__name__)
            library.enable_object_caching()
            super().__init__(typing_context, target_context, library, *args)

    return LibraryCompiler


KERNEL_COMPILER = _make_compiler_class(_KernelLibrary)
_JIT_OPTIONS = {"pipeline_class": _make_compiler_class(_LinkOnlyLibrary), "no_cfunc_wrapper": True}


def jit_function[Function: Callable](function: Function) -> Function:
    """Make `function` callable from kernels. LLVM decides whether to inline it."""
    return register_jitable(forceinline=False, **_JIT_OPTIONS)(function)


def jit_inline[Function: Callable](function: Function) -> Function:
    """Make `function` callable from kernels, and always inline it."""
    return register_jitable(forceinline=True, **_JIT_OPTIONS)(function)


def jit_with_cpu_override[Function: Callable](override: Callable) -> Callable[[Function], Function]:
    """Like `jit_inline`, but CPU kernels call `override`, which must be equivalent."""

    def register(function: Function) -> Function:
        options = _JIT_OPTIONS | {"forceinline": True}
        overload(function, options, strict=False, target="cpu")(
            lambda *_: lambda *arguments: override(*arguments)
        )
        return jit_inline(function)

    return register


def compile_cached(jit: Callable, kernel: Callable, signature: tuple, target: str) -> Any:
    """Compile `kernel`, or load it from Numba's disk cache.

    Numba invalidates its cache only when the file that defines `kernel` changes, and it lists all
    versions of a kernel in one index file, which concurrent compilations can corrupt. Its file
    names derive from the kernel's name, so this function appends a digest of every input to that
    name. A stale entry is then never found, and concurrent processes write identical files.

    Args:
        jit: `numba.njit` or `cuda.jit`.
        kernel: A closure over the simulator functions that it calls.
        signature: The Numba types of the kernel's arguments.
        target: Identifies the processor that the code is generated for.
    """
    captured = [cell.cell_contents for cell in kernel.__closure__ or ()]
    digest = hashlib.sha256(f"{numba.__version__} {target} {signature}".encode())
    digest.update(cloudpickle.dumps(captured))
    for path in sorted(_find_source_files([kernel, *filter(inspect.isfunction, captured)])):
        digest.update(path.read_bytes())
    kernel.__qualname__ = f"{kernel.__name__}_{digest.hexdigest()[:16]}"
    is_cached = has_cache_directory(kernel)
    notice_timer = Timer(_NOTICE_DELAY_SECONDS, _print_compile_notice, [is_cached])
    notice_timer.start()
    try:
        return jit(signature, cache=is_cached)(kernel)
    finally:
        notice_timer.cancel()


@cache  # prints once per process
def _print_compile_notice(is_cached: bool) -> None:
    advice = "to cache them for later runs, set NUMBA_CACHE_DIR to a writable directory"
    detail = "later runs will load them from a cache" if is_cached else advice
    print(f"Compiling the env's kernels; {detail}.", file=sys.stderr)


def _find_source_files(functions: list[Callable]) -> set[Path]:
    """Return all files in the packages of `functions`; any may define a constant or a callee."""
    paths = {Path(spec.__file__)}
    for function in functions:
        path = Path(inspect.getfile(function))
        package = getattr(sys.modules.get(function.__module__), "__package__", None)
        paths.update(path.parent.rglob("*.py") if package else [path])
    return {path for path in paths if path.is_file()}
