//! The model's passes agree with one another. `temper-cli`'s tests hold them to the Python stack.

use std::ops::Range;
use std::path::Path;

use burn::backend::Autodiff;
use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Tensor};
use kernels::{Cpu, Span, Spans, floats, to_floats};
use lora::Adapter;
use models::{LoadOptions, Model, Quantization, Tokens, TrainingPass};

/// Every architecture with its adapter, and every variant of adapter.
fn models() -> impl Iterator<Item = (Model<Cpu>, Adapter<Cpu>)> {
    models_with(LoadOptions::new(Quantization::Nf4, DType::F32))
}

fn models_with(options: LoadOptions) -> impl Iterator<Item = (Model<Cpu>, Adapter<Cpu>)> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures");
    let mut families: Vec<_> =
        fixtures.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    families.retain(|name| fixtures.join(name).join("adapter/adapter_model.safetensors").exists());
    families.sort();
    let variants =
        [("qwen2", "dora"), ("qwen2", "tied-tokens"), ("llama", "tokens"), ("qwen3_5_moe", "experts")];
    let families = families.into_iter().map(|name| (name.clone(), format!("{name}/adapter")));
    let on_more = [
        ("llama", "factors"),
        ("qwen2", "factors-tied"),
        ("qwen2", "whole-parts"),
        ("qwen2", "whole-tied"),
        ("qwen3_moe", "whole-router"),
        ("qwen2", "saved-rows"),
    ];
    let families = families.chain(on_more.map(|(name, own)| (name.into(), format!("adapters/{own}"))));
    families.chain(variants.map(|(name, variant)| (name.into(), format!("variants/{variant}")))).map(
        move |(name, adapter)| {
            println!("{adapter}");
            let model =
                Model::<Cpu>::load(&fixtures.join(name), &options, &Default::default(), |_, _| {}).unwrap();
            let adapter =
                Adapter::load(&fixtures.join(adapter), model.linear_layers(), &Default::default()).unwrap();
            (model, adapter)
        },
    )
}

/// Adapters on bare parameters have no dropout.
fn with_dropout(adapter: Adapter<Cpu>, model: &Model<Cpu>) -> Adapter<Cpu> {
    let share = if adapter.config().target_parameters.is_empty() { 0.3 } else { 0.0 };
    adapter.with_dropout(share, model.linear_layers()).unwrap()
}

fn sequence(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|index| (seed + index * index * 7 + index) % 300).collect()
}

/// Independent sequences, with every token from `first` on predicted.
fn batch(sequences: &[Vec<u32>], first: usize) -> Tokens {
    let (ids, spans) = (sequences.concat(), Spans::from_lengths(sequences.iter().map(Vec::len)));
    let rows: Vec<usize> = spans
        .as_slice()
        .iter()
        .flat_map(|span| span.queries.start + first - 1..span.queries.end - 1)
        .collect();
    let targets = rows.iter().map(|row| ids[row + 1]).collect();
    Tokens::new(ids, spans).predicting(rows.iter().map(|row| *row as u32).collect(), targets)
}

fn weights(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index as f32).cos()).collect()
}

/// The log-probabilities, and the gradient of their sum under `weights`.
fn train(
    model: &Model<Cpu>,
    adapter: &Adapter<Cpu>,
    tokens: &Tokens,
    weights: &[f32],
    pass: TrainingPass,
) -> [Vec<f32>; 2] {
    let mut gradients = adapter.factors().zeros_like();
    let (log_probs, tape) = model.forward(tokens, adapter, pass);
    model.backward(
        tape,
        floats(weights.to_vec(), [weights.len()], DType::F32, &Default::default()),
        &mut gradients,
    );
    [log_probs, gradients].map(to_floats)
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    let scale = expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    assert!(scale > 0.0 && found.len() == expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= 1e-5 * scale, "{found}, expected {expected}");
    }
}

