//! The operator's own `grow`, `release` and `list` programs.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::Pid;
use serde::Deserialize;
use stoker_common::{PoolName, Timestamp, config, is_made_of};
use stoker_planner::{Fault, FaultKind, Identity, Listing, Machine, MachineState, Order};
use tokio::process::Command;
use tokio::time::Instant;

use super::Provider;
use crate::util::messages::{excerpt, output_tail};
use crate::util::process_group::ProcessGroup;

/// `EX_TEMPFAIL`, by which `grow` says that there is no stock or no quota.
const OUT_OF_STOCK: i32 = 75;
const DEFAULT_TIMEOUT: stoker_common::Duration = stoker_common::Duration::minutes(10);
const MOST_OUTPUT: u64 = 4 << 20;
const LOCK_POLL: Duration = Duration::from_millis(100);

pub(super) struct Programs {
    pool: PoolName,
    settings: config::Provider,
    lock: PathBuf,
    /// The size that `grow` has agreed to, until `list` shows it.
    promised: AtomicU32,
}

/// A line of `list`, in its long form.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    name: String,
    provider_id: Option<String>,
    created_at: Option<Timestamp>,
    #[serde(default)]
    leaving: bool,
}

impl Programs {
    pub(super) fn new(pool: &PoolName, settings: &config::Provider, lock: PathBuf) -> Self {
        Self { pool: pool.clone(), settings: settings.clone(), lock, promised: AtomicU32::new(0) }
    }

