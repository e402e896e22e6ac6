//! A running request: what it adds to each pass, and what it takes from the result.

use std::ops::Range;

use kernels::{Draw, Span, Spans};
use models::{Tokens, Window};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use super::request::{Finish, Progress, Request, Token};
use crate::executor::{AdapterChoice, Decoded, GenerationPass};

/// Bounds the activations of one pass: a long prompt is read in pieces of this many tokens.
const READ_TOKENS: usize = Window::STRIDE;
/// The same for a prompt that is scored, where each token has a row of logits.
const SCORED_TOKENS: usize = READ_TOKENS / 16;
/// Bounds the logits of one pass: no prompt joins a batch that already has this many sequences.
pub(super) const BATCH_SEQUENCES: usize = 256;
/// About the most tokens and rows of logits in a pass, since its last piece may begin just short of a bound.
pub(super) const PASS_TOKENS: usize = 2 * READ_TOKENS;
pub(super) const PASS_LOGITS: usize = BATCH_SEQUENCES + 2 * SCORED_TOKENS;

/// The rows that sequences of these `lengths` take in the layers that have a window.
pub(super) fn held(lengths: [usize; 2], window: Option<Window>) -> [usize; 2] {
    lengths.map(|length| window.map_or(length, |window| window.rows(length)))
}

/// A prompt that has rows of the cache: its own, and then each completion's.
pub(super) struct Group {
    pub id: u64,
    pub request: Request,
    pub rows: Range<usize>,
    /// The same in the layers that have a window, and how many of those are the prompt's and each completion's.
    pub window_rows: Range<usize>,
    held: [usize; 2],
    /// The prompt's tokens that are in the cache.
    read: usize,
    unfinished: Vec<Unfinished>,
    /// The prompt's scores so far, and the places among this pass's whole rows that have the next ones.
    scores: Vec<Token>,
    scoring: Range<usize>,
    is_scored: bool,
}

struct Unfinished {
    index: usize,
    /// What it has drawn and been given, and how many of those are in the cache.
    tokens: Vec<u32>,
    read: usize,
    is_paused: bool,
    rng: ChaCha8Rng,
    /// How this pass gives its next token, unless there is still more to read.
    next: Option<Next>,
}

/// `whole` is a place among the pass's whole rows.
#[derive(Clone, Copy)]
enum Next {
    /// A place among the pass's draws. It has a whole row if it lists the likeliest tokens.
    OnDevice { draw: usize, whole: Option<usize> },
    /// No kernel applies a penalty.
    OnHost { uniform: f64, whole: usize },
}

/// A pass that groups are being added to.
#[derive(Default)]
pub(super) struct PassBuilder {
    ids: Vec<u32>,
    spans: Vec<Span>,
    window_starts: Vec<[usize; 2]>,
    draws: Vec<Draw>,
    /// The spans whose logits are read whole.
    whole_spans: Vec<u32>,
    /// The rows of the batch that score a prompt, and the tokens that follow them.
    scored_rows: Vec<u32>,
    scored_tokens: Vec<u32>,
}

impl PassBuilder {
    /// Its whole rows are those that score prompts, and then those of spans.
    pub fn finish(self, adapter: AdapterChoice) -> GenerationPass {
        let scored = (self.spans.len() as u32..).take(self.scored_rows.len());
        GenerationPass {
            whole_rows: scored.chain(self.whole_spans).collect(),
            tokens: Tokens::new(self.ids, Spans::new(self.spans))
                .with_window_starts(self.window_starts)
                .predicting(self.scored_rows, self.scored_tokens),
            draws: self.draws,
            adapter,
        }
    }

    /// Adds `ids`, whose keys end the cache's rows `keys`. Returns the span's index.
    fn push(
        &mut self,
        ids: &[u32],
        keys: Range<usize>,
        prefix: Range<usize>,
        window_starts: [usize; 2],
    ) -> usize {
        self.window_starts.push(window_starts);
        self.spans.push(Span::cached(self.ids.len()..self.ids.len() + ids.len(), keys).after(prefix));
        self.ids.extend(ids);
        self.spans.len() - 1
    }

