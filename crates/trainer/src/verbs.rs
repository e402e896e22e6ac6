//! The lower level: a loaded model, and what can be done with it.

use std::path::Path;

use chat_data::ChatTokenizer;
use kernels::AdamW;
use lora::LoraConfig;
use models::TrainingPass;
use objectives::{Metrics, Objective};

use crate::config::{require, require_not_negative, spelling};
use crate::device::{Device, LossScale};
use crate::engine::{Engine, Policy, Slopes, load_options};
use crate::error::AtPath;
use crate::event::{Events, grouped};
use crate::record::Record;
use crate::source::Source;
use crate::{
    Batch, Completion, Error, Event, ModelOptions, OptimizerOptions, Prompt, Quantization, Result, Sampling,
    sample,
};

/// A model on a device, with three verbs: [`forward_backward`](Self::forward_backward),
/// [`optim_step`](Self::optim_step) and [`sample`](Self::sample).
///
/// ```
/// use trainer::{Batch, CrossEntropy, LoraConfig, ModelOptions, Sequence, Trainer};
///
/// # let model = "../test-support/fixtures/qwen3";
/// let mut trainer = Trainer::load(&ModelOptions::new(model), |_| {})?;
/// trainer.new_adapter(LoraConfig::new(8), 42)?;
///
/// let batch = Batch::from_iter([Sequence::new(trainer.tokenizer().encode("Say it again.")?, 1)]);
/// let mut losses = Vec::new();
/// for _ in 0..5 {
///     trainer.forward_backward(&batch, &CrossEntropy)?;
///     losses.push(trainer.optim_step(1e-3)?.loss);
/// }
/// assert!(losses[4] < losses[0]);
/// # Ok::<(), trainer::Error>(())
/// ```
pub struct Trainer {
    pub(crate) source: Source,
    pub(crate) engine: Box<dyn Engine>,
    pub(crate) device: Device,
    optimizer: OptimizerOptions,
    /// Its `step` counts the calls of `optim_step`.
    pub(crate) pass: TrainingPass,
    /// The calls of `optim_step` that changed the adapter.
    pub(crate) updates: u64,
    pending: Pending,
    pub(crate) loss_scale: LossScale,
    pub(crate) router_loss_weight: f64,
}

/// What the host has added up since the last step.
#[derive(Default)]
struct Pending {
    loss: f64,
    count: f64,
    tokens: usize,
    metrics: Metrics,
}

/// The result of [`Trainer::optim_step`].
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

impl Trainer {
    /// Loads a model, and its adapter if `options` names one.
    pub fn load(options: &ModelOptions, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let device = Device::choose(options.device)?;
        let source = Source::open(options, &mut on_event)?;
        Self::from_source(source, device, options, &mut on_event)
    }

    pub(crate) fn from_source(
        mut source: Source,
        (device, description): (Device, String),
        options: &ModelOptions,
        events: Events<'_>,
    ) -> Result<Self> {
        events(Event::Notice(format!("device: {description}")));
        let precision = device.precision(options.dtype)?;
        let folder = source.weights(events)?;
        source.settle_quantization(&folder, options.quantization.is_some(), events)?;
        let mut engine =
            device.load(&folder, &load_options(options, source.quantization, precision), events)?;
        let weights = engine.weights();
        let stored = weights.stored_as.map(|form| match form {
            models::Quantization::Int8 => Quantization::Int8,
            _ => Quantization::Nf4,
        });
        if let Some(stored) = stored {
            if options.quantization.is_some_and(|asked| asked != stored) {
                let form = spelling(&stored).to_uppercase();
                events(Event::Warning(format!("the checkpoint is already in {form}, and is used as it is")));
            }
            source.quantization = stored;
        }
        events(Event::Notice(format!(
            "model: {} ({}), {} parameters in {} MiB; quantization {}, dtype {}",
            source.name,
            source.config.architecture,
            grouped(weights.parameters as u64),
            weights.bytes.div_ceil(1 << 20),
            spelling(&source.quantization),
            spelling(&precision),
        )));
        if options.offload_embeddings && (device == Device::Cpu || weights.offloaded_bytes == 0) {
            let cause = if device == Device::Cpu { "on the CPU" } else { "where the table is the head too" };
            events(Event::Warning(format!("--offload-embeddings saves nothing {cause}")));
        }
        if let Some(folder) = &options.adapter {
            engine.load_adapter(folder)?;
        }
        let (optimizer, pass) = (OptimizerOptions::default(), TrainingPass::new(0, 0));
        let router_loss_weight = source.config.router_loss_weight().unwrap_or(0.0);
        Ok(Self {
            source,
            engine,
            device,
            optimizer,
            pass,
            updates: 0,
            pending: Pending::default(),
            loss_scale: LossScale::new(precision),
            router_loss_weight,
        })
    }

