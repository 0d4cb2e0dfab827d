//! What the planner and a provider say to each other.

use derive_more::Display;
use stoker_common::{Cause, Reason, Timestamp};

use crate::model::Node;

/// A change for a provider to make. Making it twice is harmless.
#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Order {
    /// Have at least this many machines. It never removes one.
    #[display("grow to {target}")]
    Grow {
        /// Counts those that exist, but not those that are leaving.
        target: u32,
    },
    /// Forget the machines that are on order beyond this size and do not exist.
    #[display("withdraw the growth beyond {target}")]
    Withdraw {
        /// Counts those that exist.
        target: u32,
    },
    /// Remove one machine, and have one fewer.
    #[display("release machine {machine}")]
    Release {
        /// Its id.
        machine: String,
    },
}

/// All that a provider has, or has on order, for one pool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    /// How many machines it means to have.
    pub size: u32,
    /// Those that exist. Stoker owns them all.
    pub machines: Vec<Machine>,
    /// Why it cannot make the rest, if it says so.
    pub shortage: Option<String>,
}

impl Listing {
    pub(crate) fn machine(&self, id: &str) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.id == id)
    }

    /// How many machines exist and are not leaving.
    pub fn staying(&self) -> u32 {
        self.machines.iter().filter(|machine| machine.state != MachineState::Leaving).count() as u32
    }

    /// How many are on order and do not exist.
    pub fn unfilled(&self) -> u32 {
        self.size.saturating_sub(self.staying())
    }
}

/// Something that a provider bills for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    /// What the provider knows it by.
    pub id: String,
    /// How to tell its node, once the provider can say.
    pub identity: Option<Identity>,
    /// When billing began, if the provider says.
    pub created_at: Option<Timestamp>,
    /// How it stands.
    pub state: MachineState,
}

impl Machine {
    pub(crate) fn is(&self, node: &Node) -> bool {
        match &self.identity {
            Some(Identity::Name(name)) => node.name == *name,
            Some(Identity::ProviderId(id)) => node.provider_id.as_ref() == Some(id),
            None => false,
        }
    }
}

/// What a machine and its node have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The node's name.
    Name(String),
    /// The node's `provider_id`.
    ProviderId(String),
}

/// How a machine stands with its provider.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MachineState {
    /// It is being made, or is running.
    Present,
    /// It could not be made, for this reason, and has to be released like any other.
    Unobtainable(String),
    /// It is being removed.
    Leaving,
}

/// Why a provider did not do something.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What to do about it.
    pub kind: FaultKind,
    /// The provider's own words.
    pub message: String,
}

impl Fault {
    pub(crate) fn cause(&self) -> Cause {
        match self.kind {
            FaultKind::Shortage => Reason::OutOfStock.because(&self.message),
            _ => Reason::ProviderError.because(&self.message),
        }
    }
}

/// What a fault calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// There is no stock or no quota: back off, and go elsewhere.
    Shortage,
    /// It may have been done, or may work in a moment: try again.
    Transient,
    /// An operator has to mend something.
    Refused,
}

impl FaultKind {
    /// Attaches the sentence that a person reads.
    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault { kind: self, message: message.into() }
    }
}
