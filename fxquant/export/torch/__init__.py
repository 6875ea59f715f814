"""torch's own files: TorchScript, an exported program, and an AOTInductor package. Read `write.py` first.

They have no table of their own, and take a student of any target.
"""
