//! A tokenised dataset, and its summary.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

use crate::error::{excerpt, printable};
use crate::plan::{self, BatchPlan, Order};
use crate::store::{Entry, Store, Tally};
use crate::warning::MAX_NAMED_ROWS;
use crate::{DataError, DataOptions, Example, NamedRow, Origin, PromptRow, Result, Warning, WarningKind};

/// What a dataset holds, and what happened to its rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The files that were read.
    pub files: Vec<PathBuf>,
    /// How many rows of those files have each shape, named by its columns: `question/answer`.
    pub shapes: BTreeMap<String, u64>,
    /// The rows that gave an example.
    pub rows: u64,
    /// The examples.
    pub examples: u64,
    /// Their tokens. A pair counts both sides.
    pub tokens: u64,
    /// The tokens in the loss.
    pub supervised_tokens: u64,
    /// The length of the longest sequence.
    pub longest: usize,
    /// The number of packs, if packing is on.
    pub packs: Option<u64>,
    /// A hash of every token and mask, in order.
    pub fingerprint: String,
    /// Whether the tokens came from the cache.
    pub cached: bool,
    /// What the user should hear. Those about rows that were held out stay with the training set.
    pub warnings: Vec<Warning>,
    /// What is worth saying once, such as which columns are not read. These stay with the training set too.
    pub notices: Vec<String>,
}

/// Examples, ready for training. They stay on disk, and a clone shares them.
#[derive(Clone)]
pub struct Dataset {
    store: Arc<Store>,
    /// The store's examples that belong here, if not all do.
    selection: Option<Arc<[u32]>>,
    max_length: usize,
    packing: bool,
    pub(crate) drop_last: bool,
    pub(crate) summary: Summary,
}

impl Dataset {
    pub(crate) fn new(
        store: Arc<Store>,
        selection: Option<Vec<u32>>,
        files: &[PathBuf],
        options: &DataOptions,
    ) -> Self {
        let summary =
            Summary { files: files.to_vec(), shapes: store.tally.shapes.clone(), ..Summary::default() };
        let (max_length, packing, selection) =
            (options.max_length, options.packing, selection.map(Arc::from));
        let mut dataset = Self { store, selection, max_length, packing, drop_last: false, summary };

        let mut summary = dataset.summary.clone();
        let (mut hash, mut last_row) = (Xxh3::new(), None);
        for entry in dataset.entries() {
            summary.rows += u64::from(last_row.replace(entry.row) != Some(entry.row));
            summary.examples += 1;
            summary.tokens += u64::from(entry.lengths[0] + entry.lengths[1]);
            summary.supervised_tokens += u64::from(entry.targets);
            hash.update(&entry.hash.to_le_bytes());
        }
        summary.longest = dataset.lengths().max().unwrap_or(0);
        summary.packs = packing.then(|| dataset.pack_count() as u64);
        summary.fingerprint = format!("{:032x}", hash.digest128());
        summary.warnings.extend(dataset.duplicates());
        dataset.summary = summary;
        dataset
    }

    /// The number of examples, which is never 0.
    #[allow(clippy::len_without_is_empty, reason = "an empty dataset is an error")]
    pub fn len(&self) -> usize {
        self.selection.as_ref().map_or(self.store.len(), |selection| selection.len())
    }

    /// Counts and warnings.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The largest token id in the files, to check against the model's embedding.
    pub fn max_token(&self) -> u32 {
        self.store.tally.max_token
    }

