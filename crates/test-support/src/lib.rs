//! What the crates' tests share. `cargo xtask fixtures` writes the fixtures.

pub mod http;
pub mod writable_hub;

use std::path::{Path, PathBuf};

/// A tiny checkpoint, a dataset or a stored result in this crate's `fixtures` folder.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}
