//! chat-data through its public interface. Stored expectations come from `cargo xtask fixtures`.

mod batches;
mod files;
mod frames;
mod lengths;
mod masks;
mod shapes;
mod splits;
mod support;
mod templates;
mod tokens;
