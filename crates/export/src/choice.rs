//! Choosing how to round: each candidate answers sample text, and the nearest to the trained model wins.

use std::cell::Cell;

use crate::encoding::Encoding;
use crate::fidelity::shift_kept;
use crate::job::Job;
use crate::matrix::{Matrix, Order};
use crate::probe::{Probe, Prober, Version};
use crate::weights::{Recipe, Rounding};
use crate::{Base, Error, Fidelity, Format, Progress, Result, nf4};

/// A candidate that keeps every answer within this divergence leaves nothing for another to gain.
const CLOSE_ENOUGH: f64 = 1e-3;
/// A candidate must keep this share of the fine-tune's shift to take the place of an earlier one.
const ENOUGH_SHIFT: f64 = 0.8;

/// How the export holds one of the model's layers.
pub(crate) enum Target {
    /// Each row in this encoding, with its columns in this order if it is not their own.
    Rows(Encoding, Option<Vec<usize>>),
    Nf4,
}

impl Target {
    /// The values that a reader will get for `rows`.
    fn values(&self, matrix: &Matrix, rows: &[usize]) -> Result<Vec<f32>> {
        match self {
            Self::Rows(encoding, columns) => {
                matrix.rounded(&Order { rows: rows.to_vec(), columns: columns.clone() }, *encoding)
            }
            Self::Nf4 => {
                let all = nf4::quantize(matrix)?.dequantize();
                Ok(Order::of_rows(rows.iter().copied()).select(&all, matrix.dims()[1]))
            }
        }
    }
}

impl Job<'_> {
    /// The first keeps any change on average, and is the likeliest to win.
    fn candidates(&self) -> Vec<Recipe> {
        let (weights, format) = (&self.weights, self.export.format);
        let recipe = |base, rounding| Recipe { base, rounding };
        if !format.is_quantized() {
            return vec![weights.recipe];
        }
        let is_on_grid = |base| format == Format::Nf4 && weights.is_on_nf4_grid(base);
        let first = weights.recipe.base;
        let mut recipes = Vec::from_iter(is_on_grid(first).then(|| recipe(first, Rounding::Stochastic)));
        recipes.push(recipe(first, Rounding::Feedback));
        // NF4's nearest levels to the original weights are those of training, but where the adapter has moved one.
        let returns_to_grid = weights.has_two_bases() && is_on_grid(Base::Dequantized);
        if weights.has_two_bases() && self.export.base != Some(Base::Dequantized) {
            let rounding = if returns_to_grid { Rounding::Plain } else { Rounding::Feedback };
            recipes.push(recipe(Base::Original, rounding));
        }
        recipes.dedup();
        recipes
    }

    /// Leaves the best recipe in the weights, and returns how it did. Without samples nothing is chosen.
    /// There is one of `targets` for each of the weights' layers.
    pub(crate) fn choose(&mut self, targets: &[Target]) -> Result<Option<Fidelity>> {
        let (export, candidates) = (self.export, self.candidates());
        let Some(test) = Probe::new(export.test) else { return Ok(None) };
        let calibration = Probe::new(export.calibration).filter(|_| export.format.is_quantized());
        let vocabulary = self.weights.config.model.vocabulary;
        if calibration.iter().chain([&test]).any(|probe| probe.largest_token() >= vocabulary) {
            return Err(Error::Usage("the sample text has tokens that the model lacks".into()));
        }

        let is_merged = export.adapter.is_none() && self.is_fine_tuned();
        let passes = usize::from(calibration.is_some()) + 2 + candidates.len();
        let (total, done) = (passes * self.weights.config.model.layers, Cell::new(0));
        let mut on_layer = || {
            done.set(done.get() + 1);
            (self.on_progress)(Progress::Measuring { done: done.get(), total });
        };
        let mut prober = Prober { folder: export.model, weights: &mut self.weights, on_layer: &mut on_layer };
        let exact: Version<'_> = &|_, matrix, rows| Target::Rows(Encoding::F32, None).values(matrix, rows);
        prober.weights.recipe = Recipe::TRAINED;
        if let Some(calibration) = calibration {
            prober.weights.feedback = prober.feedback(&calibration, exact)?;
        }
        let trained = prober.predict(&test, exact, &[])?;
        let untrained = prober.predict(&test, &|_, matrix, rows| matrix.untrained(rows), &trained)?;

        let mut best: Option<(Recipe, Fidelity)> = None;
        for recipe in candidates {
            prober.weights.recipe = recipe;
            let written =
                prober.predict(&test, &|layer, own, rows| targets[layer].values(own, rows), &trained)?;
            let base = Some(&untrained[..]).filter(|_| !is_merged);
            let found = Fidelity::new([&trained, &written], base, &test.answers);
            // Rounding a slight fine-tune away adds no noise, so it can have the least divergence.
            let is_whole = shift_kept([&trained, &untrained, &written]) >= ENOUGH_SHIFT;
            if best.is_none_or(|(_, best)| is_whole && found.divergence < best.divergence) {
                best = Some((recipe, found));
            }
            if found.divergence < CLOSE_ENOUGH && found.answers_kept == found.answers_changed {
                break;
            }
        }
        if done.get() < total {
            (self.on_progress)(Progress::Measuring { done: total, total });
        }
        let (recipe, fidelity) = best.expect("there is always a candidate");
        self.weights.recipe = recipe;
        match fidelity.kept() {
            Some(kept) if kept < export.min_kept => Err(Error::FineTuneLost(fidelity)),
            _ => Ok(Some(fidelity)),
        }
    }
}
