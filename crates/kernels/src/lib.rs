//! Fused training operations with their gradients, as burn backend extensions.
