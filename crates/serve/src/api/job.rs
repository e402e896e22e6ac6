//! A request for completions, read and held to the limits.

use chat_data::ReplyParser;
use engine::{Prompt, Request, Sampling};
use serde::Deserialize;
use serde_json::{Map, Value};
use ureq_proto::http::StatusCode;

use super::params::Params;
use super::prompts;
use crate::Model;
use crate::refusal::{Refusal, excerpt};

/// The most for `n`, and for `n` times the prompts.
const MOST_COMPLETIONS: usize = 128;
const MOST_CHOICES: usize = 256;
const MOST_TOP_LOG_PROBS: usize = 20;
/// The most log-probabilities that a reply could come to hold.
const MOST_LOG_PROBS: usize = 1 << 21;
const MOST_STOP_STRINGS: usize = 16;
const STOP_STRING_BYTES: usize = 256;
/// OpenAI's `max_tokens` for `/v1/completions`.
const TEXT_LENGTH: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Endpoint {
    Chat,
    Text,
}

/// What the model and its cache allow.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    /// The tokens of a prompt and one completion.
    pub length: usize,
    /// Those of a chat's answer, unless the request says.
    pub answer_length: usize,
    /// Those of a prompt and all its completions.
    pub cache_tokens: usize,
    pub completions: usize,
    pub vocabulary: usize,
}

pub(crate) struct Job<'a> {
    pub endpoint: Endpoint,
    pub model: &'a Model,
    /// One for each prompt.
    pub requests: Vec<Request>,
    /// The choices for each prompt. With `max_tokens` of 0 the engine is asked for none.
    pub n: usize,
    pub stop_strings: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
    pub has_log_probs: bool,
    pub echoes: bool,
    /// What reads a chat's answer, as it is before any of that.
    pub parser: Option<ReplyParser>,
    pub allows_several_calls: bool,
}

pub(crate) fn find_model<'a>(models: &'a [Model], name: Option<&str>) -> Result<&'a Model, Refusal> {
    models.iter().find(|model| name.is_none_or(|name| model.name == name)).ok_or_else(|| {
        let names: Vec<_> = models.iter().map(|model| &model.name).collect();
        let cause = format!("there is no {:?}; this server has {names:?}", excerpt(name.unwrap_or_default()));
        Refusal { status: StatusCode::NOT_FOUND, ..Refusal::of("model", "model_not_found", cause) }
    })
}

impl<'a> Job<'a> {
    pub fn read(
        endpoint: Endpoint,
        body: &[u8],
        models: &'a [Model],
        limits: Limits,
    ) -> Result<Self, Refusal> {
        let (mut params, is_chat) = (Params::parse(body)?, endpoint == Endpoint::Chat);
        let model = find_model(models, params.take::<String>("model", "a string")?.as_deref())?;
        let n = params.within("n", 1..=MOST_COMPLETIONS.min(limits.completions))?.unwrap_or(1);
        let (sampling, seed) = (sampling(&mut params)?, seed(&mut params)?);
        let (streams, stop_strings) = (params.flag("stream")? == Some(true), stop_strings(&mut params)?);
        let streams_usage = streams_usage(&mut params)?;
        let top = log_probs(&mut params, endpoint)?;
        let echoes = !is_chat && params.flag("echo")? == Some(true);
        let allows_several_calls = !is_chat || params.flag("parallel_tool_calls")? != Some(false);
        let lengths = usize::from(!echoes)..=u32::MAX as usize;
        let newer = if is_chat { params.within("max_completion_tokens", lengths.clone())? } else { None };
        let asked_length = newer.or(params.within("max_tokens", lengths)?);
        let (field, prompts, usual_length) = match endpoint {
            Endpoint::Chat => ("messages", prompts::of_chat(&mut params, model)?, limits.answer_length),
            Endpoint::Text => {
                ("prompt", prompts::of_text(&mut params, model, MOST_CHOICES / n)?, TEXT_LENGTH)
            }
        };
        params.finish()?;

        let (mut requests, mut listed) = (Vec::new(), 0);
        for tokens in prompts.tokens {
            let length = limits.completion_length(field, tokens.len(), n, asked_length, usual_length)?;
            listed += n * (length + usize::from(echoes) * tokens.len()) * top.map_or(0, |top| top + 1);
            let prompt = Prompt::new(tokens, seed.wrapping_add(prompts.turns as u64));
            let prompt = prompt.with_count(if length == 0 { 0 } else { n });
            let mut request = Request::new(prompt, sampling.clone(), model.stop_tokens.clone());
            (request.adapter, request.sampling.max_completion_length) = (model.adapter, length.max(1));
            (request.top_log_probs, request.scores_prompt) =
                (top.unwrap_or(0), echoes && top.is_some() || length == 0);
            request.validate(limits.vocabulary).map_err(|error| Refusal::invalid(field, error))?;
            requests.push(request);
        }
        if listed > MOST_LOG_PROBS {
            let cause =
                format!("this reply could hold {listed}, and the limit is {MOST_LOG_PROBS}; ask for fewer");
            return Err(Refusal::invalid("logprobs", cause));
        }
        Ok(Self {
            endpoint,
            model,
            requests,
            n,
            stop_strings,
            streams,
            streams_usage,
            has_log_probs: top.is_some(),
            echoes,
            parser: prompts.parser,
            allows_several_calls,
        })
    }
}

