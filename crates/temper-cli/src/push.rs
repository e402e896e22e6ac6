//! `temper push`.

use trainer::PushConfig;

use crate::Fault;
use crate::progress::Progress;
use crate::with_json::WithJson;

pub type PushArgs = WithJson<PushConfig>;

pub fn run(args: &PushArgs, progress: &mut Progress) -> Result<(), Fault> {
    let pushed = trainer::push(&args.config, |event| progress.show(event))?;
    crate::print(&pushed, args.json, progress)
}
