"""The public home of `tensorrt.violations`. Each runtime's code lies in `fxquant.runtimes`."""
