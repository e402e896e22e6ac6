//! `temper data`: what the model will see.

use std::io::{self, BufWriter, IsTerminal, Write};

use clap::{ArgAction, ArgMatches, Args, ValueEnum};
use indicatif::HumanCount;
use serde_json::{Value, json};
use trainer::chat_data::{
    ChatTokenizer, DataError, Dataset, Example, Order, Sequence, SpecialTokens, Task, Warning, WarningKind,
    printable,
};
use trainer::{Prepared, TrainConfig};

use crate::Fault;
use crate::progress::Progress;
use crate::train::Sources;

const HISTOGRAM_ROWS: usize = 10;
const HISTOGRAM_WIDTH: usize = 40;

#[derive(Args)]
pub struct DataArgs {
    /// Print every example as a line of JSON, with `input_ids` and `labels`
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    json: bool,

    /// How many examples to print [default: 3, or all with --json]
    #[arg(long, value_name = "COUNT")]
    examples: Option<usize>,

    /// Whose examples to print
    #[arg(long, value_enum, default_value_t)]
    show: Set,

    /// When to colour the supervised tokens; otherwise they stand between ⟦ and ⟧
    #[arg(long, value_enum, value_name = "WHEN", default_value_t)]
    color: clap::ColorChoice,

    #[command(flatten)]
    sources: Sources,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Set {
    #[default]
    Train,
    Eval,
}

pub fn run(args: &DataArgs, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    let config = args.sources.layers(matches, progress)?.config()?;
    let Prepared { tokenizer, splits, config, .. } = trainer::prepare(&config, |event| progress.show(event))?;
    progress.clear();
    let shown = match args.show {
        Set::Train => &splits.train,
        Set::Eval => splits.eval.as_ref().ok_or_else(|| {
            let cause = "there is no evaluation data; add --eval-dataset or --eval-split".into();
            trainer::Error::from(DataError::Option { option: "show", cause })
        })?,
    };
    let sets = [("Training data", Some(&splits.train)), ("Evaluation data", splits.eval.as_ref())];
    let sets = sets.into_iter().filter_map(|(title, set)| Some((title, set?)));

    let mut out = BufWriter::new(io::stdout().lock());
    if args.json {
        sets.flat_map(|(_, set)| &set.summary().warnings)
            .for_each(|warning| progress.line(&in_full(warning)));
        write_json(&mut out, shown, args.examples.unwrap_or(usize::MAX))?;
    } else {
        let painter = Painter::new(&tokenizer, args.color);
        for example in shown.examples().take(args.examples.unwrap_or(3)) {
            painter.write_example(&mut out, &example, config.method.task())?;
        }
        for (title, set) in sets {
            write_report(&mut out, title, set, &config)?;
        }
    }
    Ok(out.flush()?)
}

/// Rows that the user has to find and mend are all listed.
fn in_full(warning: &Warning) -> String {
    match warning.kind {
        WarningKind::Invalid | WarningKind::AnswerCutOff => format!("warning: {warning:#}"),
        _ => format!("warning: {warning}"),
    }
}

fn write_json(out: &mut impl Write, dataset: &Dataset, count: usize) -> io::Result<()> {
    let mut packs = Vec::new();
    if dataset.summary().packs.is_some() {
        packs.resize(dataset.len(), 0);
        for (pack, examples) in dataset.plan(Order::Sequential, 1).iter().enumerate() {
            examples.iter().for_each(|&example| packs[example] = pack);
        }
    }
    let labels = |sequence: &Sequence| Value::from_iter(sequence.labels());
    for (index, Example { sequence, rejected, columns, origin, .. }) in
        dataset.examples().take(count).enumerate()
    {
        let mut line = json!({"input_ids": sequence.tokens(), "labels": labels(&sequence)});
        let optional = [
            ("rejected_input_ids", rejected.as_ref().map(|rejected| rejected.tokens().into())),
            ("rejected_labels", rejected.as_ref().map(labels)),
            ("columns", (!columns.is_empty()).then(|| columns.into())),
            ("pack", packs.get(index).map(|&pack| pack.into())),
            ("file", Some(origin.path.to_string_lossy().into())),
            ("line", Some(origin.line.into())),
            ("id", origin.id.map(Value::from)),
        ];
        for (key, value) in optional.into_iter().filter_map(|(key, value)| Some((key, value?))) {
            line[key] = value;
        }
        writeln!(out, "{line}")?;
    }
    Ok(())
}

/// Writes examples with their supervised tokens marked.
struct Painter<'a> {
    tokenizer: &'a ChatTokenizer,
    /// What goes before and after a supervised stretch.
    marks: [&'static str; 2],
}

impl<'a> Painter<'a> {
    fn new(tokenizer: &'a ChatTokenizer, choice: clap::ColorChoice) -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let coloured = match choice {
            clap::ColorChoice::Auto => io::stdout().is_terminal() && !refused,
            choice => choice == clap::ColorChoice::Always,
        };
        Self { tokenizer, marks: if coloured { ["\x1b[1;32m", "\x1b[0m"] } else { ["⟦", "⟧"] } }
    }

