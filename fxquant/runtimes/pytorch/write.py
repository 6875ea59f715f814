"""The one file of this target is an exported program. `export_package` compiles the same student."""

from fxquant.export.torch.write import Program

RUNTIME = Program()
