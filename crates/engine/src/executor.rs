//! All work on a device, behind a trait that names no backend.

use std::any::TypeId;
use std::ops::Range;
use std::path::Path;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{AdamW, Draw, Drawn, Scalar, floats, indices, to_floats};
use lora::{Adapter, KeyStyle, LinearShape, LoraConfig};
use models::{Cache, LoadOptions, Model, ModelConfig, SoftTargets, Tokens, TrainingPass, WeightSummary};
use nf4_quant::Nf4Backend;
use tensor_file::TensorFile;

use crate::collective::ShardedWeights;
use crate::event::Events;
use crate::optimizer::{MomentStorage, OptimizerState};
use crate::{Error, Event, Result, World};

/// How a micro-batch's loss depends on its log-probabilities.
pub(crate) enum LossGradient<'a> {
    /// The same for each. The device keeps the loss until the step ends, so nothing waits for it.
    Constant(f32),
    /// Worked out on the host, from their values, with the batch's count.
    Computed(&'a mut ComputeGradient<'a>),
}

type ComputeGradient<'a> = dyn FnMut(&[f32]) -> Result<(Vec<f32>, f64)> + 'a;

/// Whose log-probabilities are wanted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Policy {
    /// The adapter as it is now.
    Live,
    /// The bare model, or the copy that [`Engine::fix_reference`](crate::Engine::fix_reference) made.
    Reference,
}

/// The adapter that a request is answered with.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdapterChoice {
    /// The engine's own as it is now, if it has one.
    Live,
    /// None: the base model.
    Base,
    /// One that [`Engine::add_adapter`](crate::Engine::add_adapter) loaded.
    Added(usize),
}

/// What a step has added up on the device.
pub(crate) struct Totals {
    /// The loss of the micro-batches with a constant gradient.
    pub loss: f64,
    /// The norm of the gradient, which is not yet divided by a count.
    pub gradient_norm: f64,
    /// A mixture's router loss in each micro-batch.
    pub router_losses: Vec<f64>,
}

/// An adapter's description.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// Its settings.
    pub config: LoraConfig,
    /// The values that are trained.
    pub parameters: usize,
    /// The kinds of layer that it adapts, such as `q_proj`.
    pub kinds: Vec<String>,
}

pub(crate) trait Executor {
    fn config(&self) -> &ModelConfig;
    fn linear_layers(&self) -> &[LinearShape];
    fn weights(&self) -> WeightSummary;
    /// The number of tokens, which an adapter may change.
    fn vocabulary(&self, adapter: AdapterChoice) -> usize;

    fn adapter(&self) -> Option<AdapterInfo>;
    /// Each of these two replaces the adapter, and forgets its gradients and optimiser state.
    fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()>;
    fn load_adapter(&mut self, folder: &Path) -> Result<()>;
    /// Loads one more, only for generation. Returns its index.
    fn add_adapter(&mut self, folder: &Path) -> Result<usize>;
    /// Changes the settings that the adapter's values do not depend on.
    fn adjust_adapter(&mut self, dropout: f64, key_style: KeyStyle) -> Result<()>;
    fn fit_quantization_errors(&mut self) -> Result<()>;
    fn untrained_tokens(&self, special: &[u32]) -> Vec<u32>;
    fn save_adapter(&self, folder: &Path, base_model: &str) -> Result<()>;

    /// Makes the reference policy a copy of the present adapter, or else the bare model.
    fn set_reference(&mut self, is_adapted: bool);
    fn load_reference(&mut self, folder: &Path) -> Result<()>;
    /// Forgets the moments if they were kept another way.
    fn set_moment_storage(&mut self, storage: MomentStorage);
    fn optimizer_state(&self) -> Result<Vec<(String, TensorData)>>;
    fn restore_optimizer(&mut self, file: &mut TensorFile) -> Result<()>;

