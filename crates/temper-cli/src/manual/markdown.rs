//! The option reference. An option is described under the first command that takes it.

use std::collections::HashMap;

use clap::{Arg, Command};

const OPENING: &str = "\
# Options

`cargo run --release --bin temper -- manual > docs/options.md` writes this page, and a test fails when it is stale.

Options may be spelt with `-` or `_`, and a `BOOL` may be left out to mean `true`. Each setting of `train` is also a
key of a [config file](training.md#config-files).
";

pub fn reference(program: Command) -> String {
    let mut page = OPENING.to_owned();
    // Each row of a table, and the command under which it stands.
    let mut described = HashMap::<String, &str>::new();
    for command in program.get_subcommands() {
        let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
        page += &format!("\n## temper {name}\n\n{}.\n", plain(&about.to_string()));
        let (shared, own): (Vec<_>, Vec<_>) =
            options(command).partition(|arg| described.contains_key(&row(arg)));
        for (owner, args) in grouped(shared, |arg| described[&row(arg)]) {
            let all = program.find_subcommand(owner).into_iter().flat_map(options);
            page += &format!("\nAs in [`{owner}`](#temper-{owner}): {}.\n", summary(&args, all.collect()));
        }
        let mut groups = grouped(own, Arg::get_help_heading);
        groups.sort_by_key(|(heading, _)| heading.is_some());
        for (heading, args) in groups {
            page.extend(heading.map(|heading| format!("\n### {heading}\n")));
            page += "\n| option | meaning | default |\n|---|---|---|\n";
            for arg in args {
                page += &row_after(arg, &page);
                described.insert(row(arg), name);
            }
        }
    }
    page
}

fn options(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !arg.is_hide_set())
}

/// In the order in which the keys first appear.
fn grouped<'a, Key: PartialEq>(args: Vec<&'a Arg>, key: impl Fn(&'a Arg) -> Key) -> Vec<(Key, Vec<&'a Arg>)> {
    let mut groups: Vec<(Key, Vec<&Arg>)> = Vec::new();
    for arg in args {
        match groups.iter_mut().find(|(known, _)| *known == key(arg)) {
            Some((_, group)) => group.push(arg),
            None => groups.push((key(arg), vec![arg])),
        }
    }
    groups
}

/// Names `some` of a command's options, by their headings where whole groups are among them.
fn summary(some: &[&Arg], all: Vec<&Arg>) -> String {
    let is_taken = |arg: &&Arg| some.iter().any(|taken| row(taken) == row(arg));
    if all.len() > 1 && all.iter().all(is_taken) {
        return "every option".into();
    }
    let names = |(heading, group): (Option<&str>, Vec<&Arg>)| match heading {
        Some(heading) if group.iter().all(is_taken) => vec![format!("all under *{heading}*")],
        _ => group.into_iter().filter(is_taken).map(|arg| format!("`{}`", name(arg))).collect(),
    };
    grouped(all, Arg::get_help_heading).into_iter().flat_map(names).collect::<Vec<_>>().join(", ")
}

fn name(arg: &Arg) -> String {
    arg.get_long().map_or_else(|| value_name(arg), |long| format!("--{long}"))
}

fn value_name(arg: &Arg) -> String {
    let named = arg.get_value_names().and_then(<[_]>::first);
    let is_list = arg.get_num_args().is_some_and(|count| count.max_values() > 1);
    named.map_or(arg.get_id().as_str().to_uppercase(), ToString::to_string) + if is_list { "..." } else { "" }
}

fn row(arg: &Arg) -> String {
    row_after(arg, "")
}

/// Choices that the page has explained `before` are only named.
fn row_after(arg: &Arg, before: &str) -> String {
    let help = arg.get_help().unwrap_or_default().to_string();
    let fixed: Vec<_> =
        arg.get_default_values().iter().map(|value| format!("`{}`", value.display())).collect();
    // A default that depends on other things is told at the end of the help.
    let (help, default) = match help.split_once(" [default: ") {
        Some((help, default)) => (help, plain(default.trim_end_matches(']'))),
        None => (&*help, fixed.join(" ")),
    };

    let mut meaning = vec![plain(help)];
    let choices = if arg.is_hide_possible_values_set() { Vec::new() } else { arg.get_possible_values() };
    meaning.extend(choices.iter().filter(|choice| !choice.is_hide_set()).map(|choice| {
        let name = format!("`{}`", choice.get_name());
        let explained = choice.get_help().map(|help| format!("{name}: {}", plain(&help.to_string())));
        explained.filter(|line| !before.contains(line)).unwrap_or(name)
    }));
    let aliases = arg.get_all_aliases().unwrap_or_default().into_iter().filter(|alias| !alias.contains('_'));
    meaning.extend(aliases.map(|alias| format!("Also `--{alias}`")));

    let has_value = arg.get_long().is_some() && arg.get_action().takes_values();
    let usage =
        if has_value { format!("`{} {}`", name(arg), value_name(arg)) } else { format!("`{}`", name(arg)) };
    let cells = [usage, meaning.join("<br>"), default].map(|cell| cell.replace('|', "\\|"));
    format!("| {} |\n", cells.join(" | "))
}

/// Help as Markdown that shows the same characters. Its backquotes already mark code.
fn plain(help: &str) -> String {
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('<', "&lt;").replace('*', "\\*"),
        _ => part.to_owned(),
    };
    help.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}
