//! Matrix products.
//!
//! The left operand is read where it lies, one word at a time ([`words`]). The right one is decoded
//! into panels that fit the second-level cache ([`panels`]), which is where packed weights are
//! expanded ([`nibbles`]). [`tile`] multiplies the two in registers, and [`jobs`] spreads products over threads.
//! A few rows do not pay for whole panels, and take the right operand as a [`stream`].
//! Where it is faster, four-bit weights multiply bf16 activations in [`integers`].

mod dense;
mod integers;
mod jobs;
mod nibbles;
mod panels;
mod stream;
mod tile;
mod words;

pub(crate) use integers::IntegerRows;
pub(crate) use jobs::{Job, Term, run};
pub(crate) use panels::{Panels, Right};
pub(crate) use stream::{Stream, StreamBuffer};
pub(crate) use tile::{Write, multiply};
pub(crate) use words::{Left, Words, WordsBuffer};
