//! Every loss and its gradient, against what TRL gave for the same log-probabilities.

use objectives::{
    Dpo, DpoLoss, Grpo, GrpoLoss, Kto, Labelled, Loss, Metrics, Objective, Orpo, Scored, total_log_prob,
};
use serde::Deserialize;

#[derive(Deserialize)]
struct Fixture {
    policy: Vec<Vec<f32>>,
    old: Vec<Vec<f32>>,
    reference: Vec<Vec<f32>>,
    dpo: Vec<Case>,
    reference_free: Vec<Case>,
    kto: Vec<Case>,
    orpo: Vec<Case>,
    grpo: Vec<Case>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Case {
    loss_type: String,
    beta: f64,
    label_smoothing: f64,
    sft_weight: f64,
    simpo_gamma: f64,
    weights: Vec<f64>,
    kl: f64,
    labels: Vec<bool>,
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
        let found = [sum].into_iter().chain(gradient.into_iter().map(f64::from));
        case.assert_gave(found.map(|value| value / count.max(1.0)).collect());
        #[cfg(feature = "burn")]
        on_tensors::assert_matches(&self.policy, case, |policy| policy.loss(objective));
    }
}

const DPO_LOSSES: [(&str, DpoLoss); 11] = [
    ("sigmoid", DpoLoss::Sigmoid),
    ("sigmoid_norm", DpoLoss::SigmoidNorm),
    ("simpo", DpoLoss::Simpo),
    ("ipo", DpoLoss::Ipo),
    ("hinge", DpoLoss::Hinge),
    ("robust", DpoLoss::Robust),
    ("apo_zero", DpoLoss::ApoZero),
    ("apo_down", DpoLoss::ApoDown),
    ("bco_pair", DpoLoss::BcoPair),
    ("nca_pair", DpoLoss::NcaPair),
    ("sppo_hard", DpoLoss::SppoHard),
];

impl Case {
    fn dpo(&self) -> Dpo {
        let loss = |name| DPO_LOSSES.iter().find(|(own, _)| *own == name).unwrap().1;
        let mut dpo = Dpo::weighted(self.loss_type.split(' ').map(loss).zip(self.weights.clone()), self.beta);
        (dpo.label_smoothing, dpo.sft_weight) = (self.label_smoothing, self.sft_weight);
        dpo.simpo_gamma = self.simpo_gamma;
        dpo
    }