    /// Each target's, and each likeliest token's.
    fn log_probs(&self, tokens: &Tokens, policy: Policy, temperature: f32) -> Result<[Vec<f32>; 2]>;
    fn soft_targets(&self, tokens: &Tokens, policy: Policy) -> Result<SoftTargets>;
    /// A mixture's router loss joins the gradient times `router_weight` and the batch's count.
    fn forward_backward(
        &mut self,
        tokens: &Tokens,
        pass: TrainingPass,
        gradient: LossGradient<'_>,
        router_weight: f64,
    ) -> Result<()>;
    fn totals(&mut self) -> Result<Totals>;
    /// Makes the gradient the sum of every process's.
    fn sum_gradients(&mut self, world: &World) -> Result<()>;
    /// Updates the adapter, unless `settings` is `None`, and clears the totals either way.
    fn finish_step(&mut self, settings: Option<&AdamW>) -> Result<()>;

    fn cache_bytes_per_token(&self) -> [usize; 2];
    fn cache_bytes_per_sequence(&self) -> usize;
    /// The memory that is free for a cache, where the device says.
    fn free_bytes(&self) -> Option<u64>;
    fn decoder(&self, rows: usize, window_rows: usize) -> Result<Box<dyn Decoder + '_>>;
}

/// A batch to read into a cache. It has a row of logits for each span, and then one for each prediction.
pub(crate) struct GenerationPass {
    pub tokens: Tokens,
    pub adapter: AdapterChoice,
    pub draws: Vec<Draw>,
    /// The rows of logits that the host needs whole. No others leave the device.
    pub whole_rows: Vec<u32>,
}

/// The results of a pass's draws, and its whole rows one after another.
pub(crate) struct Decoded {
    pub drawn: Vec<Option<Drawn>>,
    pub whole_rows: Vec<f32>,
}

/// A model and a cache.
pub(crate) trait Decoder {
    fn next_tokens(&mut self, pass: &GenerationPass) -> Result<Decoded>;
    /// Says that the sequences in these rows of the cache have ended.
    fn release(&mut self, rows: &Range<usize>);
}

pub(crate) struct BurnExecutor<B: Nf4Backend> {
    model: Model<B>,
    adapter: Option<Adapter<B>>,
    reference: Option<Adapter<B>>,
    added: Vec<Adapter<B>>,
    /// Made by the first backward pass, so that evaluation and generation do without it.
    training: Option<TrainingState<B>>,
    storage: MomentStorage,
}

struct TrainingState<B: Nf4Backend> {
    gradients: Tensor<B, 1>,
    moments: OptimizerState<B>,
    loss: Tensor<B, 1>,
    router_losses: Vec<Scalar<B>>,
}

fn no_adapter() -> Error {
    Error::Misuse("there is no adapter; load one with the model, or call `new_adapter`".into())
}

impl<B: Nf4Backend> BurnExecutor<B> {
    pub fn load(
        folder: &Path,
        options: &LoadOptions,
        device: &B::Device,
        events: Events<'_>,
    ) -> Result<Box<dyn Executor>> {
        let progress = |done, total| events(Event::Loading { done, total });
        let model = if options.shard_weights {
            let mut shards = ShardedWeights::new(World::joined(), device)?;
            let model = Model::<B>::load_sharded(folder, options, device, &mut shards, progress)?;
            shards.finish().map(|()| model)?
        } else {
            Model::<B>::load(folder, options, device, progress)?
        };
        Ok(Box::new(Self {
            model,
            adapter: None,
            reference: None,
            added: Vec::new(),
            training: None,
            storage: MomentStorage::default(),
        }))
    }

    /// That of `policy`, which must know all of `tokens`.
    fn adapter_for(&self, tokens: &Tokens, policy: Policy) -> Result<Option<&Adapter<B>>> {
        let adapter = if policy == Policy::Live { &self.adapter } else { &self.reference };
        let (token, vocabulary) = (tokens.largest(), self.model.vocabulary(adapter.as_ref()));
        if token as usize >= vocabulary {
            return Err(Error::UnknownToken { token, vocabulary });
        }
        Ok(adapter.as_ref())
    }

    /// The parts that a step works on.
    fn for_training(&mut self) -> Result<(&Model<B>, &mut Adapter<B>, &mut TrainingState<B>)> {
        let adapter = self.adapter.as_mut().ok_or_else(no_adapter)?;
        let zeros = |count| Tensor::zeros([count], (&self.model.device(), DType::F32));
        let state = self.training.get_or_insert_with(|| {
            let moments = OptimizerState::zeros(self.storage, adapter.parameters(), &self.model.device());
            TrainingState {
                gradients: zeros(adapter.parameters()),
                moments,
                loss: zeros(1),
                router_losses: Vec::new(),
            }
        });
        Ok((&self.model, adapter, state))
    }
}