fn assert_backward_matches_autodiff(model: &Model<Cpu>, adapter: &Adapter<Cpu>, tokens: &Tokens) {
    let (weights, mut pass) = (weights(tokens.predictions()), TrainingPass::new(0, 0));
    pass.temperature = 0.8;
    let [log_probs, gradients] = train(model, adapter, tokens, &weights, pass);

    let factors = Tensor::<Autodiff<Cpu>, 1>::from_inner(adapter.factors().clone()).require_grad();
    let expected = model.log_probs(tokens, Some(&adapter.with_factors(factors.clone())), 0.8);
    let loss = expected.clone() * floats(weights.clone(), [weights.len()], DType::F32, &Default::default());
    assert_close(&log_probs, &to_floats(expected));
    assert_close(&gradients, &to_floats(factors.grad(&loss.sum().backward()).unwrap()));
}

#[test]
fn the_hand_written_backward_pass_matches_autodiff() {
    let tokens = batch(&[sequence(1, 40), sequence(2, 9)], 3);
    models().for_each(|(model, adapter)| assert_backward_matches_autodiff(&model, &adapter, &tokens));
}

#[test]
fn recomputation_repeats_every_bit_under_dropout() {
    let tokens = batch(&[sequence(1, 30)], 1);
    for (model, adapter) in models() {
        let adapter = with_dropout(adapter, &model);
        let run = |step, recomputed_layers| {
            let mut pass = TrainingPass::new(7, step);
            pass.recomputed_layers = recomputed_layers;
            train(&model, &adapter, &tokens, &weights(29), pass)
        };
        assert_eq!(run(1, usize::MAX), run(1, 0));
        assert_eq!(run(1, 1), run(1, 0));
        assert_eq!(run(1, usize::MAX) == run(2, usize::MAX), adapter.config().dropout == 0.0);
    }
}

#[test]
fn chunks_and_offloading_change_nothing_even_under_dropout_and_the_router_loss() {
    let mut lean = LoadOptions::new(Quantization::Nf4, DType::F32);
    (lean.offload_embedding, lean.mlp_chunk_tokens) = (true, 13.try_into().ok());
    let tokens = batch(&[sequence(1, 40), sequence(2, 9)], 3);
    let mut offloaded = 0;
    for ((model, adapter), (lean, _)) in models().zip(models_with(lean)) {
        let adapter = with_dropout(adapter, &model);
        let run = |model: &Model<Cpu>, is_lean: bool| {
            let mut pass = TrainingPass::new(7, 1);
            (pass.recomputed_layers, pass.offload_inputs) = (if is_lean { usize::MAX } else { 0 }, is_lean);
            let (log_probs, mut tape) = model.forward(&tokens, &adapter, pass);
            let router_loss = vec![tape.add_router_loss(30.0).map_or(1.0, |loss| loss.read()) as f32];
            let mut gradients = adapter.factors().zeros_like();
            model.backward(tape, log_probs.ones_like(), &mut gradients);
            let [predicted, _] = model.predict(&tokens, Some(&adapter), 1.0);
            [router_loss, to_floats(log_probs), to_floats(gradients), to_floats(predicted)]
        };
        for (found, expected) in run(&lean, true).iter().zip(run(&model, false)) {
            assert_close(found, &expected);
        }
        offloaded += usize::from(lean.weights().bytes < model.weights().bytes);
    }
    assert!(offloaded > 0);
}

#[test]
fn an_adapter_on_the_last_layer_alone_gets_the_gradient_that_autodiff_gives() {
    let tokens = batch(&[sequence(1, 20), sequence(2, 9)], 3);
    let (model, _) = models().next().unwrap();
    let pattern = format!(r".*layers\.{}\..*(v|down)_proj", model.config().layers - 1);
    let config = lora::LoraConfig::new(4).with_targets(lora::Targets::Pattern(pattern));
    let adapter = model.new_adapter(config, 1).unwrap();
    assert_backward_matches_autodiff(
        &model,
        &adapter.with_factors(adapter.factors().clone() + 0.01),
        &tokens,
    );
}

