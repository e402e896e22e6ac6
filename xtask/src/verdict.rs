//! Checks that are all printed before any of them fails the task.

use std::fmt::Display;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::process;

#[derive(Default)]
pub struct Verdict {
    failures: usize,
}

impl Verdict {
    pub fn check(&mut self, holds: bool, claim: impl Display) {
        println!("{}  {claim}", if holds { "ok  " } else { "FAIL" });
        self.failures += usize::from(!holds);
    }

    /// Runs a script that prints a JSON list of claims, each after whether it holds.
    pub fn of_script(script: &mut Command) -> Result<Self> {
        let (claims, mut verdict) = (process::run(script)?.json::<Vec<(bool, String)>>()?, Self::default());
        ensure!(!claims.is_empty(), "the script checked nothing");
        claims.into_iter().for_each(|(holds, claim)| verdict.check(holds, claim));
        Ok(verdict)
    }

    /// Checks that in each pair the first value is within a relative `limit` of the second.
    pub fn close(&mut self, what: &str, pairs: impl IntoIterator<Item = (f64, f64)>, limit: f64) {
        let worst = worst_difference(pairs);
        self.check(worst <= limit, format!("{what}: relative difference {worst:.1e}, limit {limit:.0e}"));
    }

    pub fn finish(self) -> Result<()> {
        ensure!(self.failures == 0, "{} of the checks above failed", self.failures);
        Ok(())
    }
}

impl std::iter::Sum for Verdict {
    fn sum<I: Iterator<Item = Self>>(verdicts: I) -> Self {
        Self { failures: verdicts.map(|verdict| verdict.failures).sum() }
    }
}

/// NaN, which meets no limit, if any value is NaN or there are no pairs.
fn worst_difference(pairs: impl IntoIterator<Item = (f64, f64)>) -> f64 {
    let relative =
        |(ours, theirs): (f64, f64)| if ours == theirs { 0.0 } else { ((ours - theirs) / theirs).abs() };
    pairs.into_iter().map(relative).max_by(f64::total_cmp).unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_pair_or_none_at_all_fails() {
        let passes = |pairs: &[(f64, f64)]| {
            let mut verdict = Verdict::default();
            verdict.close("values", pairs.iter().copied(), 0.01);
            verdict.finish().is_ok()
        };
        assert!(passes(&[(100.5, 100.0), (0.0, 0.0)]));
        for bad in [(98.0, 100.0), (1e-9, 0.0), (f64::NAN, 1.0), (1.0, f64::INFINITY)] {
            assert!(!passes(&[(1.0, 1.0), bad, (1.0, 1.0)]), "{bad:?}");
        }
        assert!(!passes(&[]));
    }
}
