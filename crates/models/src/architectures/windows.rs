//! Families in which some layers have a sliding window, and the rest see everything.

use std::sync::Arc;

use serde_json::json;

use super::standard::{Decoder, Layer, sliding_window};
use crate::Error;
use crate::description::{GgufConfig, Rope};
use crate::json::Settings;

pub(super) struct Windows {
    /// For each layer, whether it has the window.
    pub slides: Vec<bool>,
    pub size: usize,
}

/// Every layer but the last of each `period`.
pub(super) fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|count| !count.is_multiple_of(period)).collect()
}

/// The period of which `kinds` is [`all_but_every`], if there is one.
pub(super) fn period_of(kinds: &[bool]) -> Option<usize> {
    let period = kinds.iter().take_while(|own| **own).count() + 1;
    (kinds == all_but_every(period, kinds.len())).then_some(period)
}

impl Windows {
    /// Unless `layer_types` says otherwise, the last layer of each `period` has no window.
    pub fn read(decoder: &Decoder, settings: &Settings, period: usize) -> Result<Self, Error> {
        let stated = decoder.layers_of_type(settings, "sliding_attention")?;
        let slides = stated.unwrap_or_else(|| all_but_every(period, decoder.layers));
        match sliding_window(settings)? {
            None if slides.contains(&true) => {
                Err(settings.invalid("sliding_window", "is null, but some layers slide"))
            }
            size => Ok(Self { slides, size: size.unwrap_or(0) }),
        }
    }

    pub fn of(&self, layer: Layer<'_>) -> Option<usize> {
        self.slides[layer.index].then_some(self.size)
    }

    /// The rotary embeddings of the full layers and of the others, whose heads have `sizes`. In an older config
    /// `rope_theta` and `rope_scaling` are for the full layers alone.
    pub fn ropes(
        &self,
        settings: &Settings,
        sizes: [usize; 2],
        sliding_theta: f64,
    ) -> Result<[Arc<Rope>; 2], Error> {
        let of_kind = |kind| settings.child("rope_parameters")?.map_or(Ok(None), |both| both.child(kind));
        if let Some(flat) = settings.child("rope_parameters")? {
            ["rope_type", "rope_theta"].into_iter().try_for_each(|key| flat.absent(key))?;
        }
        let (bare, full) =
            (settings.without("rope_theta"), settings.child("rope_scaling")?.or(of_kind("full_attention")?));
        let full = Rope::from_parameters(settings, full.as_ref().unwrap_or(settings), sizes[0])?;
        let bare = bare.with_defaults(json!({"rope_theta": sliding_theta}));
        let sliding =
            Rope::from_parameters(&bare, of_kind("sliding_attention")?.as_ref().unwrap_or(&bare), sizes[1])?;
        if [full.width(), sliding.width()] != sizes {
            return Err(settings
                .invalid("partial_rotary_factor", "is below 1, which this architecture does not have"));
        }
        Ok([full, sliding].map(Arc::new))
    }

    pub fn add_to(&self, gguf: &mut GgufConfig) {
        let period = period_of(&self.slides);
        gguf.refuse_if(
            period.is_none(),
            "`layer_types` whose full attention does not come at an even interval",
        );
        gguf.add_sizes(&[
            ("attention.sliding_window", self.size),
            ("attention.sliding_window_pattern", period.unwrap_or(1)),
        ]);
    }
}
