//! Runs each attempt on a Cloud TPU VM that is made for it, and deleted after it.
//!
//! A VM's name follows from its attempt, so making it twice is harmless, and its labels say whose
//! it is, so none is forgotten.

mod api;
mod startup;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use reqwest::Method;
use serde_json::{Value, json};
use stoker_common::config::Tpu;
use stoker_common::document::Invalid;
use stoker_common::{AttemptId, Reason, Timestamp};
use stoker_planner::{Fault, FaultKind, Stage, Status};

use super::ExecutorContext;
use super::polling::{Backend, Inventory, ObservedAttempt};
use super::pool::{Launch, PoolContext};
use crate::util::lock;
use crate::util::messages::excerpt;
use api::{Api, passing};

const INSTANCE_LABEL: &str = "stoker-instance";
const POOL_LABEL: &str = "stoker-pool";
const ATTEMPT_LABEL: &str = "stoker-attempt";
/// How often every zone is searched, in case the config no longer names one that has a VM.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

pub(crate) struct Machines {
    pool: PoolContext,
    tpu: Tpu,
    api: Api,
    zones: Mutex<Zones>,
    /// The operation that is making each attempt's VM.
    operations: Mutex<BTreeMap<AttemptId, String>>,
}

#[derive(Clone, Default)]
struct Zones {
    /// Those to try, in order.
    wanted: Vec<String>,
    /// Those that have, or may have, a VM of this pool's.
    in_use: BTreeSet<String>,
    /// Those that did not answer the last inventory.
    silent: BTreeSet<String>,
    /// What is wrong with the config's list.
    mistake: Option<String>,
    swept_at: Option<Instant>,
}

impl Machines {
    pub(super) fn new(pool: PoolContext, tpu: Tpu) -> Result<Self, Invalid> {
        let api = Api::new(&pool, &tpu)?;
        Ok(Self { pool, tpu, api, zones: Mutex::default(), operations: Mutex::default() })
    }

    fn nodes_in(&self, zone: &str) -> String {
        format!("projects/{}/locations/{zone}/nodes", self.tpu.project)
    }

    pub(super) async fn all_zones(&self) -> Result<Vec<String>, Fault> {
        let path = format!("projects/{}/locations", self.tpu.project);
        let found = self.api.all(&path, "locations").await?;
        Ok(found.iter().filter_map(|it| Some(it["locationId"].as_str()?.to_owned())).collect())
    }

    pub(super) fn wanted_among(&self, all: &[String]) -> Result<Vec<String>, Fault> {
        let mut wanted = Vec::new();
        for pattern in &self.tpu.zones {
            let is_meant = |zone: &&String| match pattern.strip_suffix('*') {
                Some(start) => zone.starts_with(start),
                None => *zone == pattern,
            };
            if !all.iter().any(|zone| is_meant(&zone)) {
                let field = self.pool.field("zones");
                let message = format!("Cloud TPU has no zone {pattern}; correct `{field}`");
                return Err(FaultKind::Refused.because(message));
            }
            let fresh = all.iter().filter(is_meant).filter(|zone| !wanted.contains(*zone));
            wanted.extend(fresh.cloned().collect::<Vec<_>>());
        }
        Ok(wanted)
    }

    /// Why an attempt ends when its VM does.
    fn loss(&self) -> Reason {
        if self.tpu.spot { Reason::Reclaimed } else { Reason::NodeLost }
    }

