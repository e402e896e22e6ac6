//! What `temper train --help` opens with, and all that `-h` shows.

use clap::{Arg, Command};

/// What most runs need.
const COMMON: [&str; 14] = [
    "model",
    "dataset",
    "columns",
    "output-dir",
    "method",
    "eval-split",
    "score",
    "max-length",
    "num-train-epochs",
    "max-steps",
    "learning-rate",
    "per-device-train-batch-size",
    "lora-r",
    "quantization",
];

/// Opens the help with those options. clap lists the ones with no heading first.
pub fn common_first(train: Command) -> Command {
    let place = |arg: Arg| match COMMON.iter().position(|name| arg.get_long() == Some(name)) {
        Some(place) => arg.help_heading(None).display_order(place),
        None if arg.get_long().is_none() => arg,
        None if arg.get_help_heading().is_none() => arg.help_heading("The run").hide_short_help(true),
        None => arg.hide_short_help(true),
    };
    train.mut_args(place).after_help("`temper train --help` lists every option.").after_long_help("")
}

#[cfg(test)]
mod tests {
    use clap::Args;

    use super::*;

    #[test]
    fn the_help_opens_with_the_common_options() {
        let mut train = common_first(trainer::TrainConfig::augment_args(Command::new("train")));
        let [short, long] = [train.render_help(), train.render_long_help()].map(|help| {
            let name = |line: &str| Some(line.strip_prefix("      --")?.split(' ').next()?.to_owned());
            help.to_string().lines().filter_map(name).collect::<Vec<_>>()
        });
        assert_eq!(short, COMMON);
        assert_eq!(long[..COMMON.len()], COMMON);
        assert!(long.iter().any(|name| name == "lora-alpha"));
    }
}
