//! What to turn off so that no case fails.

use kernels::cube::switches::REPLAY;

use super::switches::{METHODS, is_kernel};
use super::trial::Report;
use crate::Result;
use crate::device::suite::Case;

/// Gives the reports of some cases with some names turned off, as far as the first fault at least.
pub(super) type Run<'a> = &'a mut dyn FnMut(&[Case], &[String]) -> Result<Vec<(Case, Report)>>;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Failure {
    case: Case,
    /// There is none for a fault between two kernels.
    pub kernel: Option<String>,
    pub cause: String,
}

/// The names that were turned off, each with the failure that it cured, or else a failure that nothing cures.
pub(super) type Verdict = Result<Vec<(String, Failure)>, Failure>;

fn failures(cases: &[Case], off: &[String], run: Run<'_>) -> Result<Vec<Failure>> {
    let of_case = |(case, report)| match report {
        Report::Faulted { kernel, cause } => vec![Failure { case, kernel, cause }],
        Report::Compared(all) => {
            let wrong = all.into_iter().filter(|comparison| !comparison.passed());
            wrong.map(|it| Failure { case, kernel: Some(it.kernel), cause: "wrong results".into() }).collect()
        }
    };
    Ok(run(cases, off)?.into_iter().flat_map(of_case).collect())
}

/// Cures one kernel at a time, the earliest first, since those after it may fail only on its results. The user has
/// turned off what is `given`.
pub(super) fn retreat(cases: &[Case], given: &[String], run: Run<'_>) -> Result<Verdict> {
    let (mut off, mut steps) = (given.to_vec(), Vec::new());
    loop {
        let failing = failures(cases, &off, run)?;
        let own_switch =
            |failure: &Failure| failure.kernel.clone().filter(|it| is_kernel(it) && !off.contains(it));
        let Some(failure) = failing.iter().find(|it| own_switch(it).is_some()).or(failing.first()) else {
            return Ok(Ok(steps));
        };
        // To do without replays costs less than to do without any way of multiplying.
        let first = failure.kernel.clone().filter(|kernel| kernel == REPLAY);
        let methods =
            first.into_iter().chain(METHODS.map(String::from)).filter(|method| !off.contains(method));
        let mut cure = fewest(methods.collect(), |more| {
            let left = failures(&[failure.case], &[&off, more].concat(), run)?;
            Ok(left.iter().all(|other| other.kernel.is_some() && other.kernel != failure.kernel))
        })?;
        if cure.is_empty() {
            let Some(kernel) = own_switch(failure) else { return Ok(Err(failure.clone())) };
            cure.push(kernel);
        }
        steps.extend(cure.iter().map(|name| (name.clone(), failure.clone())));
        off.extend(cure);
    }
}

/// The `methods` that must be off for a cure, or none if all of them do not make one.
///
/// Two may share a fault, so that neither helps alone. And a trial that hangs takes minutes, so there are few
/// that can fail.
fn fewest(mut methods: Vec<String>, mut cures: impl FnMut(&[String]) -> Result<bool>) -> Result<Vec<String>> {
    if methods.is_empty() || cures(&methods[..1])? {
        methods.truncate(1);
    } else if cures(&methods)? {
        for method in methods.clone() {
            let others: Vec<_> = methods.iter().filter(|other| **other != method).cloned().collect();
            if !others.is_empty() && cures(&others)? {
                methods = others;
            }
        }
    } else {
        methods.clear();
    }
    Ok(methods)
}

#[cfg(test)]
mod tests {
    use burn::tensor::DType;

    use super::*;
    use crate::device::suite::{Comparison, Subject};

    const KERNELS: [[&str; 2]; 3] =
        [["project", "project_backward"], ["rope", "replay"], ["attend", "attend_backward"]];

    /// A device on which each faulty kernel fails until it, or all of its cure, is off. A wrong result spoils the
    /// next kernel's, and a crash ends the case. It gives what is turned off, and the trials that failed.
    fn retreat_from(faults: &[(&str, &[&str])], crashes: bool) -> (Vec<String>, usize) {
        let mut failed = 0;
        let mut report = |case: &Case, off: &[String]| {
            let (Subject::Kernels(index), mut comparisons) = (case.subject, Vec::new()) else {
                unreachable!()
            };
            let (is_off, mut is_spoilt) = (|name: &&str| off.iter().any(|other| other == name), false);
            for kernel in KERNELS[index] {
                let is_cured = |cure: &[&str]| is_off(&kernel) || !cure.is_empty() && cure.iter().all(is_off);
                is_spoilt |= faults.iter().any(|(faulty, cure)| *faulty == kernel && !is_cured(cure));
                if is_spoilt && crashes {
                    failed += 1;
                    return Report::Faulted { kernel: Some(kernel.into()), cause: String::new() };
                }
                let error = (!is_spoilt).then_some(0.0);
                comparisons.push(Comparison {
                    kernel: kernel.into(),
                    case: String::new(),
                    error,
                    tolerance: 0.1,
                });
            }
            failed += usize::from(is_spoilt);
            Report::Compared(comparisons)
        };
        let cases = [0, 1, 2].map(|index| Case { subject: Subject::Kernels(index), dtype: DType::F32 });
        let verdict = retreat(&cases, &[], &mut |cases, off| {
            Ok(cases.iter().map(|it| (*it, report(it, off))).collect())
        });
        (verdict.unwrap().unwrap().into_iter().map(|(name, _)| name).collect(), failed)
    }

    #[test]
    fn only_what_helps_is_turned_off() {
        for crashes in [false, true] {
            let off = |faults| retreat_from(faults, crashes).0;
            assert!(off(&[]).is_empty());
            assert_eq!(off(&[("attend", &[])]), ["attend"]);
            assert_eq!(off(&[("attend_backward", &[])]), ["attend_backward"]);
            assert_eq!(off(&[("attend", &["mma"]), ("project", &["mma"])]), ["mma"]);
            assert_eq!(off(&[("rope", &[]), ("project", &["cublaslt"])]), ["cublaslt", "rope"]);
            assert_eq!(off(&[("replay", &["cuda-kernels"])]), ["replay"]);
            assert_eq!(off(&[("attend", &["cuda-kernels", "mma"])]), ["cuda-kernels", "mma"]);
        }
    }

    #[test]
    fn a_kernel_that_hangs_is_seldom_run() {
        assert_eq!(retreat_from(&[("attend", &["cuda-kernels"])], true).1, 1);
        assert_eq!(retreat_from(&[("rope", &[])], true).1, 3);
    }

    #[test]
    fn a_device_that_fails_the_reference_is_refused() {
        let case = Case { subject: Subject::Kernels(0), dtype: DType::F32 };
        for kernel in [None, Some("glu".to_owned())] {
            let report = Report::Faulted { kernel: kernel.clone(), cause: "no".into() };
            let verdict = retreat(&[case], &[], &mut |_, _| Ok(vec![(case, report.clone())])).unwrap();
            assert_eq!(verdict, Err(Failure { case, kernel, cause: "no".into() }));
        }
    }
}
