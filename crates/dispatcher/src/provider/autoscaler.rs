//! Gets nodes from the cluster's own autoscaler, with no cloud credentials.
//!
//! An *ask* is a pod that only a new node can take, so the autoscaler adds one. When that node
//! joins, the ask is swapped for a *holder*: a pod that takes no room and that the autoscaler will
//! not evict. Releasing the node removes the holder. The pods are all the state that there is.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use serde_json::{Value, json};
use stoker_common::config::Pool;
use stoker_common::{PoolName, Timestamp};
use stoker_planner::{Fault, FaultKind, Identity, Listing, Machine, MachineState, Order};
use tokio::sync::Mutex;

use super::Provider;
use crate::executor::kubernetes::{self, Cluster, Failure, placeholder};
use crate::vault::random;

const ASK: &str = "stoker-ask-";
const HOLDER: &str = "stoker-hold-";

pub(super) struct Placeholders {
    name: PoolName,
    pool: Pool,
    cluster: Arc<Cluster>,
    /// A survey changes pods, so it must not overlap an order.
    turn: Mutex<()>,
}

struct Survey {
    /// Their names, oldest first.
    asks: Vec<String>,
    /// Each holder's name, and its node.
    held: Vec<(String, Node)>,
}

impl Placeholders {
    pub(super) fn new(name: &PoolName, pool: &Pool, cluster: Arc<Cluster>) -> Self {
        Self { name: name.clone(), pool: pool.clone(), cluster, turn: Mutex::default() }
    }

    /// Swaps each ask whose node has come for a holder, and says what there is then.
    async fn survey(&self) -> Result<Survey, Failure> {
        let mut pods = self.cluster.own_pods(&placeholder::selector(&self.name)).await?;
        pods.sort_by_key(|pod| (pod.creation_timestamp(), pod.name_any()));
        let mut free = self.cluster.nodes(&self.pool.labels()).await?;
        let mut survey = Survey { asks: Vec::new(), held: Vec::new() };
        let (asks, holders): (Vec<_>, Vec<_>) =
            pods.iter().partition(|pod| pod.name_any().starts_with(ASK));

        for holder in holders {
            let at = free.iter().position(|node| node.metadata.name == node_of(holder));
            match at.filter(|_| !has_ended(holder)) {
                Some(at) => survey.held.push((holder.name_any(), free.swap_remove(at))),
                None => self.cluster.discard(&holder.name_any()).await?,
            }
        }
        let taken: BTreeSet<_> = asks.iter().filter_map(|ask| node_of(ask)).collect();
        for ask in asks {
            let holder = ask.name_any().replacen(ASK, HOLDER, 1);
            let is_met = survey.held.iter().any(|(name, _)| *name == holder);
            // Its node is taken when it joins, which is minutes before the ask could be put on it.
            let is_its = |node: &Node| match node_of(ask) {
                Some(bound) => node.name_any() == bound,
                None => {
                    node.creation_timestamp() >= ask.creation_timestamp()
                        && !taken.contains(&node.name_any())
                }
            };
            if let Some(at) = free.iter().position(is_its).filter(|_| !is_met) {
                let node = free.swap_remove(at);
                self.cluster.add_pod(&self.pod(&holder, Some(&node.name_any()))).await?;
                survey.held.push((holder, node));
            } else if !is_met && node_of(ask).is_none() && !has_ended(ask) {
                survey.asks.push(ask.name_any());
                continue;
            }
            self.cluster.discard(&ask.name_any()).await?;
        }
        Ok(survey)
    }

    fn pod(&self, name: &str, node: Option<&str>) -> Value {
        let mut pod = placeholder::render(&self.name, &self.pool, &self.cluster.site, node);
        pod["metadata"]["name"] = json!(name);
        pod
    }

    async fn change(&self, order: &Order) -> Result<(), Failure> {
        let _turn = self.turn.lock().await;
        let Survey { asks, held } = self.survey().await?;
        match order {
            &Order::Grow { target } => {
                for _ in asks.len() + held.len()..target as usize {
                    let name = format!("{ASK}{}", hex::encode(random::<5>()));
                    self.cluster.add_pod(&self.pod(&name, None)).await?;
                }
            }
            &Order::Withdraw { target } => {
                for ask in asks.iter().skip((target as usize).saturating_sub(held.len())) {
                    self.cluster.discard(ask).await?;
                }
            }
            Order::Release { machine } => {
                for (holder, node) in held.iter().filter(|(_, node)| node.name_any() == *machine) {
                    // Karpenter keeps a node whose GPUs never came until its Node is deleted.
                    if node.labels().contains_key("karpenter.sh/nodepool") {
                        self.cluster.delete_if_cordoned(node).await?;
                    }
                    self.cluster.discard(holder).await?;
                }
            }
        }
        Ok(())
    }
}

impl Provider for Placeholders {
    async fn list(&self) -> Result<Listing, Fault> {
        let _turn = self.turn.lock().await;
        let Survey { asks, held } = self.survey().await.map_err(fault)?;
        let machine = |(_, node): &(String, Node)| Machine {
            id: node.name_any(),
            identity: Some(Identity::Name(node.name_any())),
            created_at: (node.creation_timestamp())
                .map(|time| Timestamp::from(std::time::SystemTime::from(time.0))),
            state: MachineState::Present,
        };
        let machines = held.iter().map(machine).collect();
        Ok(Listing { size: (asks.len() + held.len()) as u32, machines, shortage: None })
    }

    async fn carry_out(&self, order: &Order) -> Result<(), Fault> {
        self.change(order).await.map_err(fault)
    }
}

fn node_of(pod: &Pod) -> Option<String> {
    pod.spec.as_ref()?.node_name.clone()
}

fn has_ended(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(kubernetes::has_ended)
        || pod.metadata.deletion_timestamp.is_some()
}

fn fault(failure: Failure) -> Fault {
    let kind = match () {
        () if failure.is_quota() => FaultKind::Shortage,
        () if failure.is_final() => FaultKind::Refused,
        () => FaultKind::Transient,
    };
    kind.because(format!("cannot ask for or let go of nodes: {}", failure.message))
}