    /// Returns the place of that span's logits among the whole rows of spans.
    fn read_whole(&mut self, span: usize) -> usize {
        if self.whole_spans.last() != Some(&(span as u32)) {
            self.whole_spans.push(span as u32);
        }
        self.whole_spans.len() - 1
    }
}

impl Unfinished {
    fn draw_from(&mut self, span: usize, request: &Request, pass: &mut PassBuilder) {
        let uniform = self.rng.random();
        self.next = Some(if request.sampling.has_penalty() {
            Next::OnHost { uniform, whole: pass.read_whole(span) }
        } else {
            pass.draws.push(Draw { row: span, sampler: request.sampling.sampler(), uniform });
            let whole = (request.top_log_probs > 0).then(|| pass.read_whole(span));
            Next::OnDevice { draw: pass.draws.len() - 1, whole }
        });
    }

    /// `None` if a logit is not finite.
    fn token<'a>(
        &self,
        next: Next,
        Request { prompt, sampling, top_log_probs, .. }: &Request,
        decoded: &Decoded,
        logits: impl Fn(usize) -> &'a [f32],
    ) -> Option<Token> {
        let (id, whole) = match next {
            Next::OnDevice { draw, whole: None } => {
                let drawn = decoded.drawn[draw]?;
                return Some(Token { id: drawn.token, log_prob: drawn.log_prob, top: Vec::new() });
            }
            Next::OnDevice { draw, whole: Some(whole) } => (decoded.drawn[draw]?.token, whole),
            Next::OnHost { uniform, whole } => {
                let penalized = sampling.penalized(logits(whole), prompt.tokens.iter().chain(&self.tokens));
                (sampling.sampler().draw(&penalized, uniform)?, whole)
            }
        };
        let temperature = sampling.temperature.filter(|temperature| *temperature > 0.0).unwrap_or(1.0);
        Token::among(id, logits(whole), temperature, *top_log_probs)
    }
}

impl Group {
    pub fn new(
        id: u64,
        request: Request,
        [rows, window_rows]: [Range<usize>; 2],
        window: Option<Window>,
    ) -> Self {
        let completion = |index| {
            let mut rng = ChaCha8Rng::seed_from_u64(request.prompt.seed);
            rng.set_stream(index as u64);
            Unfinished { index, tokens: Vec::new(), read: 0, is_paused: false, rng, next: None }
        };
        let (unfinished, is_scored) =
            ((0..request.prompt.count).map(completion).collect(), !request.scores_prompt);
        let held = held([request.prompt.tokens.len(), request.sampling.max_completion_length], window);
        Self {
            id,
            request,
            rows,
            window_rows,
            held,
            read: 0,
            unfinished,
            scores: Vec::new(),
            scoring: 0..0,
            is_scored,
        }
    }

    /// The sequences that it has in the batch.
    pub fn sequences(&self) -> usize {
        self.unfinished.len().max(1)
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished.is_empty() && self.is_scored
    }

    pub fn end(&mut self, completion: usize) {
        self.unfinished.retain(|unfinished| unfinished.index != completion);
    }

    /// Whether all that is left of it waits for its caller.
    pub fn is_paused(&self) -> bool {
        self.is_scored && self.unfinished.iter().all(|completion| completion.is_paused)
    }

    /// Lets a paused completion go on after `tokens`. Returns whether there is one, with room for them and one more.
    pub fn extend(&mut self, completion: usize, tokens: &[u32]) -> bool {
        let longest = self.request.sampling.max_completion_length;
        let found = self.unfinished.iter_mut().find(|own| {
            own.index == completion && own.is_paused && own.tokens.len() + tokens.len() < longest
        });
        let Some(paused) = found else { return false };
        paused.tokens.extend(tokens);
        paused.is_paused = false;
        true
    }

