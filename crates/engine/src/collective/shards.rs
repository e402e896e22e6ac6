//! Packed weights that are split among the processes, and gathered a layer at a time.
//!
//! A gather needs every process, yet each has its own number of passes to make. So they agree on one sweep through the
//! layers at a time, and a process that has no use for a sweep still joins in.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use burn::tensor::{DType, Int, Tensor};
use kernels::{PackedWeight, Weight, indices};
use models::Sharding;
use nf4_quant::{Nf4Backend, Nf4Layout, Nf4Matrix};

use super::world::{Lender, Sweep, lock};
use super::{Collective, World};
use crate::{Error, Result};

/// Shards start on boundaries of this many words.
const ALIGNMENT: usize = 64;

/// Takes a model's matrices as they are loaded.
pub(crate) struct ShardedWeights<B: Nf4Backend> {
    shared: Arc<Shared<B>>,
    layers: Vec<Layer<B>>,
    /// The layer that is being loaded.
    words: Vec<u32>,
    layouts: Vec<Nf4Layout>,
}

struct Layer<B: Nf4Backend> {
    shard: Tensor<B, 1, Int>,
    layouts: Vec<Nf4Layout>,
}

struct Shared<B: Nf4Backend> {
    world: &'static World,
    collective: Arc<dyn Collective<B>>,
    device: B::Device,
    layers: OnceLock<Vec<Layer<B>>>,
    state: Mutex<State<B>>,
    /// Held while a layer is fetched, which may wait for other processes.
    turn: Mutex<()>,
}

/// The layer that is whole, its words, and the weights that have been made of them.
type Whole<B> = (usize, Tensor<B, 1, Int>, Vec<Weight<B>>);

struct State<B: Nf4Backend> {
    /// The layers that the sweep has yet to deliver, the next one last. That one's gather has started.
    coming: Vec<usize>,
    whole: Option<Whole<B>>,
    last_used: usize,
}

impl<B: Nf4Backend> ShardedWeights<B> {
    pub fn new(world: &'static World, device: &B::Device) -> Result<Self> {
        let shared = Shared {
            world,
            collective: world.collective()?,
            device: device.clone(),
            layers: OnceLock::new(),
            state: State { coming: Vec::new(), whole: None, last_used: 0 }.into(),
            turn: Mutex::default(),
        };
        Ok(Self { shared: shared.into(), layers: Vec::new(), words: Vec::new(), layouts: Vec::new() })
    }

    /// Ends the loading. The weights can be used once every process has done so.
    pub fn finish(self) -> Result<()> {
        let Self { shared, layers, .. } = self;
        let Some(largest) = layers.iter().map(|layer| layer.shard.dims()[0]).max() else {
            let cause = "splits NF4 weights, and this model has none; use --quantization nf4".into();
            return Err(Error::Option { option: "shard-weights", cause });
        };
        shared.collective.reserve(largest * shared.world.size, &shared.device);
        shared.layers.get_or_init(|| layers);
        let lender: Weak<dyn Lender> = Arc::downgrade(&shared) as _;
        shared.world.peers.iter().for_each(|peers| *lock(&peers.lender) = Some(lender.clone()));
        Ok(())
    }
}

impl<B: Nf4Backend> Sharding<B> for ShardedWeights<B> {
    fn hold(&mut self, matrix: Nf4Matrix) -> Weight<B> {
        let (layer, index) = (self.layers.len(), self.layouts.len());
        self.layouts.push(matrix.append_to(&mut self.words));
        Weight::Packed(Arc::new(Absent { shared: self.shared.clone(), layer, index, dims: matrix.dims() }))
    }

    fn end_layer(&mut self) {
        let (World { rank, size, .. }, layouts) = (self.shared.world, std::mem::take(&mut self.layouts));
        if !layouts.is_empty() {
            let each = self.words.len().div_ceil(*size).next_multiple_of(ALIGNMENT);
            self.words.resize(each * size, 0);
            let shard = indices(&self.words[each * rank..][..each], &self.shared.device);
            self.layers.push(Layer { shard, layouts });
            self.words.clear();
        }
    }
}

impl<B: Nf4Backend> Shared<B> {
    fn layers(&self) -> &[Layer<B>] {
        self.layers.get().expect("sharded weights are used only once all are loaded")
    }

    fn start_next(&self, state: &State<B>) {
        if let Some(&layer) = state.coming.last() {
            self.collective.start_gather(&self.layers()[layer].shard, layer % 2);
        }
    }

    /// The backward pass starts on the layer that the forward pass left whole.
    fn begin(&self, sweep: Sweep, state: &mut State<B>) {
        let count = self.layers().len();
        state.coming = match sweep {
            Sweep::Forward => (0..count).rev().collect(),
            Sweep::Backward => (0..count - 1).collect(),
        };
        state.whole = None;
        self.start_next(state);
    }

    /// Makes the sweep's next layer whole, while the one after it is gathered.
    fn advance(&self, state: &mut State<B>) {
        state.whole =
            state.coming.pop().map(|layer| (layer, self.collective.finish_gather(layer % 2), Vec::new()));
        self.start_next(state);
    }

    fn weight(&self, layer: usize, index: usize) -> Weight<B> {
        let (_turn, mut state) = (lock(&self.turn), lock(&self.state));
        let is_whole = |state: &State<B>| state.whole.as_ref().is_some_and(|(whole, ..)| *whole == layer);
        if !is_whole(&state) && !state.coming.contains(&layer) {
            let sweep = if layer + 1 == state.last_used { Sweep::Backward } else { Sweep::Forward };
            drop(state);
            let is_agreed = self.world.agree_on(sweep);
            state = lock(&self.state);
            if is_agreed {
                self.begin(sweep, &mut state);
            } else {
                // The job is over, as the next exchange will say. Until then any values will do.
                let words = self.layers()[layer].shard.dims()[0] * self.world.size;
                state.whole = Some((layer, Tensor::zeros([words], (&self.device, DType::I32)), Vec::new()));
            }
        }
        while !is_whole(&state) {
            self.advance(&mut state);
        }
        state.last_used = layer;
        let (_, words, weights) = state.whole.as_mut().expect("it has just been gathered");
        if weights.is_empty() {
            *weights = B::nf4_weights_in(words.clone(), &self.layers()[layer].layouts);
        }
        weights[index].clone()
    }
}

impl<B: Nf4Backend> Lender for Shared<B> {
    fn finish_sweep(&self) {
        let state = &mut *lock(&self.state);
        while !state.coming.is_empty() {
            self.advance(state);
        }
    }

    fn serve(&self, sweep: Sweep) {
        self.begin(sweep, &mut lock(&self.state));
        self.finish_sweep();
    }
}

/// A matrix that is whole only while its layer is.
struct Absent<B: Nf4Backend> {
    shared: Arc<Shared<B>>,
    layer: usize,
    index: usize,
    dims: [usize; 2],
}

impl<B: Nf4Backend> fmt::Debug for Absent<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Absent").field("dims", &self.dims).finish_non_exhaustive()
    }
}

impl<B: Nf4Backend> PackedWeight<B> for Absent<B> {
    fn dims(&self) -> [usize; 2] {
        self.dims
    }

    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        self.shared.weight(self.layer, self.index).decode(dtype)
    }

    fn fetch(&self) -> Option<Weight<B>> {
        Some(self.shared.weight(self.layer, self.index))
    }
}
