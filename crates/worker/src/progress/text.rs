//! Hands each line of a job's output to the reader that understands it.

use std::sync::LazyLock;

use memchr::memchr;
use memchr::memmem::Finder;
use stoker_common::reports;

use super::explicit::Reports;
use super::lines::{Edge, Splitter, plain};
use super::steps::Steps;
use super::tables::Tables;
use super::{Reading, Source, bars, is_judged, prose, syntax};

/// What is in a report, the first line of a table, or a bar that is not tqdm's.
static MARKS: LazyLock<[Finder; 5]> =
    LazyLock::new(|| ["::progress", "DataLoader", "{'", "it/s", "s/step"].map(Finder::new));
static EPOCH: LazyLock<[Finder; 2]> = LazyLock::new(|| ["poch", "POCH"].map(Finder::new));

pub(crate) struct Reader {
    splitter: Splitter,
    interpreter: Interpreter,
}

#[derive(Default)]
struct Interpreter {
    judged: Vec<String>,
    reports: Reports,
    steps: Steps,
    tables: Tables,
    /// The total of the bar that counts.
    total: Option<u64>,
    found: Vec<Result<Reading, String>>,
}

impl Reader {
    pub(crate) fn new(judged: &[String]) -> Self {
        let interpreter = Interpreter { judged: judged.to_vec(), ..Interpreter::default() };
        Self { splitter: Splitter::default(), interpreter }
    }

    /// What the lines that `bytes` completes say. An error is about a `::progress` line.
    pub(crate) fn feed(&mut self, bytes: &[u8]) -> Vec<Result<Reading, String>> {
        // One search of the whole is far quicker than one of each line. The first began earlier.
        let (first, rest) = bytes.split_at(memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1));
        // With nothing more, a frame that is still open would be read again, as if it were no bar's.
        let rest = (!rest.is_empty()).then(|| (rest, has_marks(rest)));
        for (part, may_have_marks) in [(first, true)].into_iter().chain(rest) {
            let read = |line: &[u8], edge| self.interpreter.read(line, edge, may_have_marks);
            self.splitter.feed(part, read);
        }
        std::mem::take(&mut self.interpreter.found)
    }
}

impl Interpreter {
    fn read(&mut self, line: &[u8], edge: Edge, may_have_marks: bool) {
        // Most lines are none of these, and a job may print gigabytes.
        let is_candidate = (may_have_marks && has_marks(line))
            || matches!(line.last(), Some(b'-' | b'*'))
            || may_start_an_epoch(line)
            || self.tables.is_open()
            || self.steps.expects_more();
        if !is_candidate {
            if !self.judged.is_empty() && memchr::memchr2(b':', b'=', line).is_some() {
                self.keep(prose::read(&plain(line), &self.judged));
            }
            return;
        }
        let is_nested = line.ends_with(b"\x1b[A");
        let text = plain(line);
        let Some((at, _)) = reports::find(text.as_bytes()) else {
            return self.infer(&text, is_nested, edge);
        };
        // A bar leaves the cursor at its own end, so what is printed next shares its line.
        self.infer(&text[..at], is_nested, Edge { is_final: false, ..edge });
        if !edge.is_open {
            self.found.extend(self.reports.read(&text[at..], &self.judged));
        }
    }

    fn infer(&mut self, line: &str, is_nested: bool, edge: Edge) {
        let mut line = syntax::unprefixed(line);
        while let Some((bar, rest)) = bars::tqdm(line, is_nested) {
            let reading = self.steps.take(bar, edge);
            self.keep(Reading { is_a_frame: true, ..reading });
            line = syntax::unprefixed(rest);
        }
        if edge.is_open || line.trim().is_empty() {
            return;
        }
        let reading = match self.tables.read(line) {
            // Stable-Baselines3's table has the step, and its bar the total.
            Some(table) => Reading { total: table.step.and(self.total), ..table },
            None => match self.steps.read(line, edge) {
                Some(frame) => Reading { is_a_frame: true, ..frame },
                None => prose::read(line, &self.judged),
            },
        };
        self.keep(reading);
    }

    fn keep(&mut self, mut reading: Reading) {
        reading.metrics.retain(|(name, _)| !is_bookkeeping(name) || is_judged(name, &self.judged));
        self.steps.has_metrics |= reading.source == Source::Library
            && reading.metrics.iter().any(|(_, value)| value.is_readable());
        if reading.step.is_some() {
            self.total = reading.total;
        }
        if reading.step.is_some() || !reading.metrics.is_empty() {
            self.found.push(Ok(reading));
        }
    }
}

fn has_marks(text: &[u8]) -> bool {
    [b'[', b'/'].iter().all(|&byte| memchr(byte, text).is_some())
        || MARKS.iter().any(|mark| mark.find(text).is_some())
}

/// Whether little more than a count follows the word for it.
fn may_start_an_epoch(line: &[u8]) -> bool {
    let rest = EPOCH.iter().find_map(|word| Some(&line[word.find(line)?..]));
    rest.is_some_and(|rest| rest.iter().filter(|it| it.is_ascii_alphanumeric()).nth(24).is_none())
}

/// What libraries print beside their metrics.
fn is_bookkeeping(name: &str) -> bool {
    name == "v_num"
        || name.ends_with("_runtime")
        || name.ends_with("_per_second")
        || (name.starts_with("time/") && name != "time/fps")
}