#[test]
fn splitting_a_batch_changes_nothing_even_under_dropout() {
    let (sequences, weights) = ([sequence(1, 21), sequence(2, 50)], weights(69));
    for (model, adapter) in models() {
        let adapter = with_dropout(adapter, &model);
        let mut pass = TrainingPass::new(7, 1);
        let [log_probs, gradients] = train(&model, &adapter, &batch(&sequences, 1), &weights, pass);
        let first = train(&model, &adapter, &batch(&sequences[..1], 1), &weights[..20], pass);
        pass.first_token = 21;
        let second = train(&model, &adapter, &batch(&sequences[1..], 1), &weights[20..], pass);
        assert_close(&log_probs, &[&first[0][..], &second[0]].concat());
        assert_close(&gradients, &first[1].iter().zip(&second[1]).map(|(a, b)| a + b).collect::<Vec<_>>());
    }
}

#[test]
fn a_shared_prefix_equals_its_copies() {
    let (prompt, answers) = (sequence(1, 20), [sequence(2, 5), sequence(3, 8)]);
    let copies = batch(&answers.clone().map(|answer| [prompt.clone(), answer].concat()), 20);
    let spans =
        Spans::new(vec![Span::new(0..20), Span::new(20..25).after(0..20), Span::new(25..33).after(0..20)]);
    let rows = (19..24).chain([19]).chain(25..32).collect();
    let shared = Tokens::new([prompt, answers.concat()].concat(), spans).predicting(rows, answers.concat());
    for (model, adapter) in models() {
        let [found, expected] = [&shared, &copies]
            .map(|tokens| train(&model, &adapter, tokens, &weights(13), TrainingPass::new(0, 0)));
        assert_close(&found[0], &expected[0]);
        assert_close(&found[1], &expected[1]);
    }
}

#[test]
fn cached_generation_equals_a_full_pass() {
    let ids = sequence(4, 30);
    for (model, adapter) in models() {
        let (mut cache, mut found) = (model.cache(40), Vec::new());
        for new in std::iter::once(0..12).chain((12..29).map(|row| row..row + 1)) {
            let spans = Spans::new(vec![Span::cached(0..new.len(), 5..5 + new.end)]);
            let logits =
                model.next_logits(&Tokens::new(ids[new.clone()].to_vec(), spans), Some(&adapter), &mut cache);
            found.push(to_floats(log_softmax(logits, 1))[ids[new.end] as usize]);
        }
        assert_close(
            &found,
            &to_floats(model.log_probs(&batch(std::slice::from_ref(&ids), 12), Some(&adapter), 1.0)),
        );
    }
}

#[test]
fn a_shared_prefix_counts_for_each_sequence_in_the_router_loss() {
    let (prompt, answers) = (sequence(1, 9), [sequence(2, 5), sequence(3, 8)]);
    let copies = batch(&answers.clone().map(|answer| [prompt.clone(), answer].concat()), 9);
    let spans =
        Spans::new(vec![Span::new(0..9), Span::new(9..14).after(0..9), Span::new(14..22).after(0..9)]);
    let shared = Tokens::new([prompt, answers.concat()].concat(), spans).predicting(vec![0], vec![0]);
    let mixtures: Vec<_> =
        models().filter(|(model, _)| model.config().router_loss_weight().is_some()).collect();
    assert!(mixtures.len() >= 3);
    for (model, adapter) in mixtures {
        let [found, expected] = [&shared, &copies].map(|tokens| {
            let (log_probs, mut tape) = model.forward(tokens, &adapter, TrainingPass::new(0, 0));
            let (loss, mut gradients) =
                (tape.add_router_loss(1.0).unwrap().read(), adapter.factors().zeros_like());
            model.backward(tape, log_probs.zeros_like(), &mut gradients);
            [vec![loss as f32], to_floats(gradients)]
        });
        assert_close(&found[0], &expected[0]);
        assert_close(&found[1], &expected[1]);
    }
}

