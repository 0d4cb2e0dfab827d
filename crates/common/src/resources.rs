//! GPUs, CPU and memory, counted together.

use std::iter::Sum;
use std::ops::{Add, Sub};

use derive_more::Display;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Cpus, Gpus};

/// What a node offers or an attempt holds. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, Display,
)]
#[display("{gpus} GPU, {cpus} CPU, {} memory", memory.approximate())]
pub struct Resources {
    /// GPUs, or a part of one.
    pub gpus: Gpus,
    /// CPU cores.
    pub cpus: Cpus,
    /// Host memory.
    pub memory: Bytes,
}

impl Resources {
    /// The offer of a node that does not share its resources out.
    pub const UNLIMITED: Self =
        Self { gpus: Gpus::whole(u32::MAX), cpus: Cpus(u64::MAX), memory: Bytes(u64::MAX) };

    /// Whether `room` has at least this much of everything.
    pub fn fits_in(self, room: Self) -> bool {
        self - room == Self::default()
    }

    /// The larger amount of each resource.
    pub fn max(self, other: Self) -> Self {
        self + (other - self)
    }

    /// The smaller amount of each resource.
    pub fn min(self, other: Self) -> Self {
        self - (self - other)
    }
}

impl Add for Resources {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            gpus: self.gpus + other.gpus,
            cpus: Cpus(self.cpus.0.saturating_add(other.cpus.0)),
            memory: Bytes(self.memory.0.saturating_add(other.memory.0)),
        }
    }
}

impl Sub for Resources {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            gpus: self.gpus - other.gpus,
            cpus: Cpus(self.cpus.0.saturating_sub(other.cpus.0)),
            memory: Bytes(self.memory.0.saturating_sub(other.memory.0)),
        }
    }
}

impl Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}