    fn write_example(&self, out: &mut impl Write, example: &Example, task: Task) -> Result<(), Fault> {
        let label = example.label().filter(|_| task == Task::Labelled);
        let label = label.map(|is_desirable| if is_desirable { ", desirable" } else { ", undesirable" });
        let sides = match &example.rejected {
            Some(rejected) => vec![(", chosen", &example.sequence), (", rejected", rejected)],
            None => vec![(label.unwrap_or_default(), &example.sequence)],
        };
        let [open, close] = self.marks;
        for (side, sequence) in sides {
            let supervised = sequence.supervised().iter().skip(1).filter(|supervised| **supervised).count();
            let (origin, tokens) = (&example.origin, sequence.tokens().len());
            writeln!(out, "── {origin}{side}: {tokens} tokens, {open}{supervised} supervised{close}")?;
            writeln!(out, "{}\n", self.paint(sequence)?.trim_end_matches('\n'))?;
        }
        if !example.columns.is_empty() && label.is_none() {
            writeln!(out, "for the rewards: {}\n", printable(&json!(example.columns).to_string()))?;
        }
        Ok(())
    }

    fn paint(&self, sequence: &Sequence) -> Result<String, DataError> {
        let (mut stream, mut inside) = (self.tokenizer.stream(SpecialTokens::Keep), false);
        let mut text = String::new();
        for (&id, &supervised) in sequence.tokens().iter().zip(sequence.supervised()) {
            if supervised != inside {
                inside = supervised;
                mark(&mut text, self.marks[usize::from(!inside)], inside);
            }
            // A line feed is a token like any other, so it is shown as well as obeyed.
            let lines: Vec<_> =
                stream.push(id)?.split('\n').map(|line| printable(line).to_string()).collect();
            text += &lines.join("↵\n");
        }
        text += &printable(&stream.finish()?).to_string();
        if inside {
            mark(&mut text, self.marks[1], false);
        }
        Ok(text)
    }
}

/// A closing mark stays on the line of the tokens that it closes.
fn mark(text: &mut String, mark: &str, opens: bool) {
    text.insert_str(text.len() - usize::from(!opens && text.ends_with('\n')), mark);
}

fn write_report(
    out: &mut impl Write,
    title: &str,
    dataset: &Dataset,
    config: &TrainConfig,
) -> io::Result<()> {
    let summary = dataset.summary();
    let percent = |part: u64, whole: u64| format!("{:.1}%", 100.0 * part as f64 / whole as f64);
    let count = |kinds: &[WarningKind]| {
        HumanCount(
            summary
                .warnings
                .iter()
                .filter(|warning| kinds.contains(&warning.kind))
                .map(|warning| warning.count)
                .sum(),
        )
    };
    let mut lengths: Vec<usize> = dataset.lengths().collect();
    lengths.sort_unstable();
    let (limit, median) = (config.data.max_length as u64, lengths[lengths.len() / 2]);

    let files = summary.files.iter().map(|file| printable(&file.to_string_lossy()).to_string());
    let shapes = summary
        .shapes
        .iter()
        .map(|(shape, rows)| format!("{} ({} rows)", printable(shape), HumanCount(*rows)));
    let cut = count(&[WarningKind::Truncated, WarningKind::PromptTruncated, WarningKind::Chunked]);
    let dropped = count(&[WarningKind::TooLong, WarningKind::AnswerCutOff]);
    let mut facts = vec![
        ("files", files.collect::<Vec<_>>().join(", ")),
        ("shape", shapes.collect::<Vec<_>>().join(", ")),
        ("examples", format!("{} from {} rows", HumanCount(summary.examples), HumanCount(summary.rows))),
        ("tokens", HumanCount(summary.tokens).to_string()),
        (
            "supervised",
            format!(
                "{} ({})",
                HumanCount(summary.supervised_tokens),
                percent(summary.supervised_tokens, summary.tokens)
            ),
        ),
        ("over-long", format!("{cut} cut to {} tokens, {dropped} left out", HumanCount(limit))),
        ("duplicates", count(&[WarningKind::Duplicate]).to_string()),
    ];
    if matches!(config.method.task(), Task::Supervised | Task::AnswersOrPrompts) {
        let (packs, state) =
            (dataset.pack_count() as u64, if config.data.packing { "" } else { " with --packing" });
        let fill = percent(summary.tokens, packs.saturating_mul(limit));
        facts.push(("packs", format!("{}{state}, {fill} full", HumanCount(packs))));
    }
    facts.push(("lengths", format!("{} to {}, median {median}", lengths[0], summary.longest)));

    writeln!(out, "{title}")?;
    facts.iter().try_for_each(|(name, value)| writeln!(out, "  {name:<12}{value}"))?;
    write_histogram(out, &lengths)?;
    summary.warnings.iter().try_for_each(|warning| writeln!(out, "{}", in_full(warning)))?;
    writeln!(out)
}

/// `lengths` are sorted.
fn write_histogram(out: &mut impl Write, lengths: &[usize]) -> io::Result<()> {
    let (shortest, longest) = (lengths[0], lengths[lengths.len() - 1]);
    let width = (longest - shortest + 1).div_ceil(HISTOGRAM_ROWS).next_power_of_two();
    let up_to = |length: usize| lengths.partition_point(|&other| other <= length);
    let bins = (shortest - 1) / width..=(longest - 1) / width;
    let bins: Vec<_> = bins.map(|bin| (bin * width, up_to((bin + 1) * width) - up_to(bin * width))).collect();
    let tallest = bins.iter().map(|bin| bin.1).max().unwrap_or(1);
    for (start, count) in bins {
        let bar = "█".repeat((count * HISTOGRAM_WIDTH).div_ceil(tallest));
        writeln!(
            out,
            "  {:>7} - {:<7}{bar:<HISTOGRAM_WIDTH$} {}",
            start + 1,
            start + width,
            HumanCount(count as u64)
        )?;
    }
    Ok(())
}
