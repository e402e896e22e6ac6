//! `temper serve`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::ArgMatches;
use trainer::{ApiKey, Event, ServeConfig};

use crate::Fault;
use crate::progress::Progress;
use crate::signals::Signals;

pub fn run(mut config: ServeConfig, matches: &ArgMatches, progress: &mut Progress) -> Result<(), Fault> {
    config.more_adapters =
        matches.get_many::<PathBuf>("adapter").into_iter().flatten().skip(1).cloned().collect();
    config.server.api_key = ApiKey::from_env().map_err(trainer::Error::from)?;
    let signals = Signals::catch()?;
    Ok(trainer::serve(&config, &signals.stop, |event| {
        let url = if let Event::Listening(url) = &event { Some(url.clone()) } else { None };
        signals.show(event, progress);
        if let Some(url) = url {
            progress.clear();
            // This is the command's result, but the server is of use without it.
            drop(writeln!(io::stdout(), "{url}"));
        }
    })?)
}
