//! The log while `INFINICCL_LOG` is unset: one plain line for each warning or failure, with a rate
//! limit.

use std::collections::{HashMap, VecDeque};
use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use iccl_core::lock;
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use super::{ByDefault, Output};
use crate::process_info;

/// The maximum number of lines that one call site may print in a period.
const MAX_LINES: usize = 10;
const PERIOD: Duration = Duration::from_secs(60);

/// The number of recent messages that are remembered, so that they are not printed again.
const HISTORY_LEN: usize = 256;

/// The target of the event with which the drop-in says that it is in use.
const VERSION_TARGET: &str = "infiniccl::version";

pub(super) struct DefaultSubscriber {
    shown: ByDefault,
    shows_version: bool,
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    printed: VecDeque<String>,
    /// For each call site, the start of its period and the number of lines since then.
    counts: HashMap<Identifier, (Instant, usize)>,
}

#[derive(Default)]
struct Fields {
    message: String,
    rank: Option<usize>,
    others: String,
}

impl DefaultSubscriber {
    pub(super) fn new(shown: ByDefault, shows_version: bool) -> Self {
        Self { shown, shows_version, history: Mutex::default() }
    }
}

impl History {
    /// Returns how many more lines `callsite` may print after this one, or `None` if this one is
    /// suppressed.
    fn rate_limit(&mut self, callsite: Identifier, message: &str) -> Option<usize> {
        // Later calls return the same failure, prefixed with their own names.
        if self.printed.iter().any(|printed| message.ends_with(printed)) {
            return None;
        }
        self.counts.retain(|_, (since, _)| since.elapsed() < PERIOD);
        let (_, lines) = self.counts.entry(callsite).or_insert_with(|| (Instant::now(), 0));
        let remaining = MAX_LINES.checked_sub(*lines + 1)?;
        *lines += 1;
        self.printed.truncate(HISTORY_LEN - 1);
        self.printed.push_front(message.into());
        Some(remaining)
    }
}

impl Visit for Fields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "rank" => self.rank = Some(value as usize),
            _ => self.record_debug(field, &value),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.others, " ({name}: {value:?})"),
        };
    }
}

impl Subscriber for DefaultSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && match *metadata.level() {
                Level::ERROR => self.shown == ByDefault::WarningsAndFailures,
                Level::WARN => true,
                _ => self.shows_version && metadata.target() == VERSION_TARGET,
            }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(if self.shows_version { LevelFilter::INFO } else { LevelFilter::WARN })
    }

    fn event(&self, event: &Event<'_>) {
        let (metadata, mut fields) = (event.metadata(), Fields::default());
        event.record(&mut fields);
        let message = (fields.message + &fields.others).replace('\n', " ");
        let Some(remaining) = lock(&self.history).rate_limit(metadata.callsite(), &message) else {
            return;
        };
        let who = process_info::rank(fields.rank)
            .map_or_else(|| format!("pid {}", std::process::id()), |rank| format!("rank {rank}"));
        let kind = match *metadata.level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        let end =
            if remaining == 0 { " (more like this are shown with INFINICCL_LOG=warn)" } else { "" };
        _ = Output.write_all(format!("infiniccl: {who}: {kind}{message}{end}\n").as_bytes());
    }

    // No span is enabled.

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
