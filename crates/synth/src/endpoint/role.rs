//! What an endpoint is used for, which decides the options that messages name.

/// The names of the settings that lead to an endpoint.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Role {
    pub(super) url: &'static str,
    pub(super) model: &'static str,
    pub(super) key_option: &'static str,
    /// Not a provider's own variable, whose key would then go to whatever server is named.
    pub(super) key_variable: &'static str,
}

impl Role {
    /// It writes records.
    pub const TEACHER: Self = Self {
        url: "teacher-url",
        model: "--teacher-model",
        key_option: "teacher-key-env",
        key_variable: "TEACHER_API_KEY",
    };

    /// It scores another model's answers.
    pub const JUDGE: Self = Self {
        url: "judge-url",
        model: "the name in judge:MODEL",
        key_option: "judge-key-env",
        key_variable: "JUDGE_API_KEY",
    };
}
