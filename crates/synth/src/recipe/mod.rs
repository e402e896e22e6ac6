//! How a plan or a record is made.
//!
//! A recipe is a plain function of the replies so far. When it needs another it halts with the
//! request, and it is run again from its start once that is answered. So it keeps no state, and
//! stored replies resume it.

pub(crate) mod parse;
pub(crate) mod prompts;

use serde_json::json;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use crate::error::excerpt;
use crate::{Dropped, Kind, Options, Reply, Request, Stage};
use prompts::Prompt;

pub(crate) use prompts::TOPICS_IN_A_PLAN;

/// How often a question is asked while its replies cannot be used.
pub(crate) const ATTEMPTS: usize = 2;
const JUDGE_TEMPERATURE: f32 = 0.2;
const DIFFICULTIES: [&str; 3] = ["easy", "medium", "hard"];
const FLAWS: [&str; 3] = [
    "has a mistake of fact or of reasoning, and so reaches a wrong result",
    "leaves out what matters most",
    "misreads the request, and answers a slightly different one",
];

/// Why a recipe has no result.
pub(crate) enum Halt {
    /// With a hash of all that a stored reply must have been an answer to.
    Ask(Box<Request>, u128),
    /// With an example for the user.
    Drop(Dropped, String),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Answer {
    pub reasoning: Option<String>,
    pub answer: String,
}

impl Answer {
    /// As the assistant's turn has it.
    pub fn text(&self) -> String {
        match &self.reasoning {
            Some(reasoning) => format!("<reasoning>{reasoning}</reasoning><answer>{}</answer>", self.answer),
            None => self.answer.clone(),
        }
    }
}

pub(crate) struct Judged {
    pub answer: Answer,
    pub teacher: String,
    pub score: u8,
    pub reason: String,
    pub judge: String,
}

pub(crate) struct Record {
    pub topic: String,
    pub difficulty: &'static str,
    pub instruction: String,
    pub chosen: Judged,
    pub is_revised: bool,
    pub rejected: Option<Judged>,
}

/// One run of a recipe.
pub(crate) struct Recipe<'a> {
    options: &'a Options,
    /// Tells this plan from the other plans, or this record from the other records.
    number: u64,
    replies: &'a [Reply],
    used: usize,
}

impl<'a> Recipe<'a> {
    pub fn new(options: &'a Options, number: u64, replies: &'a [Reply]) -> Self {
        Self { options, number, replies, used: 0 }
    }

    pub fn plan(mut self, earlier: &[String]) -> Result<Vec<String>, Halt> {
        Ok(self.ask(prompts::plan(self.options, self.number, earlier), parse::topics)?.0)
    }

    /// `is_new` sees the instruction before anything is paid for its answer.
    pub fn record(mut self, topic: &str, is_new: impl FnOnce(&str) -> bool) -> Result<Record, Halt> {
        let (options, difficulty) = (self.options, DIFFICULTIES[self.number as usize % DIFFICULTIES.len()]);
        let (instruction, _) = self.ask(prompts::instruct(options, topic, difficulty), parse::instruction)?;
        if !is_new(&instruction) {
            return Err(Halt::Drop(Dropped::Duplicate, format!("\"{}\"", excerpt(&instruction))));
        }

        let mut chosen = self.judged(&instruction, prompts::answer(options, &instruction))?;
        let is_revised = chosen.score < options.min_quality_score;
        if is_revised {
            let revise = prompts::revise(options, &instruction, &chosen.answer, &chosen.reason);
            chosen = self.judged(&instruction, revise)?;
        }
        if chosen.score < options.min_quality_score {
            let example = format!("a score of {}, because \"{}\"", chosen.score, excerpt(&chosen.reason));
            return Err(Halt::Drop(Dropped::LowScore, example));
        }

        let rejected = (options.kind == Kind::Dpo).then(|| self.worse(&instruction, &chosen)).transpose()?;
        Ok(Record { topic: topic.into(), difficulty, instruction, chosen, is_revised, rejected })
    }

    /// The judge sees each answer alone, and is not told that this one is meant to be worse.
    fn worse(&mut self, instruction: &str, chosen: &Judged) -> Result<Judged, Halt> {
        // Nothing scores below 0.
        for attempt in (0..ATTEMPTS).filter(|_| chosen.score > 0) {
            let flaw = FLAWS[(self.number as usize / DIFFICULTIES.len() + attempt) % FLAWS.len()];
            let written = self.write(prompts::worsen(self.options, instruction, &chosen.answer, flaw))?;
            if written.0 != chosen.answer {
                let rejected = self.judge(instruction, written)?;
                if rejected.score < chosen.score {
                    return Ok(rejected);
                }
            }
        }
        Err(Halt::Drop(Dropped::NotWorse, format!("nothing scored below the answer's {}", chosen.score)))
    }

    fn judged(&mut self, instruction: &str, question: Prompt) -> Result<Judged, Halt> {
        let written = self.write(question)?;
        self.judge(instruction, written)
    }

    fn write(&mut self, question: Prompt) -> Result<(Answer, String), Halt> {
        let parse = match question.schema {
            None => parse::plain_answer,
            Some(_) if self.options.has_reasoning() => parse::reasoned_answer,
            Some(_) => parse::wrapped_answer,
        };
        self.ask(question, parse)
    }

    fn judge(&mut self, instruction: &str, (answer, teacher): (Answer, String)) -> Result<Judged, Halt> {
        let ((score, reason), judge) =
            self.ask(prompts::judge(self.options, instruction, &answer), parse::verdict)?;
        Ok(Judged { answer, teacher, score, reason, judge })
    }

    /// What `parse` finds in the first usable reply, and the model that wrote it.
    fn ask<T>(&mut self, mut question: Prompt, parse: fn(&Reply) -> Option<T>) -> Result<(T, String), Halt> {
        for attempt in 0..ATTEMPTS {
            let Some(reply) = self.replies.get(self.used) else {
                return Err(self.request(question, attempt));
            };
            self.used += 1;
            if let Some(found) = parse(reply) {
                return Ok((found, reply.model.clone()));
            }
            if reply.is_cut_off {
                question.prompt += "\n\nBe brief.";
            }
        }
        let last = &self.replies[self.used - 1];
        let cause = if last.is_cut_off { Dropped::CutOff } else { Dropped::Malformed };
        Err(Halt::Drop(cause, format!("the reply \"{}\"", excerpt(&last.text))))
    }

    fn request(&self, question: Prompt, attempt: usize) -> Halt {
        let Prompt { stage, system, prompt, hint, schema } = question;
        let identity = json!([self.options.seed, self.number, self.used, system, prompt]).to_string();
        // A judge that could not be read would, so nearly greedy, write the same again.
        let is_sober = stage == Stage::Judge && attempt == 0;
        let temperature = self.options.temperature;
        let request = Request {
            stage,
            system,
            prompt: hint + &prompt,
            schema,
            temperature: if is_sober { temperature.min(JUDGE_TEMPERATURE) } else { temperature },
            max_tokens: self.options.max_tokens,
            seed: xxh3_64_with_seed(identity.as_bytes(), self.options.seed),
        };
        Halt::Ask(Box::new(request), xxh3_128(identity.as_bytes()))
    }
}
