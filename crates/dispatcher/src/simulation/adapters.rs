//! An executor and providers that treat the [`Cloud`] as the real ones treat Kubernetes and Kapsule.
//! They die with their dispatcher, and the calls that they have made live on.

use std::collections::BTreeMap;

use stoker_common::config::Config;
use stoker_common::protocol::Terms;
use stoker_common::{AttemptId, PoolName, Reason};
use stoker_planner::{
    Action, Fault, FaultKind, Input, Listing, Node, NodeAction, NodeOp, Order, Plan, Status,
};

use super::checker::Checker;
use super::cloud::{Call, Cloud};
use super::fate::{self, Fate};

struct Tracked {
    node: String,
    /// Until its pod is known to have been made.
    launch: Option<Terms>,
    stop: bool,
    reported: Option<Status>,
}

#[derive(Default)]
struct Driver {
    /// With when the listing that it rests on was made.
    order: Option<(Order, u64)>,
    seen_at: u64,
    listed: Option<(u64, Result<Listing, Fault>)>,
}

pub(super) struct Adapters {
    /// Nothing is done until the first plan has named what is live.
    has_begun: bool,
    attempts: BTreeMap<AttemptId, Tracked>,
    nodes: Option<BTreeMap<String, Node>>,
    node_ops: Vec<NodeOp>,
    drivers: BTreeMap<PoolName, Driver>,
    news: Vec<Input>,
}

impl Adapters {
    pub(super) fn new(config: &Config) -> Self {
        let drivers = config.pools.keys().map(|pool| (pool.clone(), Driver::default())).collect();
        let (attempts, nodes, node_ops, news) = Default::default();
        Self { has_begun: false, attempts, nodes, node_ops, drivers, news }
    }

    pub(super) fn take(&mut self, fate: &Fate, plan: Plan) {
        self.has_begun = true;
        for effect in plan.effects {
            let (node, launch) = match effect.action {
                Action::Start(job, terms) => (
                    job.attempts.last().unwrap().node_of(effect.attempt.rank).cloned(),
                    Some(terms),
                ),
                Action::Adopt { node } => (node, None),
                Action::Stop => {
                    self.attempts.entry(effect.attempt).and_modify(|it| it.stop = true);
                    continue;
                }
                Action::Release => {
                    self.attempts.remove(&effect.attempt);
                    continue;
                }
            };
            let tracked = Tracked { node: node.unwrap(), launch, stop: false, reported: None };
            self.attempts.insert(effect.attempt, tracked);
        }
        self.node_ops.extend(plan.node_ops);
        for (pool, order) in plan.orders {
            fate.tell(format_args!("{pool} is to {order}"));
            let driver = self.drivers.get_mut(&pool).unwrap();
            let earlier = driver.order.replace((order, driver.seen_at));
            assert_eq!(earlier, None, "one order at a time");
        }
        self.news
            .extend(plan.lookups.into_iter().map(|image| Input::Resolved { image, digest: None }));
    }

    pub(super) fn tick(
        &mut self,
        fate: &Fate,
        cloud: &mut Cloud,
        checker: &mut Checker,
    ) -> Vec<Input> {
        if self.has_begun {
            if cloud.api_is_up(fate)
                && cloud.hears_dispatchers(fate)
                && !fate.strikes(fate::Fault::WatchLate)
            {
                self.watch_nodes(fate, cloud);
                self.watch_pods(fate, cloud, checker);
                self.apply_node_ops(fate, cloud);
            }
            self.drive_providers(fate, cloud);
        }
        std::mem::take(&mut self.news)
    }

    fn watch_nodes(&mut self, fate: &Fate, cloud: &Cloud) {
        let nodes = cloud.nodes(fate);
        let is_first = self.nodes.is_none();
        let before = self.nodes.take().unwrap_or_default();
        let gone = before.keys().filter(|name| !nodes.contains_key(*name));
        self.news.extend(gone.cloned().map(Input::NodeGone));
        let changed = nodes.values().filter(|&node| before.get(&node.name) != Some(node));
        self.news.extend(changed.map(|node| Input::NodeSeen(Box::new(node.clone()))));
        let synced = self.drivers.keys().filter(|_| is_first).cloned();
        self.news.extend(synced.map(|pool| Input::PoolTrouble { pool, message: None }));
        self.nodes = Some(nodes);
    }

