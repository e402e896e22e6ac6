//! The short check that a GPU gets before its first model, and the retreat from kernels that fail it.

mod child;
mod retreat;
mod runner;
mod switches;
mod trial;

use std::path::Path;
use std::thread;

use kernels::check::{Depth, Outcome, Usage};
use kernels::cube::switches::set_disabled;
use models::description::MixerConfig;
use models::{LoadOptions, ModelConfig, Quantization};

use super::Purpose;
use super::gpu::Gpu;
use super::suite::{Case, Comparison, Subject};
use crate::event::Events;
use crate::{Error, Event, Result};
pub(super) use child::host;
use retreat::{Failure, Verdict, retreat};
use runner::Runner;
use switches::{METHODS, SELF_CHECK, VARIABLE};
use trial::Report;

/// More children would find no case left to take.
const MOST_CHILDREN: usize = 8;
/// A child's context, cuBLASLt and operands, on the largest cards.
const CHILD_BYTES: u64 = 1 << 30;

/// The children that there are cores for, and memory beside `reserved` bytes.
fn room_for_children(gpu: Gpu, reserved: u64) -> Option<usize> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let fitting = gpu.free_bytes()?.saturating_sub(reserved) / CHILD_BYTES;
    Some(cores.min(MOST_CHILDREN).min(fitting as usize))
}

/// A runner that gets every trial done, if need be in this process.
fn full_runner(gpu: Gpu) -> Result<Runner> {
    let mut runner = Runner::new(gpu, room_for_children(gpu, 0).unwrap_or(2).max(1))?;
    runner.may_run_here = true;
    Ok(runner)
}

/// The cases that a model needs, and the memory of its weights.
fn needs(path: &Path, options: &LoadOptions, purpose: Purpose) -> Result<(Vec<Case>, u64)> {
    let model = ModelConfig::load(path)?;
    let footprint =
        if options.random_weights { model.footprint() } else { model.checkpoint_footprint(Some(path)) };
    let usage = Usage {
        has_delta_rule: model.decoder.iter().any(|layer| matches!(layer.mixer, MixerConfig::Delta(_))),
        has_experts: model.router().is_some(),
        has_rare_parts: model.has_rare_parts(),
        trains: purpose.trains,
        generates: purpose.samples,
    };
    let packs = options.quantization == Quantization::Nf4 && footprint.packable > 0;
    let mut cases = Case::all(Depth::Quick, options.dtype, |case| case.bears_on(usage));
    cases.retain(|case| match case.subject {
        Subject::Kernels(_) => true,
        Subject::Nf4Encoder { .. } => packs && !options.random_weights,
        Subject::Nf4Weights { .. } => packs || footprint.packed_bytes > 0,
        Subject::Nf4Experts { .. } => usage.has_experts && (packs || footprint.packed_bytes > 0),
    });
    Ok((cases, footprint.weight_bytes(options.quantization, options.dtype) as u64))
}

fn judge(cases: &[Case], given: &[String], runner: &mut Runner) -> Result<Verdict> {
    retreat(cases, given, &mut |cases, off| runner.run(cases, off))
}