impl Limits {
    /// The length that was `asked` for, or as much of the `usual` one as there is room for after the prompt.
    fn completion_length(
        self,
        field: &str,
        prompt: usize,
        n: usize,
        asked: Option<usize>,
        usual: usize,
    ) -> Result<usize, Refusal> {
        let Self { length, cache_tokens, .. } = self;
        let room = length.saturating_sub(prompt).min(cache_tokens.saturating_sub(prompt) / n);
        let completion = asked.unwrap_or(usual.min(room).max(1));
        let cause = if prompt + completion > length {
            format!("the maximum context length is {length} tokens, and this needs {}", prompt + completion)
        } else if completion > room {
            format!("the KV cache holds {cache_tokens} tokens, and this needs {}", prompt + n * completion)
        } else {
            return Ok(completion);
        };
        let cause = format!(
            "{cause} ({prompt} in the prompt, {completion} for a completion); shorten the prompt or lower `max_tokens`"
        );
        Err(Refusal::of(field, "context_length_exceeded", cause))
    }
}

/// OpenAI's defaults, and not those of the model's generation config.
fn sampling(params: &mut Params) -> Result<Sampling, Refusal> {
    let temperature = params.within("temperature", 0.0..=2.0)?.unwrap_or(1.0);
    let top_p: f32 = params.within("top_p", 0.0..=1.0)?.unwrap_or(1.0);
    let min_p = params.within("min_p", 0.0..=1.0)?.unwrap_or(0.0);
    // Clients of vLLM turn it off with -1.
    let top_k = params.within("top_k", -1..=i32::MAX)?.unwrap_or(0).max(0);
    let mut sampling = Sampling::default();
    sampling.repetition_penalty = params.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0);
    if temperature >= 1e-4 {
        (sampling.temperature, sampling.top_k) = (Some(temperature), top_k as usize);
        (sampling.top_p, sampling.min_p) = (top_p.max(f32::MIN_POSITIVE), min_p);
    }
    Ok(sampling)
}

fn seed(params: &mut Params) -> Result<u64, Refusal> {
    let seed = params.within("seed", i128::from(i64::MIN)..=i128::from(u64::MAX))?;
    Ok(seed.map_or_else(super::random, |seed| seed as u64))
}

fn stop_strings(params: &mut Params) -> Result<Vec<String>, Refusal> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stop {
        One(String),
        Several(Vec<String>),
    }
    let expected =
        format!("a string or a list of up to {MOST_STOP_STRINGS}, of up to {STOP_STRING_BYTES} bytes each");
    let mut strings = match params.take("stop", &expected)? {
        None => Vec::new(),
        Some(Stop::One(string)) => vec![string],
        Some(Stop::Several(strings)) => strings,
    };
    if strings.len() > MOST_STOP_STRINGS || strings.iter().any(|string| string.len() > STOP_STRING_BYTES) {
        return Err(Refusal::invalid("stop", format!("it must be {expected}")));
    }
    strings.retain(|string| !string.is_empty());
    Ok(strings)
}

fn streams_usage(params: &mut Params) -> Result<bool, Refusal> {
    let mut options: Map<String, Value> = params.take("stream_options", "an object")?.unwrap_or_default();
    let usage = options.remove("include_usage").unwrap_or_default();
    if let Some((name, _)) = options.iter().find(|(_, value)| !value.is_null() && **value != false) {
        return Err(Refusal::unsupported(&format!("stream_options.{}", excerpt(name)), "leave it out"));
    }
    let refusal = || Refusal::invalid("stream_options.include_usage", "it must be true or false");
    usage.as_bool().or(usage.is_null().then_some(false)).ok_or_else(refusal)
}

/// How many of the likeliest tokens are listed, if log-probabilities are wanted at all.
fn log_probs(params: &mut Params, endpoint: Endpoint) -> Result<Option<usize>, Refusal> {
    if endpoint == Endpoint::Text {
        return params.within("logprobs", 0..=MOST_TOP_LOG_PROBS);
    }
    match (params.flag("logprobs")?, params.within("top_logprobs", 0..=MOST_TOP_LOG_PROBS)?) {
        (Some(true), top) => Ok(Some(top.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        (_, Some(_)) => Err(Refusal::invalid("top_logprobs", "it needs `logprobs` to be true")),
    }
}
