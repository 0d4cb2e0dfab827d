//! People who submit and cancel, each asking again until answered, and an operator.

use stoker_common::api::{Control, Sweep};
use stoker_common::config::Config;
use stoker_common::document::read;
use stoker_common::steps::Need;
use stoker_common::{Duration, Gpus, JobSpec};
use stoker_planner::{Input, route};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::STORM;
use super::checker::Checker;
use super::dispatchers::Dispatchers;
use super::fate::{Fate, Fault, Wire};
use crate::engine::{Admitted, Message, Provenance, Steps, Submission, Target, Verdict};

struct Client {
    /// Each needs the one before it.
    steps: Vec<JobSpec>,
    /// When it next submits, until it has an answer.
    submits_at: Option<u64>,
    /// How long after that answer it cancels.
    cancels_after: Option<u64>,
}

pub(super) struct Clients {
    all: Vec<Client>,
    submissions: Wire<usize>,
    unanswered: Vec<(usize, oneshot::Receiver<Verdict>)>,
    cancels: Vec<(u64, Target)>,
}

impl Clients {
    pub(super) fn new(fate: &Fate, config: &Config) -> Self {
        let client = |number| {
            let extra = [
                "",
                "",
                "group: g",
                "matrix: {S: [1, 2]}",
                "timeout: 40s",
                "queue_timeout: 90s",
                "seeds: 2, gates: r >= 0",
                "matrix: {S: 1..4}, rank: max r, stop_early: true",
            ];
            let text = format!(
                "{{name: c{number}, command: x, kind: {}, priority: {}, retries: {}, {}{}}}",
                fate.pick(&["rl", "rl", "big"]),
                fate.pick(&[0, 0, 5]),
                fate.pick(&[0, 1]),
                if fate.pick(&[false, true]) { format!("key: k{number}, ") } else { String::new() },
                fate.pick(&extra),
            );
            let mut spec: JobSpec = read(text.as_bytes()).unwrap();
            let parts = [Some(Gpus(250)), Some(Gpus(250)), Some(Gpus(500))];
            (spec.gpus, spec.nodes) = match fate.between(0..=3) {
                0 => (fate.pick(&parts), None),
                1 => (None, Some(fate.pick(&[2, 2, 3]))),
                _ => (None, None),
            };
            if route(config, &spec).is_err() {
                (spec.gpus, spec.nodes) = (None, None);
            }
            spec.keep_on_failure = fate.pick(&[None, None, Some(Duration::seconds(40))]);
            let mut steps = vec![spec];
            for step in 0..fate.pick(&[0, 0, 0, 1, 2]) {
                let kind = fate.pick(&["rl", "big"]);
                let text = format!("{{name: c{number}-{step}, command: x, kind: {kind}}}");
                steps.push(read(text.as_bytes()).unwrap());
            }
            let cancels_after = (fate.between(0..=5) == 0).then(|| fate.between(0..=60));
            let submits_at = Some(fate.between(0..=STORM * 3 / 4));
            Client { steps, submits_at, cancels_after }
        };
        let (submissions, unanswered, cancels) = Default::default();
        let all = (0..fate.between(3..=8)).map(client).collect();
        Self { all, submissions, unanswered, cancels }
    }

    pub(super) fn are_done(&self) -> bool {
        self.all.iter().all(|it| it.submits_at.is_none()) && self.submissions.is_empty()
    }

    pub(super) fn tick(
        &mut self,
        fate: &Fate,
        dispatchers: &mut Dispatchers,
        checker: &mut Checker,
    ) {
        let now = fate.now();
        self.unanswered.retain_mut(|(number, answer)| {
            let jobs = match answer.try_recv() {
                Ok(Ok(Admitted { jobs, .. })) => jobs,
                Ok(Err((_, refused))) => panic!("{}", refused.refusal(&Default::default())),
                Err(why) => return why == TryRecvError::Empty,
            };
            Sweep::each(&jobs).for_each(|jobs| checker.acknowledged(jobs));
            let client = &mut self.all[*number];
            if !fate.strikes(Fault::MessageLost) {
                client.submits_at = None;
                let target = Target::Id(jobs[0].sweep.unwrap_or(jobs[0].id), None);
                self.cancels.extend(client.cancels_after.map(|time| (now + time, target)));
            }
            false
        });
        for (number, client) in self.all.iter_mut().enumerate() {
            if let Some(at) = client.submits_at.as_mut().filter(|at| **at <= now) {
                *at = now + 5;
                self.submissions.send(fate, number);
            }
        }
        for number in self.submissions.arrived(fate) {
            let step = |(index, spec): (usize, &JobSpec)| {
                let submission = Submission {
                    project: ["x", "y"][number % 2].parse().unwrap(),
                    delivery: None,
                    jobs: spec.combinations().into_iter().map(Into::into).collect(),
                    spec: spec.clone(),
                    pin: Ok(Default::default()),
                    packages: Ok(None),
                    provenance: Provenance::default(),
                };
                (submission, Vec::from_iter(index.checked_sub(1).map(Need::Step)))
            };
            let new = self.all[number].steps.iter().enumerate().map(step).collect();
            let steps = Steps { new, kept: Vec::new() }.delivered_as(Some(number.to_string()));
            let (reply, answer) = oneshot::channel();
            self.unanswered.push((number, answer));
            dispatchers.deliver(fate, Message::Submit(steps, reply));
        }
        for (_, target) in self.cancels.extract_if(.., |(at, _)| *at <= now) {
            dispatchers.deliver(fate, Message::Cancel(target, oneshot::channel().0));
        }
        // A pool pauses itself when its nodes keep failing, and only an operator resumes it.
        for pool in ["a", "b"].into_iter().filter(|_| now > STORM && now.is_multiple_of(600)) {
            let resume = Input::ControlPool(pool.parse().unwrap(), Control::Resume);
            dispatchers.deliver(fate, Message::Tell(resume));
        }
    }
}
