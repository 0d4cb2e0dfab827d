//! The `stoker` command: the client, the dispatcher, and the worker as a hidden subcommand.
//!
//! Results go to standard output and talk to standard error. This crate has no Rust API.

mod addresses;
mod args;
mod client;
mod commands;
mod download;
mod failure;
mod follow;
mod inputs;
mod render;
mod reports;
mod results;
mod session;
mod signals;
mod workdir;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ContextKind;
use stoker_common::exit;

fn main() -> ExitCode {
    // Before anything else, so that a worker starts no runtime and parses no flags.
    let mut words = std::env::args_os().skip(1);
    if words.next().is_some_and(|verb| verb == "worker") {
        return stoker_worker::main(words);
    }
    stoker_worker::use_built_in_resolvers();
    stoker_worker::install_tls_provider();
    let status = match args::Cli::try_parse() {
        Ok(cli) => tokio::runtime::Runtime::new()
            .map_err(anyhow::Error::from)
            .and_then(|runtime| runtime.block_on(commands::run(cli)))
            .unwrap_or_else(|error| failure::report(&error)),
        Err(error) => explain_usage(&error),
    };
    let is_incomplete = status == 0 && render::has_lost_output();
    ExitCode::from(if is_incomplete { exit::INFRASTRUCTURE } else { status })
}

/// `--help` and `--version` come here too.
fn explain_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() {
        let help = error.render();
        let text =
            if console::colors_enabled() { help.ansi().to_string() } else { help.to_string() };
        let _ = render::write(std::io::stdout(), text.as_bytes());
        return 0;
    }
    // It quotes the arguments, which may be files' names.
    render::say(error.render().to_string().trim_end());
    if error.get(ContextKind::InvalidArg).is_some_and(|it| it.to_string().starts_with("--output "))
    {
        render::say("Files to bring back are given with --outputs.");
    }
    exit::INVALID
}