    /// Adds the prompt's next piece if there is room, or else what is new in each running completion.
    pub fn join(&mut self, pass: &mut PassBuilder) {
        let Self { request, unfinished, .. } = self;
        let (prompt, start) = (&request.prompt.tokens, self.rows.start);
        let (prefix, window_start) = (start..start + prompt.len(), self.window_rows.start);
        if self.read == prompt.len() {
            for completion in unfinished.iter_mut().filter(|completion| !completion.is_paused) {
                let own = prefix.end + completion.index * request.sampling.max_completion_length;
                let room = READ_TOKENS
                    .saturating_sub(pass.ids.len())
                    .clamp(1, Window::STRIDE - completion.read % Window::STRIDE);
                let piece = completion.read..completion.tokens.len().min(completion.read + room);
                completion.read = piece.end;
                let starts = [window_start, window_start + self.held[0] + completion.index * self.held[1]];
                let span =
                    pass.push(&completion.tokens[piece], own..own + completion.read, prefix.clone(), starts);
                if completion.read == completion.tokens.len() {
                    completion.draw_from(span, request, pass);
                }
            }
        } else if pass.ids.len() < READ_TOKENS && (self.is_scored || pass.scored_rows.len() < SCORED_TOKENS) {
            let most = if self.is_scored { READ_TOKENS } else { SCORED_TOKENS };
            let piece = self.read..prompt.len().min(self.read + most);
            if !self.is_scored {
                let next = &prompt[piece.start + 1..prompt.len().min(piece.end + 1)];
                self.scoring = pass.scored_rows.len()..pass.scored_rows.len() + next.len();
                pass.scored_rows.extend((pass.ids.len() as u32..).take(next.len()));
                pass.scored_tokens.extend(next);
            }
            self.read = piece.end;
            let span = pass.push(&prompt[piece], start..start + self.read, 0..0, [window_start; 2]);
            if self.read == prompt.len() {
                unfinished.iter_mut().for_each(|completion| completion.draw_from(span, request, pass));
            }
        }
    }

    /// Takes its share of the pass that it last joined. If a logit is not finite, that finishes it.
    pub fn advance(&mut self, pass: &GenerationPass, decoded: &Decoded) -> Vec<Progress> {
        self.try_advance(pass, decoded).unwrap_or_else(|| {
            (self.unfinished, self.is_scored) = (Vec::new(), true);
            vec![Progress::NotFinite]
        })
    }

    fn try_advance(&mut self, pass: &GenerationPass, decoded: &Decoded) -> Option<Vec<Progress>> {
        let Request { prompt, sampling, stop_tokens, top_log_probs: top, pauses, .. } = &self.request;
        let width = decoded.whole_rows.len() / pass.whole_rows.len().max(1);
        let logits = |place: usize| &decoded.whole_rows[place * width..][..width];
        let mut progress = Vec::new();
        if !self.is_scored {
            let next = &prompt.tokens[self.scores.len() + 1..];
            let score = |(place, id): (usize, &u32)| Token::among(*id, logits(place), 1.0, *top);
            let places = std::mem::take(&mut self.scoring).into_par_iter();
            self.scores.extend(places.zip(next).map(score).collect::<Option<Vec<_>>>()?);
            self.is_scored = self.read == prompt.tokens.len();
            progress.extend(self.is_scored.then(|| Progress::Scored(std::mem::take(&mut self.scores))));
        }

        let of_span = |place: usize| logits(pass.tokens.predictions() + place);
        let token = |completion: &Unfinished| match completion.next {
            Some(next) => completion.token(next, &self.request, decoded, of_span).map(Some),
            None => Some(None),
        };
        let tokens: Option<Vec<_>> = match sampling.has_penalty() {
            true => self.unfinished.par_iter().map(token).collect(),
            false => self.unfinished.iter().map(token).collect(),
        };
        for (mut completion, token) in std::mem::take(&mut self.unfinished).into_iter().zip(tokens?) {
            let mut is_over = false;
            if let Some(token) = token {
                completion.tokens.push(token.id);
                let is_full = completion.tokens.len() == sampling.max_completion_length;
                let finish = stop_tokens
                    .contains(&token.id)
                    .then_some(Finish::Stop)
                    .or(is_full.then_some(Finish::Length));
                (completion.next, completion.is_paused) = (None, *pauses && finish == Some(Finish::Stop));
                is_over = finish.is_some() && !completion.is_paused;
                progress.push(Progress::Drew { completion: completion.index, token, finish });
            }
            self.unfinished.extend((!is_over).then_some(completion));
        }
        Some(progress)
    }
}
