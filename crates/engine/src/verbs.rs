//! A loaded model, and what can be done with it.

use std::path::Path;

use chat_data::Sequence;
use kernels::AdamW;
use lora::{KeyStyle, LinearShape, LoraConfig};
use models::{LoadOptions, ModelConfig, TrainingPass, WeightSummary};
use objectives::{Metrics, Objective};
use tensor_file::TensorFile;

use crate::executor::{AdapterChoice, AdapterInfo, Executor, LossGradient, Policy};
use crate::optimizer::{LossScale, MomentStorage, OptimizerOptions, Pending, PendingBatch, Sums};
use crate::option_checks::{require, require_count, require_not_negative};
use crate::sampling::{self, CacheBudget, CacheSize, Generated, Prompt, Request, Sampling, Scheduler};
use crate::{Batch, Device, Error, Event, Purpose, Result, World};

/// The shortest opening that examples share, on a CPU and on a GPU, where attention's tiles are wider.
const LEAST_SHARED_TOKENS: [usize; 2] = [8, 64];

/// A model on a device, with three verbs: [`forward_backward`](Self::forward_backward),
/// [`optim_step`](Self::optim_step) and [`sample`](Self::sample).
pub struct Engine {
    /// How the next batch goes through the model. Its `step` counts the calls of `optim_step`.
    pub pass: TrainingPass,
    /// The most bytes that a KV cache of no given size takes, unless one prompt needs more.
    pub cache_limit: Option<u64>,
    /// The processes whose steps [`optim_step`](Self::optim_step) adds up. It is this one alone at first.
    pub world: &'static World,
    executor: Box<dyn Executor>,
    device: Device,
    is_sharded: bool,
    optimizer: OptimizerOptions,
    updates: u64,
    pending: Pending,
    loss_scale: LossScale,
    router_loss_weight: f64,
}

/// The result of [`Engine::optim_step`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct StepStats {
    /// The step's summed loss over its summed count.
    pub loss: f64,
    /// That loss's gradient norm, before clipping.
    pub grad_norm: f64,
    /// Whether the adapter was updated. It is not if the loss or the gradient is not finite.
    pub updated: bool,
    /// Whether the only reason for no update is that the gradient overflowed f16. The loss scale is lower now.
    pub overflowed: bool,
    /// The tokens in the step's batches.
    pub tokens: usize,
    /// What the objective logged.
    pub metrics: Metrics,
}

/// What the model makes of a batch's supervised tokens, in their order.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Predictions {
    /// Each one's log-probability.
    pub log_probs: Vec<f32>,
    /// That of the likeliest token in its place.
    pub best_log_probs: Vec<f32>,
}

/// The three verbs, and passes with no gradient.
impl Engine {
    /// Adds the gradient of `objective` on `batch` to the step.
    pub fn forward_backward(&mut self, batch: &Batch, objective: &dyn Objective) -> Result<()> {
        self.check(batch)?;
        let tokens = batch.for_model();
        let tokens = tokens.ok_or_else(|| Error::Misuse("the batch has no supervised token".into()))?;
        if self.is_sharded {
            // A layer that kept its activations would keep weights that the next gather overwrites.
            self.pass.recomputed_layers = self.config().layers;
        }
        let (pending, predictions) = (&mut self.pending, tokens.predictions());
        let scale = self.loss_scale.factor();
        let (count_before, router_weight) = (pending.count, self.router_loss_weight * f64::from(scale));
        let mut host_loss = 0.0;
        if let Some(each) = objective.constant_gradient() {
            pending.count += predictions as f64;
            self.executor.forward_backward(
                &tokens,
                self.pass,
                LossGradient::Constant(each * scale),
                router_weight,
            )?;
        } else {
            let mut compute = |log_probs: &[f32]| {
                let mut loss = objective.loss(&batch.by_sequence(log_probs));
                if loss.gradient.len() != predictions {
                    let found = loss.gradient.len();
                    return Err(Error::Misuse(format!(
                        "the objective gave {found} gradients for {predictions} tokens"
                    )));
                }
                host_loss = loss.sum;
                pending.count += loss.count;
                pending.metrics.merge(&loss.metrics);
                loss.gradient.iter_mut().for_each(|gradient| *gradient *= scale);
                Ok((loss.gradient, loss.count))
            };
            self.executor.forward_backward(
                &tokens,
                self.pass,
                LossGradient::Computed(&mut compute),
                router_weight,
            )?;
        }
        let (count, router_loss_weight) = (pending.count - count_before, self.router_loss_weight);
        pending.batches.push(PendingBatch { loss: host_loss, count, router_loss_weight });
        pending.tokens += batch.tokens();
        self.pass.first_token += tokens.count();
        Ok(())
    }

