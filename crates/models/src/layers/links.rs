//! What layers hand to one another beside the residual stream, and the gradients that come back the same way.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::ops::Ops;

/// It lasts as long as its pass, so a layer that is computed again finds the same. Clones share it.
#[derive(Clone)]
pub(crate) struct Links<A: Ops> {
    /// `[tokens, layers·width]`, if each layer has an embedding of its own.
    pub layer_inputs: Arc<OnceLock<Tensor<A, 2>>>,
    /// The keys and values of each layer whose own later layers attend to.
    pub keys: Shelf<usize, A>,
    pub d_keys: Shelf<usize, A::Plain>,
    /// By layer and first row.
    pub d_layer_inputs: Shelf<[usize; 2], A::Plain>,
}

#[derive(Clone)]
pub(crate) struct Shelf<Key, B: Backend>(Arc<Mutex<BTreeMap<Key, Tensor<B, 2>>>>);

impl<A: Ops> Default for Links<A> {
    fn default() -> Self {
        let (keys, d_keys, d_layer_inputs) =
            (Shelf(Arc::default()), Shelf(Arc::default()), Shelf(Arc::default()));
        Self { layer_inputs: Arc::default(), keys, d_keys, d_layer_inputs }
    }
}

impl<Key: Ord, B: Backend> Shelf<Key, B> {
    pub(super) fn lock(&self) -> MutexGuard<'_, BTreeMap<Key, Tensor<B, 2>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sum is kept in f32.
    pub(super) fn add(&self, key: Key, gradient: Tensor<B, 2>) {
        let mut all = self.lock();
        let sum = all.remove(&key).into_iter().fold(gradient.cast(DType::F32), Tensor::add);
        all.insert(key, sum);
    }
}
