//! What an operator can do to a pool or a node.

use stoker_common::api::{Control, PausedBy};
use stoker_common::{PoolName, Timestamp};

use crate::Planner;
use crate::roster::{Exit, Hold, Life};

impl Planner {
    pub(crate) fn control_pool(&mut self, name: &PoolName, control: Control, now: Timestamp) {
        if !self.config.pools.contains_key(name) {
            return;
        }
        let ledger = self.ledger_mut(name);
        match control {
            Control::Pause | Control::Drain => ledger.paused = Some(PausedBy::Operator),
            // The operator has mended something, so what went wrong before is no guide.
            Control::Resume => {
                (ledger.paused, ledger.strikes) = (None, 0);
                (ledger.setback, ledger.shortfall) = (None, None);
            }
            Control::Check => {}
        }
        let affected = self.roster.iter().filter(|(_, record)| {
            record.pool == *name
                && match control {
                    Control::Pause => false,
                    Control::Drain => record.is_owned(),
                    Control::Resume => record.hold == Some(Hold::Draining),
                    Control::Check => !record.is_condemned(),
                }
        });
        for node in affected.map(|(node, _)| node.clone()).collect::<Vec<_>>() {
            self.control_node(&node, control, now);
        }
    }

    pub(crate) fn control_node(&mut self, name: &str, control: Control, now: Timestamp) {
        let Some(record) = self.roster.get_mut(name) else { return };
        let is_quarantined = matches!(record.hold, Some(Hold::Quarantined(_)));
        match control {
            _ if record.exit == Some(Exit::Terminating) => {}
            // There is no machine yet, so there is nothing to keep jobs off.
            Control::Drain if record.life == Life::Requested => drop(self.roster.remove(name)),
            _ if record.life == Life::Requested => {}
            Control::Pause | Control::Drain if is_quarantined => {}
            Control::Drain if record.is_owned() => {
                (record.hold, record.step) = (Some(Hold::Draining), None);
            }
            Control::Pause | Control::Drain => {
                (record.hold, record.exit) = (Some(Hold::Paused), None);
            }
            Control::Resume | Control::Check if is_quarantined => {
                // It gets its whole time again, and repeats what it failed. Even one that broke
                // after coming up has to pass the check.
                (record.hold, record.exit, record.freed_at) = (None, None, now);
                record.life = record.life.min(match record.ready_at {
                    Some(_) => Life::Allocatable,
                    None => Life::Checked,
                });
                if record.ready_at.is_none() {
                    record.since = now;
                    record.purchase.iter_mut().for_each(|purchase| purchase.is_timed = false);
                }
            }
            Control::Resume if record.hold.is_some() => {
                (record.hold, record.exit, record.freed_at) = (None, None, now);
            }
            Control::Check if record.life == Life::Ready && record.exit.is_none() => {
                record.life = Life::Allocatable;
            }
            Control::Resume | Control::Check => {}
        }
    }
}
