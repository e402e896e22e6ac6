//! Dataset files to templated, masked and packed tokens.
//!
//! ```
//! use chat_data::{ChatTokenizer, DataOptions, Loader, Order, SpecialTokens, TemplateOptions};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (model, folder) = ("tests/fixtures/model", tempfile::tempdir()?);
//! # let file = folder.path().join("train.csv");
//! std::fs::write(&file, "question,answer\nWhat is 2 + 2?,4\n")?;
//!
//! let tokenizer = ChatTokenizer::load(model, &TemplateOptions::default())?;
//! let mut options = DataOptions::default();
//! options.max_length = 512;
//! # options.dataset_cache_dir = Some(folder.path().into());
//! let dataset = Loader::new(&tokenizer, &options).for_training(&[file], &[])?.train;
//!
//! for batch in dataset.plan(Order::Shuffled { seed: 42, epoch: 0 }, 8).iter() {
//!     let sequence = dataset.example(batch[0]).sequence;
//!     let answer = &sequence.tokens()[sequence.prompt_len()..];
//!     assert_eq!(tokenizer.decode(answer, SpecialTokens::Keep)?, "4<|im_end|>\n");
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A [`Loader`] reads JSON, tables, Parquet, Arrow and plain text, recognises each row's shape, renders it with the
//! model's chat template and finds the assistant's tokens. The ids are those of transformers, and the masks
//! those of TRL. No row is changed or left out without a [`Warning`] that counts it.
//!
//! The resulting [`Dataset`] stays in a cache on disk. Its [`BatchPlan`] says which examples each batch of an epoch
//! holds.
//!
//! With the `clap` feature, [`DataOptions`] and [`TemplateOptions`] are also command-line arguments.

mod cache;
mod cell;
mod columns;
mod conversation;
mod dataset;
mod encode;
mod encoding;
mod error;
mod example;
mod field;
mod find;
mod format;
mod hold_out;
mod literal;
mod loader;
mod mask;
mod message;
mod mix;
mod options;
mod plan;
mod prepare;
mod prompt_row;
mod reply;
mod row;
mod source;
mod store;
mod template;
mod tokenizer;
mod truncate;
mod warning;

pub use columns::Columns;
pub use conversation::Conversation;
pub use dataset::{Dataset, Summary};
pub use error::{DataError, Origin, Result, printable};
pub use example::{Example, Sequence};
pub use format::open_file;
pub use loader::{Loader, Splits};
pub use message::Message;
pub use options::{DataOptions, LossOn, Task, TemplateOptions, Truncation};
pub use plan::{BatchPlan, Order};
pub use prepare::Progress;
pub use prompt_row::PromptRow;
pub use reply::{Reply, ReplyParser, ReplyPart, StopStrings, ToolCall};
pub use source::Source;
pub use tokenizer::{ChatTokenizer, SpecialTokens, TextStream};
pub use warning::{NamedRow, Warning, WarningKind};
