//! `token`.

use clap::{Subcommand, ValueEnum};
use stoker_common::api::Role;
use stoker_common::{Duration, TokenName};

#[derive(Subcommand)]
pub(crate) enum TokenAction {
    /// Make a token for --project, and print it, which happens only this once
    Create {
        /// Who or what it is for; the log names it
        name: TokenName,
        /// What it allows
        #[arg(long, value_enum, default_value_t = RoleName::Member)]
        role: RoleName,
        /// How long it works, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME")]
        lifetime: Option<Duration>,
    },
    /// List tokens, without their secrets
    List,
    /// Revoke a token and the links that it has made, at once
    Revoke { name: TokenName },
    /// Let tokens that a restore has suspended work again
    Resume {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<TokenName>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum RoleName {
    /// Submits, reads, cancels and retries one project's jobs, and looks inside them
    Member,
    /// Reads one project's jobs, or with no --project everyone's
    #[value(name = "read_only", alias = "read-only")]
    ReadOnly,
    /// Does anything
    Admin,
}

impl From<RoleName> for Role {
    fn from(name: RoleName) -> Self {
        match name {
            RoleName::Member => Self::Member,
            RoleName::ReadOnly => Self::ReadOnly,
            RoleName::Admin => Self::Admin,
        }
    }
}
