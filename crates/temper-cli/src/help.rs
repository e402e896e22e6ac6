//! The order of `temper train --help`.

use clap::{Arg, Command};

/// What most runs need.
const COMMON: [&str; 12] = [
    "model",
    "dataset",
    "output-dir",
    "method",
    "eval-split",
    "score",
    "max-length",
    "num-train-epochs",
    "learning-rate",
    "per-device-train-batch-size",
    "lora-r",
    "quantization",
];

/// Opens the help with those options. clap lists the ones with no heading first.
pub fn common_first(train: Command) -> Command {
    train.mut_args(|arg: Arg| match COMMON.iter().position(|name| arg.get_long() == Some(name)) {
        Some(place) => arg.help_heading(None).display_order(place),
        None if arg.get_long().is_some() && arg.get_help_heading().is_none() => arg.help_heading("The run"),
        None => arg,
    })
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn the_help_opens_with_the_common_options() {
        let help =
            common_first(trainer::TrainConfig::augment_args(Command::new("train"))).render_help().to_string();
        let listed = help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
        assert_eq!(listed.take(COMMON.len()).collect::<Vec<_>>(), COMMON);
    }
}
