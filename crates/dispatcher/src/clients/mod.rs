//! Clients of outside services that several layers share. They know nothing of the engine.

pub(crate) mod nats;
pub(crate) mod push;
pub(crate) mod registry;
pub(crate) mod rest;
