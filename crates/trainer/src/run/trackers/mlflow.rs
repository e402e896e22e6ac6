//! MLflow, through its REST API. The server says what it has, so each step gets there once whatever fails.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use ureq::http::{Method, Request};

use super::follower::{Connect, Fault, Record};
use super::source::{Ending, Line, Source};
use crate::{Error, Result};

const TIMEOUT: Duration = Duration::from_secs(20);
/// The tag by which a later part of a run finds its record.
const ID_TAG: &str = "temper.id";
const SAMPLES: &str = "sample_answers.json";
/// The API's limits: on one request's metrics and parameters, and in older servers on a parameter and a tag.
const MOST_METRICS: usize = 1000;
const MOST_PARAMETERS: usize = 100;
const PARAMETER_CHARACTERS: usize = 500;
const TAG_CHARACTERS: usize = 5000;

#[derive(Clone)]
pub(super) struct Server {
    agent: ureq::Agent,
    url: String,
    authorization: Option<String>,
    experiment_name: Option<String>,
    experiment_id: Option<String>,
    run_id: Option<String>,
    tags: BTreeMap<String, Value>,
}

fn refusal(cause: &str) -> Error {
    Error::option("report-to", cause)
}

fn text(value: &Value, most: usize) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from).chars().take(most).collect()
}

fn pair(key: &str, value: &Value, most: usize) -> Value {
    json!({"key": allowed(key), "value": text(value, most)})
}

