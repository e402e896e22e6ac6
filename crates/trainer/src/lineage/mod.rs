//! What a command takes from the adapter that it is given: its base, its tokenizer, and its way with rows.

mod base;
mod fingerprint;
mod foreign;
mod merged;
mod rows;

pub(crate) use base::BaseCheck;
pub(crate) use fingerprint::Fingerprint;
pub(crate) use foreign::foreign_tokenizer;
pub(crate) use merged::MergedRecord;
pub(crate) use rows::RowSettings;
