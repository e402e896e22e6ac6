//! A folder for transformers. Tensors keep the names and the shapes that the checkpoint gave them.

mod bitsandbytes;
mod settings;
mod shards;

use burn::tensor::{DType, TensorData};
use lora::LayerKind;
use tensor_file::TensorInfo;

use crate::choice::Target;
use crate::encoding::Encoding;
use crate::job::Job;
use crate::matrix::{Matrix, Order};
use crate::weights::Weights;
use crate::{Error, Fidelity, Format, Progress, Result};
pub use settings::{HOW_TO_LOAD, HOW_TO_LOAD_FILE};
use shards::Shards;

/// How some of the folder's tensors are made.
enum Step {
    /// A layer's matrices, merged, as floats.
    Floats(usize),
    /// A module's matrix, merged and quantised.
    Nf4(usize),
    /// A quantised matrix that is no layer's, as floats.
    Decode(String),
    /// A tensor as it is, in this type.
    Carry(String, DType),
}

/// The type of the folder's floats, its encoding, and torch's name for it.
fn floats(job: &Job<'_>) -> Result<(DType, Encoding, &'static str)> {
    let usual = job.weights.usual_dtype()?;
    let dtype = job.export.dtype.unwrap_or(if usual == DType::F16 { usual } else { DType::BF16 });
    let (encoding, torch_name) = match dtype {
        DType::BF16 => (Encoding::Bf16, "bfloat16"),
        DType::F16 => (Encoding::F16, "float16"),
        DType::F32 => (Encoding::F32, "float32"),
        other => {
            return Err(Error::Usage(format!(
                "a model is written in bf16, f16 or f32, not {}",
                other.name()
            )));
        }
    };
    Ok((dtype, encoding, torch_name))
}

/// Whether the experts stay in MXFP4. A config has one method of quantisation, and states it of all of them.
fn keeps_mxfp4(job: &Job<'_>) -> bool {
    let weights = &job.weights;
    let mut stacks = (0..weights.layers.len()).filter(|layer| weights.layers[*layer].is_stack());
    job.export.format == Format::Merged
        && weights.config.model.has_mxfp4()
        && stacks.all(|layer| weights.is_unchanged_mxfp4(layer))
}

fn targets(job: &Job<'_>, encoding: Encoding) -> Vec<Target> {
    let is_packed = |kind: &LayerKind| job.export.format == Format::Nf4 && *kind == LayerKind::Module;
    let layers = job.weights.layers.iter();
    layers
        .map(|layer| if is_packed(&layer.kind) { Target::Nf4 } else { Target::Rows(encoding, None) })
        .collect()
}

pub(crate) fn write(job: &mut Job<'_>) -> Result<Option<Fidelity>> {
    let ((dtype, encoding, torch_name), usual) = (floats(job)?, job.weights.usual_dtype()?);
    let fidelity = job.choose(&targets(job, encoding))?;
    let keeps_mxfp4 = keeps_mxfp4(job);
    let mut layout = Layout { weights: &mut job.weights, dtype, steps: Vec::new(), groups: Vec::new() };
    layout.add_layers(job.export.format == Format::Nf4, keeps_mxfp4)?;
    layout.add_others(usual)?;
    let Layout { steps, groups, .. } = layout;

    let mut shards = Shards::create(&mut job.staging, groups, job.export.max_shard_bytes)?;
    for (done, step) in (1..).zip(&steps) {
        step.run(&mut job.weights, (dtype, encoding), &mut shards)?;
        (job.on_progress)(Progress::Writing { done, total: steps.len() });
    }
    shards.finish()?;
    settings::write(job, torch_name)?;
    Ok(fidelity)
}

/// The folder's tensors in groups that share a shard, and the steps that make them.
struct Layout<'a> {
    weights: &'a mut Weights,
    dtype: DType,
    steps: Vec<Step>,
    groups: Vec<Vec<TensorInfo>>,
}