    fn observed_attempt(&self, node: &Value) -> Option<ObservedAttempt> {
        let (labels, handle) = (&node["labels"], node["name"].as_str()?);
        if labels[INSTANCE_LABEL] != *self.pool.instance
            || labels[POOL_LABEL] != self.pool.name.as_str()
        {
            return None;
        }
        let parts: Vec<_> = handle.split('/').collect();
        let ["projects", _, "locations", zone, "nodes", id] = parts[..] else { return None };
        let made = serde_json::from_value::<Timestamp>(node["createTime"].clone()).ok();
        let age = made.map(|made| Timestamp::from(SystemTime::now()).since(made));
        let lost = |what: &str| self.loss().because(format!("its TPU in {zone} {what}"));
        let state = node["state"].as_str().unwrap_or("UNKNOWN");
        let status = match state {
            "CREATING" if age > Some(self.pool.settings.boot_timeout) => {
                let message = format!("its TPU in {zone} was not made within `boot_timeout`");
                Status::FalseStart(Reason::StartTimeout.because(message))
            }
            "CREATING" => being_made(zone),
            "PREEMPTED" => Status::ended(lost("was preempted")),
            "TERMINATED" | "STOPPED" | "HIDDEN" => Status::ended(lost("was stopped")),
            "DELETING" | "STOPPING" | "HIDING" => Status::Disrupted(lost("was taken away")),
            "REPAIRING" | "REIMAGING" => Status::Vanished(lost("is being repaired")),
            _ => {
                let state = excerpt(Some(state)).to_lowercase();
                Status::Starting(Stage::Launching, format!("its TPU in {zone} is {state}"))
            }
        };
        let attempt = labels[ATTEMPT_LABEL].as_str()?.parse().ok()?;
        let node = (state != "CREATING").then(|| format!("{id}.{zone}"));
        Some(ObservedAttempt { attempt, handle: handle.to_owned(), node, status })
    }

    fn node(&self, launch: &Launch) -> Result<Value, Fault> {
        let (pool, tpu) = (&self.pool, &self.tpu);
        let scopes = ["https://www.googleapis.com/auth/cloud-platform"];
        Ok(json!({
            "acceleratorType": tpu.accelerator_type,
            "runtimeVersion": tpu.runtime_version,
            "schedulingConfig": {"spot": tpu.spot},
            "networkConfig": {
                "network": tpu.network,
                "subnetwork": tpu.subnetwork,
                "enableExternalIps": tpu.external_ips,
            },
            "serviceAccount": {"email": tpu.service_account, "scope": scopes},
            "labels": {
                INSTANCE_LABEL: pool.instance,
                POOL_LABEL: pool.name,
                ATTEMPT_LABEL: launch.attempt,
            },
            "metadata": {"startup-script": startup::script(pool, tpu, launch)?},
        }))
    }

    /// With a fault on the inside, the zone is known to have no such VM.
    async fn make(
        &self,
        zone: &str,
        attempt: AttemptId,
        node: &Value,
    ) -> Result<Result<(), Fault>, Fault> {
        let (path, id) = (self.nodes_in(zone), format!("stoker-{attempt}"));
        // Before the call, which may be dropped or go unanswered and still have been heard.
        lock(&self.zones).in_use.insert(zone.to_owned());
        let outcome = match self.api.call(Method::POST, &path, &[("nodeId", &id)], Some(node)).await
        {
            Err(failure) if failure.code == "ALREADY_EXISTS" => return Ok(Ok(())),
            Err(failure) if failure.is_certain() => return Ok(Err(failure.fault)),
            Err(failure) => Err(failure),
            Ok(operation) => {
                let name = operation["name"].as_str().map(|it| (attempt, it.to_owned()));
                lock(&self.operations).extend(name);
                self.api.finish(operation, self.pool.settings.boot_timeout.to_std()).await
            }
        };
        lock(&self.operations).remove(&attempt);
        let Err(failure) = outcome else { return Ok(Ok(())) };
        // The next zone is tried only once this one is known to have nothing.
        let name = format!("{path}/{id}");
        match self.api.call(Method::GET, &name, &[], None).await {
            Err(look) if look.code == "NOT_FOUND" => Ok(Err(failure.fault)),
            Err(look) if !look.is_certain() => Err(look.fault),
            Ok(_) if failure.is_certain() => self.delete(&name).await.map(|()| Err(failure.fault)),
            _ => Err(passing(failure.fault)),
        }
    }

    async fn delete(&self, name: &str) -> Result<(), Fault> {
        let outcome = match self.api.call(Method::DELETE, name, &[], None).await {
            Err(failure) if failure.code == "NOT_FOUND" => Ok(()),
            Err(failure) => Err(failure),
            Ok(operation) => self.api.finish(operation, Duration::MAX).await,
        };
        outcome.map_err(|it| if it.is_certain() { passing(it.fault) } else { it.fault })
    }
}

fn being_made(zone: &str) -> Status {
    Status::Starting(Stage::Unplaced(Reason::NodeBooting), format!("making a TPU in {zone}"))
}

impl Backend for Machines {
    fn pool(&self) -> &PoolContext {
        &self.pool
    }