impl<B: Nf4Backend> Executor for BurnExecutor<B> {
    fn config(&self) -> &ModelConfig {
        self.model.config()
    }

    fn linear_layers(&self) -> &[LinearShape] {
        self.model.linear_layers()
    }

    fn weights(&self) -> WeightSummary {
        self.model.weights()
    }

    fn vocabulary(&self, adapter: AdapterChoice) -> usize {
        self.model.vocabulary(match adapter {
            AdapterChoice::Live => self.adapter.as_ref(),
            AdapterChoice::Base => None,
            AdapterChoice::Added(index) => self.added.get(index),
        })
    }

    fn adapter(&self) -> Option<AdapterInfo> {
        let adapter = self.adapter.as_ref()?;
        Some(AdapterInfo {
            config: adapter.config().clone(),
            parameters: adapter.parameters(),
            kinds: adapter.adapted_kinds(),
        })
    }

    fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.model.forget_tables();
        self.adapter = Some(self.model.new_adapter(config, seed)?);
        self.training = None;
        Ok(())
    }

    fn load_adapter(&mut self, folder: &Path) -> Result<()> {
        self.model.forget_tables();
        self.adapter = Some(self.model.load_adapter(folder)?);
        self.training = None;
        Ok(())
    }

    fn add_adapter(&mut self, folder: &Path) -> Result<usize> {
        self.added.push(self.model.load_adapter(folder)?);
        Ok(self.added.len() - 1)
    }

    fn adjust_adapter(&mut self, dropout: f64, key_style: KeyStyle) -> Result<()> {
        let (adapter, layers) = (self.adapter.clone().ok_or_else(no_adapter)?, self.model.linear_layers());
        self.adapter = Some(adapter.with_dropout(dropout, layers)?.with_key_style(key_style, layers)?);
        Ok(())
    }

    fn fit_quantization_errors(&mut self) -> Result<()> {
        Ok(self.model.fit_quantization_errors(self.adapter.as_mut().ok_or_else(no_adapter)?)?)
    }

    fn untrained_tokens(&self, special: &[u32]) -> Vec<u32> {
        self.model.untrained_tokens(special)
    }

    fn save_adapter(&self, folder: &Path, base_model: &str) -> Result<()> {
        Ok(self.adapter.as_ref().ok_or_else(no_adapter)?.save(folder, base_model)?)
    }

    fn set_reference(&mut self, is_adapted: bool) {
        self.reference = self.adapter.as_ref().filter(|_| is_adapted).map(Adapter::snapshot);
    }

    fn load_reference(&mut self, folder: &Path) -> Result<()> {
        self.reference = Some(self.model.load_adapter(folder)?);
        Ok(())
    }

    fn set_moment_storage(&mut self, storage: MomentStorage) {
        if std::mem::replace(&mut self.storage, storage) != storage {
            self.training = None;
        }
    }

    fn optimizer_state(&self) -> Result<Vec<(String, TensorData)>> {
        Ok(self.training.as_ref().map(|state| state.moments.tensors()).unwrap_or_default())
    }

    fn restore_optimizer(&mut self, file: &mut TensorFile) -> Result<()> {
        let storage = self.storage;
        let (model, adapter, state) = self.for_training()?;
        state.moments = OptimizerState::read(storage, adapter.parameters(), file, &model.device())?;
        Ok(())
    }

    fn log_probs(&self, tokens: &Tokens, policy: Policy, temperature: f32) -> Result<[Vec<f32>; 2]> {
        Ok(self.model.predict(tokens, self.adapter_for(tokens, policy)?, temperature).map(to_floats))
    }

    fn soft_targets(&self, tokens: &Tokens, policy: Policy) -> Result<SoftTargets> {
        Ok(self.model.soft_targets(tokens, self.adapter_for(tokens, policy)?))
    }

    fn forward_backward(
        &mut self,
        tokens: &Tokens,
        pass: TrainingPass,
        gradient: LossGradient<'_>,
        router_weight: f64,
    ) -> Result<()> {
        let (model, adapter, state) = self.for_training()?;
        let (log_probs, mut tape) = model.forward(tokens, adapter, pass);
        let (gradient, count) = match gradient {
            LossGradient::Constant(each) => {
                state.loss = state.loss.clone() + B::sum(log_probs) * each;
                (vec![each; tokens.predictions()], tokens.predictions() as f64)
            }
            LossGradient::Computed(compute) => compute(&to_floats(log_probs))?,
        };
        state.router_losses.extend(tape.add_router_loss(router_weight * count));
        model.backward(
            tape,
            floats(gradient, [tokens.predictions()], DType::F32, &model.device()),
            &mut state.gradients,
        );
        Ok(())
    }

    fn totals(&mut self) -> Result<Totals> {
        let (_, _, state) = self.for_training()?;
        let both = [state.loss.clone(), B::sum_of_squares(&state.gradients)].map(Scalar::Device);
        let all = Scalar::read_all(&[&both[..], &state.router_losses].concat());
        Ok(Totals { loss: all[0], gradient_norm: all[1].sqrt(), router_losses: all[2..].to_vec() })
    }

    fn sum_gradients(&mut self, world: &World) -> Result<()> {
        let (collective, (_, _, state)) = (world.collective::<B>()?, self.for_training()?);
        state.gradients.inplace(|own| collective.sum(own));
        Ok(())
    }

    fn finish_step(&mut self, settings: Option<&AdamW>) -> Result<()> {
        let (_, adapter, state) = self.for_training()?;
        match settings {
            Some(settings) => state.moments.update(adapter.factors_mut(), &mut state.gradients, settings),
            None => state.gradients = state.gradients.zeros_like(),
        }
        state.loss = state.loss.zeros_like();
        state.router_losses.clear();
        Ok(())
    }

    fn cache_bytes_per_token(&self) -> [usize; 2] {
        self.model.cache_bytes_per_token()
    }

    fn cache_bytes_per_sequence(&self) -> usize {
        self.model.cache_bytes_per_sequence()
    }

    /// The host's. A GPU's executor is wrapped in one that knows its card.
    fn free_bytes(&self) -> Option<u64> {
        Some(platform::memory::available_bytes()?.saturating_sub(platform::memory::resident_bytes()?))
    }

    fn decoder(&self, rows: usize, window_rows: usize) -> Result<Box<dyn Decoder + '_>> {
        Ok(Box::new(BurnDecoder { executor: self, cache: self.model.cache_with_windows(rows, window_rows) }))
    }
}

