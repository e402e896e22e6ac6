//! A batch as the model takes it.

use kernels::Spans;

use crate::SoftTargets;

/// One run of tokens with no padding, and the predictions that are wanted from it.
#[derive(Debug, Clone)]
pub struct Tokens {
    pub(crate) ids: Vec<u32>,
    pub(crate) spans: Spans,
    pub(crate) rows: Vec<u32>,
    pub(crate) targets: Vec<u32>,
    pub(crate) soft_targets: Option<SoftTargets>,
    pub(crate) window_starts: Vec<[usize; 2]>,
}

impl Tokens {
    /// `spans` says where each sequence lies in `ids`.
    pub fn new(ids: Vec<u32>, spans: Spans) -> Self {
        assert!(!ids.is_empty() && ids.len() == spans.tokens(), "the spans must cover the tokens");
        Self {
            ids,
            spans,
            rows: Vec::new(),
            targets: Vec::new(),
            soft_targets: None,
            window_starts: Vec::new(),
        }
    }

    /// Asks how likely each of `targets` is to follow the token at its row. A row may repeat, as a
    /// shared prefix's last one does.
    pub fn predicting(self, rows: Vec<u32>, targets: Vec<u32>) -> Self {
        assert!(rows.len() == targets.len() && rows.iter().all(|row| (*row as usize) < self.ids.len()));
        Self { rows, targets, ..self }
    }

    /// Compares the predictions with `soft_targets`, which were made for the same rows, in place of the targets.
    pub fn with_soft_targets(self, soft_targets: Option<SoftTargets>) -> Self {
        Self { soft_targets, ..self }
    }

    /// Says where each span's prefix and its own keys start among a cache's rows for [windows](crate::Window). Without
    /// this, they lie there as they do in the other layers.
    pub fn with_window_starts(self, window_starts: Vec<[usize; 2]>) -> Self {
        assert_eq!(window_starts.len(), self.spans.as_slice().len(), "each span has its starts");
        Self { window_starts, ..self }
    }

    /// The tokens in the batch.
    pub fn count(&self) -> usize {
        self.ids.len()
    }

    /// The largest of its tokens and its targets.
    pub fn largest(&self) -> u32 {
        self.ids.iter().chain(&self.targets).copied().max().unwrap_or(0)
    }

    /// The predictions that are wanted.
    pub fn predictions(&self) -> usize {
        self.rows.len()
    }
}
