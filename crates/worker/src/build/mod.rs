//! A GitLab job, stage by stage: sources, caches and dependencies, `script`, `after_script`,
//! artifacts and caches. Everything comes from the dispatcher and goes to it, so the job's image
//! needs nothing but a shell.

mod exports;
mod pack;
mod restore;
mod script;
mod select;
mod store;
mod unzip;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};
use std::{fs, io};

use ring::digest;
use stoker_common::gitlab::{Build, Parting, Step, Variables, section_end, section_start};
use stoker_common::protocol::{Report, Stage};
use stoker_common::{Cause, GateResult, Reason};

use crate::attempt::{Attempt, note_loss};
use crate::mask::Mask;
use crate::spool::Spool;
use crate::{lock, packages};

/// What every stage works with.
struct Context {
    build: Build,
    /// `CI_PROJECT_DIR`.
    folder: PathBuf,
    /// The files that came with the checkout.
    tracked: Mutex<BTreeSet<PathBuf>>,
    spool: Arc<Spool>,
    /// The section that is open. It is an error once the job has been given up on.
    section: Mutex<Result<Option<String>, ()>>,
    mask: Mask,
}

impl Context {
    /// What it says may have had a masked variable expanded in it.
    fn say(&self, line: impl Display) {
        self.spool.on_a_new_line(&format!("{}\n", self.mask.hide(line)));
    }

    fn warn(&self, line: impl Display) {
        self.say(format_args!("\x1b[0;33mWARNING: {line}\x1b[0m"));
    }

    fn section<T>(&self, name: &str, title: &str, is_folded: bool, work: impl FnOnce() -> T) -> T {
        self.enter(
            Ok(Some(name.to_owned())),
            &section_start(name, title, is_folded, SystemTime::now().into()),
        );
        let outcome = work();
        self.enter(Ok(None), "");
        outcome
    }

    /// Closes the open section. A download that has been given up on may still try to open more.
    fn enter(&self, next: Result<Option<String>, ()>, heading: &str) {
        let mut section = lock(&self.section);
        let Ok(open) = &*section else { return };
        let end = open.as_ref().map(|name| section_end(name, SystemTime::now().into()));
        self.spool.on_a_new_line(&(end.unwrap_or_default() + heading));
        *section = next;
    }

    /// A cache's key as the job means it, and the call for that cache.
    fn cache(&self, verb: &str, key: &str) -> (String, String) {
        let key = Some(self.build.variables.expand(key)).filter(|key| !key.trim().is_empty());
        let key = key.unwrap_or_else(|| "default".to_owned());
        let hash = hex::encode(digest::digest(&digest::SHA256, key.as_bytes()));
        (key, format!("{verb}?key=sha256:{hash}"))
    }
}

pub(crate) fn run(attempt: &mut Attempt, build: &Build) -> Report {
    let context = match prepare(attempt, build.clone()) {
        Ok(context) => Arc::new(context),
        Err(error) => {
            let cause = Reason::WorkerFailed.because(format!("cannot set the job up: {error}"));
            return cause.into();
        }
    };
    let restoring = context.clone();
    let restored = attempt.fetch(move |client| restore::all(client, &restoring));
    if let Err(cause) = restored.and_then(|()| packages::activate(attempt)) {
        context.enter(Err(()), "");
        return Cause { message: context.mask.hide(&cause.message), ..cause }.into();
    }
    attempt.get_ready();
    attempt.latest.enter(Stage::Command);
    let whole_time = attempt.times_out;
    attempt.times_out = whole_time.min(time_for(&build.script));
    let run = || execute(attempt, "script", &build.script, Stage::Command);
    let mut report = context.section("step_script", "Running the script", false, run);

    attempt.latest.enter(Stage::Saving);
    attempt.ask_why(attempt.assignment.terms.saving.to_std());
    let (observed, has_completed) =
        (&attempt.supervisor.observed, report.cause.reason == Reason::Completed);
    let is_futile =
        observed.unwanted || observed.is_cut_off() || (observed.resumes && !has_completed);
    if is_futile || report.cause.reason == Reason::LeaseExpired {
        return report;
    }
    let is_cancelled = observed.parting == Some(Parting::Cancelled) && !has_completed;
    let has_time =
        (!observed.told_to_stop || is_cancelled || has_completed) && Instant::now() < whole_time.0;
    let progress = attempt.latest.renewal().progress;
    let mut gates = build.gates.iter().cloned().map(Into::into).chain(build.baseline_gates.clone());
    let has_succeeded =
        has_completed && gates.all(|mut it: GateResult| it.judge(&[&progress]).is_none());
    if let Some(step) = build.after_script.as_ref().filter(|_| has_time) {
        let status = if is_cancelled {
            "canceled"
        } else if has_succeeded {
            "success"
        } else {
            "failed"
        };
        let exported = exports::read(attempt);
        attempt.variables.extend(exported);
        attempt.variables.insert("CI_JOB_STATUS".to_owned(), status.to_owned());
        (attempt.times_out, attempt.is_tidying_up) = (time_for(step), true);
        context.section("after_script", "Running after_script", false, || {
            let Cause { reason, message } =
                execute(attempt, "after_script", step, Stage::Saving).cause;
            if reason != Reason::Completed {
                context.warn(format_args!("after_script failed, which changes nothing: {message}"));
            }
        });
    }
    store::all(attempt, &context, has_succeeded, &mut report);
    report
}

