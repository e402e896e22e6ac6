//! NF4 double quantisation in bitsandbytes' layout, and products with packed weights.
