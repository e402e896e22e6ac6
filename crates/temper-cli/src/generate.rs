//! `temper generate`.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{ArgAction, Args};
use trainer::chat_data::{Columns, Order, SpecialTokens};
use trainer::{Event, Finish, Message, ModelOptions, Prompt, Sampling, Trainer};

use crate::Fault;
use crate::progress::{Progress, harmless};

#[derive(Args)]
pub struct GenerateArgs {
    /// What to ask; without it, each line of standard input is a turn of one chat
    #[arg(long, value_name = "TEXT")]
    prompt: Option<String>,

    /// The same as --prompt
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    bare_prompt: Option<String>,

    /// A file of prompts, as for GRPO, to answer together; each answer is a line of JSON
    #[arg(long, value_name = "PATH", conflicts_with_all = ["prompt", "bare_prompt"])]
    prompts: Option<PathBuf>,

    /// The columns of --prompts to read, as in training [default: the adapter's]
    #[arg(long, value_name = "FIELD=COLUMN,...")]
    columns: Option<Columns>,

    /// The system turn that opens the chat [default: the one that the adapter was trained with]
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,

    /// Continue the prompt as it is, with no chat template [default: if the adapter was trained on plain text]
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true", conflicts_with = "prompts")]
    plain: Option<bool>,

    /// Fixes the draws
    #[arg(long, default_value_t = 42)]
    seed: u64,

    #[command(flatten)]
    model: ModelOptions,

    #[command(flatten)]
    sampling: Sampling,
}

impl GenerateArgs {
    fn system_prompt(&self, trainer: &Trainer) -> Option<String> {
        self.system_prompt.as_deref().or(trainer.system_prompt()).map(String::from)
    }

    fn is_plain(&self, trainer: &Trainer) -> bool {
        self.plain.unwrap_or(trainer.takes_plain_prompts())
    }
}

pub fn run(args: &GenerateArgs, progress: &mut Progress) -> Result<(), Fault> {
    args.sampling.validate().map_err(trainer::Error::from)?;
    let trainer = Trainer::load(&args.model, |event| progress.show(event))?;
    progress.clear();
    if let Some(path) = &args.prompts {
        return answer_file(&trainer, args, path, progress);
    }
    if args.is_plain(&trainer) && args.system_prompt.is_some() {
        let cause = "a plain prompt has no system turn; add --plain false to chat".into();
        return Err(trainer::Error::Option { option: "system-prompt", cause }.into());
    }
    if !args.is_plain(&trainer) && args.system_prompt.is_none() && trainer.system_prompt().is_some() {
        progress.show(Event::Notice("as the adapter was trained: its system prompt".into()));
    }
    let mut chat: Vec<Message> = args.system_prompt(&trainer).into_iter().map(Message::system).collect();
    if let Some(prompt) = args.prompt.as_ref().or(args.bare_prompt.as_ref()) {
        return answer(&trainer, args, &mut chat, prompt, progress);
    }
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "> ")?;
        }
        let mut line = String::new();
        match io::stdin().read_line(&mut line)? {
            0 => return Ok(()),
            _ if line.trim().is_empty() => {}
            _ => answer(&trainer, args, &mut chat, line.trim_end_matches(['\r', '\n']), progress)?,
        }
    }
}

fn answer_file(
    trainer: &Trainer,
    args: &GenerateArgs,
    path: &Path,
    progress: &mut Progress,
) -> Result<(), Fault> {
    // Enough to keep a batch full, and few enough that answers start to appear soon.
    const PROMPTS_AT_ONCE: usize = 256;
    let dataset =
        trainer.read_prompts(path, args.system_prompt.as_deref(), args.columns.clone(), |event| {
            progress.show(event)
        })?;
    for indices in dataset.plan(Order::Sequential, PROMPTS_AT_ONCE).iter() {
        let rows: Vec<_> = indices.iter().map(|index| dataset.example(*index)).collect();
        let prompts = rows.iter().map(|row| {
            Prompt::new(row.sequence.tokens().to_vec(), args.seed.wrapping_add(row.origin.line << 32))
        });
        for (row, answers) in rows.iter().zip(trainer.sample(&prompts.collect::<Vec<_>>(), &args.sampling)?) {
            let prompt = trainer.tokenizer().decode(row.sequence.tokens(), SpecialTokens::Keep)?;
            let line = serde_json::json!({
                "line": row.origin.line,
                "prompt": prompt,
                "completion": answers[0].text,
                "finish": answers[0].finish,
                "columns": row.columns,
            });
            writeln!(io::stdout(), "{line}")?;
        }
    }
    Ok(())
}

/// Adds a question and its answer to `chat`, and prints the answer as it comes. A plain one stands alone.
fn answer(
    trainer: &Trainer,
    args: &GenerateArgs,
    chat: &mut Vec<Message>,
    question: &str,
    progress: &mut Progress,
) -> Result<(), Fault> {
    chat.push(Message::user(question));
    let tokenizer = trainer.tokenizer();
    let tokens = if args.is_plain(trainer) { tokenizer.encode(question)? } else { tokenizer.prompt(chat)? };
    let prompt = Prompt::new(tokens, args.seed.wrapping_add(chat.len() as u64));
    let (mut stream, mut out) = (trainer.tokenizer().stream(SpecialTokens::Skip), io::stdout());
    let mut print = |text: String| {
        let text = if out.is_terminal() { harmless(&text) } else { text };
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(Fault::from)
    };
    let mut printed = Ok(());
    let completions = trainer.sample_streaming(&[prompt], &args.sampling, |_, _, token| {
        if printed.is_ok() {
            printed = stream.push(token).map_err(Fault::from).and_then(&mut print);
        }
    })?;
    printed?;
    print(stream.finish()? + "\n")?;
    let completion = &completions[0][0];
    if completion.finish == Finish::Length {
        progress.line(&format!(
            "(cut off after {} tokens; --max-completion-length allows more)",
            completion.tokens.len()
        ));
    }
    chat.push(Message::assistant(&completion.text));
    Ok(())
}