    /// Divides the step's gradient by its whole count, clips it, and updates the adapter.
    pub fn optim_step(&mut self, learning_rate: f64) -> Result<StepStats> {
        require_not_negative("learning-rate", learning_rate)?;
        // Reading the totals shows a GPU's fault, which the others must hear of before they wait for its gradient.
        let mut totals = self.executor.totals()?;
        let all =
            self.world.gather(std::mem::take(&mut self.pending).sums(totals.loss, &totals.router_losses))?;
        let Sums { losses: [loss, scaled_loss], count, tokens, metrics } =
            all.into_iter().fold(Sums::default(), Sums::plus);
        if self.world.size() > 1 {
            self.executor.sum_gradients(self.world)?;
            totals = self.executor.totals()?;
        }
        let count = if count == 0.0 { 1.0 } else { count };
        let (scale, overflowed) = self.loss_scale.finish(loss + scaled_loss, totals.gradient_norm);
        let (loss, grad_norm) = ((loss + scaled_loss / scale) / count, totals.gradient_norm / scale / count);
        let updated = loss.is_finite() && grad_norm.is_finite();

        let options = &self.optimizer;
        let clip = if options.max_grad_norm > 0.0 {
            (options.max_grad_norm / (grad_norm + 1e-6)).min(1.0)
        } else {
            1.0
        };
        let mut settings = AdamW::new(self.updates + 1, learning_rate);
        (settings.betas, settings.epsilon) = ([options.adam_beta1, options.adam_beta2], options.adam_epsilon);
        (settings.weight_decay, settings.gradient_scale) = (options.weight_decay, clip / scale / count);
        self.executor.finish_step(updated.then_some(&settings))?;

        self.updates += u64::from(updated);
        (self.pass.step, self.pass.first_token) = (self.pass.step + 1, 0);
        Ok(StepStats { loss, grad_norm, updated, overflowed, tokens, metrics })
    }

    /// Completes each prompt, as many times as it asks, from the live adapter. `on_token` gets a prompt's index,
    /// its completion's, and each token as it comes.
    pub fn sample(
        &self,
        prompts: &[Prompt],
        sampling: &Sampling,
        stop_tokens: &[u32],
        on_token: &mut dyn FnMut(usize, usize, u32),
    ) -> Result<Vec<Vec<Generated>>> {
        let budget = self.cache_budget(sampling.cache_memory);
        sampling::complete((&*self.executor, budget), prompts, sampling, stop_tokens, on_token)
    }

