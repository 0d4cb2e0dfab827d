//! Job and config files, as people write, save and mistype them.

#![cfg(test)]

mod config;
mod job;
mod limits;
mod reader;
mod steps;
mod sweeps;
mod values;