    /// The model's tokenizer and chat template.
    pub fn tokenizer(&self) -> &ChatTokenizer {
        &self.source.tokenizer
    }

    /// The `--system-prompt` that the loaded adapter was trained with.
    pub fn system_prompt(&self) -> Option<&str> {
        self.source.system_prompt.as_deref()
    }

    /// Starts afresh with an untrained adapter. `seed` fixes its values and its dropout.
    pub fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.engine.new_adapter(config, seed)?;
        self.source.turn_end = None;
        self.restart(seed);
        Ok(())
    }

    /// The same, with an adapter that makes up for part of the quantisation's error: LoftQ.
    pub fn new_loftq_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.new_adapter(config, seed)?;
        self.engine.fit_quantization_errors()
    }

    /// Starts afresh from the adapter in `folder`. `seed` fixes its dropout.
    pub fn load_adapter(&mut self, folder: impl AsRef<Path>, seed: u64) -> Result<()> {
        self.source.base.check_later(&self.source.name, folder.as_ref())?;
        self.replace_adapter(folder.as_ref())?;
        self.restart(seed);
        Ok(())
    }

    /// Takes the adapter in `folder`, with the way that it ends a turn.
    pub(crate) fn replace_adapter(&mut self, folder: &Path) -> Result<()> {
        self.engine.load_adapter(folder)?;
        self.source.turn_end = Record::read(folder)?.and_then(|record| record.turn_end);
        Ok(())
    }

    pub(crate) fn restart(&mut self, seed: u64) {
        self.engine.set_reference(false);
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
            self.engine.keep_optimizer_state(options.optim.keeping());
        }
        self.optimizer = options;
        Ok(())
    }

    /// Sets the weight of a mixture of experts' load-balancing loss, which starts as in its config.
    pub fn set_router_loss_weight(&mut self, weight: f64) -> Result<()> {
        require_not_negative("router-aux-loss-coef", weight)?;
        if weight > 0.0 && self.source.config.router_loss_weight().is_none() {
            return Err(Error::option(
                "router-aux-loss-coef",
                "this model is not a mixture of experts; leave it out",
            ));
        }
        self.router_loss_weight = weight;
        Ok(())
    }

    /// Chooses whether layers are computed again in the backward pass. They are not at first.
    pub fn set_gradient_checkpointing(&mut self, recompute: bool) {
        self.pass.recomputed_layers = if recompute { usize::MAX } else { 0 };
    }

    /// Each sequence's supervised tokens' log-probabilities, with no dropout and no gradient.
    pub fn log_probs(&self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        self.log_probs_under(Policy::Live, batch)
    }

    /// The same under the reference policy: the bare model, unless [`fix_reference`](Self::fix_reference)
    /// has been called since the adapter was made or loaded.
    pub fn reference_log_probs(&self, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        self.log_probs_under(Policy::Reference, batch)
    }

    /// Makes the reference policy a copy of the adapter as it is now. The model is never copied.
    pub fn fix_reference(&mut self) {
        self.engine.set_reference(true);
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

    fn log_probs_under(&self, policy: Policy, batch: &Batch) -> Result<Vec<Vec<f32>>> {
        let [values, _] = self.predict(policy, batch)?;
        Ok(batch.by_sequence(&values).into_iter().map(Vec::from).collect())
    }

    /// The log-probability of each supervised token, and of the likeliest token in its place.
    pub(crate) fn predict(&self, policy: Policy, batch: &Batch) -> Result<[Vec<f32>; 2]> {
        self.source.check_token(batch.largest_token())?;
        let tokens = batch.for_model(self.source.turn_end.as_ref());
        let values = tokens.map(|tokens| self.engine.log_probs(&tokens, policy, self.pass.temperature));
        let values = values.transpose()?.unwrap_or_default();
        if !values[0].iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite);
        }
        Ok(values)
    }

    /// Adds the gradient of `objective` on `batch` to the step.
    pub fn forward_backward(&mut self, batch: &Batch, objective: &dyn Objective) -> Result<()> {
        self.source.check_token(batch.largest_token())?;
        let tokens = batch.for_model(self.source.turn_end.as_ref());
        let tokens = tokens.ok_or_else(|| Error::Misuse("the batch has no supervised token".into()))?;
        let (pending, predictions) = (&mut self.pending, tokens.predictions());
        let mut scale = [1.0];
        self.loss_scale.apply(&mut scale);
        let (count_before, router_weight) = (pending.count, self.router_loss_weight * f64::from(scale[0]));
        let router_loss = if let Some(slope) = objective.constant_slope() {
            pending.count += predictions as f64;
            self.engine.forward_backward(
                &tokens,
                self.pass,
                Slopes::Constant(slope * scale[0]),
                router_weight,
            )?
        } else {
            let mut compute = |log_probs: &[f32]| {
                let mut loss = objective.loss(&batch.by_sequence(log_probs));
                if loss.gradient.len() != predictions {
                    let found = loss.gradient.len();
                    return Err(Error::Misuse(format!(
                        "the objective gave {found} gradients for {predictions} tokens"
                    )));
                }
                pending.loss += loss.sum;
                pending.count += loss.count;
                pending.metrics.merge(&loss.metrics);
                self.loss_scale.apply(&mut loss.gradient);
                Ok((loss.gradient, loss.count))
            };
            self.engine.forward_backward(&tokens, self.pass, Slopes::Computed(&mut compute), router_weight)?
        };
        if let Some(loss) = router_loss {
            pending.loss += self.router_loss_weight * loss * (pending.count - count_before);
            pending.metrics.record("aux_loss", loss);
        }
        pending.tokens += batch.tokens();
        self.pass.first_token += tokens.count();
        Ok(())
    }

    /// Divides the step's gradient by its whole count, clips it, and updates the adapter.
    pub fn optim_step(&mut self, learning_rate: f64) -> Result<StepStats> {
        require_not_negative("learning-rate", learning_rate)?;
        let totals = self.engine.totals()?;
        let Pending { loss, count, tokens, metrics } = std::mem::take(&mut self.pending);
        let count = if count == 0.0 { 1.0 } else { count };
        let (scale, overflowed) = self.loss_scale.finish(loss + totals.loss, totals.gradient_norm);
        let (loss, grad_norm) = ((loss + totals.loss / scale) / count, totals.gradient_norm / scale / count);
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
        self.engine.finish_step(updated.then_some(&settings))?;

        self.updates += u64::from(updated);
        (self.pass.step, self.pass.first_token) = (self.pass.step + 1, 0);
        Ok(StepStats { loss, grad_norm, updated, overflowed, tokens, metrics })
    }

    /// Completes each prompt, as many times as it asks, from the live adapter.
    pub fn sample(&self, prompts: &[Prompt], sampling: &Sampling) -> Result<Vec<Vec<Completion>>> {
        self.sample_streaming(prompts, sampling, |_, _, _| {})
    }

    /// The same, calling `on_token` with a prompt's index, its completion's, and each token as it comes.
    pub fn sample_streaming(
        &self,
        prompts: &[Prompt],
        sampling: &Sampling,
        mut on_token: impl FnMut(usize, usize, u32),
    ) -> Result<Vec<Vec<Completion>>> {
        let Source { config, tokenizer, .. } = &self.source;
        prompts
            .iter()
            .flat_map(|prompt| &prompt.tokens)
            .try_for_each(|token| self.source.check_token(*token))?;
        let speaker = sample::Speaker {
            engine: &*self.engine,
            vocabulary: config.vocabulary,
            stop_tokens: [tokenizer.stop_tokens(), &config.stop_tokens].concat(),
            tokenizer: Some(tokenizer),
        };
        sample::complete(&speaker, prompts, sampling, &mut on_token)
    }

    /// Writes the adapter in PEFT's format, with the tokenizer and the template. Each file is atomic.
    pub fn save_adapter(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        std::fs::create_dir_all(folder).at(folder)?;
        self.engine.save_adapter(folder, &self.source.name)?;
        self.source.tokenizer.save(folder)?;
        self.save_stop_tokens(folder)?;
        self.source.record().write(folder)
    }
}
