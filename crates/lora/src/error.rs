use std::path::PathBuf;

/// Why an adapter could not be made, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("LoRA's {setting} is {value}; it must be {allowed}")]
    Setting { setting: &'static str, value: String, allowed: String },

    #[error("`{pattern}` is not a regular expression: {cause}")]
    Pattern { pattern: String, cause: String },

    #[error("no linear layer matches the target `{target}`; this model has {}", .available.join(", "))]
    NoSuchTarget { target: String, available: Vec<String> },

    #[error(
        "no parameter matches the target `{target}`; this model has {}",
        if .available.is_empty() { "none: only a mixture of experts does".into() } else { .available.join(", ") }
    )]
    NoSuchParameter { target: String, available: Vec<String> },

    #[error("temper can train no module named `{target}` whole; in this model it can train {}", .available.join(", "))]
    NoSuchModule { target: String, available: Vec<String> },

    #[error("no layer is left for LoRA: every target is excluded, trained whole, or in another layer")]
    NoTargetLeft,

    #[error(
        "PEFT cannot train single tokens' rows where `{name}` has factors, or is trained whole apart from its tied \
         twin; make both the embedding and the head modules to save, or leave both alone"
    )]
    RowsOfAdaptedTable { name: String },

    #[error("`{name}` grows to {vocabulary} rows, but the adapter lacks some of the new ones")]
    MissingRows { name: String, vocabulary: usize },

    #[error("`{name}` is {} fused; target all of them or none", .modules.join(" and "))]
    HalfFused { name: String, modules: Vec<String> },

    #[error(
        "PEFT cannot adapt a router or routed experts, such as `{name}`, with {setting}; \
         do without it, or target only other layers, such as q_proj k_proj v_proj o_proj"
    )]
    BareParameter { name: String, setting: &'static str },

    #[error(
        "DoRA, trainable tokens and whole modules start from the model's weights; make the adapter with `Adapter::over`"
    )]
    NeedsWeights,

    #[error("the module has no `{kind}` among its fields; pass the module that holds the layers")]
    NoLayers { kind: &'static str },

    #[error("cannot make the folder {}: {cause}", .folder.display())]
    Folder { folder: PathBuf, cause: std::io::Error },

    #[error("{} has no adapter_config.json; name the folder that PEFT or temper saved the adapter in", .folder.display())]
    NotAnAdapter { folder: PathBuf },

    #[error("{}: {cause}", .path.display())]
    Config { path: PathBuf, cause: String },

    #[error("{}: `{setting}` is {value}, which temper does not implement", .path.display())]
    Unsupported { path: PathBuf, setting: String, value: String },

    #[error("{}: tensor `{name}` {fault}; was this adapter made for another model?", .path.display())]
    Mismatch { path: PathBuf, name: String, fault: String },

    #[error("{}: tensor `{name}` belongs to a module that temper cannot train whole; merge the adapter with PEFT", .path.display())]
    UnsupportedModule { path: PathBuf, name: String },

    #[error("{}: tensor `{name}` holds a NaN or an infinity", .path.display())]
    NotFinite { path: PathBuf, name: String },

    #[error(transparent)]
    File(#[from] tensor_file::Error),
}
