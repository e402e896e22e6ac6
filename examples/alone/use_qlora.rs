//! QLoRA in a burn module of your own, on one of burn's backends: `lora` over `nf4-quant`, with a DPO loss
//! from `objectives`. It saves an adapter that PEFT reads.
//!
//! `cargo run --release --example use_qlora [FOLDER]`

use std::error::Error;
use std::path::PathBuf;

use burn::backend::Autodiff;
use burn::module::{AutodiffModule, Module};
use burn::nn::{Embedding, EmbeddingConfig, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams, Optimizer};
use burn::tensor::activation::silu;
use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor};
use burn_ndarray::NdArray;
use lora::{LoraConfig, LoraLinear};
use nf4_quant::Nf4Linear;
use objectives::tensors::LogProbs;
use objectives::{Dpo, DpoLoss};
use serde_json::{Map, json};

const VOCABULARY: usize = 16;
const WIDTH: usize = 32;

#[derive(Module, Debug)]
struct Block<B: Backend> {
    up: LoraLinear<B>,
    down: LoraLinear<B>,
}

/// Predicts each token from the one before it.
#[derive(Module, Debug)]
struct Model<B: Backend> {
    embedding: Embedding<B>,
    blocks: Vec<Block<B>>,
    head: Nf4Linear<B>,
}

impl<B: Backend> Model<B> {
    fn new(device: &B::Device) -> Result<Self, Box<dyn Error>> {
        // Random weights stand in for trained ones.
        let packed = |inputs, outputs| Nf4Linear::quantize(&LinearConfig::new(inputs, outputs).init(device));
        let mut blocks = Vec::new();
        for _ in 0..2 {
            blocks.push(Block {
                up: LoraConfig::new(4).init(packed(WIDTH, 2 * WIDTH)?)?,
                down: LoraConfig::new(2).with_alpha(3.0).init(packed(2 * WIDTH, WIDTH)?)?,
            });
        }
        let embedding = EmbeddingConfig::new(VOCABULARY, WIDTH).init(device).no_grad();
        Ok(Self { embedding, blocks, head: packed(WIDTH, VOCABULARY)? })
    }

    fn forward(&self, tokens: Tensor<B, 2, Int>) -> Tensor<B, 3> {
        let through =
            |x: Tensor<B, 3>, block: &Block<B>| block.down.forward(silu(block.up.forward(x.clone()))) + x;
        self.head.forward(self.blocks.iter().fold(self.embedding.forward(tokens), through))
    }

    /// After each token, the next one up is the chosen answer, and the next one down the rejected.
    fn answers(&self) -> [LogProbs<B>; 2] {
        let logits = self.forward(every_token());
        [1, VOCABULARY as i64 - 1].map(|step| {
            let targets = (every_token() + step) % VOCABULARY as i64;
            LogProbs::from_logits(logits.clone(), targets.clone(), targets.greater_equal_elem(0))
        })
    }
}

fn every_token<B: Backend>() -> Tensor<B, 2, Int> {
    Tensor::arange(0..VOCABULARY as i64, &Default::default()).reshape([4, -1])
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).unwrap_or("runs/qlora".into()));
    let device = Default::default();
    NdArray::<f32>::seed(&device, 42);
    // Made on the inner backend and then moved, its weights stay packed on the tape too.
    let mut model = Model::<NdArray>::new(&device)?.train::<Autodiff<NdArray>>();
    let untrained = model.valid();

    let (dpo, reference) = (Dpo::new(DpoLoss::Sigmoid, 0.1), untrained.answers());
    let (mut optimizer, mut losses) = (AdamWConfig::new().init(), Vec::new());
    for _ in 0..30 {
        let loss = dpo.tensor_loss(&model.answers(), &reference).mean;
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(1e-2, model, gradients);
        losses.push(loss.into_scalar());
    }
    println!("loss {:.3} -> {:.3}", losses[0], losses[29]);
    assert!((losses[0] - std::f32::consts::LN_2).abs() < 1e-6 && losses[29] < losses[0] / 4.0);

    lora::save_peft(&model, &folder, "my-model")?;
    let loaded = lora::load_peft(untrained, &folder)?;
    assert_eq!(loaded.forward(every_token()).into_data(), model.forward(every_token()).into_data());
    println!("saved the adapter in {}", folder.display());
    Ok(std::fs::write(folder.join("base.json"), describe(&loaded).to_string())?)
}

/// The frozen weights under PyTorch's names, and the adapted model's logits, to compare PEFT's with.
fn describe<B: Backend>(model: &Model<B>) -> serde_json::Value {
    let mut layers = vec![("head".to_owned(), &model.head)];
    for (index, block) in model.blocks.iter().enumerate() {
        for (name, layer) in [("up", &block.up), ("down", &block.down)] {
            let lora::Base::Nf4(base) = &layer.base else { unreachable!("every base is in NF4") };
            layers.push((format!("blocks.{index}.{name}"), base));
        }
    }
    let flat = |data: burn::tensor::TensorData| json!(data.iter::<f32>().collect::<Vec<_>>());
    let mut weights =
        Map::from_iter([("embedding.weight".to_owned(), flat(model.embedding.weight.to_data()))]);
    for (name, layer) in layers {
        weights.insert(format!("{name}.weight"), json!(layer.weight.matrix().dequantize()));
        weights.extend(layer.bias.as_ref().map(|bias| (format!("{name}.bias"), flat(bias.to_data()))));
    }
    json!({ "weights": weights, "logits": flat(model.forward(every_token()).into_data()) })
}
