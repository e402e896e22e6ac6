//! Programs that use temper as a library.

fn main() {}
