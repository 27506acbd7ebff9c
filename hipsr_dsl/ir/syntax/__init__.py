"""hipsr as text. MLIR reads and prints hipsr's ops in generic form; we translate to and from that."""

from hipsr_dsl.ir.syntax.printer import print_module
from hipsr_dsl.ir.syntax.reader import parse_module, read_text

__all__ = ["parse_module", "print_module", "read_text"]
