//! The loop that all methods share: step, log, evaluate, save.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use chat_data::SpecialTokens;
use engine::FailureKind;

use super::output::{Best, Checkpoints, Logs, Progress, RunFolder};
use super::report::Report;
use crate::config::Every;
use crate::job::Job;
use crate::methods::{HeldOut, Step, StepOutcome, TrainingMethod};
use crate::turns::turns;
use crate::{Error, Evaluation, Event, Events, Prompt, Result, Sampling, StepLog, Strategy, Trainer};

/// One bad batch is passed over. This many in a row mean that the run has diverged.
const MAX_SKIPPED_STEPS: u64 = 3;
const SAMPLE_ANSWER_TOKENS: usize = 64;

pub(super) struct Steps<'a> {
    pub job: &'a mut Job,
    pub trainer: &'a mut Trainer,
    pub method: &'a mut dyn TrainingMethod,
    /// Only the main process has these two.
    pub folder: Option<&'a RunFolder>,
    pub logs: Option<Logs>,
    pub progress: Progress,
    pub pass_tokens: usize,
    pub stop: Option<&'a AtomicBool>,
    pub events: Events<'a>,
}

impl Steps<'_> {
    pub fn run(mut self) -> Result<Report> {
        let (config, steps, per_epoch) =
            (self.job.config.clone(), self.job.steps, self.job.epochs.steps_per_epoch());
        let every = |strategy, interval| Every::new(strategy, interval, steps, per_epoch);
        let logging = every(Strategy::Steps, config.logging.logging_steps);
        let saving = every(config.checkpoints.save_strategy, config.checkpoints.save_steps);
        let evaluating = every(
            self.job.eval_strategy,
            config.evaluation.eval_steps.unwrap_or(config.checkpoints.save_steps),
        );
        if self.progress.step == 0 {
            self.answer_samples(0)?;
            if config.evaluation.eval_on_start && self.job.eval_strategy != Strategy::No {
                self.progress.start = self.measure()?;
            }
        }

        let (start, earlier) = (Instant::now(), self.progress.elapsed_s);
        let mut has_warned = false;
        while self.progress.owes_evaluation || !self.is_over() {
            if !self.progress.owes_evaluation {
                let log = self.step(|| earlier + start.elapsed().as_secs_f64());
                let log = log.map_err(|fault| match fault.kind() {
                    // Rewards come before any of the step's gradient, so the step before is still whole.
                    FailureKind::BeforeStep => self.save_despite(fault),
                    _ => fault,
                })?;
                let step = self.progress.step;
                log.map_or(Ok(()), |log| self.log(log, logging.is_due(step, step == steps)))?;
                if !has_warned && let Some(warning) = self.trainer.engine.device().warning() {
                    has_warned = true;
                    (self.events)(Event::Warning(warning));
                }
                self.progress.owes_evaluation = evaluating.is_due(step, step == steps);
            }
            let step = self.progress.step;
            let is_best = self.progress.owes_evaluation && !self.must_stop()? && self.evaluate_or_save()?;
            let must_stop = self.must_stop()?;
            if must_stop
                || saving.is_due(step, self.is_over())
                || is_best && config.evaluation.load_best_model_at_end
            {
                self.save()?;
            }
            if must_stop {
                return Err(Error::Stopped { step });
            }
        }
        let (world, report) =
            (self.trainer.world(), self.folder.map(|folder| self.finish(folder)).transpose()?);
        Ok(world.broadcast(report)?.expect("the main process has the folder"))
    }

    fn is_asked_to_stop(&self) -> bool {
        self.stop.is_some_and(|stop| stop.load(Ordering::Relaxed))
    }

    /// Whether any process was asked to.
    fn must_stop(&self) -> Result<bool> {
        Ok(self.trainer.world().any(self.is_asked_to_stop())?)
    }

    fn write(&mut self, write: impl FnOnce(&mut Logs) -> Result<()>) -> Result<()> {
        self.logs.as_mut().map_or(Ok(()), write)
    }

    /// A fault in an evaluation must not cost the steps before it. The next part of the run repeats it.
    fn evaluate_or_save(&mut self) -> Result<bool> {
        let is_best = self.evaluate().map_err(|fault| self.save_despite(fault))?;
        self.progress.owes_evaluation = false;
        Ok(is_best)
    }

    /// Saves the steps so far, and returns the error that the run ends with.
    fn save_despite(&mut self, fault: Error) -> Error {
        let step = self.progress.step;
        match if step > 0 { self.save() } else { Ok(()) } {
            // A scheduler's signal reaches the reward's process too.
            Ok(())
                if self.is_asked_to_stop()
                    && fault.kind() == FailureKind::BeforeStep
                    && self.folder.is_some() =>
            {
                return Error::Stopped { step };
            }
            Ok(()) => {}
            Err(unsaved) => (self.events)(Event::Warning(format!("no checkpoint could be saved: {unsaved}"))),
        }
        fault
    }

    fn has_stalled(&self) -> bool {
        self.job
            .config
            .evaluation
            .early_stopping_patience
            .is_some_and(|patience| self.progress.stale_evaluations >= patience)
    }

    fn is_over(&self) -> bool {
        self.progress.step >= self.job.steps || self.has_stalled()
    }

    /// Adds the gradient of this process's share of the step that follows `done` steps.
    fn accumulate(&mut self, done: u64) -> Result<StepOutcome> {
        let (pass_tokens, Self { job, trainer, .. }) = (self.pass_tokens, &mut *self);
        let has_dropout =
            trainer.engine.pass.dropout && trainer.adapter().is_some_and(|it| it.config.dropout > 0.0);
        let share = job.share(done, trainer.world(), has_dropout);
        let next = (done + 1 < job.steps).then(|| job.share(done + 1, trainer.world(), has_dropout));
        trainer.engine.pass.first_token = share.tokens_before;

        let (config, dataset) = (&*self.job.config, &self.job.train);
        let step =
            Step { config, done, steps: self.job.steps, dataset, batches: share.batches(), pass_tokens };
        let outcome = self.method.accumulate(self.trainer, &step, self.events)?;
        if let Some(next) = next {
            self.method.look_ahead(self.trainer, &Step { done: done + 1, batches: next.batches(), ..step });
        }
        Ok(outcome)
    }

    /// Returns nothing for a step that had to be skipped.
    fn step(&mut self, elapsed_s: impl Fn() -> f64) -> Result<Option<StepLog>> {
        let (start, done) = (Instant::now(), self.progress.step);
        let outcome = self.accumulate(done)?;
        let config = &self.job.config;
        let learning_rate = config.schedule.rate(config.learning_rate(), done, self.job.steps);
        let stats = self.trainer.optim_step(learning_rate)?;
        // This exchange also shows that the gradients' sum was whole, before anything is written.
        let outcomes = self.trainer.world().gather(outcome)?;
        let mut outcome = outcomes.into_iter().fold(StepOutcome::default(), StepOutcome::plus);
        self.write(|logs| logs.completions(&outcome.completions))?;

        let (Job { epochs, steps, .. }, progress) = (&*self.job, &mut self.progress);
        let (step, tokens) = (done + 1, stats.tokens + outcome.skipped_tokens);
        (progress.step, progress.updates, progress.elapsed_s) =
            (step, self.trainer.engine.updates(), elapsed_s());
        progress.num_tokens += tokens as u64;
        if stats.overflowed {
            let notice = format!("step {step} was skipped, and the loss scale lowered: f16 overflowed");
            (self.events)(Event::Notice(notice));
            return Ok(None);
        }
        progress.skipped_in_a_row = if stats.updated { 0 } else { progress.skipped_in_a_row + 1 };
        if progress.skipped_in_a_row >= MAX_SKIPPED_STEPS || !stats.updated && step == *steps {
            return Err(Error::Diverged { step, steps: progress.skipped_in_a_row });
        } else if !stats.updated {
            (self.events)(Event::Warning(format!(
                "step {step} was skipped: its loss or its gradient is not finite"
            )));
            return Ok(None);
        }
        progress.loss_sum += stats.loss;
        outcome.metrics.merge(&stats.metrics);
        Ok(Some(StepLog {
            step,
            loss: stats.loss,
            grad_norm: stats.grad_norm,
            learning_rate,
            epoch: step as f64 / epochs.steps_per_epoch() as f64,
            num_tokens: progress.num_tokens,
            elapsed_s: progress.elapsed_s,
            tokens_per_s: tokens as f64 / start.elapsed().as_secs_f64(),
            memory_bytes: self.trainer.engine.device().memory_in_use(),
            metrics: outcome.metrics.means(),
        }))
    }

    /// As in transformers, a line has the mean loss since the last one, and its own step's gradient norm.
    fn log(&mut self, log: StepLog, is_due: bool) -> Result<()> {
        let unlogged = &mut self.progress.unlogged;
        unlogged.record("loss", log.loss);
        log.metrics.iter().for_each(|(name, value)| unlogged.record(name, *value));
        if is_due {
            let mut metrics = std::mem::take(unlogged).means();
            let loss = metrics.remove("loss").unwrap_or(log.loss);
            self.write(|logs| logs.step(&StepLog { loss, metrics, ..log.clone() }))?;
        }
        (self.events)(Event::Step(log));
        Ok(())
    }

    /// Evaluates the adapter as it is, and logs the result.
    fn measure(&mut self) -> Result<Option<Evaluation>> {
        let (config, progress) = (&self.job.config, &self.progress);
        let Some(dataset) = &self.job.held_out else { return Ok(None) };
        let (options, pass_tokens) = (&config.evaluation, self.pass_tokens);
        let batch_size = options.per_device_eval_batch_size.unwrap_or(config.per_device_train_batch_size);
        let mut evaluation = self.method.evaluate(
            self.trainer,
            HeldOut { config, dataset, batch_size, pass_tokens },
            self.events,
        )?;
        if let Some(scorer) = &mut self.job.scorer {
            let (scores, wrong) = scorer.run(self.trainer, self.events)?;
            self.logs.as_ref().map(|logs| logs.wrong_rows(progress.step, wrong)).transpose()?;
            let bare = progress.start.as_ref().filter(|_| config.model.adapter.is_none());
            evaluation = evaluation.with_scores(scores, bare.and_then(Evaluation::own_scores));
        }
        // All must decide alike, though a method may have had each process measure everything.
        let (step, evaluation) = (progress.step, self.trainer.world().broadcast(evaluation)?);
        self.write(|logs| logs.evaluation(step, &evaluation))?;
        (self.events)(Event::Evaluated(evaluation.clone()));
        Ok(Some(evaluation))
    }

    /// Returns whether this is the best evaluation so far.
    fn evaluate(&mut self) -> Result<bool> {
        let Some(evaluation) = self.measure()? else { return Ok(false) };
        let (options, progress) = (&self.job.config.evaluation, &mut self.progress);
        let best = progress.best.as_ref().map(|best| &best.evaluation);
        // A score counts rows, so it often ties.
        let wins_tie = best.is_some_and(|best| !best.scores.is_empty() && evaluation.loss < best.loss);
        let best = best.and_then(|best| best.get(options.metric()));
        let gain = evaluation
            .get(options.metric())
            .zip(best)
            .map_or(f64::INFINITY, |(new, best)| options.gain(new, best));
        progress.stale_evaluations =
            if gain > options.early_stopping_threshold { 0 } else { progress.stale_evaluations + 1 };
        let is_best = gain > 0.0 || gain == 0.0 && wins_tie;
        if is_best {
            progress.best = Some(Best { step: progress.step, evaluation: evaluation.clone() });
        }
        progress.evaluation = Some(evaluation);
        Ok(is_best)
    }

    fn save(&mut self) -> Result<()> {
        let Some((folder, logs)) = self.folder.zip(self.logs.as_ref()) else { return Ok(()) };
        (self.progress.log_bytes, self.progress.method) = (logs.sync()?, self.method.state());
        self.progress.loss_scale = Some(self.trainer.engine.loss_scale().clone());
        let checkpoints = Checkpoints(folder);
        (self.events)(Event::Checkpoint(checkpoints.save(self.trainer, &self.progress)?));
        checkpoints.prune(
            self.job.config.checkpoints.save_total_limit,
            self.progress.best.as_ref().map(|best| best.step),
        )
    }

    fn answer_samples(&mut self, step: u64) -> Result<()> {
        let Some(logs) = &self.logs else { return Ok(()) };
        let (Job { train, held_out, .. }, count) = (&*self.job, self.job.sample_answers());
        let prompts = held_out.as_ref().unwrap_or(train).examples().take(count).filter_map(|example| {
            // Raw text has no prompt, so its opening serves as one.
            let (tokens, length) = (example.sequence.tokens(), example.sequence.prompt_len());
            Some(Prompt::new(
                tokens.get(..if length > 1 { length } else { tokens.len().min(16) })?.to_vec(),
                0,
            ))
        });
        let prompts: Vec<_> = prompts.collect();
        let sampling = Sampling::greedy(SAMPLE_ANSWER_TOKENS);
        // A preview is no reason to lose a run.
        let answers = match self.trainer.sample(&prompts, &sampling) {
            Ok(answers) => answers,
            Err(fault) => {
                (self.events)(Event::Warning(format!("no sample answers: {fault}")));
                Vec::new()
            }
        };
        for (prompt, mut answers) in prompts.iter().zip(answers) {
            let decode = |special| self.trainer.tokenizer().decode(&prompt.tokens, special);
            let (prompt, marked) = (decode(SpecialTokens::Skip)?, decode(SpecialTokens::Keep)?);
            let answer = answers.remove(0).text;
            logs.sample(step, [&prompt, &marked], &answer)?;
            let asked = turns(&marked).into_iter().rfind(|(speaker, _)| *speaker == Some("user"));
            let prompt = asked.map_or(prompt, |(_, said)| said);
            (self.events)(Event::Sample { step, prompt, answer });
        }
        Ok(())
    }

    fn finish(&mut self, folder: &RunFolder) -> Result<Report> {
        let Progress { step, mut best, mut evaluation, start, .. } = self.progress.clone();
        let (options, mut adapter_step) = (&self.job.config.evaluation, step);
        if step < self.job.steps {
            (self.events)(Event::Notice(format!(
                "stopping early: the held-out {} is no longer improving",
                options.metric()
            )));
        }
        let figure = |evaluation: &Evaluation| evaluation.get(options.metric());
        let figures =
            start.as_ref().and_then(figure).zip(best.as_ref().and_then(|best| figure(&best.evaluation)));
        let starting_adapter = self.job.config.model.adapter.as_deref();
        if let Some((before, after)) = figures.filter(|(before, after)| options.gain(*before, *after) > 0.0) {
            (self.events)(Event::Warning(format!(
                "training did not improve the held-out {}: it was {before:.4} at the start, and {after:.4} at best",
                options.metric()
            )));
            best = starting_adapter.and(start).map(|evaluation| Best { step: 0, evaluation }).or(best);
        }
        if let Some(best) = best.clone().filter(|best| options.load_best_model_at_end && best.step != step) {
            let loaded = match starting_adapter.filter(|_| best.step == 0) {
                Some(start) => self.trainer.replace_adapter(start),
                None => Checkpoints(folder).load_adapter(self.trainer, best.step),
            };
            match loaded {
                Ok(()) => {
                    (self.events)(Event::Notice(format!("the best adapter is that of step {}", best.step)));
                    (adapter_step, evaluation) = (best.step, Some(best.evaluation));
                }
                Err(fault) => (self.events)(Event::Warning(format!(
                    "keeping the last adapter, because the best is lost: {fault}"
                ))),
            }
        }
        let adapter_dir = folder.save_adapter(self.trainer)?;
        self.answer_samples(adapter_step)?;
        let report = Report {
            adapter_dir: adapter_dir.clone(),
            steps: step,
            planned_steps: self.job.steps,
            adapter_step,
            best_step: best.map(|best| best.step),
            train_loss: self.progress.loss_sum / self.progress.updates.max(1) as f64,
            num_tokens: self.progress.num_tokens,
            elapsed_s: self.progress.elapsed_s,
            evaluation,
        };
        folder.finish(&report)?;
        (self.events)(Event::Saved(adapter_dir));
        Ok(report)
    }
}
