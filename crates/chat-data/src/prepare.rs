//! Rows to stored examples: read in order, tokenised in parallel, written in order.

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::encode::Encoder;
use crate::row::{self, Content};
use crate::source::{self, RawRow};
use crate::store::{Record, TalliedRow, Writer};
use crate::warning::MAX_NAMED_ROWS;
use crate::{
    ChatTokenizer, DataError, DataOptions, Origin, Progress, Result, Sequence, Task, WarningKind, truncate,
};

/// Rows are held in memory until there are this many of them, or of their bytes.
const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 8 << 20;

pub(crate) struct Preparer<'a> {
    pub tokenizer: &'a ChatTokenizer,
    pub options: &'a DataOptions,
    pub task: Task,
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
    /// The tokens of its longest sequence, uncut, unless it is raw text.
    length: Option<usize>,
    records: Vec<Record>,
    warnings: Vec<WarningKind>,
    fault: Option<Fault>,
}

enum Fault {
    Invalid(String),
    /// The user asked for an error here, so it is never skipped.
    TooLong(String),
}

impl Preparer<'_> {
    /// Writes the examples of the first `limit` rows of `files`. `place` is where `writer` writes.
    pub fn run(
        &self,
        files: &[PathBuf],
        limit: Option<usize>,
        (writer, place): (&mut Writer, &Path),
        progress: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let sizes: Vec<u64> =
            files.iter().map(|path| path.metadata().map_or(0, |metadata| metadata.len())).collect();
        let total_bytes = sizes.iter().sum();
        let mut left = limit.unwrap_or(usize::MAX);
        for (file, path) in files.iter().enumerate() {
            if left == 0 {
                break;
            }
            let mut reader = source::open(path, self.options.columns.as_ref())?;
            let mut chunk = read_chunk(&mut *reader, &mut left)?;
            while !chunk.is_empty() {
                let bytes = sizes[..file].iter().sum::<u64>() + reader.position();
                let (outcomes, next) = rayon::join(
                    || chunk.into_par_iter().map(|row| self.outcome(row)).collect::<Vec<_>>(),
                    || read_chunk(&mut *reader, &mut left),
                );
                for outcome in outcomes {
                    self.tally(&outcome, (file as u32, path), writer)?;
                    if let Some(prompt) = outcome.prompt {
                        let pushed = writer.push(file as u32, outcome.line, prompt, &outcome.records);
                        pushed.map_err(DataError::io(place))?;
                    }
                }
                progress(Progress { rows: writer.tally.rows, bytes, total_bytes });
                chunk = next?;
            }
        }
        Ok(())
    }

    fn tally(&self, outcome: &Outcome, (file, path): (u32, &Path), writer: &mut Writer) -> Result<()> {
        let Outcome { line, id, .. } = outcome;
        let (warnings, cause) = match &outcome.fault {
            None => (&outcome.warnings[..], None),
            Some(Fault::Invalid(cause)) if self.options.skip_invalid => {
                (&[WarningKind::Invalid][..], Some(cause))
            }
            Some(Fault::Invalid(cause) | Fault::TooLong(cause)) => {
                let origin = Origin { path: path.to_owned(), line: *line, id: id.clone() };
                return Err(DataError::Row { origin, cause: cause.clone() });
            }
        };
        let tally = &mut writer.tally;
        tally.rows += 1;
        if let Some(length) = outcome.length.filter(|_| self.task != Task::Prompts) {
            tally.answered_rows += 1;
            tally.cut_rows += u64::from(length > self.options.max_length);
            tally.longest = tally.longest.max(length);
        }
        if !outcome.records.is_empty() {
            *tally.shapes.entry(outcome.shape.clone()).or_default() += 1;
        }
        for kind in warnings {
            let (count, rows) = tally.warnings.entry(*kind).or_default();
            *count += 1;
            if rows.len() < MAX_NAMED_ROWS {
                rows.push(TalliedRow { file, line: *line, id: id.clone(), cause: cause.cloned() });
            }
        }
        Ok(())
    }

    fn outcome(&self, raw: RawRow) -> Outcome {
        let mut outcome = Outcome { line: raw.line, ..Outcome::default() };
        let records =
            raw.parse().map_err(Fault::Invalid).and_then(|columns| self.records(&columns, &mut outcome));
        match records {
            Ok(records) => outcome.records = records,
            Err(fault) => outcome.fault = Some(fault),
        }
        outcome.warnings.sort_unstable();
        outcome.warnings.dedup();
        outcome
    }

    fn records(&self, columns: &Map<String, Value>, outcome: &mut Outcome) -> Result<Vec<Record>, Fault> {
        let Self { tokenizer, options, task } = *self;
        outcome.id = row::id(columns, options.columns.as_ref());
        let warnings = &mut outcome.warnings;
        let row = row::read(columns, task, options, warnings);
        outcome.prompt = match &row {
            Ok(row) => row.content.prompt_hash(),
            // Another task may find it valid.
            Err(_) => match row::read(columns, Task::Prompts, options, &mut Vec::new()) {
                Ok(row) => row.content.prompt_hash(),
                Err(_) => None,
            },
        };
        let row = row.map_err(Fault::Invalid)?;
        outcome.shape = row.shape;

        let mut encoder = Encoder { tokenizer, options, warnings };
        let examples = match &row.content {
            Content::Nothing => Ok(Vec::new()),
            Content::Text(text) => encoder.text(text).map(|text| {
                warnings.extend((text.len() > options.max_length).then_some(WarningKind::Chunked));
                truncate::chunks(&text, options.max_length).into_iter().map(|chunk| vec![chunk]).collect()
            }),
            Content::Chat(chat) => {
                encoder.chat(chat).map(|all| all.into_iter().map(|one| vec![one]).collect())
            }
            Content::Exchange(exchange) => encoder.exchange(exchange).map(|sides| vec![sides]),
        };

        let discarded = [WarningKind::AnswerDiscarded, WarningKind::ReasoningDiscarded];
        if let Some(kind) = discarded.iter().find(|kind| warnings.contains(kind) && !options.legacy_rows)
            && examples.is_ok()
        {
            return Err(Fault::Invalid(format!("a row {}", kind.explanation())));
        }

        let extras = (outcome.id.clone(), row.columns);
        let mut records = Vec::new();
        for sides in examples.map_err(Fault::Invalid)? {
            if task != Task::Prompts && sides.iter().any(|side| side.targets() == 0) {
                warnings.extend((!warnings.contains(&WarningKind::MutedTurn)).then_some(WarningKind::Blank));
                continue;
            }
            warnings.extend(matches!(&sides[..], [a, b] if a == b).then_some(WarningKind::IdenticalPair));
            if !matches!(row.content, Content::Text(_)) {
                outcome.length = outcome.length.max(sides.iter().map(Sequence::len).max());
            }
            let fitted = truncate::fit(sides, task, options, warnings).map_err(Fault::TooLong)?;
            records.extend(fitted.map(|sides| Record::new(&sides, &extras)));
        }
        Ok(records)
    }
}

/// The next rows, of which at most `left` may still be read.
fn read_chunk(reader: &mut dyn source::Reader, left: &mut usize) -> Result<Vec<RawRow>> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    while rows.len() < CHUNK_ROWS.min(*left) && bytes < CHUNK_BYTES {
        let Some(row) = reader.next_row()? else { break };
        bytes += row.size;
        rows.push(row);
    }
    *left -= rows.len();
    Ok(rows)
}
