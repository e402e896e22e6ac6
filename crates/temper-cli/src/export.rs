//! `temper export`.

use trainer::ExportConfig;

use crate::Fault;
use crate::progress::Progress;
use crate::with_json::WithJson;

pub type ExportArgs = WithJson<ExportConfig>;

pub fn run(args: &ExportArgs, progress: &mut Progress) -> Result<(), Fault> {
    let exported = trainer::export(&args.config, |event| progress.show(event))?;
    crate::print(&exported, args.json, progress)
}