    async fn inventory(&self) -> Result<Inventory, Fault> {
        if lock(&self.zones).swept_at.is_none_or(|at| at.elapsed() >= SWEEP_INTERVAL) {
            let all = self.all_zones().await?;
            let (wanted, zones) = (self.wanted_among(&all), &mut *lock(&self.zones));
            zones.mistake = wanted.as_ref().err().map(|fault| fault.message.clone());
            (zones.wanted, zones.swept_at) = (wanted.unwrap_or_default(), Some(Instant::now()));
            zones.in_use.extend(all);
        }
        let Zones { wanted, in_use, mistake, .. } = lock(&self.zones).clone();
        let (mut observed, mut faults) = (Vec::new(), BTreeMap::new());
        for zone in in_use {
            let own: Vec<_> = match self.api.all(&self.nodes_in(&zone), "nodes").await {
                Ok(nodes) => nodes.iter().filter_map(|node| self.observed_attempt(node)).collect(),
                // A project is not let into every zone that it is told of.
                Err(it) if it.code == "PERMISSION_DENIED" && !wanted.contains(&zone) => Vec::new(),
                Err(failure) => {
                    faults.insert(zone, failure.fault);
                    continue;
                }
            };
            if own.is_empty() && !wanted.contains(&zone) {
                lock(&self.zones).in_use.remove(&zone);
            }
            observed.extend(own);
        }
        lock(&self.zones).silent = faults.keys().cloned().collect();
        let silences: Option<Vec<_>> = wanted.iter().map(|zone| faults.get(zone)).collect();
        let trouble = mistake.or(silences.and_then(|all| Some(all.first()?.message.clone())));
        Ok(Inventory { observed, has_gaps: !faults.is_empty(), trouble, ..Inventory::default() })
    }

    /// One that is being deleted still counts, towards `slots` as towards the quota.
    fn is_in_the_way(&self, _: &Launch, leftovers: &[&ObservedAttempt], others: usize) -> bool {
        self.pool.settings.slots.is_some_and(|slots| leftovers.len() + others >= slots as usize)
    }

    async fn launch(&self, launch: &Launch, context: &ExecutorContext) -> Result<(), Fault> {
        let (node, Zones { wanted, silent, .. }) = (self.node(launch)?, lock(&self.zones).clone());
        let zones: Vec<_> = wanted.into_iter().filter(|zone| !silent.contains(zone)).collect();
        if zones.is_empty() {
            return Err(FaultKind::Transient.because("no zone can be used"));
        }
        let mut faults = Vec::new();
        for zone in zones {
            context.observe(launch.attempt, being_made(&zone)).await;
            match self.make(&zone, launch.attempt, &node).await? {
                Ok(()) => return Ok(()),
                Err(fault) => faults.push((zone, fault)),
            }
        }
        let has = |kind: &FaultKind| faults.iter().any(|(_, fault)| fault.kind == *kind);
        let kind = [FaultKind::Shortage, FaultKind::Transient].into_iter().find(has);
        let why = faults.iter().take(5).map(|(zone, it)| format!("in {zone}, {}", it.message));
        let message = format!("no TPU could be made: {}", why.collect::<Vec<_>>().join("; "));
        Err(kind.unwrap_or(FaultKind::Refused).because(message))
    }

    async fn abandon(&self, attempt: AttemptId) {
        let operation = lock(&self.operations).remove(&attempt);
        if let Some(operation) = operation {
            self.api.cancel(&operation).await;
        }
    }

    /// Only Google's word that the VM does not exist shows that the job has stopped.
    async fn explain(
        &self,
        _: AttemptId,
        node: Option<&str>,
        seen: Status,
    ) -> Result<Status, Fault> {
        let place = node.and_then(|it| it.split_once('.'));
        let (Status::Vanished(_), Some((id, zone))) = (&seen, place) else { return Ok(seen) };
        let name = format!("{}/{id}", self.nodes_in(zone));
        match self.api.call(Method::GET, &name, &[], None).await {
            Err(failure) if failure.code == "NOT_FOUND" => {
                Ok(Status::ended(self.loss().because(format!("its TPU in {zone} was deleted"))))
            }
            Err(failure) => Err(failure.fault),
            Ok(_) => Ok(seen),
        }
    }

    async fn remove(&self, observed: &ObservedAttempt) -> Result<(), Fault> {
        match observed.status {
            Status::Disrupted(_) => Ok(()),
            _ => self.delete(&observed.handle).await,
        }
    }
}
