"""hipsr as text. MLIR reads and prints hipsr's ops in generic form; we translate to and from that."""

from hipsr_dsl.ir.syntax.printer import print_module

__all__ = ["print_module"]
