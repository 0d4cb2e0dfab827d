//! Kubelets, workers and the commands that they run, as the worker protocol has them behave.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use stoker_common::protocol::{Milestone, Renewal, Report, Terms};
use stoker_common::{AttemptId, Metric, Reason};
use stoker_planner::{Input, LeaseStatus};

use super::checker::Checker;
use super::cloud::Cloud;
use super::dispatchers::Dispatchers;
use super::fate::{Bug, Fate, Fault, Wire};
use crate::engine::{Message, View};
use crate::util::lock;

/// How long a worker that has been signalled keeps trying to deliver.
const PARTING: u64 = 10;
const LONGEST_RUN: u64 = 150;

#[derive(Clone)]
struct Call {
    worker: u32,
    attempt: AttemptId,
    asked: u64,
    input: Input,
}

enum Stage {
    Claiming,
    /// A rank that sets up, and then waits for the others.
    Preparing {
        ready_at: u64,
        lease_ends: u64,
    },
    Running {
        ends_at: u64,
        ending: Reason,
        lease_ends: u64,
    },
    Delivering(Report),
    /// Its result is in, and it is kept for visitors.
    Lingering(Report),
    Exited(Report),
}

struct Worker {
    attempt: AttemptId,
    node: String,
    terms: Terms,
    stage: Stage,
    calls_at: u64,
    signalled_at: Option<u64>,
}

/// `None` is `410 Gone`. With a lease comes whether the job has `nodes`.
type Answered = (Call, Option<(LeaseStatus, bool)>);

#[derive(Default)]
pub(super) struct Workers {
    all: BTreeMap<u32, Worker>,
    started: u32,
    calls: Wire<Call>,
    /// What engines have answered in this tick.
    answers: Arc<Mutex<Vec<Answered>>>,
    replies: Wire<Answered>,
}

fn report(reason: Reason) -> Report {
    let exit_code = Some(if reason == Reason::Completed { 0 } else { 1 });
    Report { exit_code, ..reason.because("it ended").into() }
}

impl Worker {
    fn seconds(&self) -> (u64, u64) {
        (self.terms.lease.millis() / 1000, self.terms.grace.millis() / 1000)
    }

    /// The command may take all its grace to end.
    fn stop(&mut self, fate: &Fate, reason: Reason) {
        if let Stage::Preparing { .. } = self.stage {
            self.stage = Stage::Delivering(report(reason));
        }
        let dies_at = fate.now() + fate.between(0..=self.seconds().1);
        if let Stage::Running {
            ends_at,
            ending: ending @ (Reason::Completed | Reason::ExitCode | Reason::CudaOutOfMemory),
            ..
        } = &mut self.stage
        {
            (*ends_at, *ending) = (dies_at, reason);
        }
    }

    fn begin(&mut self, fate: &Fate, checker: &mut Checker, lease_ends: u64) {
        checker.command_started(fate, self.attempt);
        let ending = match fate.between(0..=11) {
            0 => Reason::CudaOutOfMemory,
            1..=3 => Reason::ExitCode,
            _ => Reason::Completed,
        };
        let ends_at = fate.now() + fate.pick(&[1, 5, 20, 60, LONGEST_RUN]);
        self.stage = Stage::Running { ends_at, ending, lease_ends };
    }

    fn exit(&mut self, checker: &mut Checker, report: Report) {
        if let Stage::Preparing { .. } | Stage::Running { .. } = self.stage {
            checker.rank_failed(self.attempt);
        }
        if let Stage::Running { .. } = std::mem::replace(&mut self.stage, Stage::Exited(report)) {
            checker.command_ended(self.attempt, false);
        }
    }

