//! What an unknown name may have been meant as.

use clap::{Arg, Command};

use super::{dialects, normalised};

/// The option of `command` that `name` is another tool's name for, or a slip of the keys from. One that is only
/// alike, as `micro_batch_tokens` is like `micro_batch_size`, means something else.
pub fn suggestion(command: &Command, name: &str) -> Option<String> {
    let (name, options) = (normalised(name), || command.get_arguments().filter_map(Arg::get_long));
    let is_known = |word: &str| options().any(|option| option.split('-').any(|own| own == word));
    let is_slip = |typed: &str, own: &str| {
        let most = if own.len() < 8 { 1 } else { 2 };
        let is_word = typed.len().min(own.len()) >= 3 && !own.contains(|c: char| c.is_ascii_digit());
        // A plural's letter is a slip even where the word without it is in use.
        is_word
            && (!is_known(typed) || own.strip_suffix('s') == Some(typed))
            && strsim::osa_distance(typed, own) <= most
    };
    let is_meant = |option: &&str| {
        let differing: Vec<_> =
            name.split('-').zip(option.split('-')).filter(|(typed, own)| typed != own).collect();
        let is_as_long = name.matches('-').count() == option.matches('-').count();
        name.replace('-', "") == option.replace('-', "")
            || is_as_long && matches!(differing[..], [(typed, own)] if is_slip(typed, own))
    };
    let elsewhere = dialects::elsewhere(&name).filter(|option| options().any(|own| own == *option));
    elsewhere.or_else(|| options().find(is_meant)).map(String::from)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_slip_is_mended_and_a_near_name_is_not() {
        let command = super::super::command();
        for (typed, meant) in [
            ("lerning_rate", Some("learning-rate")),
            ("sede", Some("seed")),
            ("maxlength", Some("max-length")),
            ("num_train_epoch", Some("num-train-epochs")),
            ("quantisation", Some("quantization")),
            ("micro_batch_size", Some("per-device-train-batch-size")),
            ("overwrite_data", None),
            ("min_steps", None),
            ("adam_beta3", None),
            ("top_a", None),
            ("eval_dataset_size", None),
        ] {
            assert_eq!(super::suggestion(&command, typed).as_deref(), meant, "{typed}");
        }
    }
}
