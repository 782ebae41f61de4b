"""The processor that kernels are compiled for."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

__all__ = ["Processor", "host"]


class Processor(NamedTuple):
    """Under LLVM's names."""

    name: str
    features: frozenset[str]

    @property
    def lanes(self) -> int:
        """The float32 values in one vector register."""
        return 16 if "avx512f" in self.features else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.features & {"avx512f", "neon"} else 16

    @property
    def multiplies_bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def has_fma(self) -> bool:
        return bool(self.features & {"fma", "neon"})


@functools.cache
def host() -> Processor:
    features = llvm.get_host_cpu_features()
    return Processor(llvm.get_host_cpu_name(), frozenset(name for name, present in features.items() if present))
