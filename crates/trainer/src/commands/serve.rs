//! `temper serve`: adapters and their base behind OpenAI's API.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use engine::{AdapterChoice, Device, Purpose};
use serve::{Model, Server};

use crate::config::spelling;
use crate::inputs::ModelSource;
use crate::{Error, Event, Events, ModelOptions, Result, ServeConfig, Trainer};

/// Answers requests until `stop` is set. [`Event::Listening`] says where, once the model is loaded.
pub fn serve(config: &ServeConfig, stop: &AtomicBool, mut on_event: impl FnMut(Event)) -> Result<()> {
    let server = Server::bind(&config.server)?;
    let device = Device::choose(config.model.device)?;
    let folders: Vec<_> = config.model.adapter.iter().chain(&config.more_adapters).cloned().collect();
    let with = |adapter: Option<&PathBuf>| ModelOptions { adapter: adapter.cloned(), ..config.model.clone() };
    let open = |folder| ModelSource::open(&with(Some(folder)), &mut on_event);
    let adapters: Vec<_> = folders.iter().map(open).collect::<Result<_>>()?;
    require_one_base(&folders, &adapters)?;

    // The base keeps its own template, and is held as the adapters were trained.
    let mut options = with(None);
    if let Some(first) = adapters.first() {
        (options.model, options.revision) = (Some(first.name.clone()), first.hub.revision.clone());
    }
    let events: Events<'_> = if adapters.is_empty() { &mut on_event } else { &mut drop };
    let mut base = ModelSource::open(&options, events)?;
    if let Some(first) = adapters.first() {
        (base.quantization, base.awaits_weights) = (first.quantization, first.awaits_weights);
    }
    let names = names(&config.served_model_name, &folders, &base.name)?;
    for adapter in &adapters {
        adapter.weights(&mut on_event)?;
    }
    let purpose = Purpose { trains: false, samples: true };
    let Trainer { source: base, mut engine } =
        Trainer::from_source(base, device, &options, purpose, &mut on_event)?;

    let mut choices: Vec<_> =
        folders.iter().map(|folder| engine.add_adapter(folder)).collect::<Result<_, _>>()?;
    choices.push(AdapterChoice::Base);
    on_event(Event::Notice(format!("serving: {}", names.join(", "))));
    let model = |((source, adapter), name): ((ModelSource, _), _)| Model {
        name,
        adapter,
        stop_tokens: source.stop_tokens(),
        is_plain: source.is_plain(),
        tokenizer: source.tokenizer,
        system_prompt: source.system_prompt,
    };
    let models: Vec<_> = adapters.into_iter().chain([base]).zip(choices).zip(names).map(model).collect();
    Ok(server.run(&engine, &models, stop, |event| match event {
        serve::Event::Listening(address) => on_event(Event::Listening(format!("http://{address}/v1"))),
        serve::Event::Notice(line) => on_event(Event::Notice(line)),
    })?)
}

/// Over other weights, or the same ones rounded another way, an adapter is not the model that was trained.
fn require_one_base(folders: &[PathBuf], adapters: &[ModelSource]) -> Result<()> {
    let base = |source: &ModelSource| match &source.hub.revision {
        Some(commit) => format!("{} at {commit}", source.name),
        None => source.name.clone(),
    };
    for (folder, adapter) in folders.iter().zip(adapters).skip(1) {
        let [first, other] =
            [&adapters[0], adapter].map(|source| [base(source), spelling(&source.quantization)]);
        for ((option, first), other) in ["model", "quantization"].into_iter().zip(first).zip(other) {
            if first != other {
                let (one, another) = (folders[0].display(), folder.display());
                let cause = format!(
                    "{one} was trained with {first} and {another} with {other}; give one for both, or serve them apart"
                );
                return Err(Error::option(option, cause));
            }
        }
    }
    Ok(())
}

/// The adapters' names, and then the base's.
fn names(given: &[String], folders: &[PathBuf], base: &str) -> Result<Vec<String>> {
    let last = |path: &Path| path.file_name().map(|name| name.to_string_lossy().into_owned());
    let of_adapter = |folder: &PathBuf| {
        let folder = std::fs::canonicalize(folder).unwrap_or_else(|_| folder.clone());
        // Every run calls its result that.
        folder.ancestors().filter_map(last).find(|name| name != "adapter").unwrap_or_else(|| "adapter".into())
    };
    let of_base = Some(Path::new(base)).filter(|path| path.is_absolute()).and_then(last);
    let mut names: Vec<_> =
        folders.iter().map(of_adapter).chain([of_base.unwrap_or_else(|| base.into())]).collect();
    if given.len() > names.len() {
        let cause = format!("there are {} names for {} adapter(s) and the base", given.len(), folders.len());
        return Err(Error::option("served-model-name", cause));
    }
    names[..given.len()].clone_from_slice(given);
    match names.iter().enumerate().find(|(index, name)| names[..*index].contains(name)) {
        Some((_, name)) => {
            Err(Error::option("served-model-name", format!("two models are called {name}; give each a name")))
        }
        None => Ok(names),
    }
}