/// Turns off whatever fails the cases that the model at `path` needs, and gives what `load` then makes.
///
/// Each case runs once for a device and version. Where the card has room, the model loads meanwhile.
pub(super) fn around<T>(
    gpu: Gpu,
    (path, options, purpose): (&Path, &LoadOptions, Purpose),
    events: Events<'_>,
    load: impl Fn(Events<'_>) -> Result<T>,
) -> Result<T> {
    let given = switches::apply_environment()?;
    if !given.is_empty() {
        events(Event::Notice(format!("turned off by {VARIABLE}: {}", given.join(", "))));
    }
    if given.iter().any(|name| name == SELF_CHECK) {
        return load(events);
    }
    let ((cases, weight_bytes), mut early) = (needs(path, options, purpose)?, None);
    let mut runner = Runner::new(gpu, 0)?;
    if !matches!(judge(&cases, &given, &mut runner), Ok(Ok(_))) {
        events(Event::Notice("checking the kernels on this device; only the first run compiles them".into()));
        // Loading takes scratch memory, and the encoder's check has a child to itself.
        let children = room_for_children(gpu, weight_bytes + 2 * CHILD_BYTES).unwrap_or(0);
        if child::is_hosted() && children > 1 {
            early = load_beside(gpu, &cases, &given, children, || load(events))?;
        }
        runner = full_runner(gpu)?;
    }
    let verdict = judge(&cases, &given, &mut runner);
    if let Some(cause) = runner.trouble.take() {
        events(Event::Notice(format!("the check did without one or more of its child processes: {cause}")));
    }
    // A refusal may pass, so it is not kept.
    let steps = verdict?.map_err(|failure| refusal(&failure)).inspect_err(|_| runner.forget_failures())?;
    drop(runner);

    steps.iter().for_each(|(name, failure)| events(Event::Warning(warning(name, failure))));
    // Weights take the form that their kernels read, so a model from before a retreat will not do.
    let early = early.filter(|_| steps.is_empty());
    set_disabled(&given.into_iter().chain(steps.into_iter().map(|(name, _)| name)).collect::<Vec<_>>());
    early.map_or_else(|| load(events), Ok)
}

/// Has children record the reports of `cases`, and loads as soon as the kernels that loading runs have passed.
fn load_beside<T>(
    gpu: Gpu,
    cases: &[Case],
    given: &[String],
    children: usize,
    load: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    let (first, rest): (Vec<_>, Vec<_>) =
        cases.iter().partition(|case| matches!(case.subject, Subject::Nf4Encoder { .. }));
    let passes = |cases: &[Case], children| {
        let verdict = Runner::new(gpu, children).and_then(|mut runner| judge(cases, given, &mut runner));
        matches!(verdict, Ok(Ok(steps)) if steps.is_empty())
    };
    let loaded = thread::scope(|scope| {
        scope.spawn(|| passes(&rest, children));
        passes(&first, 1).then(load).transpose()
    });
    // The children's memory may be what was lacking.
    if matches!(loaded, Err(Error::OutOfMemory { .. })) { Ok(None) } else { loaded }
}

fn culprit(kernel: Option<&str>) -> String {
    kernel.map_or("burn's own operations".into(), |kernel| format!("`{kernel}`"))
}

fn warning(name: &str, Failure { kernel, cause, .. }: &Failure) -> String {
    let (place, instead) = match METHODS.contains(&name) {
        true => (format!(" in {}", culprit(kernel.as_deref())), "a slower way of multiplying"),
        false => (String::new(), "its slower reference"),
    };
    format!(
        "`{name}` failed its check on this device{place} ({cause}), and gives way to {instead}; see `temper doctor`"
    )
}

fn refusal(Failure { kernel, cause, .. }: &Failure) -> Error {
    Error::Device(format!(
        "this GPU fails in {} even with the reference kernels ({cause}); see `temper doctor`, or use --device cpu",
        culprit(kernel.as_deref())
    ))
}

/// Runs all of `cases` afresh, and gives each comparison to `on_result`, with its cause if it ended in a fault.
///
/// A kernel that has faulted gives way to its reference from then on, so that those after it are checked too.
/// It returns how many of cuBLASLt's algorithms were rejected.
pub(super) fn examine(
    gpu: Gpu,
    mut cases: Vec<Case>,
    mut on_result: impl FnMut(Comparison, Option<String>),
) -> Result<usize> {
    let (given, mut faulted, mut runner) = (switches::apply_environment()?, Vec::new(), full_runner(gpu)?);
    // A fault may have passed, so the next run looks again.
    runner.forget_failures();
    runner.recalls = false;
    while !cases.is_empty() {
        let off = [&given[..], &faulted].concat();
        for (case, report) in runner.run(&cases, &off)? {
            match report {
                Report::Compared(all) => {
                    let is_own = |it: &Comparison| !off[given.len()..].contains(&it.kernel);
                    all.into_iter().filter(is_own).for_each(|comparison| on_result(comparison, None));
                }
                Report::Faulted { kernel, cause } => {
                    let missing =
                        Outcome::compare("", format!("{cause:.100}, in {case}"), &[], &[0.0], case.dtype);
                    let (name, fault) =
                        (kernel.clone(), format!("{} failed: {cause}", culprit(kernel.as_deref())));
                    on_result(
                        Comparison { kernel: name.unwrap_or("other".into()), ..missing.into() },
                        Some(fault),
                    );
                    if let Some(kernel) = kernel.filter(|kernel| !off.contains(kernel)) {
                        faulted.push(kernel);
                        continue;
                    }
                }
            }
            cases.retain(|other| *other != case);
        }
    }
    set_disabled(&given);
    Ok(runner.rejected_algorithms())
}
