//! Prompts from a file, read as the adapter's rows were.

use std::path::PathBuf;

use chat_data::{DataOptions, Dataset, Task};

use super::Trainer;
use crate::inputs::{Reader, UNLIMITED_TOKENS};
use crate::{Event, Result};

impl Trainer {
    /// Whether the loaded adapter was trained on plain text, so that its prompts take no chat template.
    pub fn takes_plain_prompts(&self) -> bool {
        self.source.is_plain()
    }

    /// Every prompt of a file, read with the loaded adapter's system prompt and columns unless others are
    /// given.
    pub fn read_prompts(
        &self,
        path: impl Into<PathBuf>,
        system_prompt: Option<&str>,
        columns: Option<chat_data::Columns>,
        mut on_event: impl FnMut(Event),
    ) -> Result<Dataset> {
        let (source, paths, mut options) = (&self.source, [path.into()], DataOptions::default());
        (options.system_prompt, options.max_length) = (system_prompt.map(String::from), UNLIMITED_TOKENS);
        options.columns = columns;
        let options = source.inherit_for_answers(&options, &paths, &mut on_event)?;
        Reader { source, options: &options, task: Task::Prompts, seed: 0 }
            .for_evaluation(&paths, &mut on_event)
    }
}
