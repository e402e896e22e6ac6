//! chat-data through its public interface. Stored expectations come from `cargo xtask fixtures`.

mod batches;
mod columns;
mod files;
mod formats;
mod frames;
mod labels;
mod lengths;
mod masks;
mod mixtures;
mod properties;
mod replies;
mod shapes;
mod splits;
mod support;
mod templates;
mod tokens;
mod turns;