/// `name` in the characters that MLflow allows.
fn allowed(name: &str) -> String {
    let kept = |c: char| if c.is_alphanumeric() || "- ".contains(c) { c } else { '_' };
    let parts: Vec<String> = name
        .split('/')
        .filter(|part| !part.is_empty())
        .map(|part| part.chars().map(kept).collect())
        .collect();
    parts.join("/").chars().take(250).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Server {
    pub fn from_env() -> Result<Self> {
        let variable =
            |name: &str| std::env::var(format!("MLFLOW_{name}")).ok().filter(|value| !value.is_empty());
        let is_served = |url: &String| url.starts_with("http://") || url.starts_with("https://");
        let url = variable("TRACKING_URI").filter(is_served).ok_or_else(|| {
            refusal("mlflow needs MLFLOW_TRACKING_URI to be a server's http or https address; `mlflow server` starts one")
        })?;
        let login = variable("TRACKING_USERNAME").zip(variable("TRACKING_PASSWORD"));
        let basic = login.map(|(user, password)| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        });
        let tags = variable("TAGS").map(|tags| serde_json::from_str(&tags)).transpose();
        Ok(Self {
            agent: http_client::agent_config().timeout_global(Some(TIMEOUT)).build().into(),
            url: url.trim_end_matches('/').into(),
            authorization: basic.or(variable("TRACKING_TOKEN").map(|token| format!("Bearer {token}"))),
            experiment_name: variable("EXPERIMENT_NAME"),
            experiment_id: variable("EXPERIMENT_ID"),
            run_id: variable("RUN_ID"),
            tags: tags.map_err(|_| refusal("MLFLOW_TAGS must be a JSON object"))?.unwrap_or_default(),
        })
    }

    /// The status and the body. `path` follows the API's version.
    fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<(u16, Value), Fault> {
        let mut request = Request::builder().method(method).uri(format!("{}/api/2.0/{path}", self.url));
        if let Some(authorization) = &self.authorization {
            request = request.header("authorization", authorization);
        }
        // No message quotes the address or a header, either of which may hold a secret.
        let unfit = |_| Fault {
            cause: "its address or its credentials cannot go in a request".into(),
            is_lasting: true,
        };
        let response = match body {
            Some(body) => self.agent.run(
                request.header("content-type", "application/json").body(body.to_string()).map_err(unfit)?,
            ),
            None => self.agent.run(request.body(()).map_err(unfit)?),
        };
        let failed = |error: ureq::Error| match error {
            ureq::Error::BadUri(_) => {
                Fault { cause: "MLFLOW_TRACKING_URI is no address".into(), is_lasting: true }
            }
            error => Fault { is_lasting: http_client::tls_error(&error).is_some(), cause: error.to_string() },
        };
        let mut response = response.map_err(failed)?;
        let answer = response.body_mut().read_to_vec().map_err(failed)?;
        Ok((response.status().as_u16(), serde_json::from_slice(&answer).unwrap_or_default()))
    }

    fn require(path: &str, (status, answer): (u16, Value)) -> Result<Value, Fault> {
        if (200..300).contains(&status) {
            return Ok(answer);
        }
        let (call, code) =
            (path.split('?').next().unwrap_or(path), answer["error_code"].as_str().unwrap_or("no reason"));
        Err(Fault {
            cause: format!("{call} got status {status} ({code})"),
            is_lasting: matches!(status, 400 | 401 | 403),
        })
    }

    fn post(&self, call: &str, body: &Value) -> Result<Value, Fault> {
        Self::require(call, self.send(Method::POST, &format!("mlflow/{call}"), Some(body))?)
    }

    /// Nothing, if there is no such thing.
    fn get(&self, call: &str, key: &str, value: &str) -> Result<Option<Value>, Fault> {
        let escaped: String = value.bytes().map(|byte| format!("%{byte:02X}")).collect();
        match self.send(Method::GET, &format!("mlflow/{call}?{key}={escaped}"), None)? {
            (_, answer) if answer["error_code"] == "RESOURCE_DOES_NOT_EXIST" => Ok(None),
            response => Self::require(call, response).map(Some),
        }
    }

    /// The experiment's id. One that is named is made if need be.
    fn experiment(&self) -> Result<Value, Fault> {
        let Some(name) = &self.experiment_name else {
            return Ok(self.experiment_id.as_deref().unwrap_or("0").into());
        };
        Ok(match self.get("experiments/get-by-name", "experiment_name", name)? {
            Some(found) => found["experiment"]["experiment_id"].clone(),
            None => {
                // Another run may have made it meanwhile, and the next look finds it.
                let made = self.post("experiments/create", &json!({"name": name}));
                made.map_err(|fault| Fault::passing(fault.cause))?["experiment_id"].clone()
            }
        })
    }

    /// The run, with its parameters and each metric's latest value.
    fn run(&self, source: &Source) -> Result<Value, Fault> {
        if let Some(id) = &self.run_id {
            let missing =
                || Fault { cause: "it has no run with that MLFLOW_RUN_ID".into(), is_lasting: true };
            return Ok(self.get("runs/get", "run_id", id)?.ok_or_else(missing)?["run"].take());
        }
        let (experiment, own) = (self.experiment()?, &source.identity);
        let search =
            json!({"experiment_ids": [experiment], "filter": format!("tags.`{ID_TAG}` = '{}'", own.id)});
        if let Some(found) = items(&self.post("runs/search", &search)?["runs"]).next() {
            return Ok(found.clone());
        }
        let tags =
            self.tags.iter().map(|(key, value)| json!({"key": key, "value": text(value, TAG_CHARACTERS)}));
        let tags: Vec<_> = tags.chain([json!({"key": ID_TAG, "value": own.id})]).collect();
        let run = json!({"experiment_id": experiment, "run_name": source.name, "start_time": own.started_ms, "tags": tags});
        Ok(self.post("runs/create", &run)?["run"].take())
    }
}

struct Run {
    server: Server,
    id: Value,
    /// The folder of its artifacts, if the server takes them itself.
    artifacts: Option<String>,
    /// Each metric's last step.
    last_steps: BTreeMap<String, u64>,
    started_ms: u64,
    /// The seconds of training by the last line that said.
    elapsed_s: f64,
}