/// Stores what a failed job would have, after an earlier worker was killed in the middle of it.
pub(crate) fn salvage(attempt: &mut Attempt, build: &Build, report: &mut Report) {
    match prepare(attempt, Build { caches: Vec::new(), ..build.clone() }) {
        Ok(context) => store::all(attempt, &context, false, report),
        Err(error) => note_loss(report, "its artifacts", &error.to_string()),
    }
}

/// Makes the project's folder and the variables' files, and gives the attempt its variables.
fn prepare(attempt: &mut Attempt, mut build: Build) -> io::Result<Context> {
    let (builds, files) =
        (attempt.settings.dir.join("builds"), attempt.settings.dir.join("variables"));
    let folder = builds.join(&build.path);
    [&folder, &files].into_iter().try_for_each(fs::create_dir_all)?;

    // The job's own variables may refer to Stoker's, and may move a package cache.
    let mut variables = Variables::default();
    attempt.assignment.env.iter().for_each(|(name, value)| variables.set(name, value));
    variables = variables.iter().chain(build.variables.iter()).cloned().collect();
    variables.files = files.to_string_lossy().into_owned();
    attempt.assignment.secrets.iter().for_each(|(name, value)| variables.set(name, value));
    variables.set("CI_BUILDS_DIR", &builds.to_string_lossy());
    variables.set("CI_PROJECT_DIR", &folder.to_string_lossy());
    variables.set("CI_JOB_STATUS", "running");
    variables.set("GITLAB_ENV", &exports::file(attempt).to_string_lossy());
    fs::File::options().create(true).append(true).open(exports::file(attempt))?;

    let mut secrets: Vec<_> =
        attempt.assignment.secrets.values().chain(&build.masked).cloned().collect();
    for variable in variables.iter() {
        let mut text = variables.text_of(variable);
        secrets.extend(variable.masked.then(|| text.clone()));
        if variable.file {
            fs::write(variables.path_of(variable), text)?;
            text = variables.path_of(variable);
        }
        attempt.variables.insert(variable.key.clone(), text);
    }
    attempt.mask = Mask::new(secrets.iter()).with_tokens(&build.token_prefixes);
    (attempt.folder, build.variables) = (Some(folder.clone()), variables);
    let (spool, mask) = (attempt.supervisor.spool.clone(), attempt.mask.clone());
    Ok(Context {
        build,
        folder,
        tracked: Mutex::default(),
        spool,
        section: Mutex::new(Ok(None)),
        mask,
    })
}

fn time_for(step: &Step) -> (Instant, stoker_common::Duration) {
    (Instant::now() + step.timeout.to_std(), step.timeout)
}

fn execute(attempt: &mut Attempt, name: &str, step: &Step, stage: Stage) -> Report {
    let path = attempt.settings.dir.join(name);
    if let Err(error) = fs::write(&path, script::of(&step.lines)) {
        return Reason::WorkerFailed.because(format!("cannot write the {name}: {error}")).into();
    }
    attempt.execute_in_shell(&[&path.to_string_lossy()], stage)
}