    fn watch_pods(&mut self, fate: &Fate, cloud: &mut Cloud, checker: &mut Checker) {
        let (nodes, mut calls) = (self.nodes.as_ref().unwrap(), Vec::new());
        for (&attempt, pod) in &cloud.pods {
            if !self.attempts.contains_key(&attempt) {
                checker.swept(attempt);
            }
            let is_stranded = !nodes.get(&pod.node).is_some_and(|node| node.responsive);
            match self.attempts.get(&attempt) {
                None if is_stranded => calls.push(Call::Delete { attempt, is_forced: true }),
                Some(tracked) if !tracked.stop => {}
                _ if pod.is_terminating => {}
                _ => calls.push(Call::Delete { attempt, is_forced: false }),
            }
        }
        for (&attempt, tracked) in &mut self.attempts {
            let pod = cloud.pods.get(&attempt);
            tracked.launch.take_if(|_| pod.is_some());
            let status = match (pod, tracked.launch) {
                (Some(pod), _) if let Some(report) = &pod.ended => {
                    Status::Ended(Box::new(report.clone()))
                }
                _ if !nodes.contains_key(&tracked.node) => {
                    Status::ended(Reason::NodeLost.because("gone"))
                }
                (None, Some(terms)) => {
                    calls.push(Call::Create { attempt, node: tracked.node.clone(), terms });
                    continue;
                }
                (None, None) => Status::Vanished(Reason::Lost.because("the pod is gone")),
                (Some(pod), _) if pod.is_evicted => {
                    Status::Disrupted(Reason::Evicted.because("evicted"))
                }
                (Some(_), _) => continue,
            };
            if tracked.reported.replace(status.clone()).as_ref() != Some(&status) {
                self.news.push(Input::Observed { attempt, status });
            }
        }
        calls.into_iter().for_each(|call| cloud.calls.send(fate, call));
    }

    fn apply_node_ops(&mut self, fate: &Fate, cloud: &mut Cloud) {
        for NodeOp { node, action, .. } in self.node_ops.drain(..) {
            match action {
                NodeAction::Run(id, _) => {
                    self.news.push(Input::TaskEnded { node, id, outcome: Ok(()) })
                }
                NodeAction::Forget(_) | NodeAction::Wake(..) => {}
                NodeAction::Cordon(since) => {
                    cloud.cordon(&node, true);
                    let answer = Input::Cordoned { node, since, guests: Ok(0) };
                    self.news
                        .extend(fate.strikes(fate::Fault::MessageRepeated).then(|| answer.clone()));
                    self.news.push(answer);
                }
                NodeAction::Uncordon => cloud.cordon(&node, false),
            }
        }
    }

    fn drive_providers(&mut self, fate: &Fate, cloud: &mut Cloud) {
        let failure = || FaultKind::Transient.because("no answer");
        for (pool, driver) in &mut self.drivers {
            if let Some(order) = driver.order.take() {
                let answer = if fate.strikes(fate::Fault::ProviderFails) {
                    Err(fate.pick(&[FaultKind::Transient, FaultKind::Refused]).because("no"))
                } else if fate.strikes(fate::Fault::ProviderUnanswered) {
                    cloud.calls.send(fate, Call::Order(pool.clone(), order));
                    Err(failure())
                } else {
                    cloud.order(fate, pool, order)
                };
                self.news.push(Input::Answered { pool: pool.clone(), answer });
                driver.listed = None;
                continue;
            }
            let listing = Ok(cloud.listing(fate, pool));
            let listed = driver.listed.as_ref();
            if listed.is_none_or(|(at, last)| *last != listing || at + 30 <= fate.now()) {
                let listing =
                    if fate.strikes(fate::Fault::ProviderFails) { Err(failure()) } else { listing };
                if listing.is_ok() {
                    driver.seen_at = fate.now();
                }
                driver.listed = Some((fate.now(), listing.clone()));
                self.news.push(Input::Listed { pool: pool.clone(), listing });
            }
        }
    }
}
