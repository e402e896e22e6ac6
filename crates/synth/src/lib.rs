//! Synthetic training records from a teacher model.
//!
//! The teacher plans topics, writes an instruction for each, answers it, and judges the answer.
//! What passes is added to a JSONL file. The teacher is an [`Endpoint`], or any other [`Teacher`]:
//!
//! ```
//! use synth::{Options, Reply, Stage};
//!
//! let mut teacher = synth::from_fn("by-rote", |request| {
//!     let text = match request.stage {
//!         Stage::Plan => r#"{"topics": ["Peru"]}"#,
//!         Stage::Instruct => r#"{"instruction": "What is the capital of Peru?"}"#,
//!         Stage::Judge => r#"{"reason": "It is right.", "score": 4}"#,
//!         _ => "Lima.",
//!     };
//!     Ok(Reply::new("by-rote", text))
//! });
//! # let folder = tempfile::tempdir()?;
//! # let file = folder.path().join("capitals.jsonl");
//! let options = Options::new("Name the capitals of countries", 1);
//! let report = synth::generate(&options, &file, &mut teacher, None, |event| eprintln!("{event:?}"))?;
//! assert_eq!((report.records, report.calls), (1, 4));
//!
//! // What has been paid for is not asked again.
//! assert_eq!(synth::generate(&options, &file, &mut teacher, None, |_| {})?.calls, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod calls;
mod endpoint;
mod error;
mod judge;
mod options;
mod pipeline;
mod recipe;
mod report;
mod similar;
mod store;
mod teacher;

pub use endpoint::{Address, Endpoint, Role};
pub use error::{Error, Result};
pub use judge::{Case, Judge};
pub use options::{Kind, Options};
pub use pipeline::{generate, inspect};
pub use report::{Dropped, Event, Report};
pub use teacher::{Failure, Outcome, Reply, Request, Stage, Teacher, from_fn};
