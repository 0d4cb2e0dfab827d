//! One line for each sweep that is being followed: how many of its jobs are where.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use stoker_common::{Job, JobId, State};
use tokio::sync::watch;

use super::bar::Bar;
use crate::render::{BARS, say};
use crate::results;

const TICK: Duration = Duration::from_millis(500);
/// Without a terminal, the least time between two lines.
const LINE_PACE: Duration = Duration::from_secs(5);

struct Line {
    bar: Option<Bar>,
    said: Option<(String, Instant)>,
}

pub(super) async fn summarise(records: &[watch::Sender<Job>]) -> Infallible {
    let mut lines = BTreeMap::<JobId, Line>::new();
    loop {
        let mut sweeps = BTreeMap::<_, (Vec<_>, Option<String>)>::new();
        for job in records.iter().map(watch::Sender::borrow) {
            let Some(id) = job.sweep else { continue };
            let (states, wait) = sweeps.entry(id).or_default();
            states.push((job.state, job.reason));
            if job.state == State::Queued && wait.is_none() {
                wait.clone_from(&job.message);
            }
        }
        if sweeps.is_empty() {
            return std::future::pending().await;
        }
        for (id, (states, wait)) in sweeps {
            let label = format!("[sweep {id}]");
            let text = results::state_counts(&states)
                + &wait.map(|it| format!("; {it}")).unwrap_or_default();
            let line = lines.entry(id).or_insert_with(|| Line {
                bar: (!BARS.is_hidden()).then(|| Bar::heading(&label)),
                said: None,
            });
            let is_due =
                |(said, at): &(String, Instant)| *said != text && at.elapsed() >= LINE_PACE;
            match &line.bar {
                Some(bar) => bar.say(text),
                None if line.said.as_ref().is_none_or(is_due) => {
                    say(format_args!("{label} {text}"));
                    line.said = Some((text, Instant::now()));
                }
                None => {}
            }
        }
        tokio::time::sleep(TICK).await;
    }
}
