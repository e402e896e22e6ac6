//! Dataset files to templated, masked and packed tokens.
