//! A run's events go to its caller at once, and into its folder once that is the run's own.

use super::RunFolder;
use super::journal::Journal;
use crate::run::trackers::Trackers;
use crate::{Event, Events, Result};

pub(crate) struct Recorder<'a> {
    on_event: Events<'a>,
    /// What has happened, and is not yet in the journal.
    waiting: Vec<Event>,
}

impl<'a> Recorder<'a> {
    pub fn new(on_event: Events<'a>) -> Self {
        Self { on_event, waiting: Vec::new() }
    }

    /// For an event that cannot be written yet.
    pub fn observe(&mut self, event: Event) {
        self.waiting.extend((!matches!(event, Event::Progress { .. })).then(|| event.clone()));
        (self.on_event)(event);
    }

    /// Does `work` with its events and its end in `folder`'s journal, while `trackers` follow it. If it fails before
    /// its first step, a run that it replaced is put back.
    pub fn record<T>(
        mut self,
        (folder, mut trackers): (&RunFolder, Trackers),
        device: String,
        work: impl FnOnce(Events<'_>) -> Result<T>,
    ) -> Result<T> {
        let mut journal = Journal::new(&folder.path, device);
        if !folder.holds_replaced_run() {
            self.waiting.drain(..).try_for_each(|event| journal.observe(&event))?;
        }
        let (mut is_journal_whole, mut has_stepped) = (true, false);
        let result = work(&mut |event| {
            has_stepped |= matches!(event, Event::Step(_));
            if folder.holds_replaced_run() {
                return self.observe(event);
            }
            let mut warn = |warning| self.observe(warning);
            if matches!(event, Event::Started(_)) {
                trackers.start(&folder.path, &mut warn);
            }
            trackers.pass_warnings(&mut warn);
            let written =
                self.waiting.drain(..).chain([event.clone()]).try_for_each(|event| journal.observe(&event));
            // The metrics and checkpoints report their own faults; this one need not stop the run.
            if let Err(fault) = written
                && std::mem::take(&mut is_journal_whole)
            {
                (self.on_event)(Event::Warning(fault.to_string()));
            }
            (self.on_event)(event);
        });
        if folder.holds_replaced_run() {
            return result;
        }
        trackers.finish(result.as_ref().err(), self.on_event);
        let closed = journal.close(result.as_ref().err());
        if result.is_err()
            && !has_stepped
            && let Err(fault) = folder.put_back(self.on_event)
        {
            (self.on_event)(Event::Warning(format!("the earlier run could not be put back: {fault}")));
        }
        result.and_then(|value| closed.map(|()| value))
    }
}
