//! A repetition penalty, stop strings, and completions that go on from their cache.

use trainer::engine::{Device, Engine, Progress, Request, Scheduler};
use trainer::{Finish, ModelOptions, Prompt, Sampling, Trainer};

use crate::common::fixtures;

fn engine(model: &str) -> Engine {
    let options = models::LoadOptions::new(models::Quantization::None, trainer::Precision::F32.dtype());
    Engine::load(&fixtures().join(model), &options, Device::Cpu, &mut |_| {}).unwrap()
}

/// What is drawn until every request is over or paused, for each of two completions.
fn drawn(scheduler: &mut Scheduler<'_>) -> [Vec<trainer::engine::Token>; 2] {
    let mut tokens = [Vec::new(), Vec::new()];
    while scheduler.has_work() {
        for (_, progress) in scheduler.step().unwrap() {
            let Progress::Drew { completion, token, .. } = progress else { panic!("{progress:?}") };
            tokens[completion].push(token);
        }
    }
    tokens
}

#[test]
fn a_paused_completion_goes_on_as_if_all_before_were_its_prompt() {
    // The second has recurrent layers. The long result is read in two passes.
    for (model, given) in [("qwen3", 2100), ("qwen3_5", 70)] {
        let (engine, prompt) = (engine(model), vec![5, 6, 7]);
        let every_token: Vec<u32> = (0..engine.config().vocabulary as u32).collect();
        let mut request = Request::new(
            Prompt::new(prompt.clone(), 0).with_count(2),
            Sampling::greedy(given + 9),
            every_token,
        );
        request.pauses = true;
        let mut scheduler = engine.schedule(vec![request], None).unwrap();
        let mut contexts = drawn(&mut scheduler).map(|tokens| [&prompt[..], &[tokens[0].id]].concat());
        for lengths in [[3, given], [2, 1]] {
            for (index, (context, length)) in contexts.iter_mut().zip(lengths).enumerate() {
                let results: Vec<u32> = (0..length as u32).map(|place| 10 + place * 7 % 50).collect();
                scheduler.extend(0, index, &results).unwrap();
                context.extend(results);
            }
            for (context, tokens) in contexts.iter_mut().zip(drawn(&mut scheduler)) {
                let afresh = [Prompt::new(context.clone(), 0)];
                let expected =
                    &engine.sample(&afresh, &Sampling::greedy(1), &[], &mut |_, _, _| {}).unwrap()[0][0];
                assert!(tokens.len() == 1 && tokens[0].id == expected.tokens[0], "{model}");
                assert!((tokens[0].log_prob - expected.log_probs[0]).abs() < 1e-4, "{model}");
                context.push(tokens[0].id);
            }
        }
        assert!(scheduler.extend(0, 1, &[1; 5]).is_err() && !scheduler.is_idle());
        (0..2).for_each(|index| scheduler.end(0, index));
        assert!(scheduler.is_idle());
    }
}

#[test]
fn a_penalty_gives_the_tokens_that_transformers_gives() {
    let case = crate::common::read_json(&fixtures().join("rloo.json"))["penalty"].take();
    let [prompt, expected] =
        ["prompt", "tokens"].map(|name| serde_json::from_value::<Vec<u32>>(case[name].clone()).unwrap());
    let (engine, mut sampling) = (engine("qwen3"), Sampling::greedy(expected.len()));
    let sample = |sampling: &Sampling| {
        engine.sample(&[Prompt::new(prompt.clone(), 0)], sampling, &[], &mut |_, _, _| {}).unwrap()[0]
            .remove(0)
    };
    let plain = sample(&sampling);
    sampling.repetition_penalty = case["factor"].as_f64().unwrap() as f32;
    assert!(sample(&sampling).tokens == expected && plain.tokens != expected);
}

#[test]
fn a_stop_string_ends_only_its_own_completion_and_stays_in_its_text() {
    let trainer =
        Trainer::load(&ModelOptions::new(fixtures().join("qwen3").to_str().unwrap()), |_| {}).unwrap();
    let (prompts, mut sampling) = ([Prompt::new(vec![5, 6, 7], 1).with_count(8)], Sampling::greedy(24));
    sampling.temperature = Some(1.0);
    let whole = trainer.sample(&prompts, &sampling).unwrap().remove(0);
    // One that lies across two tokens.
    let text =
        |tokens: &[u32]| trainer.tokenizer().decode(tokens, trainer::chat_data::SpecialTokens::Keep).unwrap();
    let stop = whole[0].tokens.windows(2).skip(2).map(text).find(|pair| pair.is_ascii()).unwrap();
    sampling.stop_strings = vec!["never written".into(), stop.clone()];
    let stopped = trainer.sample(&prompts, &sampling).unwrap().remove(0);
    for (found, whole) in stopped.iter().zip(&whole) {
        match (1..=whole.tokens.len()).find(|end| text(&whole.tokens[..*end]).contains(&stop)) {
            Some(end) => assert!(
                found.tokens == whole.tokens[..end]
                    && found.finish == Finish::Stop
                    && found.text.contains(&stop)
            ),
            None => assert_eq!(found, whole),
        }
    }
    assert!(stopped[0] != whole[0] && stopped[1..].iter().any(|one| whole.contains(one)));
}
