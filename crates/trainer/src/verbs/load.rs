//! Loading a model's weights.

use engine::{Device, Engine, Purpose, World};

use super::Trainer;
use crate::config::spelling;
use crate::event::Events;
use crate::inputs::ModelSource;
use crate::text::grouped;
use crate::{Event, ModelOptions, Quantization, Result};

impl Trainer {
    /// Loads a model, and its adapter if `options` names one.
    pub fn load(options: &ModelOptions, mut on_event: impl FnMut(Event)) -> Result<Self> {
        let device = Device::choose(options.device)?;
        let source = ModelSource::open(options, &mut on_event)?;
        Self::from_source(source, device, options, Purpose::ANY, &mut on_event)
    }

    /// The processes whose gradients a step adds up. Outside a run on several devices, it is this one alone.
    pub fn world(&self) -> &'static World {
        self.engine.world
    }

    pub(crate) fn from_source(
        mut source: ModelSource,
        (device, description): (Device, String),
        options: &ModelOptions,
        purpose: Purpose,
        events: Events<'_>,
    ) -> Result<Self> {
        events(Event::Notice(format!("device: {description}")));
        let precision = device.precision_for(&source.config, options.dtype)?;
        if precision == crate::Precision::F16 && source.config.overflows_f16 {
            events(Event::Warning("this model's activations can overflow f16; leave out --dtype".into()));
        }
        let folder = source.weights(events)?;
        source.settle_quantization(&folder, options.quantization.is_some(), events)?;
        let mut engine = Engine::load_for(
            purpose,
            &folder,
            &options.load_options(source.quantization, precision),
            device,
            &mut |event| events(event.into()),
        )?;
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
        Ok(Self { source, engine })
    }
}