    fn hear(&mut self, fate: &Fate, checker: &mut Checker, (call, lease): Answered) {
        let lease_ends = call.asked + self.seconds().0;
        match (call.input, lease, &mut self.stage) {
            (Input::Claim { .. }, Some(_), Stage::Claiming) if lease_ends <= fate.now() => {
                self.stage = Stage::Delivering(report(Reason::LeaseExpired));
            }
            (Input::Claim { .. }, Some((_, true)), Stage::Claiming) => {
                let ready_at = fate.now() + fate.pick(&[0, 0, 10]);
                self.stage = Stage::Preparing { ready_at, lease_ends };
            }
            (Input::Claim { .. }, Some(_), Stage::Claiming) => {
                self.begin(fate, checker, lease_ends)
            }
            (
                Input::Renew { .. },
                Some((lease, _)),
                Stage::Preparing { ready_at, lease_ends: old },
            ) => {
                *old = lease_ends.max(*old);
                let is_rash = fate.has(Bug::RankStartsAlone) && *ready_at <= fate.now();
                match (lease.stop, *old) {
                    (Some(_), _) => self.stop(fate, Reason::Evicted),
                    (None, end) if end > fate.now() && (lease.gang.is_ready || is_rash) => {
                        self.begin(fate, checker, end)
                    }
                    _ => {}
                }
            }
            (_, None, Stage::Preparing { .. }) => self.stop(fate, Reason::Evicted),
            (Input::Renew { .. }, Some((lease, _)), Stage::Running { lease_ends: old, .. }) => {
                *old = lease_ends.max(*old);
                lease.stop.iter().for_each(|_| self.stop(fate, Reason::Evicted));
            }
            (Input::Finish { report, .. }, Some((lease, _)), Stage::Delivering(_))
                if lease.lingers =>
            {
                self.stage = Stage::Lingering(report)
            }
            (_, Some((LeaseStatus { stop: None, .. }, _)), Stage::Lingering(_)) => {}
            (_, _, Stage::Lingering(report)) => self.stage = Stage::Exited(report.clone()),
            (Input::Finish { report, .. }, ..) => self.exit(checker, report),
            (_, None, Stage::Running { .. }) => {
                checker.command_ended(self.attempt, false);
                self.stage = Stage::Delivering(report(Reason::Evicted));
            }
            (_, None, Stage::Claiming) => self.exit(checker, report(Reason::WorkerFailed)),
            _ => {}
        }
    }

    /// Gives what it has to say now.
    fn tick(&mut self, fate: &Fate, id: u32, checker: &mut Checker) -> Option<Input> {
        let (now, attempt, worker) = (fate.now(), self.attempt, id.to_string());
        if !matches!(self.stage, Stage::Exited(_)) && fate.strikes(Fault::WorkerKilled) {
            self.exit(checker, report(Reason::WorkerFailed));
        }
        if matches!(self.stage, Stage::Running { lease_ends, .. } | Stage::Preparing { lease_ends, .. } if lease_ends <= now)
            && !fate.has(Bug::WorkerIgnoresItsLease)
        {
            self.stop(fate, Reason::LeaseExpired);
        }
        match &self.stage {
            // It is stuck in a collective until someone stops it.
            Stage::Running { ending: Reason::Completed, .. }
                if checker.has_lost_a_rank(attempt) => {}
            &Stage::Running { ends_at, ending, .. } if ends_at <= now => {
                if ending != Reason::Completed {
                    checker.rank_failed(attempt);
                }
                checker.command_ended(attempt, ending == Reason::Completed);
                (self.stage, self.calls_at) = (Stage::Delivering(report(ending)), now);
            }
            Stage::Lingering(report) if self.signalled_at.is_some() => {
                self.exit(checker, report.clone())
            }
            Stage::Claiming if self.signalled_at.is_some() => {
                self.exit(checker, report(Reason::WorkerFailed))
            }
            Stage::Delivering(report)
                if self.signalled_at.is_some_and(|at| at + self.seconds().1 + PARTING <= now) =>
            {
                self.exit(checker, report.clone());
            }
            _ => {}
        }
        if self.calls_at > now {
            return None;
        }
        self.calls_at = now + self.seconds().0 / 5;
        match &self.stage {
            Stage::Claiming => {
                Some(Input::Claim { attempt, worker, address: Some(([10, 0, 0, 1], 1).into()) })
            }
            Stage::Preparing { ready_at, .. } => {
                let mut renewal = Renewal::default();
                if *ready_at <= now {
                    checker.rank_is_ready(attempt, &self.node);
                    renewal.rank.milestone = Milestone::Ready;
                }
                Some(Input::Renew { attempt, worker, renewal })
            }
            Stage::Running { ends_at, .. } => {
                let (mut renewal, value) = (Renewal::default(), Metric(f64::from(id % 5) - 1.0));
                renewal.progress.metrics.insert("r".into(), value);
                renewal.rank.milestone = Milestone::Ready;
                renewal.progress.total = Some(LONGEST_RUN);
                renewal.progress.step = Some(LONGEST_RUN + now - ends_at);
                [0, LONGEST_RUN + now - ends_at]
                    .into_iter()
                    .for_each(|it| renewal.trail.add(it, value));
                Some(Input::Renew { attempt, worker, renewal })
            }
            Stage::Delivering(report) => {
                Some(Input::Finish { attempt, worker, report: report.clone() })
            }
            Stage::Lingering(_) => Some(Input::Renew { attempt, worker, renewal: <_>::default() }),
            Stage::Exited(_) => None,
        }
    }
}