impl Layout<'_> {
    /// Only modules are quantised: bitsandbytes has no form for a router or a stack of experts.
    fn add_layers(&mut self, quantizes: bool, keeps_mxfp4: bool) -> Result<()> {
        let (weights, checkpoint) = (&*self.weights, &self.weights.checkpoint);
        for (index, layer) in weights.layers.iter().enumerate() {
            let mut names: Vec<_> = (0..layer.copies()).flat_map(|copy| weights.parts(index, copy)).collect();
            names.dedup();
            if keeps_mxfp4 && layer.is_stack() {
                for name in layer.mxfp4_names() {
                    self.groups.push(vec![checkpoint.outline(&name)?.clone()]);
                    self.steps.push(Step::Carry(name, DType::U8));
                }
            } else if !quantizes || layer.kind != LayerKind::Module {
                self.steps.push(Step::Floats(index));
                for name in &names {
                    let stored = weights.stored_name(name)?;
                    self.groups.push(vec![TensorInfo::new(stored, self.dtype, &weights.part_shape(index))]);
                }
            } else if weights.is_changed(index)
                || !checkpoint.has(&format!("{}{}", names[0], bitsandbytes::STATE))
                || checkpoint.outline(&names[0])?.dtype != DType::U8
            {
                self.steps.push(Step::Nf4(index));
                self.groups.push(bitsandbytes::outlines(&weights.stored_name(&names[0])?, layer.dims));
            } else {
                // It is NF4 already, and unchanged.
                names.extend(checkpoint.companions(&names[0]));
                let group: Vec<_> =
                    names.iter().map(|name| checkpoint.outline(name).cloned()).collect::<Result<_>>()?;
                self.steps
                    .extend(names.into_iter().zip(&group).map(|(name, own)| Step::Carry(name, own.dtype)));
                self.groups.push(group);
            }
        }
        Ok(())
    }

    /// A tensor that is not in the checkpoint's `usual` type is so on purpose, and stays so.
    fn add_others(&mut self, usual: DType) -> Result<()> {
        let checkpoint = &mut self.weights.checkpoint;
        for name in self.weights.others.clone() {
            let mut outline = checkpoint.outline(&name)?.clone();
            if checkpoint.is_packed(&name) {
                outline =
                    TensorInfo::new(outline.name, self.dtype, &checkpoint.read_matrix(&name, 0)?.dims());
                self.steps.push(Step::Decode(name));
            } else {
                outline.dtype = if outline.dtype == usual { self.dtype } else { outline.dtype };
                self.steps.push(Step::Carry(name, outline.dtype));
            }
            self.groups.push(vec![outline]);
        }
        Ok(())
    }
}

impl Step {
    fn run(
        &self,
        weights: &mut Weights,
        (dtype, encoding): (DType, Encoding),
        shards: &mut Shards,
    ) -> Result<()> {
        match self {
            &Self::Floats(layer) if weights.layers[layer].is_transposed => {
                let own = weights.layers[layer].clone();
                for copy in 0..own.copies() {
                    let (matrix, mut all) = (weights.matrix(layer, copy)?, Vec::new());
                    let sums = matrix.write(&Order::of_rows(0..own.dims[0]), encoding, &mut |bytes| {
                        all.extend_from_slice(bytes);
                        Ok(())
                    })?;
                    weights.count(layer, sums);
                    let stored = own.reordered(TensorData::from_bytes_vec(all, own.dims, dtype));
                    shards.append(&weights.stored_name(&own.name)?, stored.as_bytes())?;
                }
            }
            &Self::Floats(layer) => {
                for copy in 0..weights.layers[layer].copies() {
                    let (matrix, parts) = (weights.matrix(layer, copy)?, weights.parts(layer, copy));
                    let height = matrix.dims()[0] / parts.len();
                    for (index, name) in parts.iter().enumerate() {
                        let (name, order) = (
                            weights.stored_name(name)?,
                            Order::of_rows(index * height..(index + 1) * height),
                        );
                        weights.count(
                            layer,
                            matrix.write(&order, encoding, &mut |bytes| shards.append(&name, bytes))?,
                        );
                    }
                }
            }
            &Self::Nf4(layer) => {
                let matrix = weights.matrix(layer, 0)?;
                weights.count(
                    layer,
                    bitsandbytes::write(&matrix, &weights.stored_name(&matrix.name)?, dtype, shards)?,
                );
            }
            Self::Decode(name) => {
                let matrix = Matrix::plain(name, vec![weights.checkpoint.read_matrix(name, 0)?]);
                let (name, order) = (weights.stored_name(name)?, Order::of_rows(0..matrix.dims()[0]));
                matrix.write(&order, encoding, &mut |bytes| shards.append(&name, bytes))?;
            }
            Self::Carry(name, dtype) => {
                let data = convert(name, weights.checkpoint.read(name)?, *dtype)?;
                shards.append(&weights.stored_name(name)?, data.as_bytes())?;
            }
        }
        Ok(())
    }
}

fn convert(name: &str, data: TensorData, dtype: DType) -> Result<TensorData> {
    let is_finite = |data: &TensorData| !data.dtype.is_float() || data.iter().all(f32::is_finite);
    if !is_finite(&data) {
        return Err(Error::NotFinite { name: name.into() });
    }
    if data.dtype == dtype {
        return Ok(data);
    }
    Some(data.convert_dtype(dtype)).filter(is_finite).ok_or_else(|| Error::Overflow { name: name.into() })
}
