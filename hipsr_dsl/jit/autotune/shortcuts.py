"""A tuner's shortcuts. Libraries change its public attributes, so each launch looks at those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hipsr_dsl.jit.autotune.config import Config
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.shortcuts import CallSite, Shortcut


class TunedShortcut(Shortcut):
    def __init__(self, site: CallSite, values: Sequence[Any], key: tuple[Any, ...], config: Config) -> None:
        super().__init__(site, values, config.all_kwargs())
        tuner: Any = site.wrapper
        self._tuner, self._config = tuner, config
        self.guards.read(self.guards.read(vars(tuner), "cache"), key)
        self.required += [
            (tuner, "configs", list(tuner.configs)),
            (config, "__dict__", vars(config) | {"kwargs": dict(config.kwargs)}),
        ]
        self.assigned += [(tuner._thread, "config", config), (tuner, "_latest_config", config)]
        self.may_dispatch &= not config.pre_hook

    def follow(self, grid: Any, values: tuple[Any, ...]) -> CompiledKernel | None:
        if hook := self._config.pre_hook:
            hook({"grid": grid, "warmup": False} | self.site.named(values) | self.keywords)
        compiled = super().follow(grid, values)
        if compiled and compiled.id not in self._tuner._winners:
            self._tuner._note_winner(compiled, self._config, self.site.named(values))
        return compiled