    /// A batch that has each of `requests` under its index, with a cache as [`sample`](Self::sample) would make.
    pub fn schedule(&self, requests: Vec<Request>, cache_memory: Option<usize>) -> Result<Scheduler<'_>> {
        sampling::schedule(&*self.executor, self.cache_budget(cache_memory), requests)
    }

    /// A batch for requests that come over time. Its cache is as `cache_memory` says in [`Sampling`], but no larger
    /// than a full batch of sequences needs if each has `longest` tokens.
    pub fn scheduler(&self, cache_memory: Option<usize>, longest: usize) -> Result<Scheduler<'_>> {
        require_count("cache-memory", cache_memory.unwrap_or(1))?;
        let (executor, budget) = (&*self.executor, self.cache_budget(cache_memory));
        let mut least = CacheSize { rows: 2, window_rows: 2, states: 2 };
        if let Some(window) = self.config().window() {
            // Room for one such sequence comes before room for many short ones.
            let rows = longest.max(2);
            let one = CacheSize { rows, window_rows: rows.min(2 * window.rows(rows)), ..least };
            least = budget.size_between(executor, least, one)?;
        }
        let rows = longest.max(1).saturating_mul(Scheduler::BATCH_SEQUENCES);
        let most = CacheSize { rows, window_rows: rows, states: 2 * Scheduler::BATCH_SEQUENCES };
        Scheduler::new(executor, budget.size_between(executor, least, most)?)
    }

    fn cache_budget(&self, given: Option<usize>) -> CacheBudget {
        CacheBudget { given, limit: self.cache_limit, is_gpu: self.device != Device::Cpu }
    }

    /// One pass with no dropout and no gradient.
    pub fn predict(&self, policy: Policy, batch: &Batch) -> Result<Predictions> {
        self.check(batch)?;
        let Some(tokens) = batch.for_model() else { return Ok(Predictions::default()) };
        let [log_probs, best_log_probs] = self.executor.log_probs(&tokens, policy, self.pass.temperature)?;
        if !log_probs.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(Predictions { log_probs, best_log_probs })
    }

    /// The same pass's log-probabilities, by sequence.
    pub fn log_probs(&self, policy: Policy, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        Ok(batch.by_sequence(&self.predict(policy, batch)?.log_probs).into_iter().map(Vec::from).collect())
    }

    /// `batch`, with what `policy` predicts in place of each target: distillation's soft targets.
    ///
    /// Any engine on this device takes the result. Where it would give a log-probability, it gives minus its
    /// [divergence](Batch::with_divergence) from the prediction. So `CrossEntropy` is then the mean divergence.
    pub fn teach(&self, policy: Policy, mut batch: Batch) -> Result<Batch> {
        let targets =
            batch.for_model().map(|tokens| self.executor.soft_targets(&tokens, policy)).transpose()?;
        batch.taught = targets.map(|targets| (targets, self.device));
        Ok(batch)
    }

    /// `sequences` in any order. Those that open alike share their opening, where that changes no result.
    pub fn batch_in_any_order(&self, sequences: &[Sequence]) -> Batch {
        // Each example must get dropout masks and noise of its own, and recurrent layers work on a group in turn.
        let shares = self.adapter().is_none_or(|adapter| adapter.config.dropout == 0.0)
            && self.pass.noise_alpha == 0.0
            && self.executor.cache_bytes_per_sequence() == 0
            // LongRoPE turns an opening's keys by the length of what follows it.
            && self.config().longest_generation().is_none();
        let least = LEAST_SHARED_TOKENS[usize::from(self.device != Device::Cpu)];
        if shares { Batch::sharing_openings(sequences, least) } else { sequences.iter().cloned().collect() }
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        if batch.taught.as_ref().is_some_and(|(_, device)| *device != self.device) {
            return Err(Error::Misuse(
                "the batch's teacher is on another device; load both models on one".into(),
            ));
        }
        let token = batch.largest_token();
        let vocabulary = self.vocabulary(AdapterChoice::Live);
        if (token as usize) < vocabulary { Ok(()) } else { Err(Error::UnknownToken { token, vocabulary }) }
    }
}

/// The model.
impl Engine {
    /// Loads the checkpoint in `folder`. A GPU's kernels are checked first, once for each device and version.
    pub fn load(
        folder: &Path,
        options: &LoadOptions,
        device: Device,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        Self::load_for(Purpose::ANY, folder, options, device, on_event)
    }

    /// The same, with a check of only the kernels that `purpose` needs.
    pub fn load_for(
        purpose: Purpose,
        folder: &Path,
        options: &LoadOptions,
        device: Device,
        on_event: &mut dyn FnMut(Event),
    ) -> Result<Self> {
        let executor = device.load(folder, options, purpose, on_event)?;
        Ok(Self {
            pass: TrainingPass::new(0, 0),
            cache_limit: None,
            world: World::alone(),
            device,
            is_sharded: options.shard_weights,
            optimizer: OptimizerOptions::default(),
            updates: 0,
            pending: Pending::default(),
            loss_scale: LossScale::new(options.dtype),
            router_loss_weight: executor.config().router_loss_weight().unwrap_or(0.0),
            executor,
        })
    }

    /// Where the model is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Its architecture and sizes.
    pub fn config(&self) -> &ModelConfig {
        self.executor.config()
    }

    /// The number of tokens that it has with `adapter`, which may add some.
    pub fn vocabulary(&self, adapter: AdapterChoice) -> usize {
        self.executor.vocabulary(adapter)
    }

    /// The layers that an adapter can go on.
    pub fn linear_layers(&self) -> &[LinearShape] {
        self.executor.linear_layers()
    }

    /// The frozen weights' count and size.
    pub fn weights(&self) -> WeightSummary {
        self.executor.weights()
    }

    /// The tokens whose rows show that the model was never trained on them, in order. `special` are the
    /// tokenizer's added tokens.
    pub fn untrained_tokens(&self, special: &[u32]) -> Vec<u32> {
        self.executor.untrained_tokens(special)
    }
}

/// The adapter.
impl Engine {
    /// The adapter, if there is one.
    pub fn adapter(&self) -> Option<AdapterInfo> {
        self.executor.adapter()
    }

