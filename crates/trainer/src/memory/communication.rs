//! An estimate of the time that several devices spend on moving data.

use std::fmt;

use serde::Serialize;

use super::budget::{Budget, Fit};
use crate::text::size;

/// The operations a second that a card is taken to sustain, which is about an A100's or an RTX 4090's.
const OPERATIONS_PER_S: f64 = 150e12;
/// The bytes a second that collectives are taken to reach over PCIe 4, NVLink and 25 Gbit Ethernet.
const LINKS: [f64; 3] = [20e9, 200e9, 2.8e9];

/// What a step moves between devices.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Communication {
    /// The devices.
    pub devices: usize,
    /// The bytes that each receives to sum the gradient.
    pub gradient_bytes: u64,
    /// Those that it receives to gather sharded weights.
    pub weight_bytes: u64,
    /// The share of a step in which a card waits for that over PCIe.
    pub share_over_pcie: f64,
    /// The same over NVLink.
    pub share_over_nvlink: f64,
    /// The same over 25 Gbit Ethernet.
    pub share_over_ethernet: f64,
}

impl Communication {
    /// Nothing, on one device.
    pub(super) fn of(budget: &Budget<'_>, fit: &Fit) -> Option<Self> {
        let (workload, devices) = (budget.workload, budget.config.parallel.devices());
        let from_others = (devices - 1) as f64 / devices as f64;
        let tokens = (fit.load.batch * workload.batches.div_ceil(devices)) as f64;
        let passes = (tokens / fit.pass_tokens as f64).ceil();

        // A pass meets each weight going forward and going back, and again for each layer that it recomputes.
        let (reference, recomputed) = (f64::from(workload.uses_reference), fit.recomputed_layers as f64);
        let products = 2.0 + reference + recomputed / budget.model.layers as f64;
        let weights: usize = budget.footprint.products.iter().map(|[outputs, inputs]| outputs * inputs).sum();
        let computing = 2.0 * products * weights as f64 * tokens / OPERATIONS_PER_S;

        let new_tokens = workload.sampling.as_ref().map_or(0, |sampling| sampling.max_completion_length);
        let sweeps = passes * (2.0 + reference) + new_tokens as f64;
        let gathered = sweeps * from_others * budget.sharded_bytes() as f64;
        // A ring sends each part of the gradient round twice.
        let summed = 2.0 * from_others * 4.0 * budget.adapter.parameters as f64;
        let [share_over_pcie, share_over_nvlink, share_over_ethernet] = LINKS.map(|rate| {
            // Gathers run beside the kernels, and the sum after them.
            let waiting = (gathered / rate - computing).max(0.0) + summed / rate;
            waiting / (waiting + computing)
        });
        let (gradient_bytes, weight_bytes) = (summed as u64, gathered as u64);
        (devices > 1).then_some(Self {
            devices,
            gradient_bytes,
            weight_bytes,
            share_over_pcie,
            share_over_nvlink,
            share_over_ethernet,
        })
    }
}

impl fmt::Display for Communication {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [pcie, nvlink, ethernet] =
            [self.share_over_pcie, self.share_over_nvlink, self.share_over_ethernet]
                .map(|share| 100.0 * share);
        write!(
            formatter,
            "each of {} devices receives {} a step; at {:.0} TFLOP/s it waits for about {pcie:.1}% of the step over \
             PCIe, {nvlink:.1}% over NVLink and {ethernet:.1}% over 25 Gbit Ethernet",
            self.devices,
            size(self.gradient_bytes + self.weight_bytes),
            OPERATIONS_PER_S / 1e12
        )
    }
}
