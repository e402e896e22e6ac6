//! Rows to stored examples: read in order, tokenised in parallel, written in order.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::encode::Encoder;
use crate::field::same_name;
use crate::format::{self, RawRow};
use crate::row::{self, Content, Context, Diagnostics};
use crate::store::{Record, TalliedRow, Tally, Writer};
use crate::template::is_past_limit;
use crate::warning::MAX_NAMED_ROWS;
use crate::{
    ChatTokenizer, DataError, DataOptions, LossOn, Origin, PromptRow, Result, Sequence, Task, WarningKind,
    truncate,
};

/// Rows are held in memory until there are this many of them, or of their bytes.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 8 << 20;
/// The most unread columns that are listed.
const MAX_LISTED_COLUMNS: usize = 100;

/// How far the tokenising of one dataset has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The rows that are done.
    pub rows: u64,
    /// The bytes read from the files.
    pub bytes: u64,
    /// The size of the files.
    pub total_bytes: u64,
}

/// The files of one dataset, how to read them, and which of their rows.
pub(crate) struct Input {
    pub files: Vec<PathBuf>,
    pub options: DataOptions,
    pub rows: Range<usize>,
}

impl Input {
    /// How many of the rows there are. None is parsed.
    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        for path in &self.files {
            let mut reader = format::open(path, &self.options)?;
            while count < self.rows.end && reader.next_row()?.is_some() {
                count += 1;
            }
        }
        Ok(count.saturating_sub(self.rows.start))
    }

    /// Keeps only the first rows.
    pub fn take(&mut self, limit: Option<usize>) {
        self.rows.end = self.rows.end.min(self.rows.start.saturating_add(limit.unwrap_or(usize::MAX)));
    }
}

/// Writes the examples of `inputs`. `place` is where `writer` writes.
pub(crate) fn run(
    inputs: &[Input],
    (tokenizer, task): (&ChatTokenizer, Task),
    (writer, place): (&mut Writer, &Path),
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let size = |path: &PathBuf| Ok(format::open_file(path)?.metadata().map_or(0, |metadata| metadata.len()));
    let sizes = inputs.iter().flat_map(|input| &input.files).map(size).collect::<Result<Vec<_>>>()?;
    let (total_bytes, mut first_file, mut bytes_before) = (sizes.iter().sum(), 0, 0);
    for Input { files, options, rows } in inputs {
        let preparer = Preparer { tokenizer, options, task, is_stopped: AtomicBool::new(false) };
        let (mut skipped, mut left, mut fields) = (rows.start, rows.len(), None);
        for (file, path) in (first_file..).zip(files) {
            if left == 0 {
                break;
            }
            let mut reader = format::open(path, options)?;
            while skipped > 0 && reader.next_row()?.is_some() {
                skipped -= 1;
            }
            let mut chunk = read_chunk(&mut *reader, &mut left)?;
            while !chunk.is_empty() {
                let bytes = bytes_before + reader.position();
                let (outcomes, next) = rayon::join(
                    || chunk.into_par_iter().map(|row| preparer.outcome(row)).collect::<Vec<_>>(),
                    || read_chunk(&mut *reader, &mut left),
                );
                preparer.check(&outcomes, path)?;
                for outcome in outcomes {
                    preparer.tally(&outcome, file as u32, &mut writer.tally);
                    if let Some(prompt) = outcome.prompt {
                        *fields.get_or_insert(0) |= outcome.diagnostics.fields;
                        writer
                            .push(file as u32, outcome.line, prompt, &outcome.records)
                            .map_err(DataError::io(place))?;
                    }
                }
                progress(Progress { rows: writer.tally.rows, bytes, total_bytes });
                chunk = next?;
            }
            bytes_before += sizes[file];
        }
        first_file += files.len();
        // Under a limit, the rows that have the column may be further on.
        let mut named = options.columns.iter().flat_map(|columns| &columns.0).filter(|_| left > 0);
        if let Some((_, lacked)) =
            named.find(|(field, _)| fields.is_some_and(|found| found >> **field as u32 & 1 == 0))
        {
            return Err(DataError::file(
                &files[0],
                format!("--columns names `{}`, but no row has it", lacked.name),
            ));
        }
    }
    let ignored = inputs.iter().flat_map(|input| &input.options.ignore_columns);
    let is_idle =
        |name: &&String| *name != "*" && !writer.tally.unread.iter().any(|column| same_name(column, name));
    writer.tally.absent = ignored.filter(is_idle).cloned().collect();
    Ok(())
}

