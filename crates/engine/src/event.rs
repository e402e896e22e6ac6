pub(crate) type Events<'a> = &'a mut dyn FnMut(Event);

/// Something that happened while a device was checked, or a model loaded.
#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// A choice that was made.
    Notice(String),
    /// Something that will cost speed.
    Warning(String),
    /// Weights have been read.
    Loading {
        /// The tensors so far.
        done: usize,
        /// All of them.
        total: usize,
    },
}