pub(super) fn connect(server: Server) -> Connect {
    Box::new(move |source| {
        let found = server.run(source)?;
        let (info, data) = (&found["info"], &found["data"]);
        if !info["run_id"].is_string() {
            return Err(Fault::passing("its answer is not MLflow's"));
        }
        // Protobuf's JSON may have a 64-bit number as a string, and leave out a zero.
        let step = |metric: &Value| text(&metric["step"], 20).parse().unwrap_or(0);
        let folder = info["artifact_uri"].as_str().and_then(|uri| uri.strip_prefix("mlflow-artifacts:/"));
        let run = Run {
            server: server.clone(),
            id: info["run_id"].clone(),
            artifacts: folder.filter(|folder| !folder.starts_with('/')).map(String::from),
            last_steps: items(&data["metrics"])
                .map(|metric| (text(&metric["key"], usize::MAX), step(metric)))
                .collect(),
            started_ms: source.identity.started_ms,
            elapsed_s: 0.0,
        };
        server.post("runs/update", &json!({"run_id": run.id, "status": "RUNNING"}))?;
        // A parameter cannot be changed, so it keeps its value from the run's first part.
        let known: BTreeSet<_> = items(&data["params"]).filter_map(|own| own["key"].as_str()).collect();
        let settings = source.settings();
        let new = settings.iter().filter(|(name, _)| !known.contains(&*allowed(name)));
        let new: Vec<_> = new.map(|(name, value)| pair(name, value, PARAMETER_CHARACTERS)).collect();
        new.chunks(MOST_PARAMETERS).try_for_each(|some| run.log("params", some))?;
        Ok(Box::new(run) as Box<dyn Record>)
    })
}

impl Run {
    fn log(&self, kind: &str, entries: &[Value]) -> Result<(), Fault> {
        self.server.post("runs/log-batch", &json!({"run_id": self.id, kind: entries})).map(drop)
    }

    /// Those of `numbers` that the server lacks, which it is then taken to have.
    fn new_metrics(&mut self, step: u64, numbers: &[(String, f64)]) -> Vec<Value> {
        let (timestamp, mut new) = (self.started_ms + (1000.0 * self.elapsed_s) as u64, Vec::new());
        for (key, value) in numbers.iter().map(|(name, value)| (allowed(name), value)) {
            if self.last_steps.get(&key).is_none_or(|last| step > *last) {
                new.push(json!({"key": key, "value": value, "timestamp": timestamp, "step": step}));
                self.last_steps.insert(key, step);
            }
        }
        new
    }
}

impl Record for Run {
    fn add_lines(&mut self, lines: &[Line]) -> Result<(), Fault> {
        let mut metrics = Vec::new();
        for line in lines {
            self.elapsed_s =
                line.numbers.iter().find(|(name, _)| name == "elapsed_s").map_or(self.elapsed_s, |own| own.1);
            metrics.extend(self.new_metrics(line.step, &line.numbers));
        }
        metrics.chunks(MOST_METRICS).try_for_each(|some| self.log("metrics", some))
    }

    fn set_samples(&mut self, table: &Value) -> Result<(), Fault> {
        let Some(folder) = &self.artifacts else {
            return self.log("tags", &[pair("sample_answers", &table["data"], TAG_CHARACTERS)]);
        };
        let path = format!("mlflow-artifacts/artifacts/{folder}/{SAMPLES}");
        Server::require(SAMPLES, self.server.send(Method::PUT, &path, Some(table))?)?;
        let listed = json!([{"path": SAMPLES, "type": "table"}]).to_string();
        self.log("tags", &[json!({"key": "mlflow.loggedArtifacts", "value": listed})])
    }

    fn finish(&mut self, source: &Source, ending: Ending) -> Result<(), Fault> {
        if let Some((step, totals)) = source.totals() {
            let metrics = self.new_metrics(step, &totals);
            self.log("metrics", &metrics)?;
        }
        let status = match ending {
            Ending::Finished => "FINISHED",
            Ending::Stopped => "KILLED",
            Ending::Failed => "FAILED",
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        self.server
            .post("runs/update", &json!({"run_id": self.id, "status": status, "end_time": now}))
            .map(drop)
    }
}
