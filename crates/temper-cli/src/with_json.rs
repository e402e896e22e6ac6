//! A command whose result can be printed as JSON.

use clap::{ArgAction, Args};

#[derive(Args)]
pub struct WithJson<Config: Args> {
    /// Print the result as a JSON object
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, default_value_t, default_missing_value = "true")]
    pub json: bool,

    #[command(flatten)]
    pub config: Config,
}
