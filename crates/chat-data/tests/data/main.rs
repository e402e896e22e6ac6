//! chat-data through its public interface. Stored expectations come from `cargo xtask fixtures`.

mod support;
mod templates;