    /// Starts afresh with an untrained adapter. `seed` fixes its values and its dropout.
    pub fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.executor.new_adapter(config, seed)?;
        self.restart(seed);
        Ok(())
    }

    /// Sets the adapter to make up for part of the quantisation's error: LoftQ.
    pub fn fit_quantization_errors(&mut self) -> Result<()> {
        self.executor.fit_quantization_errors()
    }

    /// Takes the adapter in `folder`, and forgets the optimiser's moments. The reference and the counts of steps
    /// stay, unless [`restart`](Self::restart) follows.
    pub fn load_adapter(&mut self, folder: &Path) -> Result<()> {
        self.executor.load_adapter(folder)
    }

    /// Loads the adapter in `folder` beside any others, for requests to a [`scheduler`](Self::scheduler).
    pub fn add_adapter(&mut self, folder: &Path) -> Result<AdapterChoice> {
        self.executor.add_adapter(folder).map(AdapterChoice::Added)
    }

    /// Changes the settings that the adapter's values do not depend on.
    pub fn adjust_adapter(&mut self, dropout: f64, key_style: KeyStyle) -> Result<()> {
        self.executor.adjust_adapter(dropout, key_style)
    }

    /// Writes PEFT's two files.
    pub fn save_adapter(&self, folder: &Path, base_model: &str) -> Result<()> {
        self.executor.save_adapter(folder, base_model)
    }

    /// Makes the reference policy a copy of the adapter as it is now. The model is never copied.
    pub fn fix_reference(&mut self) {
        self.executor.set_reference(true);
    }

    /// Makes the reference policy the model with the adapter in `folder`.
    pub fn load_reference(&mut self, folder: &Path) -> Result<()> {
        self.executor.load_reference(folder)
    }
}

/// How steps are taken.
impl Engine {
    /// Counts steps from 0 again, with the bare model as the reference. `seed` fixes dropout.
    pub fn restart(&mut self, seed: u64) {
        self.executor.set_reference(false);
        self.loss_scale.restart();
        (self.pass.seed, self.pass.step, self.pass.first_token) = (seed, 0, 0);
        (self.updates, self.pending) = (0, Pending::default());
    }

    /// Sets clipping and AdamW. The kind of state can change only before an adapter's first batch.
    pub fn set_optimizer(&mut self, options: OptimizerOptions) -> Result<()> {
        options.validate()?;
        if options.optim != self.optimizer.optim {
            if self.pass.step > 0 || self.pending.tokens > 0 {
                return Err(Error::Misuse("the optimiser cannot change once training has begun".into()));
            }
            self.executor.set_moment_storage(options.optim.storage());
        }
        self.optimizer = options;
        Ok(())
    }

    /// Overrules the optimiser's own way to hold its moments, which are forgotten if that is a change.
    pub fn set_moment_storage(&mut self, storage: MomentStorage) {
        self.executor.set_moment_storage(storage);
    }

    /// The weight of a mixture of experts' load-balancing loss, which starts as in its config.
    pub fn router_loss_weight(&self) -> f64 {
        self.router_loss_weight
    }

    /// Sets that weight.
    pub fn set_router_loss_weight(&mut self, weight: f64) -> Result<()> {
        let option = "router-aux-loss-coef";
        require_not_negative(option, weight)?;
        if weight > 0.0 && self.config().router_loss_weight().is_none() {
            let cause = "this model is not a mixture of experts; leave it out".into();
            return Err(Error::Option { option, cause });
        }
        self.router_loss_weight = weight;
        Ok(())
    }

    /// Sets what logits are divided by in all log-probabilities, as GRPO does. It is 1 at first.
    pub fn set_temperature(&mut self, temperature: f32) -> Result<()> {
        require(
            temperature > 0.0 && temperature.is_normal(),
            "temperature",
            temperature,
            "a positive number",
        )?;
        self.pass.temperature = temperature;
        Ok(())
    }

    /// The calls of `optim_step` that changed the adapter.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// The state of f16's loss scaling, for a checkpoint.
    pub fn loss_scale(&self) -> &LossScale {
        &self.loss_scale
    }

    /// Writes the optimiser's moments as a safetensors file.
    pub fn save_moments(&self, file: &Path) -> Result<()> {
        Ok(tensor_file::write(file, &self.executor.optimizer_state()?)?)
    }

    /// Goes on from a checkpoint whose adapter is loaded: with its `moments`, after `steps` of which `updates`
    /// changed the adapter.
    pub fn resume(
        &mut self,
        moments: &Path,
        steps: u64,
        updates: u64,
        loss_scale: Option<LossScale>,
    ) -> Result<()> {
        self.executor.restore_optimizer(&mut TensorFile::open(moments)?)?;
        (self.pass.step, self.updates) = (steps, updates);
        if let Some(scale) = loss_scale {
            self.loss_scale = scale;
        }
        Ok(())
    }
}
