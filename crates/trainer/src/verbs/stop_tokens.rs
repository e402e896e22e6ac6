//! Where an adapter's answers end, for other programs.

use std::path::Path;

use chat_data::SpecialTokens;
use serde_json::json;

use super::Trainer;
use crate::Result;
use crate::inputs::TrainedTables;
use crate::stored::read_json;

impl Trainer {
    /// Tells the readers of an adapter's `folder`, which has its tokenizer, where an answer ends.
    pub(crate) fn save_stop_tokens(&self, folder: &Path) -> Result<()> {
        let (own, markers) = (self.source.own_stop_tokens(), self.tokenizer().stop_tokens());
        let mut stops = [markers, &own].concat();
        stops.sort_unstable();
        stops.dedup();
        let write = |name: &str, settings| {
            tensor_file::write_atomically(&folder.join(name), format!("{settings:#}\n").as_bytes())
        };
        if !stops.is_empty() {
            write("generation_config.json", json!({"eos_token_id": stops}))?;
        }
        // A marker whose row was trained is what ends this model's turns, whatever ended its base's.
        let tables =
            self.engine.adapter().map(|own| TrainedTables::of(&own.config, self.engine.linear_layers()));
        let trained = tables.transpose()?.map(|tables| tables.with_own_rows(markers)).unwrap_or_default();
        if let Some(marker) = trained.iter().find(|token| !own.contains(token)) {
            let mut settings = read_json(&folder.join("tokenizer_config.json"))?;
            settings["eos_token"] = self.tokenizer().decode(&[*marker], SpecialTokens::Keep)?.into();
            write("tokenizer_config.json", settings)?;
        }
        Ok(())
    }
}