struct Preparer<'a> {
    tokenizer: &'a ChatTokenizer,
    options: &'a DataOptions,
    task: Task,
    /// A template has run away. Every other row might take as long, so they are not rendered.
    is_stopped: AtomicBool,
}

/// What became of a row.
#[derive(Default)]
struct Outcome {
    line: u64,
    id: Option<String>,
    shape: String,
    /// The hash of its prompt, unless no task could use the row. Such rows are what a held-out split counts,
    /// so that it does not depend on the task or the length.
    prompt: Option<u64>,
    /// The tokens of its longest sequence, uncut, unless it is raw text or a bare prompt.
    length: Option<usize>,
    records: Vec<Record>,
    diagnostics: Diagnostics,
    fault: Option<RowError>,
}

enum RowError {
    Invalid(String),
    /// The fault is not the row's alone, or the user asked for an error here, so it is never skipped.
    Fatal(String),
}

impl Preparer<'_> {
    /// Stops at the first row that must not be passed over.
    fn check(&self, outcomes: &[Outcome], path: &Path) -> Result<()> {
        for (at, Outcome { line, id, diagnostics, fault, .. }) in outcomes.iter().enumerate() {
            let cause = match fault {
                None if diagnostics.lost.is_empty() => continue,
                Some(RowError::Invalid(_)) if self.options.skip_invalid => continue,
                Some(RowError::Invalid(cause) | RowError::Fatal(cause)) => cause.clone(),
                None => {
                    diagnostics.explain(outcomes[at..].iter().map(|later| &later.diagnostics), self.options)
                }
            };
            return Err(DataError::Row {
                origin: Origin { path: path.to_owned(), line: *line, id: id.clone() },
                cause,
            });
        }
        Ok(())
    }

    fn tally(&self, outcome: &Outcome, file: u32, tally: &mut Tally) {
        let Outcome { line, id, diagnostics, .. } = outcome;
        let (warnings, cause) = match &outcome.fault {
            None => (&diagnostics.warnings[..], None),
            Some(RowError::Invalid(cause) | RowError::Fatal(cause)) => {
                (&[WarningKind::Invalid][..], Some(cause))
            }
        };
        tally.rows += 1;
        if let Some(length) = outcome.length {
            tally.answered_rows += 1;
            tally.cut_rows += u64::from(length > self.options.max_length);
            tally.longest = tally.longest.max(length);
        }
        if !outcome.records.is_empty() {
            *tally.shapes.entry(outcome.shape.clone()).or_default() += 1;
        }
        for name in &diagnostics.unread {
            if tally.unread.len() < MAX_LISTED_COLUMNS && !tally.unread.contains(name) {
                tally.unread.insert(name.clone());
            }
        }
        for kind in warnings {
            let (count, rows) = tally.warnings.entry(*kind).or_default();
            *count += 1;
            if rows.len() < MAX_NAMED_ROWS {
                rows.push(TalliedRow { file, line: *line, id: id.clone(), cause: cause.cloned() });
            }
        }
    }

    fn outcome(&self, raw: RawRow) -> Outcome {
        let mut outcome = Outcome { line: raw.line, ..Outcome::default() };
        if self.is_stopped.load(Ordering::Relaxed) {
            return outcome;
        }
        match raw.parse().map_err(RowError::Invalid).and_then(|columns| self.records(columns, &mut outcome)) {
            Ok(records) => outcome.records = records,
            Err(RowError::Invalid(cause)) if is_past_limit(&cause) => {
                self.is_stopped.store(true, Ordering::Relaxed);
                outcome.fault = Some(RowError::Fatal(cause));
            }
            Err(fault) => outcome.fault = Some(fault),
        }
        outcome.diagnostics.warnings.sort_unstable();
        outcome.diagnostics.warnings.dedup();
        outcome
    }

    fn records(
        &self,
        mut columns: Map<String, Value>,
        outcome: &mut Outcome,
    ) -> Result<Vec<Record>, RowError> {
        let Self { tokenizer, options, task, .. } = *self;
        let arranged = row::map_columns(&mut columns, options, &mut outcome.diagnostics);
        outcome.id = row::id(&columns, options.columns.as_ref());
        arranged.map_err(RowError::Invalid)?;
        let context = Context { tokenizer, options };
        let task = row::task_for(&columns, task, context);
        let row = row::read(&columns, task, context, &mut outcome.diagnostics);
        outcome.prompt = match &row {
            Ok(row) => row.content.prompt_hash(),
            // Another task may find it valid.
            Err(_) => row::read(&columns, Task::Prompts, context, &mut Diagnostics::default())
                .ok()
                .and_then(|row| row.content.prompt_hash()),
        };
        let mut row = row.map_err(RowError::Invalid)?;
        if task == Task::Prompts {
            PromptRow::store(&mut row, &columns);
        }
        if !outcome.diagnostics.lost.is_empty() {
            return Ok(Vec::new());
        }
        outcome.shape = row.shape;

        let warnings = &mut outcome.diagnostics.warnings;
        let mut encoder = Encoder { tokenizer, options, warnings };
        let (examples, is_raw) = match row.content {
            Content::Nothing => (Ok(Vec::new()), false),
            Content::Text(text) => (encoder.text(&text).map(|text| vec![vec![text]]), true),
            Content::Tokens(mut tokens) => {
                if options.loss_on == LossOn::All {
                    tokens.supervised.fill(true);
                }
                let is_raw = tokens.targets() + 1 == tokens.len() && task == Task::Supervised;
                (Ok(vec![vec![tokens]]), is_raw)
            }
            Content::Chat(chat) => {
                (encoder.chat(&chat).map(|all| all.into_iter().map(|one| vec![one]).collect()), false)
            }
            Content::Exchange(exchange) if task == Task::Labelled => {
                (encoder.exchange(&exchange).map(|all| all.into_iter().map(|one| vec![one]).collect()), false)
            }
            Content::Exchange(exchange) => (encoder.exchange(&exchange).map(|sides| vec![sides]), false),
        };
        let mut examples = examples.map_err(RowError::Invalid)?;
        if is_raw && examples[0][0].len() > options.max_length {
            warnings.push(WarningKind::Chunked);
            examples = truncate::chunks(&examples[0][0], options.max_length)
                .into_iter()
                .map(|chunk| vec![chunk])
                .collect();
        }
        let discarded = [WarningKind::AnswerDiscarded, WarningKind::ReasoningDiscarded];
        if let Some(kind) = discarded.iter().find(|kind| warnings.contains(kind) && !options.legacy_rows) {
            return Err(RowError::Invalid(format!("a row {}", kind.explanation())));
        }

        let extras = (outcome.id.clone(), row.columns);
        let mut records = Vec::new();
        for (index, sides) in examples.into_iter().enumerate() {
            if task != Task::Prompts && sides.iter().any(|side| side.targets() == 0) {
                warnings.extend((!warnings.contains(&WarningKind::MutedTurn)).then_some(WarningKind::Blank));
                continue;
            }
            warnings.extend(matches!(&sides[..], [a, b] if a == b).then_some(WarningKind::IdenticalPair));
            if !is_raw && task != Task::Prompts {
                outcome.length = outcome.length.max(sides.iter().map(Sequence::len).max());
            }
            let fitted = truncate::fit(sides, task, options, warnings).map_err(RowError::Fatal)?;
            records.extend(fitted.map(|sides| match row.labels.get(index) {
                Some(label) => Record::labelled(&sides, extras.0.clone(), *label),
                None => Record::new(&sides, &extras),
            }));
        }
        Ok(records)
    }
}

/// The next rows, of which at most `left` may still be read.
fn read_chunk(reader: &mut dyn format::Reader, left: &mut usize) -> Result<Vec<RawRow>> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < CHUNK_ROWS.min(*left) && bytes < CHUNK_BYTES {
        let Some(row) = reader.next_row()? else { break };
        bytes += row.size;
        rows.push(row);
    }
    *left -= rows.len();
    Ok(rows)
}
