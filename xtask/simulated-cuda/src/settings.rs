//! The variables that the crate's documentation lists, and the card that they describe.

use std::sync::LazyLock;

pub struct Settings {
    pub capability: usize,
    pub cards: usize,
    pub driver: usize,
    pub total_bytes: usize,
    pub taken_bytes: usize,
    pub modules: Option<String>,
    pub skip: Option<String>,
    pub fault: Option<String>,
    pub init_status: usize,
    pub reverse: bool,
    pub wrong: Option<String>,
    pub counts: Option<String>,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let text = |name| std::env::var(format!("SIMULATED_CUDA_{name}")).ok().filter(|value| !value.is_empty());
    let number = |name, default| text(name).map_or(default, |it| it.parse().expect("a setting is a number"));
    Settings {
        capability: number("CAPABILITY", 86),
        cards: number("CARDS", 1),
        driver: number("DRIVER", 13_040),
        total_bytes: number("MIB", 1024) << 20,
        taken_bytes: number("TAKEN_MIB", 0) << 20,
        modules: text("MODULES"),
        skip: text("SKIP"),
        fault: text("FAULT"),
        init_status: number("INIT", 0),
        reverse: text("REVERSE").is_some(),
        wrong: text("WRONG"),
        counts: text("COUNTS"),
    }
});

pub struct Limits {
    pub multiprocessors: usize,
    /// Of one multiprocessor.
    pub threads: usize,
    /// Of one block that asks for it.
    pub shared_bytes: usize,
}

impl Settings {
    pub fn runs_kernels(&self) -> bool {
        self.skip.as_deref() != Some("all")
    }

    /// Those of a T4, an A100, an RTX 3070, an RTX 4090, an H100, a B200 or an RTX 5090.
    pub fn limits(&self) -> Limits {
        let (multiprocessors, threads, kibibytes) = match self.capability {
            ..80 => (40, 1024, 64),
            80 => (108, 2048, 163),
            81..89 => (46, 1536, 99),
            89 => (128, 1536, 99),
            90..100 => (132, 2048, 227),
            100..120 => (148, 2048, 227),
            120.. => (170, 1536, 99),
        };
        Limits { multiprocessors, threads, shared_bytes: kibibytes << 10 }
    }
}
