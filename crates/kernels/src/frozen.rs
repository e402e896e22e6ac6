//! A frozen linear layer as a burn module.
//!
//! A user's module knows only `B: Backend`. That says neither whether `B` has kernels nor what it tracks,
//! so both are settled where they are known, and kept behind a trait object.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::module::{
    AutodiffModule, Content, Devices, EmptyRecord, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::tensor::backend::{AutodiffBackend, Backend};
use burn::tensor::{DType, Tensor, TensorPrimitive};

use crate::ops::{self, LinearTape, Ops};
use crate::{Part, Weight};

/// `x·Wᵀ` for a frozen [`Weight`], dense or packed, on any backend.
///
/// It has no parameters, records nothing, and stays on the device where it was made.
#[derive(Debug, Clone)]
pub struct FrozenLinear<B: Backend> {
    /// `[outputs, inputs]`.
    dims: [usize; 2],
    device: B::Device,
    product: Arc<dyn Product<B>>,
}

/// One way to multiply by a weight.
trait Product<B: Backend>: Debug + Send + Sync {
    fn decode(&self, dtype: DType) -> Tensor<B, 2>;

    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        forward_decoded(self, x)
    }

    /// The gradient of `x`.
    fn backward(&self, _x: Tensor<B, 2>, d_output: Tensor<B, 2>) -> Tensor<B, 2> {
        let weight = self.decode(d_output.dtype());
        d_output.matmul(weight)
    }

    /// The [`FrozenLinear`] on the backend that `B` tracks, if that backend is known.
    fn plain(&self) -> Option<Box<dyn Any>> {
        None
    }
}

fn forward_decoded<B: Backend>(product: &(impl Product<B> + ?Sized), x: Tensor<B, 2>) -> Tensor<B, 2> {
    let weight = product.decode(x.dtype());
    x.matmul(weight.transpose())
}

impl<B: Backend> Product<B> for Weight<B> {
    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        Weight::decode(self, dtype)
    }
}

/// Through a backend's kernels.
#[derive(Debug)]
struct Fused<B: Ops> {
    part: Part<B::Plain>,
    device: B::Device,
}

/// `x` in a type that the kernels take.
fn narrow<B: Backend>(x: Tensor<B, 2>) -> Tensor<B, 2> {
    if matches!(x.dtype(), DType::F32 | DType::BF16 | DType::F16) { x } else { x.cast(DType::F32) }
}

impl<B: Ops> Product<B> for Fused<B> {
    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        B::constant(self.part.weight.decode(dtype))
    }

    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let dtype = x.dtype();
        ops::linear(narrow(x), vec![self.part.clone()], None).0.cast(dtype)
    }

    fn backward(&self, x: Tensor<B, 2>, d_output: Tensor<B, 2>) -> Tensor<B, 2> {
        let (dtype, [x, d_output]) = (x.dtype(), [x, d_output].map(B::plain).map(narrow));
        let mut no_adapters = Tensor::zeros([1], (&self.device, DType::F32));
        let tape = LinearTape::new(x, vec![self.part.clone()], None);
        B::constant(tape.backward(d_output, &mut no_adapters).cast(dtype))
    }

    fn plain(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(FrozenLinear::<B::Plain>::new(self.part.weight.clone(), &self.device)))
    }
}

/// A layer of the inner backend as one step of the tape, which then holds no decoded weight.
#[derive(Debug)]
struct Tracked<B: AutodiffBackend>(FrozenLinear<B::InnerBackend>);

/// The same tensor on another backend, if the two have one type of tensor.
fn retype<A: Backend, B: Backend>(tensor: &Tensor<A, 2>) -> Option<Tensor<B, 2>> {
    let primitive = tensor.clone().into_primitive().tensor();
    let same: &B::FloatTensorPrimitive = (&primitive as &dyn Any).downcast_ref()?;
    Some(Tensor::from_primitive(TensorPrimitive::Float(same.clone())))
}

