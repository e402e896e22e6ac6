//! An adapter on its own, which llama.cpp applies to a GGUF of its base.

use kernels::cpu::Isa;
use lora::{Change, LayerKind};

use super::file::{Entry, Writer};
use super::settings;
use super::tensors::{self, GgufMatrix};
use crate::encoding::Encoding;
use crate::job::Job;
use crate::weights::Weights;
use crate::{Error, GgufType, Progress, Result};

fn refusal(what: &str) -> Error {
    Error::NotInLlamaCpp { what: format!("{what} as a separate adapter"), remedy: "export the merged model" }
}

pub(crate) fn write_adapter(job: &mut Job<'_>, kind: GgufType) -> Result<()> {
    let weights = &mut job.weights;
    let adapter =
        weights.adapter.as_ref().ok_or_else(|| Error::Usage("there is no adapter to write".into()))?;
    if adapter.config().decomposed {
        return Err(refusal("DoRA"));
    }
    let (config, model) = (adapter.config(), &weights.config.model);
    let mut tables =
        (0..weights.layers.len()).filter(|layer| weights.layers[*layer].linear_shape().is_table());
    if !config.modules_to_save.is_empty() {
        return Err(refusal("modules that are trained whole"));
    }
    if config.vocabulary.is_some() || job.export.adds_tokens()? {
        return Err(refusal("new tokens"));
    }
    if weights.is_tied && !config.embedding_tokens.is_empty() {
        return Err(refusal("trained tokens of a tied head"));
    }
    let is_tied_in_base =
        weights.is_tied || model.tied_head && !weights.checkpoint.has(&model.head.tensor_name());
    if is_tied_in_base && tables.any(|layer| weights.rank(layer).is_some()) {
        return Err(refusal("LoRA on a tied embedding or head"));
    }
    for (index, layer) in weights.layers.iter().enumerate() {
        if weights.rank(index).is_some()
            && layer.gguf_names.iter().any(|own| model.gguf.unadaptable.contains(own))
        {
            return Err(refusal(&format!("LoRA on {}", layer.name)));
        }
    }
    if weights.has_other_tables()? {
        return Err(refusal("an embedding or a head that replaces the model's"));
    }
    let mut metadata = settings::general(&weights.config.model.gguf, "adapter", job.export.name)?;
    metadata.set("adapter.type", "lora");
    // A file has one alpha. Zero means a scale of one, and each layer's own scale goes into its `B`.
    metadata.set("adapter.lora.alpha", 0f32);

    let encoding = if kind == GgufType::Bf16 { Encoding::Bf16 } else { Encoding::F16 };
    let adapted = |tensor: GgufMatrix| Some((entries(weights, &tensor, encoding)?, tensor));
    let tensors: Vec<_> = tensors::matrices(&weights.layers).into_iter().filter_map(adapted).collect();
    let listed: Vec<_> = tensors.iter().flat_map(|(entries, _)| entries).collect();
    let mut writer = Writer::create(job.staging.add(&kind.file_name("adapter")), metadata, &listed)?;
    for (done, (entries, tensor)) in (1..).zip(&tensors) {
        let mut stacked = [Vec::new(), Vec::new()];
        for copy in 0..weights.layers[tensor.layer].copies() {
            stacked.iter_mut().zip(factors(weights, tensor, copy)?).for_each(|(all, own)| all.extend(own));
        }
        for (entry, values) in entries.iter().zip(stacked) {
            writer.write_whole(entry, values)?;
        }
        (job.on_progress)(Progress::Writing { done, total: tensors.len() });
    }
    writer.finish()
}

/// Those of the two factors, if the matrix is adapted.
fn entries(weights: &Weights, tensor: &GgufMatrix, encoding: Encoding) -> Option<[Entry; 2]> {
    let rank = weights.rank(tensor.layer)?;
    let (stack, &[outputs, inputs]) =
        tensor.entry.shape.split_last_chunk().expect("it is a matrix or a stack");
    // The embedding's rows are looked up in `A`, and what is found there is multiplied by `B`.
    let [a, b] = if weights.layers[tensor.layer].kind == LayerKind::Embedding {
        [[outputs, rank], [inputs, rank]]
    } else {
        [[rank, inputs], [outputs, rank]]
    };
    Some([("a", a), ("b", b)].map(|(factor, dims)| Entry {
        name: format!("{}.lora_{factor}", tensor.entry.name),
        shape: [stack, &dims].concat(),
        encoding,
    }))
}

/// One matrix's factors, in the shapes of [`entries`].
fn factors(weights: &mut Weights, tensor: &GgufMatrix, copy: usize) -> Result<[Vec<f32>; 2]> {
    let [outputs, inputs] = weights.layers[tensor.layer].dims;
    match weights.change(tensor.layer, copy)?.as_deref() {
        Some(Change::LowRank { rank, a, b, .. })
            if weights.layers[tensor.layer].kind == LayerKind::Embedding =>
        {
            Ok([b.clone(), (0..a.len()).map(|at| a[at % rank * inputs + at / rank]).collect()])
        }
        Some(Change::LowRank { rank, a, b, .. }) => {
            let mut a = a.clone();
            a.chunks_mut(inputs).for_each(|row| tensor.order.arrange(row));
            Ok([a, tensor.order.select(b, *rank)])
        }
        // Replacing a row is a change of rank one: its difference, times a column that picks it.
        Some(Change::Rows { tokens, values, .. }) => {
            let (table, rank) = (weights.matrix(tensor.layer, copy)?, tokens.len());
            let (mut differences, mut picks) = (vec![0.0; values.len()], vec![0.0; outputs * rank]);
            for (index, (token, row)) in tokens.iter().zip(differences.chunks_mut(inputs)).enumerate() {
                table.read_stored(Isa::current(), *token as usize, row);
                row.iter_mut()
                    .zip(&values[index * inputs..])
                    .for_each(|(own, trained)| *own = trained - *own);
                picks[*token as usize * rank + index] = 1.0;
            }
            let transposed =
                (0..values.len()).map(|at| differences[at % rank * inputs + at / rank]).collect();
            let is_embedding = weights.layers[tensor.layer].kind == LayerKind::Embedding;
            Ok(if is_embedding { [picks, transposed] } else { [differences, picks] })
        }
        _ => Err(refusal("this kind of change")),
    }
}
