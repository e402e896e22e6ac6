//! The three verbs.

use trainer::{
    Batch, CrossEntropy, DeviceChoice, Error, Finish, Loss, ModelOptions, Objective, Prompt, Sampling,
    Sequence, Trainer,
};

fn trainer() -> Trainer {
    let mut options = ModelOptions::new("../test-support/fixtures/qwen3");
    (options.adapter, options.device) =
        (Some("../test-support/fixtures/qwen3/adapter".into()), DeviceChoice::Cpu);
    Trainer::load(&options, |_| {}).unwrap()
}

fn batch() -> Batch {
    Batch::from_iter([Sequence::new((10..30).collect(), 5), Sequence::new((50..57).collect(), 1)])
}

/// Cross-entropy, worked out on the host and then changed.
struct Changed(fn(&mut Loss));

impl Objective for Changed {
    fn loss(&self, log_probs: &[&[f32]]) -> Loss {
        let mut loss = CrossEntropy.loss(log_probs);
        self.0(&mut loss);
        loss
    }
}

fn step(trainer: &mut Trainer, objective: &dyn Objective) -> trainer::StepStats {
    trainer.forward_backward(&batch(), objective).unwrap();
    trainer.optim_step(1e-2).unwrap()
}

#[test]
fn an_objective_on_the_host_equals_the_built_in_one() {
    let (mut own, mut built_in) = (trainer(), trainer());
    let (found, expected) = (step(&mut own, &Changed(|_| {})), step(&mut built_in, &CrossEntropy));
    assert!((found.loss - expected.loss).abs() < 1e-5 && found.grad_norm == expected.grad_norm);
    assert_eq!(own.log_probs(&batch()).unwrap(), built_in.log_probs(&batch()).unwrap());
}

#[test]
fn a_step_that_is_not_finite_leaves_no_trace() {
    let (mut spoiled, mut clean) = (trainer(), trainer());
    let faults: [fn(&mut Loss); 3] = [
        |loss| loss.sum = f64::NAN,
        |loss| loss.gradient[3] = f32::NAN,
        |loss| loss.gradient[0] = f32::INFINITY,
    ];
    for fault in faults {
        assert!(!step(&mut spoiled, &Changed(fault)).updated);
    }
    assert_eq!(step(&mut spoiled, &CrossEntropy), step(&mut clean, &CrossEntropy));
    assert_eq!(spoiled.log_probs(&batch()).unwrap(), clean.log_probs(&batch()).unwrap());
}

#[test]
fn misuse_is_an_error() {
    let mut trainer = trainer();
    let outside = Batch::from_iter([Sequence::new(vec![1, 300], 1)]);
    assert!(matches!(
        trainer.forward_backward(&outside, &CrossEntropy),
        Err(Error::UnknownToken { token: 300, .. })
    ));
    assert!(matches!(trainer.forward_backward(&Batch::default(), &CrossEntropy), Err(Error::Misuse(_))));
    assert!(matches!(
        trainer.forward_backward(&batch(), &Changed(|loss| loss.gradient.clear())),
        Err(Error::Misuse(_))
    ));
    assert!(matches!(trainer.optim_step(f64::NAN), Err(Error::Option { .. })));
    assert!(matches!(trainer.sample(&[Prompt::new(vec![], 0)], &Sampling::default()), Err(Error::Misuse(_))));
}

#[test]
fn a_completion_does_not_depend_on_its_batch() {
    let (trainer, mut sampling) = (trainer(), Sampling::default());
    (sampling.temperature, sampling.max_completion_length) = (Some(1.5), 100);
    let prompt = |seed: u32| {
        Prompt::new((0..3 + seed * seed * 90).map(|index| 3 + index * 7 % 290).collect(), seed.into())
    };
    let mut prompts: Vec<_> = (0..5).map(|seed| prompt(seed).with_count(4)).collect();
    let alone: Vec<_> = prompts.chunks(1).flat_map(|one| trainer.sample(one, &sampling).unwrap()).collect();
    assert_eq!(trainer.sample(&prompts, &sampling).unwrap(), alone);
    for finish in [Finish::Stop, Finish::Length] {
        assert!(alone.iter().flatten().any(|completion| completion.finish == finish));
    }
    assert!(alone.iter().all(|group| group[0] != group[1]));

    // With room for 2,048 tokens, prompts wait for rows that others have used.
    sampling.cache_memory = Some(1);
    assert_eq!(trainer.sample(&prompts, &sampling).unwrap(), alone);
    prompts.push(prompt(5));
    assert!(trainer.sample(&prompts, &sampling).unwrap_err().to_string().contains("`cache_memory`"));
}

#[test]
fn recomputation_changes_no_gradient() {
    let (mut keeping, mut recomputing) = (trainer(), trainer());
    recomputing.set_gradient_checkpointing(true);
    assert_eq!(step(&mut recomputing, &CrossEntropy).grad_norm, step(&mut keeping, &CrossEntropy).grad_norm);
}

#[test]
fn prompts_that_outgrow_a_window_s_cache_are_continued_as_a_full_pass_would() {
    let mut options = ModelOptions::new("../test-support/fixtures/gemma3");
    (options.device, options.dtype) = (DeviceChoice::Cpu, Some(trainer::Precision::F32));
    let (trainer, mut sampling) = (Trainer::load(&options, |_| {}).unwrap(), Sampling::default());
    sampling.max_completion_length = 12;
    let prompt =
        |length| Prompt::new((0..length).map(|at: u32| 3 + at * at % 290).collect(), 1).with_count(2);
    let prompts = [4100, 30, 2060].map(prompt);
    for (prompt, group) in prompts.iter().zip(trainer.sample(&prompts, &sampling).unwrap()) {
        for own in group {
            let whole = Sequence::new([&prompt.tokens[..], &own.tokens].concat(), prompt.tokens.len());
            let found = trainer.predict(&Batch::from_iter([whole])).unwrap();
            assert_eq!(found.log_probs, found.best_log_probs);
        }
    }
}