impl<B: AutodiffBackend> Product<B> for Tracked<B> {
    fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        Tensor::from_inner(self.0.decode(dtype))
    }

    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        // Only `Autodiff` takes new steps. Its checkpoint strategies share a type of tensor, and treat
        // a product alike.
        let Some(tracked) = retype::<B, Autodiff<B::InnerBackend>>(&x) else {
            return forward_decoded(self, x);
        };
        let (product, x) = (self.0.product.clone(), x.inner());
        let output = product.forward(x.clone());
        let output = ops::record([tracked], output, move |d_output| [product.backward(x.clone(), d_output)]);
        retype(&output).expect("the input had this type")
    }

    fn plain(&self) -> Option<Box<dyn Any>> {
        Some(Box::new(self.0.clone()))
    }
}

impl<B: Ops> FrozenLinear<B> {
    /// Multiplies by `weight`, which is on `device`, with `B`'s kernels.
    pub fn new(weight: Weight<B::Plain>, device: &B::Device) -> Self {
        let (dims, device) = (weight.dims(), device.clone());
        let fused = Fused::<B> { part: Part::new(weight, None), device: device.clone() };
        Self { dims, device, product: Arc::new(fused) }
    }
}

impl<B: Backend> FrozenLinear<B> {
    /// Multiplies in plain burn operations, and decodes the whole weight for each product.
    ///
    /// If `B` is `Autodiff`, the tape keeps that copy until the backward pass. It keeps none for a layer
    /// that was made on the inner backend and moved by [`AutodiffModule::from_inner`].
    pub fn reference(weight: Weight<B>, device: &B::Device) -> Self {
        Self { dims: weight.dims(), device: device.clone(), product: Arc::new(weight) }
    }

    /// `[outputs, inputs]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// Where the weight is.
    pub fn device(&self) -> &B::Device {
        &self.device
    }

    /// The weight as floats, `[outputs, inputs]`.
    pub fn decode(&self, dtype: DType) -> Tensor<B, 2> {
        self.product.decode(dtype)
    }

    /// `[..., inputs]` to `[..., outputs]`.
    pub fn forward<const D: usize>(&self, x: Tensor<B, D>) -> Tensor<B, D> {
        let mut shape = x.dims();
        let rows = x.reshape([shape[..D - 1].iter().product(), shape[D - 1]]);
        shape[D - 1] = self.dims[0];
        self.product.forward(rows).reshape(shape)
    }
}

impl<B: AutodiffBackend> FrozenLinear<B> {
    /// The same layer without tracking. A [`reference`](Self::reference) that was made on `B` has none,
    /// and [`AutodiffModule::valid`] then has to decode its weight.
    pub fn inner(&self) -> Option<FrozenLinear<B::InnerBackend>> {
        self.product.plain()?.downcast().ok().map(|layer| *layer)
    }
}

impl<B: Backend> Module<B> for FrozenLinear<B> {
    type Record = EmptyRecord;

    fn collect_devices(&self, mut devices: Devices<B>) -> Devices<B> {
        if !devices.contains(&self.device) {
            devices.push(self.device.clone());
        }
        devices
    }

    fn fork(self, _: &B::Device) -> Self {
        self
    }

    fn to_device(self, _: &B::Device) -> Self {
        self
    }

    fn visit<V: ModuleVisitor<B>>(&self, _: &mut V) {}

    fn map<M: ModuleMapper<B>>(self, _: &mut M) -> Self {
        self
    }

    fn load_record(self, _: EmptyRecord) -> Self {
        self
    }

    fn into_record(self) -> EmptyRecord {
        EmptyRecord
    }
}

impl<B: AutodiffBackend> AutodiffModule<B> for FrozenLinear<B> {
    type InnerModule = FrozenLinear<B::InnerBackend>;

    fn valid(&self) -> Self::InnerModule {
        let decoded = || Weight::Dense(self.decode(DType::F32).inner());
        self.inner().unwrap_or_else(|| FrozenLinear::reference(decoded(), &self.device))
    }

    fn from_inner(layer: Self::InnerModule) -> Self {
        Self { dims: layer.dims, device: layer.device.clone(), product: Arc::new(Tracked::<B>(layer)) }
    }
}

impl<B: Backend> ModuleDisplayDefault for FrozenLinear<B> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("FrozenLinear {{shape: {:?}}}", self.dims)).optional()
    }
}

impl<B: Backend> ModuleDisplay for FrozenLinear<B> {}
