//! An executor on a GPU, whose faults become errors.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::Path;

use burn::tensor::TensorData;
use kernels::AdamW;
use lora::{KeyStyle, LinearShape, LoraConfig};
use models::{ModelConfig, SoftTargets, Tokens, TrainingPass, WeightSummary};
use tensor_file::TensorFile;

use super::faults;
use crate::executor::{
    AdapterChoice, AdapterInfo, Decoded, Decoder, Executor, GenerationPass, LossGradient, Policy, Totals,
};
use crate::optimizer::MomentStorage;
use crate::{Error, Result, World};

/// What a [`Guarded`] engine needs of its device.
pub(super) trait Watched {
    /// Returns when all queued work is done.
    fn wait(&self);
    /// Sets whether new buffers get their exact size, as those that last a whole run should. In the
    /// pool, each could hold a page of gigabytes.
    fn allocate_exactly(&self, is_exact: bool);
    /// Gives back the buffers that are not in use.
    fn release(&self);
    /// The same after a fault, which then stops no more work.
    fn recover(&self);
    fn free_bytes(&self) -> Option<u64>;
    fn explain(&self, fault: &str) -> Error;
}

struct Guard {
    device: Box<dyn Watched>,
    /// After a fault the device's memory holds anything, so nothing more is computed or saved until
    /// the adapter, and with it all that a step changes, is replaced.
    fault: OnceCell<String>,
}

impl Guard {
    fn run<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = self.fault.get().cloned().map_or_else(|| faults::catch(work), Err);
        result.unwrap_or_else(|fault| Err(self.device.explain(self.fault.get_or_init(|| fault))))
    }

    /// It keeps a fault, and the next call that can fail reports it.
    fn release(&self) {
        drop(self.run(|| {
            self.device.release();
            Ok(())
        }));
    }

    /// For work whose buffers last.
    fn run_exactly<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.device.allocate_exactly(true);
        let result = self.run(work);
        self.device.allocate_exactly(false);
        result
    }

    /// For work that writes files: a fault in anything before it must show first.
    fn run_when_sound<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run(|| {
            self.device.wait();
            Ok(())
        })?;
        self.run(work)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        if self.fault.get().is_some() {
            drop(faults::catch(|| self.device.recover()));
        }
    }
}

/// Every method that touches the device goes through the guard.
pub(super) struct Guarded {
    inner: Box<dyn Executor>,
    guard: Guard,
    /// Whether the gradients and the optimiser's state have been made.
    has_state: bool,
}

impl Guarded {
    pub fn new(inner: Box<dyn Executor>, device: Box<dyn Watched>) -> Self {
        Self { inner, guard: Guard { device, fault: OnceCell::new() }, has_state: false }
    }

    fn replace_adapter(&mut self, replace: impl FnOnce(&mut dyn Executor) -> Result<()>) -> Result<()> {
        if self.guard.fault.take().is_some() {
            self.guard.device.recover();
        }
        self.has_state = false;
        self.guard.run_exactly(|| replace(&mut *self.inner))
    }

    /// The executor makes its training state on first use, which must not be among a pass's activations.
    fn make_state(&mut self) -> Result<()> {
        if !self.has_state {
            self.guard.run_exactly(|| self.inner.totals())?;
            self.has_state = true;
        }
        Ok(())
    }
}

impl Executor for Guarded {
    fn config(&self) -> &ModelConfig {
        self.inner.config()
    }

    fn linear_layers(&self) -> &[LinearShape] {
        self.inner.linear_layers()
    }

    fn vocabulary(&self, adapter: AdapterChoice) -> usize {
        self.inner.vocabulary(adapter)
    }

    fn weights(&self) -> WeightSummary {
        self.inner.weights()
    }

    fn adapter(&self) -> Option<AdapterInfo> {
        self.inner.adapter()
    }

    fn new_adapter(&mut self, config: LoraConfig, seed: u64) -> Result<()> {
        self.replace_adapter(|executor| executor.new_adapter(config, seed))
    }

    fn load_adapter(&mut self, folder: &Path) -> Result<()> {
        self.replace_adapter(|executor| executor.load_adapter(folder))
    }

    fn add_adapter(&mut self, folder: &Path) -> Result<usize> {
        self.guard.run_exactly(|| self.inner.add_adapter(folder))
    }

    fn adjust_adapter(&mut self, dropout: f64, key_style: KeyStyle) -> Result<()> {
        self.guard.run(|| self.inner.adjust_adapter(dropout, key_style))
    }