struct BurnDecoder<'a, B: Nf4Backend> {
    executor: &'a BurnExecutor<B>,
    cache: Cache<B>,
}

impl<B: Nf4Backend> Decoder for BurnDecoder<'_, B> {
    fn next_tokens(&mut self, pass: &GenerationPass) -> Result<Decoded> {
        let (BurnExecutor { model, adapter, added, .. }, cache) = (self.executor, &mut self.cache);
        let (number, adapter) = match pass.adapter {
            AdapterChoice::Live => (0, adapter.as_ref()),
            AdapterChoice::Base => (0, None),
            AdapterChoice::Added(index) => (index + 1, Some(added.get(index).ok_or_else(no_adapter)?)),
        };
        cache.switch_adapter(number);
        let mut read = || {
            let logits = model.next_logits(&pass.tokens, adapter, cache);
            let whole_rows = match &pass.whole_rows[..] {
                [] => Vec::new(),
                rows => to_floats(logits.clone().select(0, indices(rows, &model.device()))),
            };
            let drawn = if pass.draws.is_empty() { Vec::new() } else { B::draw(logits, &pass.draws) };
            Ok(Decoded { drawn, whole_rows })
        };
        if TypeId::of::<B>() != TypeId::of::<kernels::Cpu>() {
            return read();
        }
        // A token takes hundreds of short CPU kernels. From inside the pool, none has to wake a thread.
        let tracer = tracing::dispatcher::get_default(Clone::clone);
        rayon::scope(|_| tracing::dispatcher::with_default(&tracer, read))
    }

    fn release(&mut self, rows: &Range<usize>) {
        self.cache.release(rows);
    }
}
