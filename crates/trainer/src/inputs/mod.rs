//! What a command reads: a model's files, datasets, and what an adapter says about its own training.

mod base;
mod datasets;
mod download;
mod fingerprint;
mod foreign;
mod hub_dataset;
mod inherit;
mod merged;
mod model;
mod objective;
mod record;
mod rows;
pub(crate) mod run_files;
mod trained_tables;
mod turn_end;

pub(crate) use datasets::{Reader, UNLIMITED_TOKENS};
pub(crate) use download::{fetch, hub_event};
pub(crate) use fingerprint::Fingerprint;
pub(crate) use merged::MergedRecord;
pub(crate) use model::ModelSource;
pub(crate) use objective::ObjectiveSettings;
pub(crate) use record::{Record, TurnEnd};
pub(crate) use rows::RowSettings;
pub(crate) use trained_tables::TrainedTables;