    fn fit_quantization_errors(&mut self) -> Result<()> {
        self.guard.run(|| self.inner.fit_quantization_errors())
    }

    fn untrained_tokens(&self, special: &[u32]) -> Vec<u32> {
        self.guard.run(|| Ok(self.inner.untrained_tokens(special))).unwrap_or_default()
    }

    fn save_adapter(&self, folder: &Path, base_model: &str) -> Result<()> {
        self.guard.run_when_sound(|| self.inner.save_adapter(folder, base_model))
    }

    fn set_reference(&mut self, is_adapted: bool) {
        // The guard keeps a fault, and the next call that can fail reports it.
        drop(self.guard.run_exactly(|| {
            self.inner.set_reference(is_adapted);
            Ok(())
        }));
    }

    fn load_reference(&mut self, folder: &Path) -> Result<()> {
        self.guard.run_exactly(|| self.inner.load_reference(folder))
    }

    fn set_moment_storage(&mut self, storage: MomentStorage) {
        self.has_state = false;
        self.inner.set_moment_storage(storage);
    }

    fn optimizer_state(&self) -> Result<Vec<(String, TensorData)>> {
        self.guard.run(|| self.inner.optimizer_state())
    }

    fn restore_optimizer(&mut self, file: &mut TensorFile) -> Result<()> {
        self.guard.run_exactly(|| self.inner.restore_optimizer(file))
    }

    fn log_probs(&self, tokens: &Tokens, policy: Policy, temperature: f32) -> Result<[Vec<f32>; 2]> {
        self.guard.run(|| self.inner.log_probs(tokens, policy, temperature))
    }

    fn soft_targets(&self, tokens: &Tokens, policy: Policy) -> Result<SoftTargets> {
        self.guard.run(|| self.inner.soft_targets(tokens, policy))
    }

    fn forward_backward(
        &mut self,
        tokens: &Tokens,
        pass: TrainingPass,
        gradient: LossGradient<'_>,
        router_weight: f64,
    ) -> Result<()> {
        self.make_state()?;
        self.guard.run(|| match gradient {
            LossGradient::Computed(compute) => {
                let mut compute = |log_probs: &[f32]| faults::let_through(|| compute(log_probs));
                self.inner.forward_backward(tokens, pass, LossGradient::Computed(&mut compute), router_weight)
            }
            constant => self.inner.forward_backward(tokens, pass, constant, router_weight),
        })
    }

    fn totals(&mut self) -> Result<Totals> {
        self.make_state()?;
        self.guard.run(|| self.inner.totals())
    }

    fn sum_gradients(&mut self, world: &World) -> Result<()> {
        self.guard.run(|| self.inner.sum_gradients(world))
    }

    fn finish_step(&mut self, settings: Option<&AdamW>) -> Result<()> {
        self.guard.run(|| self.inner.finish_step(settings))
    }

    fn cache_bytes_per_token(&self) -> [usize; 2] {
        self.inner.cache_bytes_per_token()
    }

    fn cache_bytes_per_sequence(&self) -> usize {
        self.inner.cache_bytes_per_sequence()
    }

    fn free_bytes(&self) -> Option<u64> {
        self.guard.release();
        self.guard.run(|| Ok(self.guard.device.free_bytes())).ok()?
    }

    fn decoder(&self, rows: usize, window_rows: usize) -> Result<Box<dyn Decoder + '_>> {
        // The cache takes the memory that training's activations have left, and leaves it to them again.
        self.guard.release();
        let inner = self.guard.run_exactly(|| self.inner.decoder(rows, window_rows))?;
        Ok(Box::new(GuardedDecoder { inner, guard: Releasing(&self.guard) }))
    }
}

struct GuardedDecoder<'a> {
    inner: Box<dyn Decoder + 'a>,
    /// It comes last, and so is dropped after the cache.
    guard: Releasing<'a>,
}

struct Releasing<'a>(&'a Guard);

impl Drop for Releasing<'_> {
    fn drop(&mut self) {
        self.0.release();
    }
}

impl Decoder for GuardedDecoder<'_> {
    fn next_tokens(&mut self, pass: &GenerationPass) -> Result<Decoded> {
        self.guard.0.run(|| self.inner.next_tokens(pass))
    }

    fn release(&mut self, rows: &Range<usize>) {
        self.inner.release(rows);
    }
}