    /// The length of each example; of a pair, its longer side's.
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        self.entries().map(|entry| entry.lengths[0].max(entry.lengths[1]) as usize)
    }

    /// One example.
    ///
    /// # Panics
    /// If `index` is not below [`len`](Self::len).
    pub fn example(&self, index: usize) -> Example {
        let entry = self.entry(index);
        let (sequence, rejected) = self.store.sequences(&entry);
        let (id, mut columns) = self.store.extras(&entry);
        let prompt = PromptRow::take(&mut columns);
        Example { sequence, rejected, columns, prompt, origin: self.origin(entry.file, entry.line, id) }
    }

    /// Every example, in the order of the files.
    pub fn examples(&self) -> impl ExactSizeIterator<Item = Example> {
        (0..self.len()).map(|index| self.example(index))
    }

    /// This dataset without the examples that `check` refuses, which a warning counts as invalid.
    pub fn without_invalid(&self, mut check: impl FnMut(&Example) -> Result<(), String>) -> Result<Self> {
        let (mut kept, mut skipped) =
            (Vec::new(), Warning { kind: WarningKind::Invalid, count: 0, rows: Vec::new() });
        for (index, example) in self.examples().enumerate() {
            match check(&example) {
                Ok(()) => {
                    kept.push(self.selection.as_ref().map_or(index as u32, |selection| selection[index]))
                }
                Err(cause) => {
                    skipped.count += 1;
                    let row = NamedRow { origin: example.origin, cause: Some(cause) };
                    skipped.rows.extend((skipped.rows.len() < MAX_NAMED_ROWS).then_some(row));
                }
            }
        }
        if kept.is_empty() {
            return Err(DataError::Empty {
                path: self.summary.files[0].clone(),
                cause: format!("no row is left\n{skipped}"),
            });
        }
        let options =
            DataOptions { max_length: self.max_length, packing: self.packing, ..DataOptions::default() };
        let mut dataset = Self::new(self.store.clone(), Some(kept), &self.summary.files, &options);
        let Summary { cached, mut warnings, notices, .. } = self.summary.clone();
        warnings.extend((skipped.count > 0).then_some(skipped));
        (dataset.summary, dataset.drop_last) =
            (Summary { cached, warnings, notices, ..dataset.summary }, self.drop_last);
        Ok(dataset)
    }

    /// The batches of one epoch: `batch_size` examples each, or as many packs if packing is on.
    ///
    /// The same arguments always give the same plan, so a resumed run can index into it.
    pub fn plan(&self, order: Order, batch_size: usize) -> BatchPlan {
        if self.packing {
            BatchPlan::packed(&self.packs(order), order, batch_size, self.drop_last)
        } else {
            BatchPlan::unpacked(self.len(), order, batch_size, self.drop_last)
        }
    }

    /// How many packs the examples make, or would if packing were on.
    pub fn pack_count(&self) -> usize {
        self.summary.packs.map_or_else(|| self.packs(Order::Sequential).len(), |packs| packs as usize)
    }

    fn packs(&self, order: Order) -> Vec<Vec<usize>> {
        plan::pack(&self.lengths().collect::<Vec<_>>(), self.max_length, order)
    }

    fn entry(&self, index: usize) -> Entry {
        self.store.entry(self.selection.as_ref().map_or(index, |selection| selection[index] as usize))
    }

    fn entries(&self) -> impl ExactSizeIterator<Item = Entry> {
        (0..self.len()).map(|index| self.entry(index))
    }

    fn origin(&self, file: u32, line: u64, id: Option<String>) -> Origin {
        Origin { path: self.summary.files[file as usize].clone(), line, id }
    }

    /// Adds the warnings that reading the files gave.
    pub(crate) fn with_file_warnings(mut self) -> Self {
        let tallied = self.store.tally.warnings.iter().map(|(&kind, (count, rows))| {
            let rows = rows.iter().map(|row| NamedRow {
                origin: self.origin(row.file, row.line, row.id.clone()),
                cause: row.cause.clone(),
            });
            Warning { kind, count: *count, rows: rows.collect() }
        });
        let tallied: Vec<_> = tallied.collect();
        self.summary.warnings.splice(..0, tallied);
        let Tally { unread, absent, .. } = &self.store.tally;
        let lists = [("not read", unread), ("in --ignore-columns, but in no row", absent)];
        self.summary.notices.extend(lists.iter().filter(|list| !list.1.is_empty()).map(|(what, names)| {
            let names: Vec<_> = names.iter().map(|name| format!("`{}`", printable(&excerpt(name)))).collect();
            format!("columns that are {what}: {}", names.join(", "))
        }));
        if !unread.is_empty() && self.summary.shapes.keys().eq(["text"]) {
            self.summary.notices.push(
                "the model learns to write `text` itself; to answer it instead, give --columns question=text,answer=COLUMN"
                    .into(),
            );
        }
        self
    }

    fn sorted_hashes(&self) -> Vec<(u64, usize)> {
        let mut hashes: Vec<_> = self.entries().map(|entry| entry.hash).zip(0..).collect();
        hashes.sort_unstable();
        hashes
    }

    fn duplicates(&self) -> Option<Warning> {
        let (hashes, mut repeats) = (self.sorted_hashes(), Vec::new());
        for same in hashes.chunk_by(|a, b| a.0 == b.0).filter(|same| same.len() > 1) {
            // An example that its dataset's weight repeats is meant to be there again.
            let stored =
                |index: usize| self.selection.as_ref().map_or(index, |selection| selection[index] as usize);
            let mut met = BTreeSet::new();
            repeats.extend(same.iter().map(|pair| pair.1).filter(|index| met.insert(stored(*index))).skip(1));
        }
        repeats.sort_unstable();
        self.warning(WarningKind::Duplicate, repeats)
    }

    /// Warns of the examples that `train` has too.
    pub(crate) fn check_overlap(&mut self, train: &Self) {
        let trained = train.sorted_hashes();
        let seen =
            |index: &usize| trained.binary_search_by_key(&self.entry(*index).hash, |pair| pair.0).is_ok();
        let warning = self.warning(WarningKind::Overlap, (0..self.len()).filter(seen).collect());
        self.summary.warnings.extend(warning);
    }

    fn warning(&self, kind: WarningKind, mut examples: Vec<usize>) -> Option<Warning> {
        examples.dedup_by_key(|index| self.entry(*index).row);
        let rows = examples
            .iter()
            .take(MAX_NAMED_ROWS)
            .map(|&index| NamedRow { origin: self.example(index).origin, cause: None });
        (!examples.is_empty()).then(|| Warning { kind, count: examples.len() as u64, rows: rows.collect() })
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset").field("summary", &self.summary).finish_non_exhaustive()
    }
}
