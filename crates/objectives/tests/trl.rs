//! Every loss and its gradient, against what TRL gave for the same log-probabilities.

use objectives::{Dpo, DpoLoss, Grpo, GrpoLoss, Loss, Objective, Scored};
use serde::Deserialize;

#[derive(Deserialize)]
struct Fixture {
    policy: Vec<Vec<f32>>,
    old: Vec<Vec<f32>>,
    reference: Vec<Vec<f32>>,
    dpo: Vec<Case>,
    grpo: Vec<Case>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Case {
    loss_type: String,
    beta: f64,
    label_smoothing: f64,
    sft_weight: f64,
    level: String,
    advantages: Vec<f64>,
    loss: f64,
    gradient: Vec<Vec<f64>>,
}

impl Fixture {
    fn read() -> Self {
        serde_json::from_str(include_str!("trl.json")).unwrap()
    }

    fn assert_matches(&self, objective: &dyn Objective, case: &Case) {
        let Loss { sum, count, gradient, .. } =
            objective.loss(&self.policy.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let found: Vec<f64> = [sum]
            .into_iter()
            .chain(gradient.into_iter().map(f64::from))
            .map(|value| value / count.max(1.0))
            .collect();
        let expected = [vec![case.loss], case.gradient.concat()].concat();
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.into_iter().zip(expected) {
            assert!(
                (found - expected).abs() <= 1e-5 * expected.abs() + 1e-8,
                "{found}, expected {expected}: {case:?}"
            );
        }
    }
}

#[test]
fn dpo_losses_match() {
    let fixture = Fixture::read();
    let total = |side: &Vec<f32>| side.iter().copied().map(f64::from).sum();
    let reference: Vec<_> =
        fixture.reference.chunks(2).map(|pair| [total(&pair[0]), total(&pair[1])]).collect();
    assert_eq!(fixture.dpo.len(), 8);
    for case in &fixture.dpo {
        let loss = match case.loss_type.as_str() {
            "sigmoid" => DpoLoss::Sigmoid,
            "ipo" => DpoLoss::Ipo,
            "hinge" => DpoLoss::Hinge,
            "robust" => DpoLoss::Robust,
            _ => DpoLoss::ApoZero,
        };
        let mut dpo = Dpo::new(loss, case.beta);
        (dpo.label_smoothing, dpo.sft_weight) = (case.label_smoothing, case.sft_weight);
        fixture.assert_matches(&dpo.against(&reference), case);
    }
}

#[test]
fn grpo_losses_match() {
    let fixture = Fixture::read();
    assert_eq!(fixture.grpo.len(), 12);
    for case in &fixture.grpo {
        let loss = match case.loss_type.as_str() {
            "dapo" => GrpoLoss::Dapo,
            "grpo" => GrpoLoss::Grpo,
            "dr_grpo" => GrpoLoss::DrGrpo,
            _ => GrpoLoss::Bnpo,
        };
        let weights = loss.weights(&fixture.policy.iter().map(Vec::len).collect::<Vec<_>>(), 3, 8);
        let scored = (0..weights.len()).map(|index| {
            let mut scored = Scored::new(case.advantages[index], weights[index]);
            (scored.old, scored.reference) =
                (Some(fixture.old[index].clone()), Some(fixture.reference[index].clone()));
            scored
        });
        let mut grpo = Grpo::default();
        (grpo.beta, grpo.epsilon, grpo.sequence_ratios) = (case.beta, [0.1, 0.15], case.level == "sequence");
        fixture.assert_matches(&grpo.over(&scored.collect::<Vec<_>>()), case);
    }
}

#[test]
fn extreme_margins_stay_finite() {
    for loss in [DpoLoss::Sigmoid, DpoLoss::Ipo, DpoLoss::Hinge, DpoLoss::Robust, DpoLoss::ApoZero] {
        let found = Dpo::new(loss, 1.0).against(&[[0.0, -5e3], [-5e3, 0.0]]).loss(&[
            &[-5e3],
            &[0.0],
            &[0.0],
            &[-5e3],
        ]);
        assert!(found.sum.is_finite() && found.gradient.iter().all(|slope| slope.is_finite()), "{loss:?}");
    }
}
