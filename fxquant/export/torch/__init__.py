"""torch's own files: TorchScript, an exported program, and an AOTInductor package. Read `write.py` first.

They have no table of their own, and take a student of any target. Each moves the lowered graph onto codes, as
`on_codes.py` describes: `kernels.py` for TorchScript, `float_codes.py` for a program, and `onednn.py` for a package.
"""
