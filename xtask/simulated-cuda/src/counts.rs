//! What a program asks of the card between `cuProfilerStart` and `cuProfilerStop`.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Counts {
    totals: BTreeMap<&'static str, usize>,
    kernels: BTreeMap<String, usize>,
    /// These three cover the whole process.
    most_reserved: usize,
    pinned: usize,
    most_pinned: usize,
}

impl Counts {
    pub fn restart(&mut self) {
        self.totals.clear();
        self.kernels.clear();
    }

    fn add(&mut self, name: &'static str, amount: usize) {
        *self.totals.entry(name).or_default() += amount;
    }

    pub fn launch(&mut self, kernel: &str) {
        *self.kernels.entry(kernel.into()).or_default() += 1;
    }

    /// What a kernel has read of the card's memory, each byte counted once.
    pub fn read(&mut self, bytes: usize) {
        self.add("read_bytes", bytes);
    }

    /// One of NCCL's, whose result has this many `bytes`.
    pub fn collective(&mut self, bytes: usize) {
        self.add("collectives", 1);
        self.add("collective_bytes", bytes);
    }

    pub fn replay(&mut self) {
        self.add("replays", 1);
    }

    pub fn copy(&mut self, uploads: bool, bytes: usize) {
        let (copies, copied) =
            if uploads { ("uploads", "uploaded_bytes") } else { ("downloads", "downloaded_bytes") };
        self.add(copies, 1);
        self.add(copied, bytes);
    }

    /// `reserved` is all that the card now holds.
    pub fn allocate(&mut self, reserved: usize) {
        self.add("allocations", 1);
        self.most_reserved = self.most_reserved.max(reserved);
    }

    pub fn pin(&mut self, bytes: usize) {
        self.pinned += bytes;
        self.most_pinned = self.most_pinned.max(self.pinned);
    }

    pub fn unpin(&mut self, bytes: usize) {
        self.pinned -= bytes;
    }

    /// A wait that `drains` the card leaves it idle. One with work still queued only keeps the host from
    /// running too far ahead.
    pub fn wait(&mut self, drains: bool) {
        self.add(if drains { "waits" } else { "throttles" }, 1);
    }

    /// As JSON. A count of zero is left out.
    pub fn report(&self) -> String {
        let mut totals = self.totals.clone();
        totals.extend([("most_reserved_bytes", self.most_reserved), ("pinned_bytes", self.most_pinned)]);
        let fields: String = totals.iter().map(|(name, total)| format!("{name:?}: {total}, ")).collect();
        // Kernels' names are identifiers, which Rust quotes as JSON does.
        format!("{{{fields}\"launches\": {:?}}}\n", self.kernels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_range_counts_but_for_the_peaks() {
        let mut counts = Counts::default();
        counts.allocate(700);
        counts.launch("load");
        counts.restart();
        counts.launch("rope");
        counts.allocate(500);
        [false, true, true].into_iter().for_each(|drains| counts.wait(drains));
        let expected = r#"{"allocations": 1, "most_reserved_bytes": 700, "pinned_bytes": 0, "throttles": 1, "waits": 2, "launches": {"rope": 1}}"#;
        assert_eq!(counts.report().trim(), expected);
    }
}
