//! An adapter's settings.

use crate::targets::{compile, is_match};
use crate::{Error, KeyStyle, Targets};

/// Far above any rank in use, and low enough that a slip of the keyboard is refused at once.
const MAX_RANK: usize = 4096;

/// A token that was added to a model's tokenizer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewToken {
    /// Its number, which may lie past the model's rows.
    pub id: u32,
    /// The tokens that its text was before. Its rows start as the mean of theirs.
    pub pieces: Vec<u32>,
}

/// An adapter's settings, with the meanings that PEFT gives them.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The inner width of the two factors.
    pub rank: usize,
    /// The adapter's output is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// The share of the adapter's input that is dropped in training.
    pub dropout: f64,
    /// The layers to adapt.
    pub targets: Targets,
    /// rsLoRA: multiply by `alpha / √rank` instead.
    pub rank_stabilized: bool,
    /// Ranks for some layers. A pattern is a regular expression for the end of a layer's name, from
    /// a dot on, and the first that matches wins.
    pub rank_patterns: Vec<(String, usize)>,
    /// The same for `alpha`.
    pub alpha_patterns: Vec<(String, f64)>,
    /// Bare parameters to adapt as well, such as `mlp.experts.down_proj`, by the ends of their names.
    pub target_parameters: Vec<String>,
    /// DoRA: the length of each row of an adapted weight is trained apart from its direction.
    pub decomposed: bool,
    /// Tokens whose rows of the embedding are trained, and of the head too if it is tied.
    pub embedding_tokens: Vec<u32>,
    /// Tokens whose rows of the head are trained.
    pub head_tokens: Vec<u32>,
    /// Modules that are trained whole, and get no factors, by the ends of their names.
    pub modules_to_save: Vec<String>,
    /// Layers that get no factors, although they are among the targets.
    pub exclude_modules: Option<Targets>,
    /// The only decoder layers that get factors, by their numbers. Empty means all.
    pub layers_to_transform: Vec<usize>,
    /// Where the head is tied, it and the embedding share their factors or their trained weight.
    pub ensure_weight_tying: bool,
    /// Tokens for which a new adapter gets trained rows, in the embedding and in the head.
    pub new_tokens: Vec<NewToken>,
    /// The rows of the embedding and the head, if the adapter changes their number.
    pub vocabulary: Option<usize>,
    /// How its files name the layers.
    pub key_style: KeyStyle,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(16)
    }
}

impl LoraConfig {
    /// An adapter on every linear layer but the head, with an alpha of twice its rank and no dropout.
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: 2.0 * rank as f64,
            dropout: 0.0,
            targets: Targets::AllLinear,
            rank_stabilized: false,
            rank_patterns: Vec::new(),
            alpha_patterns: Vec::new(),
            target_parameters: Vec::new(),
            decomposed: false,
            embedding_tokens: Vec::new(),
            head_tokens: Vec::new(),
            modules_to_save: Vec::new(),
            exclude_modules: None,
            layers_to_transform: Vec::new(),
            ensure_weight_tying: false,
            new_tokens: Vec::new(),
            vocabulary: None,
            key_style: KeyStyle::Text,
        }
    }

    /// Sets [`alpha`](Self::alpha).
    pub fn with_alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Sets [`dropout`](Self::dropout).
    pub fn with_dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Sets [`targets`](Self::targets).
    pub fn with_targets(self, targets: Targets) -> Self {
        Self { targets, ..self }
    }

    /// Checks all that can be checked without a model.
    pub fn validate(&self) -> Result<(), Error> {
        let refuse = |setting, value: String, allowed: &str| {
            Err(Error::Setting { setting, value, allowed: allowed.into() })
        };
        for rank in self.rank_patterns.iter().map(|(_, rank)| rank).chain([&self.rank]) {
            if !(1..=MAX_RANK).contains(rank) {
                return refuse("rank", rank.to_string(), &format!("from 1 to {MAX_RANK}"));
            }
        }
        for alpha in self.alpha_patterns.iter().map(|(_, alpha)| alpha).chain([&self.alpha]) {
            if !(*alpha > 0.0 && (*alpha as f32).is_finite()) {
                return refuse("alpha", alpha.to_string(), "a positive number");
            }
        }
        if !(0.0..1.0).contains(&(self.dropout as f32)) {
            return refuse("dropout", self.dropout.to_string(), "at least 0 and below 1");
        }
        self.sizes(&[]).map(drop)
    }

    /// The rank and the scale of each layer in `names`.
    pub(crate) fn sizes(&self, names: &[&str]) -> Result<Vec<(usize, f32)>, Error> {
        let ranks = by_pattern(names, &self.rank_patterns, self.rank)?;
        let alphas = by_pattern(names, &self.alpha_patterns, self.alpha)?;
        Ok(ranks.into_iter().zip(alphas).map(|(rank, alpha)| (rank, self.scale(rank, alpha))).collect())
    }

    pub(crate) fn scale(&self, rank: usize, alpha: f64) -> f32 {
        (alpha / if self.rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }
}

fn by_pattern<T: Copy>(names: &[&str], patterns: &[(String, T)], default: T) -> Result<Vec<T>, Error> {
    let mut values = vec![default; names.len()];
    for (pattern, value) in patterns.iter().rev() {
        let expression = compile(pattern, r"(.*\.)?")?;
        names
            .iter()
            .zip(&mut values)
            .filter(|(name, _)| is_match(&expression, name))
            .for_each(|(_, own)| *own = *value);
    }
    Ok(values)
}