impl Workers {
    pub(super) fn are_gone(&self) -> bool {
        self.all.is_empty() && self.calls.is_empty()
    }

    pub(super) fn commands_on(&self, node: &str) -> impl Iterator<Item = AttemptId> {
        let is_running =
            move |it: &&Worker| it.node == node && matches!(it.stage, Stage::Running { .. });
        self.all.values().filter(is_running).map(|it| it.attempt)
    }

    pub(super) fn cut_power(&mut self, node: &str, checker: &mut Checker) {
        for (_, mut worker) in self.all.extract_if(.., |_, it| it.node == node) {
            worker.exit(checker, report(Reason::WorkerFailed));
        }
    }

    pub(super) fn tick(
        &mut self,
        fate: &Fate,
        cloud: &mut Cloud,
        dispatchers: &mut Dispatchers,
        checker: &mut Checker,
    ) {
        if cloud.api_is_up(fate) {
            self.run_kubelets(fate, cloud);
        }
        std::mem::take(&mut *lock(&self.answers))
            .into_iter()
            .for_each(|it| self.replies.send(fate, it));
        for (call, lease) in self.replies.arrived(fate) {
            if let Some(worker) =
                self.all.get_mut(&call.worker).filter(|it| cloud.is_connected(fate, &it.node))
            {
                worker.hear(fate, checker, (call, lease));
            }
        }
        for (&id, worker) in &mut self.all {
            if let Some(input) =
                worker.tick(fate, id, checker).filter(|_| cloud.is_connected(fate, &worker.node))
            {
                let call = Call { worker: id, attempt: worker.attempt, asked: fate.now(), input };
                self.calls.send(fate, call);
            }
        }
        for call in self.calls.arrived(fate).into_iter().filter(|_| cloud.hears_dispatchers(fate)) {
            let (answers, input) = (self.answers.clone(), call.input.clone());
            let reply = move |view: &View| {
                let entry = view.planner.entry(call.attempt.job);
                let lease =
                    entry.and_then(|it| it.lease_status(call.attempt, &call.worker.to_string()));
                let lease = lease.zip(entry.map(|it| !it.addresses().is_empty()));
                // To a claim that is early, the answer is only to ask again.
                if !entry.is_some_and(|it| it.is_launching(call.attempt)) {
                    lock(&answers).push((call, lease));
                }
            };
            dispatchers.deliver(fate, Message::Ask(Some(input), Box::new(reply)));
        }
    }

    fn run_kubelets(&mut self, fate: &Fate, cloud: &mut Cloud) {
        self.all.retain(|_, worker| {
            if !cloud.is_connected(fate, &worker.node) {
                return true;
            }
            let pod = cloud.pods.get_mut(&worker.attempt).filter(|pod| pod.has_started);
            if let Stage::Exited(report) = &worker.stage {
                pod.into_iter().for_each(|pod| pod.ended = Some(report.clone()));
                return false;
            }
            if pod.is_none_or(|pod| pod.is_terminating) && worker.signalled_at.is_none() {
                worker.signalled_at = Some(fate.now());
                worker.stop(fate, Reason::Evicted);
            }
            true
        });
        for attempt in cloud.pods.keys().copied().collect::<Vec<_>>() {
            let pod = &cloud.pods[&attempt];
            // A pod that is made again under one name waits for the last to go.
            if !cloud.is_connected(fate, &pod.node)
                || self.all.values().any(|it| it.attempt == attempt)
            {
                continue;
            }
            if pod.is_terminating {
                cloud.pods.remove(&attempt);
            } else if !pod.has_started {
                let (node, terms, stage) = (pod.node.clone(), pod.terms, Stage::Claiming);
                self.started += 1;
                let worker =
                    Worker { attempt, node, terms, stage, calls_at: 0, signalled_at: None };
                self.all.insert(self.started, worker);
                cloud.pods.entry(attempt).and_modify(|pod| pod.has_started = true);
            }
        }
    }
}
