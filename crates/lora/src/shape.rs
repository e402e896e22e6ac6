//! The parts of a model that an adapter can change.

/// What PEFT takes a layer for, which decides how it is chosen and how it is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum LayerKind {
    /// A linear module.
    Module,
    /// A bare parameter, such as a router's weight or a stack of experts.
    Parameter {
        /// The matrices in it, each of which gets factors of its own.
        copies: usize,
        /// The modules that it once was, if PEFT still takes their names for it in this family.
        former_names: Vec<String>,
    },
    /// A norm's weight or a bias, under its tensor's name, as `[1, length]`. It is trained only with its whole module.
    Vector,
    /// The embedding, as `[tokens, width]`.
    Embedding,
    /// A head with a weight of its own.
    Head,
    /// A head whose frozen weight is the embedding's.
    TiedHead,
}

/// A layer that an adapter could change.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinearShape {
    /// Its full name in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    /// `[outputs, inputs]`.
    pub dims: [usize; 2],
    /// What it is.
    pub kind: LayerKind,
}

impl LinearShape {
    /// A linear module whose weight is `[outputs, inputs]`.
    pub fn new(name: impl Into<String>, dims: [usize; 2]) -> Self {
        Self { name: name.into(), dims, kind: LayerKind::Module }
    }

    /// Sets [`kind`](Self::kind).
    pub fn with_kind(self, kind: LayerKind) -> Self {
        Self { kind, ..self }
    }

    /// The matrices in it.
    pub fn copies(&self) -> usize {
        if let LayerKind::Parameter { copies, .. } = self.kind { copies } else { 1 }
    }

    pub(crate) fn former_names(&self) -> &[String] {
        if let LayerKind::Parameter { former_names, .. } = &self.kind { former_names } else { &[] }
    }

    pub(crate) fn is_parameter(&self) -> bool {
        matches!(self.kind, LayerKind::Parameter { .. })
    }

    /// Whether it is the embedding or the head.
    pub fn is_table(&self) -> bool {
        matches!(self.kind, LayerKind::Embedding | LayerKind::Head | LayerKind::TiedHead)
    }

    /// The name of its weight in a checkpoint.
    pub(crate) fn tensor_name(&self) -> String {
        match self.kind {
            LayerKind::Parameter { .. } | LayerKind::Vector => self.name.clone(),
            _ => format!("{}.weight", self.name),
        }
    }

    /// The module that it is trained whole with. A stack of experts has none.
    pub(crate) fn module(&self) -> Option<&str> {
        match self.kind {
            LayerKind::Parameter { .. } => self.name.strip_suffix(".weight"),
            LayerKind::Vector => self.name.rsplit_once('.').map(|(module, _)| module),
            _ => Some(&self.name),
        }
    }
}

/// How an adapter's files name the layers of a model that wraps its text layers beside others.
/// PEFT only warns when the names do not fit the class that loaded the model.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyStyle {
    /// `model.layers`, for `AutoModelForCausalLM`.
    #[default]
    Text,
    /// `model.language_model.layers`, for the `...ForConditionalGeneration` classes and for vLLM.
    Multimodal,
    /// Each tensor under both names. Every loader takes those that fit it, and passes over the rest.
    Both,
}

impl KeyStyle {
    /// A layer's or a tensor's name in this style, whichever it was in. `Both` gives that of `Text`.
    pub fn spell(self, name: &str) -> String {
        // Before transformers 5, the text model and its head were both inside `language_model`.
        let text = name.strip_prefix("language_model.").unwrap_or(name).replacen(
            "model.language_model.",
            "model.",
            1,
        );
        match (self, text.strip_prefix("model.")) {
            (Self::Multimodal, Some(rest)) => format!("model.language_model.{rest}"),
            _ => text,
        }
    }

    /// Every name that a file in this style has for `name`.
    pub(crate) fn spellings(self, name: &str) -> Vec<String> {
        let mut names = vec![self.spell(name)];
        names.extend((self == Self::Both).then(|| Self::Multimodal.spell(name)));
        names.dedup();
        names
    }
}
