"""What fxquant needs of torch beyond its public API, so that a new release breaks one file and one test.

`torch.py` holds all of torch's private and experimental names, and `tests/internals/test_torch.py` states what each
helper assumes. `patching.py` replaces another library's attribute for a while. The private names of torchvision are in
`integrations/torchvision/internals.py`, and those of ExecuTorch in `runtimes/executorch/backend.py`.
"""