    fn timeout(&self) -> stoker_common::Duration {
        self.settings.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// Runs a program that changes something, with a lock on its standard input. It outlives a
    /// dispatcher that stops, and the next one then waits for it rather than race it.
    async fn change(
        &self,
        verb: &str,
        program: &Option<Vec<String>>,
        variable: (&str, &str),
    ) -> Result<(), Fault> {
        let lock = self.take_lock().await.map_err(cannot_run(verb))?;
        let mut command = self.command(program);
        command.env(variable.0, variable.1).stdin(lock.try_clone().map_err(cannot_run(verb))?);
        let outcome = self.run(verb, command).await;
        // Whatever the program has left running may share the lock.
        let _ = lock.unlock();
        outcome.map(drop)
    }

    async fn take_lock(&self) -> io::Result<File> {
        let open = || File::options().read(true).append(true).create(true).open(&self.lock);
        let (mut file, deadline) = (open()?, Instant::now() + self.timeout().to_std());
        while file.try_lock().is_err() {
            if Instant::now() >= deadline {
                std::fs::remove_file(&self.lock)?;
                file = open()?;
                file.lock()?;
                break;
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
        Ok(file)
    }

    fn command(&self, program: &Option<Vec<String>>) -> Command {
        let mut words = program.iter().flatten();
        let mut command = Command::new(words.next().map_or("", String::as_str));
        command.args(words).env("STOKER_POOL", self.pool.as_str()).env_remove("STOKER_TOKEN");
        command.stdin(Stdio::null()).process_group(0);
        command
    }

    /// Gives what it printed. That goes to files, because a daemon that it starts would hold a pipe
    /// open for ever.
    async fn run(&self, verb: &str, mut command: Command) -> Result<String, Fault> {
        let started = (|| {
            let (out, err) = (tempfile::tempfile()?, tempfile::tempfile()?);
            command.stdout(out.try_clone()?).stderr(err.try_clone()?);
            Ok((command.spawn()?, out, err))
        })();
        let (mut child, out, err) = started.map_err(|error: io::Error| {
            let program = command.as_std().get_program().display();
            cannot_run(verb)(io::Error::other(format!("{program}: {error}")))
        })?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        // A listing that is no longer wanted is stopped. A change is left to finish.
        let mut unwanted = ProcessGroup(group.filter(|_| verb == "list"));
        let waited = tokio::time::timeout(self.timeout().to_std(), child.wait()).await;
        unwanted.0 = None;
        let Ok(status) = waited else {
            drop(ProcessGroup(group));
            let _ = child.wait().await;
            let message = format!("`{verb}` ran for longer than {}", self.timeout());
            return Err(FaultKind::Transient.because(message));
        };
        let status = status.map_err(cannot_run(verb))?;
        let (out, err) = (tail(out).map_err(cannot_run(verb))?, tail(err).unwrap_or_default());
        if status.success() {
            return Ok(out);
        }
        let kind = match (verb, status.code()) {
            ("grow", Some(OUT_OF_STOCK)) => FaultKind::Shortage,
            ("grow", _) => FaultKind::Refused,
            _ => FaultKind::Transient,
        };
        let words = output_tail(if err.trim().is_empty() { &out } else { &err });
        Err(kind.because(match kind {
            FaultKind::Shortage => format!("its provider has no stock or no quota: {words}"),
            _ => format!("`{verb}` failed ({status}): {words}"),
        }))
    }
}

impl Provider for Programs {
    async fn list(&self) -> Result<Listing, Fault> {
        let machines = parse(&self.run("list", self.command(&self.settings.list)).await?)?;
        let mut listing = Listing { size: 0, machines, shortage: None };
        if listing.staying() >= self.promised.load(Relaxed) {
            self.promised.store(0, Relaxed);
        }
        listing.size = listing.staying().max(self.promised.load(Relaxed));
        Ok(listing)
    }

    async fn carry_out(&self, order: &Order) -> Result<(), Fault> {
        let promised = match order {
            &Order::Grow { target } => {
                self.change("grow", &self.settings.grow, ("STOKER_TARGET", &target.to_string()))
                    .await?;
                target
            }
            // There is no program for this. A machine that still comes is released once it is idle.
            &Order::Withdraw { target } => target,
            Order::Release { machine } => {
                self.change("release", &self.settings.release, ("STOKER_NODE", machine)).await?;
                self.promised.load(Relaxed).saturating_sub(1)
            }
        };
        self.promised.store(promised, Relaxed);
        Ok(())
    }
}

fn cannot_run(verb: &str) -> impl Fn(io::Error) -> Fault {
    move |error| FaultKind::Refused.because(format!("cannot run the provider's `{verb}`: {error}"))
}

fn tail(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MOST_OUTPUT)))?;
    file.take(MOST_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Whatever is listed may be released, so a line that is not clearly a node refuses them all.
fn parse(output: &str) -> Result<Vec<Machine>, Fault> {
    let mut machines = Vec::<Machine>::new();
    let lines = output.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    for (text, number) in lines.filter(|(text, _)| !text.is_empty()) {
        let refuse = |why: &str| {
            FaultKind::Refused.because(format!(
                "line {number} of what `list` printed {why}; print one node's name to a line, and \
                 anything else to standard error"
            ))
        };
        let line = match text.starts_with('{') {
            true => serde_json::from_str(text).map_err(|error: serde_json::Error| {
                refuse(&format!("cannot be read ({})", excerpt(Some(&error.to_string()))))
            })?,
            false => {
                Line { name: text.into(), provider_id: None, created_at: None, leaving: false }
            }
        };
        let is_name = line.name.len() <= 253
            && line.name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && is_made_of(&line.name, "-._");
        if !is_name {
            return Err(refuse("is not a node's name"));
        }
        machines.retain(|machine| machine.id != line.name);
        let provider_id = line.provider_id.filter(|id| !id.is_empty());
        machines.push(Machine {
            id: line.name.clone(),
            identity: Some(provider_id.map_or(Identity::Name(line.name), Identity::ProviderId)),
            created_at: line.created_at,
            state: if line.leaving { MachineState::Leaving } else { MachineState::Present },
        });
    }
    Ok(machines)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn programs(dir: &Path, grow: &str, list: &str) -> Programs {
        let shell = |script: &str| {
            let script = format!("cd {}; {script}", dir.display());
            Some(vec!["sh".to_owned(), "-c".to_owned(), script])
        };
        let settings =
            config::Provider { grow: shell(grow), list: shell(list), ..Default::default() };
        Programs::new(&"gpus".parse().unwrap(), &settings, dir.join("lock"))
    }

    #[test]
    fn a_list_is_names_or_objects_and_nothing_else() {
        let long = r#"{"name": "i-1", "provider_id": "aws:///i-1", "leaving": true}"#;
        let machines = parse(&format!("\u{feff}node-1\r\n\n  node-1\n{long}\n")).unwrap();
        let ids: Vec<_> = machines.iter().map(|it| (it.id.as_str(), &it.state)).collect();
        assert_eq!(ids, [("node-1", &MachineState::Present), ("i-1", &MachineState::Leaving)]);
        for bad in ["NAME STATUS", "--all", "$(reboot)", r#"{"nmae": "a"}"#] {
            assert!(
                parse(&format!("a\n{bad}")).unwrap_err().message.starts_with("line 2 "),
                "{bad}"
            );
        }
    }

    #[tokio::test]
    async fn growth_that_is_agreed_to_counts_until_it_is_listed() {
        let dir = tempfile::tempdir().unwrap();
        let programs =
            programs(dir.path(), "echo $STOKER_POOL-$STOKER_TARGET > later", "cat now; true");
        programs.carry_out(&Order::Grow { target: 1 }).await.unwrap();
        assert_eq!(programs.list().await.unwrap().unfilled(), 1);
        std::fs::rename(dir.path().join("later"), dir.path().join("now")).unwrap();
        assert_eq!(programs.list().await.unwrap().machines[0].id, "gpus-1");
        std::fs::remove_file(dir.path().join("now")).unwrap();
        assert_eq!(programs.list().await.unwrap().size, 0);
    }

    #[tokio::test]
    async fn grow_says_by_its_exit_code_that_there_is_no_stock() {
        let dir = tempfile::tempdir().unwrap();
        for (code, kind) in [(75, FaultKind::Shortage), (1, FaultKind::Refused)] {
            let programs = programs(dir.path(), &format!("echo none left >&2; exit {code}"), "");
            let fault = programs.carry_out(&Order::Grow { target: 1 }).await.unwrap_err();
            assert!(fault.kind == kind && fault.message.ends_with("none left"), "{fault:?}");
        }
    }

    #[tokio::test]
    async fn a_program_that_outlives_its_dispatcher_keeps_the_next_one_waiting() {
        let dir = tempfile::tempdir().unwrap();
        let wait = "touch began; while test -e began; do sleep 0.01; done";
        let first = programs(dir.path(), wait, "");
        let began = async {
            while !dir.path().join("began").exists() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::select! {
            ended = first.carry_out(&Order::Grow { target: 1 }) => panic!("{ended:?}"),
            () = began => {}
        }
        assert!(File::open(&first.lock).unwrap().try_lock().is_err());
        std::fs::remove_file(dir.path().join("began")).unwrap();
        programs(dir.path(), "true", "").carry_out(&Order::Grow { target: 1 }).await.unwrap();
    }
}
