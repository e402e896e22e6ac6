//! The short check that a GPU gets before its first model, and the retreat from kernels that fail it.

use std::collections::BTreeSet;
use std::path::Path;

use kernels::check::Outcome;
use kernels::cube::switches::{AUTOTUNE, CMMA, CUBIN, CUBLASLT, CUDA_KERNELS, KERNELS, MMA, set_disabled};
use serde::{Deserialize, Serialize};

use crate::event::Events;
use crate::{Error, Event, Result};

const VARIABLE: &str = "TEMPER_GPU_DISABLE";
const SELF_CHECK: &str = "self-check";

/// Ways of multiplying, each with a slower stand-in that is still far faster than the reference.
const METHODS: [&str; 5] = [CUDA_KERNELS, CUBLASLT, MMA, AUTOTUNE, CMMA];

#[derive(Serialize, Deserialize)]
struct Verdict {
    /// What the user had turned off.
    given: Vec<String>,
    failed: Vec<String>,
}

/// Turns off what the environment names, and returns it.
pub(super) fn apply_environment() -> Result<Vec<String>> {
    let text = std::env::var(VARIABLE).unwrap_or_default();
    let names: Vec<String> =
        text.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect();
    let known = [&[SELF_CHECK, CUBIN][..], &METHODS, &KERNELS, &nf4_quant::GPU_KERNELS].concat();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        return Err(Error::Device(format!("{VARIABLE}: `{name}` is not one of {}", known.join(", "))));
    }
    set_disabled(&names);
    Ok(names)
}

/// Turns off whatever fails `check`, which runs only if `record` does not already say.
pub(super) fn run(
    record: &Path,
    check: impl Fn() -> (Vec<Outcome>, Option<String>),
    events: Events<'_>,
) -> Result<()> {
    let given = apply_environment()?;
    if !given.is_empty() {
        events(Event::Notice(format!("turned off by {VARIABLE}: {}", given.join(", "))));
    }
    if given.iter().any(|name| name == SELF_CHECK) {
        return Ok(());
    }
    let recorded =
        std::fs::read(record).ok().and_then(|bytes| serde_json::from_slice::<Verdict>(&bytes).ok());
    let failed = match recorded.filter(|verdict| verdict.given == given) {
        Some(verdict) => verdict.failed,
        None => {
            events(Event::Notice(
                "checking the kernels on this device; only the first run compiles them".into(),
            ));
            let mut first_fault = None;
            let failing = |more: &[String]| {
                set_disabled(&[&given, more].concat());
                let (outcomes, fault) = check();
                first_fault = first_fault.take().or(fault);
                outcomes.iter().filter(|outcome| !outcome.passed()).map(|outcome| outcome.kernel).collect()
            };
            let failed = retreat(failing).map_err(|kernels| {
                let cause = first_fault.map(|fault| format!(" ({fault})")).unwrap_or_default();
                Error::Device(format!(
                    "this GPU gets {} wrong even with the reference kernels{cause}; see `temper doctor`, or use \
                     --device cpu",
                    Vec::from_iter(kernels).join(", ")
                ))
            })?;
            let verdict = serde_json::json!(Verdict { given: given.clone(), failed: failed.clone() });
            tensor_file::write_atomically(record, format!("{verdict:#}\n").as_bytes())?;
            failed
        }
    };
    for name in &failed {
        let instead = if METHODS.contains(&name.as_str()) {
            "a slower way of multiplying"
        } else {
            "its slower reference"
        };
        events(Event::Warning(format!(
            "the kernel `{name}` failed its check on this device, and gives way to {instead}; see `temper doctor`"
        )));
    }
    set_disabled(&[given, failed].concat());
    Ok(())
}

type Failing = BTreeSet<&'static str>;

/// What to turn off so that nothing fails, or else what still fails.
fn retreat(mut failing_without: impl FnMut(&[String]) -> Failing) -> Result<Vec<String>, Failing> {
    let mut off = Vec::new();
    let mut failing = failing_without(&off);
    for method in METHODS {
        if failing.is_empty() {
            break;
        }
        let trial = [&off[..], &[method.into()]].concat();
        let remaining = failing_without(&trial);
        if remaining.len() < failing.len() {
            (off, failing) = (trial, remaining);
        }
    }
    if !failing.is_empty() {
        off.extend(failing.iter().map(|kernel| kernel.to_string()));
        failing = failing_without(&off);
    }
    if failing.is_empty() { Ok(off) } else { Err(failing) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A device on which each kernel fails until it, or its cure, is turned off.
    fn retreat_from(faults: &[(&'static str, &str)]) -> Result<Vec<String>, Failing> {
        retreat(|off| {
            let cured = |name: &str| off.iter().any(|other| other == name);
            faults
                .iter()
                .filter(|(kernel, cure)| !cured(kernel) && !cured(cure))
                .map(|(kernel, _)| *kernel)
                .collect()
        })
    }

    #[test]
    fn only_what_helps_is_turned_off() {
        assert_eq!(retreat_from(&[]), Ok(Vec::new()));
        assert_eq!(retreat_from(&[("attend", MMA), ("project", MMA)]).unwrap(), [MMA]);
        assert_eq!(retreat_from(&[("rope", ""), ("project", AUTOTUNE)]).unwrap(), [AUTOTUNE, "rope"]);
    }

    #[test]
    fn a_device_that_fails_the_reference_is_refused() {
        assert_eq!(retreat(|_| ["swiglu"].into()), Err(["swiglu"].into()));
    }
}
