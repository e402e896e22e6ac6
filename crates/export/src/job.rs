//! What the parts of one export share.

use crate::Export;
use crate::staging::Staging;
use crate::weights::Weights;

/// How far an export has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Progress {
    /// Running sample text, in decoder layers.
    Measuring { done: usize, total: usize },
    /// In tensors.
    Writing { done: usize, total: usize },
}

/// An export under way.
pub(crate) struct Job<'a> {
    pub export: &'a Export<'a>,
    pub weights: Weights,
    pub staging: Staging,
    pub warnings: Vec<String>,
    pub on_progress: &'a mut dyn FnMut(Progress),
}

impl Job<'_> {
    pub fn is_fine_tuned(&self) -> bool {
        self.export.adapter.is_some() || self.weights.config.model.is_merged || self.weights.holds_merge
    }
}
