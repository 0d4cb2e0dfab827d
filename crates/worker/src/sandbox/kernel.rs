//! Landlock, and what has to hold for it to confine a job.

use std::io;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, Scope, path_beneath_rules,
};
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{CapabilitySet, CapabilitySets};

use super::paths::{can_write, commands_the_kernel};
use super::{Right, Rules};

/// The first that confines signals, in Linux 6.12.
const LEAST: ABI = ABI::V6;
/// The first that confines sockets with a path, in Linux 7.1.
const WHOLE: ABI = ABI::V9;
/// Services that start a program outside the sandbox for whoever may connect to them.
const LAUNCHERS: [&str; 7] = [
    "/run/systemd/private",
    "/run/docker.sock",
    "/run/containerd/containerd.sock",
    "/run/podman/podman.sock",
    "/var/snap/lxd/common/lxd/unix.socket",
    "/run/munge/munge.socket.2",
    "/run/slurm/sack.socket",
];

/// Says why this machine cannot confine a job, if it cannot.
pub(crate) fn check() -> io::Result<()> {
    let refuse = |why: String| Err(io::Error::other(why));
    if requiring(LEAST).is_err() {
        return refuse("that takes Linux 6.12 or later, with Landlock turned on".into());
    }
    let session = format!("/run/user/{}", process::geteuid().as_raw());
    if requiring(WHOLE).is_err()
        && let Some(way_out) = LAUNCHERS.into_iter().chain([&*session]).find(|it| can_write(it))
    {
        return refuse(format!(
            "a job could leave its sandbox through {way_out}; use Linux 7.1 or later, or a system \
             user that cannot reach that"
        ));
    }
    if commands_the_kernel() && Path::new("/dev/nvidiactl").exists() {
        return refuse("CUDA writes to /proc, which is not safe as root; use another user".into());
    }
    Ok(())
}

fn requiring(abi: ABI) -> Result<Ruleset, RulesetError> {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(abi))?
        .scope(Scope::from_all(abi))
}

/// Adds a layer for this thread, and for the threads and processes that it starts.
pub(super) fn restrict_thread(rules: &Rules) -> io::Result<()> {
    let restrict = || {
        let ruleset = requiring(LEAST)?.set_compatibility(CompatLevel::BestEffort);
        let rules = rules.iter().flat_map(|(path, right)| {
            let write = AccessFs::from_all(WHOLE) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
            let access = match right {
                Right::Read => AccessFs::from_read(WHOLE),
                Right::Write => write,
                Right::WriteUnlisted => write & !AccessFs::ReadDir,
                Right::Overwrite => AccessFs::WriteFile | AccessFs::Truncate,
                Right::RemoveEmptyFolders => AccessFs::RemoveDir.into(),
            };
            path_beneath_rules([path], access)
        });
        ruleset
            .handle_access(AccessFs::from_all(WHOLE))?
            .create()?
            .add_rules(rules)?
            .restrict_self()
    };
    restrict().map_err(io::Error::other)?;
    // The thread that starts a job shares its layer for a moment, and must not be traced then.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Root's would open other ways out. Landlock has set `no_new_privs`, so none comes back.
    let none = CapabilitySet::empty();
    let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