    /// `found` has the loss, and then its gradient.
    fn assert_gave(&self, found: Vec<f64>) {
        let expected = [vec![self.loss], self.gradient.concat()].concat();
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.into_iter().zip(expected) {
            assert!(
                (found - expected).abs() <= 1e-6 * (expected.abs() + 1e-3),
                "{found}, expected {expected}: {self:?}"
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
    assert_eq!(fixture.dpo.len(), 14);
    for case in &fixture.dpo {
        let dpo = case.dpo();
        fixture.assert_matches(&dpo.against(&reference), case);
        #[cfg(feature = "burn")]
        on_tensors::assert_pairs_match(&fixture, dpo, case);
    }
}

#[test]
fn reference_free_losses_match() {
    let fixture = Fixture::read();
    assert_eq!(fixture.reference_free.len(), 5);
    for case in &fixture.reference_free {
        fixture.assert_matches(&case.dpo().against(&[[0.0; 2]; 3]), case);
    }
}

#[test]
fn a_policy_at_its_reference_has_the_loss_that_a_pass_would_give() {
    let policy = Fixture::read().policy;
    let (totals, policy): (Vec<_>, Vec<_>) =
        policy.iter().map(|side| (total_log_prob(side), &side[..])).unzip();
    for (_, loss) in DPO_LOSSES {
        let dpo = Dpo::new(loss, 0.3);
        assert_eq!(dpo.at_reference().loss(&policy), dpo.against(totals.as_chunks().0).loss(&policy));
    }
}

#[test]
fn orpos_loss_matches() {
    let fixture = Fixture::read();
    fixture.assert_matches(&Orpo::new(fixture.orpo[0].beta), &fixture.orpo[0]);
}

#[test]
fn kto_losses_match_and_their_parts_add_up() {
    let fixture = Fixture::read();
    assert_eq!(fixture.kto.len(), 3);
    for case in &fixture.kto {
        let mut kto = Kto::new(case.beta);
        (kto.desirable_weight, kto.undesirable_weight) = (case.weights[0], case.weights[1]);
        let answers: Vec<_> = (case.labels.iter().zip(&fixture.reference))
            .map(|(label, side)| Labelled { is_desirable: *label, reference: Some(total_log_prob(side)) })
            .collect();
        let batch = kto.against(&answers, case.kl);
        fixture.assert_matches(&batch, case);

        let (mut metrics, mut sum) = (Metrics::default(), 0.0);
        for (place, side) in fixture.policy.iter().enumerate() {
            let part = batch.part(place..place + 1).loss(&[side]);
            metrics.merge(&part.metrics);
            sum += part.sum;
        }
        let means = metrics.means();
        assert!((sum / 6.0 - case.loss).abs() < 1e-6);
        assert!(
            (means["rewards/margins"] - means["rewards/chosen"] + means["rewards/rejected"]).abs() < 1e-12
        );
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
    let certain = Orpo::new(0.1).loss(&[&[], &[0.0], &[-5e3], &[], &[-5e3], &[0.0]]);
    assert!(certain.sum.is_finite() && certain.gradient.iter().all(|value| value.is_finite()));
    for (_, loss) in DPO_LOSSES {
        let found = Dpo::new(loss, 1.0).against(&[[0.0, -5e3], [-5e3, 0.0]]).loss(&[
            &[-5e3],
            &[0.0],
            &[0.0],
            &[-5e3],
        ]);
        assert!(found.sum.is_finite() && found.gradient.iter().all(|value| value.is_finite()), "{loss:?}");
    }
}

#[cfg(feature = "burn")]
mod on_tensors {
    use burn::backend::Autodiff;
    use burn::nn::loss::CrossEntropyLossConfig;
    use burn::tensor::activation::log_sigmoid;
    use burn::tensor::{Int, Tensor, TensorData};
    use burn_ndarray::NdArray;
    use objectives::CrossEntropy;
    use objectives::tensors::{LogProbs, TensorLoss, TensorObjective};

    use super::*;

    type B = Autodiff<NdArray>;

    /// The sequences among NaNs that the mask hides. Every other one starts a place later.
    fn padded(sequences: &[Vec<f32>]) -> (Tensor<B, 2>, LogProbs<B>) {
        let width = sequences.iter().map(Vec::len).max().unwrap() + 2;
        let mut values = vec![f32::NAN; sequences.len() * width];
        for (row, sequence) in sequences.iter().enumerate() {
            values[row * width + 1 + row % 2..][..sequence.len()].copy_from_slice(sequence);
        }
        let values =
            Tensor::from_data(TensorData::new(values, [sequences.len(), width]), &Default::default());
        let values = values.require_grad();
        (values.clone(), LogProbs::new(values.clone(), values.is_nan().bool_not()))
    }

    pub fn assert_matches(policy: &[Vec<f32>], case: &Case, loss: impl Fn(LogProbs<B>) -> TensorLoss<B>) {
        let (values, policy) = padded(policy);
        let mean = loss(policy).mean;
        // Through a later step of the tape too.
        let gradient = values.grad(&(mean.clone() * 4.0).backward()).unwrap().into_data();
        let mut found = vec![f64::from(mean.into_scalar())];
        for (value, gradient) in values.into_data().iter::<f32>().zip(gradient.iter::<f64>()) {
            if value.is_nan() { assert_eq!(gradient, 0.0) } else { found.push(gradient / 4.0) }
        }
        case.assert_gave(found);
    }

    /// The chosen answers, and the rejected ones with more padding.
    fn sides(batch: &LogProbs<B>) -> [LogProbs<B>; 2] {
        [0, 1].map(|side| {
            let rows = Tensor::arange_step(side..batch.mask().dims()[0] as i64, 2, &Default::default());
            let (values, mask) = (batch.values().select(0, rows.clone()), batch.mask().select(0, rows));
            // No sequence has the first place.
            let (first, width) = (1 - side as usize, mask.dims()[1] - 1 + side as usize);
            LogProbs::new(values.narrow(1, first, width), mask.narrow(1, first, width))
        })
    }

    pub fn assert_pairs_match(fixture: &Fixture, dpo: Dpo, case: &Case) {
        let reference = sides(&padded(&fixture.reference).1);
        assert_matches(&fixture.policy, case, |policy| dpo.tensor_loss(&sides(&policy), &reference));
    }

    #[test]
    fn dpo_written_on_tensors_is_an_objective_with_trls_gradient() {
        let fixture = Fixture::read();
        let is_plain =
            |case: &&Case| case.loss_type == "sigmoid" && case.label_smoothing + case.sft_weight == 0.0;
        let case = fixture.dpo.iter().find(is_plain).unwrap();
        let reference: Vec<f64> = fixture.reference.iter().map(|side| total_log_prob(side)).collect();
        let objective = TensorObjective::new(Default::default(), |batch: LogProbs<B>| {
            let reference = Tensor::<B, 1>::from_data(&reference[..], &Default::default()).reshape([-1, 2]);
            let ratios = batch.values().sum_dim(1).reshape([-1, 2]) - reference;
            let margins = (ratios.clone().narrow(1, 0, 1) - ratios.narrow(1, 1, 1)) * case.beta;
            (-log_sigmoid(margins.clone()).sum(), margins.dims()[0] as f64)
        });
        fixture.assert_matches(&objective, case);
    }

    #[test]
    fn cross_entropy_from_logits_is_burns_over_the_masked_tokens() {
        let device = Default::default();
        let logits =
            Tensor::<B, 1, Int>::arange(0..30, &device).float().sin().reshape([2, 3, 5]).require_grad();
        let targets = Tensor::<B, 2, Int>::from_data([[-100, 4, 0], [2, -100, -100]], &device);
        let ours = LogProbs::from_logits(logits.clone(), targets.clone(), targets.greater_equal_elem(0));
        let ours = ours.loss(&CrossEntropy);
        assert_eq!(ours.count, 3.0);
        let rows = logits.clone().reshape([6, 5]).narrow(0, 1, 3);
        let theirs =
            CrossEntropyLossConfig::new().init(&device).forward(rows, Tensor::from_data([4, 0, 2], &device));

        let [ours, theirs] = [ours.mean, theirs].map(|loss| {
            let gradient = logits.grad(&loss.backward()).unwrap().flatten(0, 2);
            Tensor::cat(vec![loss.inner(), gradient], 0)
        });
        assert!((ours - theirs).abs().max().into_scalar() < 5e-7);
    }

    #[test]
    fn a_batch_with_nothing_in_the_mask_has_no_loss() {
        assert_eq!(padded(&[vec![], vec![]]).1.loss(&CrossEntropy).mean.into_scalar(), 0.0);
    }
}
