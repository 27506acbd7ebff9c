"""This process's launcher: from a bundle, from the cache, or built."""

from __future__ import annotations

from hipsr_dsl.cache import keys
from hipsr_dsl.core.targets import host_cpu
from hipsr_dsl.host.locks import LOCK
from hipsr_dsl.host.platforms import Platform
from hipsr_dsl.jit import compilation
from hipsr_dsl.launcher.native import Launcher
from hipsr_dsl.launcher.plain import PlainLauncher
from hipsr_dsl.runtime import framework

_loaded: list[Launcher] = []  # At most one.
_offered: dict[str, bytes] = {}


def current() -> Launcher | PlainLauncher:
    if not _loaded:
        with LOCK:
            if not _loaded:
                platform = host_cpu().platform
                try:
                    binary = _offered.get(str(platform)) or binary_for(platform)
                except ImportError:  # The bundle is from another release, and no compiler is installed.
                    return PlainLauncher()
                _loaded.append(Launcher(binary))
    return _loaded[0]


def dispatching() -> Launcher | None:
    """The current one, if it can serve calls by itself."""
    return launcher if isinstance(launcher := current(), Launcher) and launcher.can_dispatch else None


def binary_for(platform: Platform) -> bytes:
    def build() -> dict[str, bytes]:
        from hipsr_dsl.launcher.codegen import build_launcher

        return {"binary": build_launcher(platform, framework.routines())}

    return compilation.obtain_support(f"launcher {platform}", build)["binary"]


def offer(binaries: dict[str, bytes], their_identity: str) -> None:
    """A launcher mirrors the structures and the rules of the source that built it, so it serves no other."""
    if their_identity == keys.source_identity():
        _offered.update(binaries)
