//! Hugging Face Hub names to local files, in the standard cache.
