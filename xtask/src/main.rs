//! Development tasks: smoke test, parity and benchmarks.

fn main() {}
