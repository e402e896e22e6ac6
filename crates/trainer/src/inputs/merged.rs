//! What a merged model keeps of its adapter's record, under one key of its `config.json`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::record::TurnEnd;
use super::rows::RowSettings;

const KEY: &str = "temper_training";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct MergedRecord {
    pub rows: Option<RowSettings>,
    pub turn_end: Option<TurnEnd>,
}

impl MergedRecord {
    /// Other programs rewrite this file, and the model works without the record. So it is never a fault.
    pub fn in_config(config: &Value) -> Self {
        Self::deserialize(&config[KEY]).unwrap_or_default()
    }

    pub fn settings(&self) -> Map<String, Value> {
        Map::from_iter([(KEY.into(), json!(self))])
    }
}
