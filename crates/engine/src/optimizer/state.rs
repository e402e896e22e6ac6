//! AdamW's moments, in the three ways that they can be kept.

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{AdamW, Kernels, Moments, PackedMoments};
use tensor_file::TensorFile;

use crate::{Error, Result};

/// In a checkpoint. Each is flat, in the order of the adapter's buffer.
const FULL_NAMES: [&str; 2] = ["exp_avg", "exp_avg_sq"];
const PACKED_NAMES: [&str; 2] = ["moment_codes", "moment_scales"];

/// How AdamW's moments are held.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MomentStorage {
    /// In f32.
    #[default]
    Full,
    /// In eight bits each.
    Packed,
    /// Packed, and on the device only during an update, when no activations are.
    Paged,
}

#[allow(clippy::large_enum_variant, reason = "a run has one")]
pub(crate) enum OptimizerState<B: Kernels> {
    Full(Moments<B>),
    Packed(PackedMoments<B>),
    Paged([TensorData; 2]),
}

fn upload<B: Kernels>([codes, scales]: [TensorData; 2], device: &B::Device) -> PackedMoments<B> {
    PackedMoments {
        codes: Tensor::from_data(codes, (device, DType::I32)),
        scales: Tensor::from_data(scales, (device, DType::F32)),
    }
}

fn download<B: Kernels>(packed: &PackedMoments<B>) -> [TensorData; 2] {
    [packed.codes.to_data(), packed.scales.to_data()]
}

impl<B: Kernels> OptimizerState<B> {
    pub fn zeros(storage: MomentStorage, parameters: usize, device: &B::Device) -> Self {
        let zeros = || Tensor::zeros([parameters], (device, DType::F32));
        match storage {
            MomentStorage::Full => Self::Full(Moments { first: zeros(), second: zeros() }),
            MomentStorage::Packed => Self::Packed(PackedMoments::zeros(parameters, device)),
            MomentStorage::Paged => Self::Paged(download(&PackedMoments::<B>::zeros(parameters, device))),
        }
    }

    pub fn read(
        storage: MomentStorage,
        parameters: usize,
        file: &mut TensorFile,
        device: &B::Device,
    ) -> Result<Self> {
        let (names, lengths) = match storage {
            MomentStorage::Full => (FULL_NAMES, [parameters; 2]),
            MomentStorage::Packed | MomentStorage::Paged => {
                (PACKED_NAMES, PackedMoments::<B>::lengths(parameters))
            }
        };
        if names.iter().zip(lengths).any(|(name, length)| file.shape(name) != Some(&[length])) {
            let cause = "it does not fit this adapter and optimiser".into();
            return Err(Error::File { path: file.path().into(), cause });
        }
        let stored = [file.read(names[0])?, file.read(names[1])?];
        Ok(match storage {
            MomentStorage::Full => {
                let [first, second] = stored.map(|data| Tensor::from_data(data, (device, DType::F32)));
                Self::Full(Moments { first, second })
            }
            MomentStorage::Packed => Self::Packed(upload(stored, device)),
            MomentStorage::Paged => Self::Paged(stored),
        })
    }

    pub fn tensors(&self) -> Vec<(String, TensorData)> {
        let (names, data) = match self {
            Self::Full(moments) => (FULL_NAMES, [moments.first.to_data(), moments.second.to_data()]),
            Self::Packed(packed) => (PACKED_NAMES, download(packed)),
            Self::Paged(data) => (PACKED_NAMES, data.clone()),
        };
        names.into_iter().map(String::from).zip(data).collect()
    }

    pub fn update(&mut self, parameters: &mut Tensor<B, 1>, gradients: &mut Tensor<B, 1>, settings: &AdamW) {
        match self {
            Self::Full(moments) => B::adamw(parameters, gradients, moments, settings),
            Self::Packed(packed) => B::adamw_8bit(parameters, gradients, packed, settings),
            Self::Paged(data) => {
                let mut packed = upload(data.clone(), &parameters.device());
                B::adamw_8bit(parameters, gradients, &mut packed, settings);
                *data = download(&packed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kernels::{Cpu, floats, to_floats};

    use super::*;

    /// Twenty steps down a bowl, with the state saved and read back halfway.
    fn descend(storage: MomentStorage) -> Vec<f32> {
        let (device, folder) = (Default::default(), tempfile::tempdir().unwrap());
        let mut parameters = floats::<Cpu, 1>(
            (0..700).map(|index| 2.0 + (index as f32).sin()).collect(),
            [700],
            DType::F32,
            &device,
        );
        let mut state = OptimizerState::zeros(storage, 700, &device);
        for step in 1..=20 {
            let mut gradients = parameters.clone() * 2.0;
            state.update(&mut parameters, &mut gradients, &AdamW::new(step, 0.03));
            if step == 10 {
                let path = folder.path().join("state");
                tensor_file::write(&path, &state.tensors()).unwrap();
                state = OptimizerState::read(storage, 700, &mut TensorFile::open(&path).unwrap(), &device)
                    .unwrap();
            }
        }
        to_floats(parameters)
    }

    #[test]
    fn eight_bits_follow_f32_and_paging_changes_nothing() {
        let [full, packed, paged] =
            [MomentStorage::Full, MomentStorage::Packed, MomentStorage::Paged].map(descend);
        assert_eq!(packed, paged);
        // Each parameter has moved by about 0.58.
        assert!(full != packed && full.iter().zip(packed).all(|(full, packed)| (full - packed).abs() < 0.03));
    }
}