#[test]
fn a_cached_sequence_is_the_same_whatever_shares_its_batch_or_had_its_rows() {
    let (prompt, other) = (sequence(4, 60), sequence(9, 60));
    for (model, adapter) in models() {
        let read = |cache: &mut _, parts: &[(&[u32], Range<usize>, Range<usize>)]| {
            let (mut ids, mut spans) = (Vec::new(), Vec::new());
            for (own, keys, prefix) in parts.iter().cloned() {
                spans.push(Span::cached(ids.len()..ids.len() + own.len(), keys).after(prefix));
                ids.extend(own);
            }
            let logits = model.next_logits(&Tokens::new(ids, Spans::new(spans)), Some(&adapter), cache);
            to_floats(log_softmax(logits.narrow(0, 0, 1), 1))
        };
        let alone = &mut model.cache(70);
        read(alone, &[(&prompt[..50], 0..50, 0..0)]);
        read(alone, &[(&prompt[50..], 0..60, 0..0)]);
        read(alone, &[(&[2], 60..61, 0..60)]);
        let expected = read(alone, &[(&[8], 60..62, 0..60)]);

        let crowded = &mut model.cache(140);
        read(crowded, &[(&other[..50], 0..50, 0..0), (&other[..2], 60..62, 0..0)]);
        read(crowded, &[(&prompt[..50], 0..50, 0..0), (&other, 70..130, 0..0)]);
        read(crowded, &[(&[5], 130..131, 70..130), (&prompt[50..], 0..60, 0..0)]);
        read(crowded, &[(&[3], 65..66, 0..60), (&[2], 60..61, 0..60), (&[6], 130..132, 70..130)]);
        assert_eq!(read(crowded, &[(&[8], 60..62, 0..60), (&[4], 65..67, 0..60)]), expected);

        let whole = Tokens::new([&prompt[..], &[2, 8]].concat(), Spans::from_lengths([62]));
        let count = model.vocabulary(Some(&adapter));
        let whole = whole.predicting(vec![61; count], (0..count as u32).collect());
        assert_close(&expected, &to_floats(model.log_probs(&whole, Some(&adapter), 1.0)));
    }
}

#[test]
fn a_window_s_cache_holds_a_long_prompt_and_a_long_completion_in_few_rows() {
    const STRIDE: usize = models::Window::STRIDE;
    let (ids, prompt) = (sequence(4, 3 * STRIDE as u32 + 9), 2 * STRIDE + 3);
    // The completion starts with the prompt in sight, and ends just past a stride of its own.
    let ends = [STRIDE, 2 * STRIDE, prompt, prompt + 1].into_iter().chain(prompt + STRIDE..ids.len());
    for name in ["gemma4", "gpt_oss-mxfp4"] {
        let options = LoadOptions::new(Quantization::None, DType::F32);
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../test-support/fixtures").join(name);
        let model = Model::<Cpu>::load(&folder, &options, &Default::default(), |_, _| {}).unwrap();
        let held = model.config().window().unwrap().rows(usize::MAX);
        let (mut plain, mut small) = (model.cache(ids.len()), model.cache_with_windows(ids.len(), 2 * held));
        ends.clone().fold(0, |start, end| {
            let (first, own) = if start < prompt { (0, 0) } else { (prompt, held) };
            let spans = Spans::new(vec![Span::cached(0..end - start, first..end).after(0..first)]);
            let tokens = Tokens::new(ids[start..end].to_vec(), spans);
            let expected = to_floats(model.next_logits(&tokens, None, &mut plain));
            let found = model.next_logits(&tokens.with_window_starts(vec![[0, own]]), None, &mut small);
            assert_close(&to_floats(found), &expected);
            end
        });
    }
}
