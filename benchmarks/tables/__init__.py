"""The benchmarks whose tables stand in docs/benchmarks.md. Each is a function from a `Bench` to a `Table`."""
