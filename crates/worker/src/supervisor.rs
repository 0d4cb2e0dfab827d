//! An attempt from claim to report. The other threads send events; only this one decides.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGKILL, SIGTERM};
use stoker_common::protocol::{Assignment, Report};
use stoker_common::{Cause, Command, Reason};

use crate::client::{Backoff, Client, Failure};
use crate::lease::{self, Latest};
use crate::processes::{self, Exit};
use crate::settings::Settings;
use crate::spool::Spool;
use crate::{output, shipper};

/// How long the dispatcher is sought before the command starts, and after it has ended. The second
/// is long because giving up would mean training again.
const CLAIM_PATIENCE: Duration = Duration::from_secs(60 * 60);
const DELIVERY_PATIENCE: Duration = Duration::from_secs(24 * 60 * 60);
/// How long a worker that has been told to stop keeps trying to deliver.
const PARTING_PATIENCE: Duration = Duration::from_secs(10);
/// SIGKILL is repeated, to catch a process that was being forked. One stuck in a GPU driver
/// outlasts all of them, and is given up on.
const KILL_INTERVAL: Duration = Duration::from_millis(100);
const KILL_TRIES: u32 = 300;
/// How long output is waited for if something outside the job has got hold of its pipe.
const OUTPUT_PATIENCE: Duration = Duration::from_secs(5);

pub(crate) enum Event {
    /// The job's first process ended, and others remain.
    Exited(Exit),
    /// No process remains. It has the first one's end unless `Exited` told of that.
    AllGone(Option<Exit>),
    OutputClosed,
    /// Whether the whole log is in storage.
    Shipped(bool),
    Renewed {
        until: Instant,
        stop: bool,
    },
    /// The dispatcher has ended the attempt, and another may be running.
    Dismissed,
    Signalled,
    /// The dispatcher was this worker's parent, and has gone for good.
    Untethered,
}

struct Supervisor {
    client: Client,
    spool: Arc<Spool>,
    sender: Sender<Event>,
    events: Receiver<Event>,
    // What has been heard so far.
    signalled: bool,
    unwanted: bool,
    output_closed: bool,
    shipped: Option<bool>,
}

pub(crate) fn run(settings: Settings) -> io::Result<()> {
    let (sender, events) = mpsc::channel();
    let identity = settings.identity()?;
    let (client, spool) =
        (Client::new(&settings, identity.id), Arc::new(Spool::open(&settings.dir)?));
    let mut supervisor = Supervisor {
        client,
        spool,
        sender,
        events,
        signalled: false,
        unwanted: false,
        output_closed: false,
        shipped: None,
    };
    supervisor.listen(settings.tethered)?;

    let report = if identity.inherited {
        let first = settings.saved_first_process();
        for _ in (0..KILL_TRIES)
            .take_while(|_| processes::kill_leftovers(settings.attempt, first.as_deref()))
        {
            thread::sleep(KILL_INTERVAL);
        }
        settings.saved_result().unwrap_or_else(|| {
            Reason::WorkerFailed.because("the worker was killed, or its machine restarted").into()
        })
    } else {
        let claim = |client: &Client| Ok((Instant::now(), client.claim()?));
        match supervisor.persist(Instant::now() + CLAIM_PATIENCE, Duration::ZERO, claim)? {
            Some((asked, assignment)) => supervisor.execute(&settings, &assignment, asked),
            None => return Ok(()),
        }
    };
    settings.save_result(&report);
    supervisor.deliver(report)
}

impl Supervisor {
    /// Starts the threads that last as long as the worker.
    fn listen(&self, tethered: bool) -> io::Result<()> {
        let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP])?;
        self.spawn(move |events| {
            signals.forever().for_each(|_| drop(events.send(Event::Signalled)))
        });
        if tethered {
            self.spawn(|events| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                let _ = events.send(Event::Untethered);
            });
        }
        let (client, spool) = (self.client.clone(), self.spool.clone());
        self.spawn(move |events| {
            let _ = events.send(Event::Shipped(shipper::ship(&client, &spool)));
        });
        Ok(())
    }

    fn spawn(&self, work: impl FnOnce(&Sender<Event>) + Send + 'static) {
        let events = self.sender.clone();
        thread::spawn(move || work(&events));
    }

    /// The next event before `deadline`, noted on its way.
    fn next(&mut self, deadline: Instant) -> Option<Event> {
        let event =
            self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()?;
        match event {
            Event::Signalled => self.signalled = true,
            Event::Dismissed | Event::Untethered => self.unwanted = true,
            Event::OutputClosed => self.output_closed = true,
            Event::Shipped(is_whole) => self.shipped = Some(is_whole),
            _ => {}
        }
        Some(event)
    }

    /// Repeats a call until it is answered, giving `None` if the attempt turns out to be over. A
    /// signal brings `deadline` forward to `parting` from then.
    fn persist<T>(
        &mut self,
        mut deadline: Instant,
        parting: Duration,
        call: impl Fn(&Client) -> Result<T, Failure>,
    ) -> io::Result<Option<T>> {
        let mut backoff = Backoff::default();
        while !self.unwanted {
            let failure = match call(&self.client) {
                Ok(reply) => return Ok(Some(reply)),
                Err(Failure::Gone) => break,
                Err(failure) => failure,
            };
            self.next(Instant::now() + backoff.after(&failure));
            if self.signalled {
                deadline = deadline.min(Instant::now() + parting);
            }
            if Instant::now() >= deadline {
                return Err(io::Error::other(format!("giving up on the dispatcher: {failure}")));
            }
        }
        Ok(None)
    }

    /// Runs the command, and returns when none of its processes is left.
    fn execute(
        &mut self,
        settings: &Settings,
        assignment: &Assignment,
        claimed: Instant,
    ) -> Report {
        let latest = Arc::new(Latest::default());
        let (client, lease, progress) =
            (self.client.clone(), assignment.terms.lease.to_std(), latest.clone());
        self.spawn(move |events| lease::keep(&client, lease, &progress, events));

        let (first, pipe) = match processes::spawn(assignment) {
            Ok(started) => started,
            Err(error) => return self.could_not_start(&assignment.command, &error),
        };
        if let Some(certificate) = processes::birth_certificate(first) {
            settings.save_first_process(&certificate);
        }
        let (spool, progress) = (self.spool.clone(), latest.clone());
        self.spawn(move |events| {
            output::pump(pipe, &spool, &progress);
            let _ = events.send(Event::OutputClosed);
        });
        self.spawn(move |events| processes::reap(first, events));

        let (cause, exit) = self.watch(assignment, first, claimed + lease);
        self.spool.lift_bound();
        let deadline = Instant::now() + OUTPUT_PATIENCE;
        while !self.output_closed && self.next(deadline).is_some() {}
        Report { cause, exit_code: exit.map(Exit::code), progress: latest.get() }
    }

    /// Waits for the job to end, or for a reason to end it. The first of those is the cause: a job
    /// that exits with 0 because it was told to stop has not finished its work.
    fn watch(
        &mut self,
        assignment: &Assignment,
        first: Pid,
        mut lease_ends: Instant,
    ) -> (Cause, Option<Exit>) {
        let times_out = Instant::now() + assignment.timeout.to_std();
        let told_to_stop = || Reason::Evicted.because("the worker was told to stop");
        let mut grace = assignment.terms.grace.to_std();
        let (cause, exit) = loop {
            match self.next(times_out.min(lease_ends)) {
                Some(Event::Renewed { until, stop: false }) => lease_ends = until,
                Some(Event::AllGone(Some(exit))) => return (cause_of(exit), Some(exit)),
                Some(Event::Exited(exit)) => break (cause_of(exit), Some(exit)),
                Some(Event::Signalled | Event::Untethered | Event::Renewed { stop: true, .. }) => {
                    break (told_to_stop(), None);
                }
                Some(Event::Dismissed) => {
                    grace = Duration::ZERO;
                    break (told_to_stop(), None);
                }
                Some(_) => {}
                None if times_out <= lease_ends => {
                    break (
                        Reason::Timeout.because(format!(
                            "ran for longer than its timeout of {}",
                            assignment.timeout
                        )),
                        None,
                    );
                }
                None => {
                    let lease = assignment.terms.lease;
                    break (
                        Reason::LeaseExpired.because(format!(
                            "the worker could not reach the dispatcher for {lease}"
                        )),
                        None,
                    );
                }
            }
        };
        (cause, self.stop(first, grace, exit))
    }

    /// Ends every process of the job: SIGTERM, then after `grace` SIGKILL.
    fn stop(&mut self, first: Pid, grace: Duration, mut exit: Option<Exit>) -> Option<Exit> {
        processes::signal_all(first, Signal::TERM);
        let (mut kill_at, mut kills) = (Instant::now() + grace, 0);
        while kills < KILL_TRIES {
            match self.next(kill_at) {
                Some(Event::AllGone(last)) => return exit.or(last),
                Some(Event::Exited(ended)) => exit = Some(ended),
                Some(Event::Dismissed) => kill_at = Instant::now(),
                Some(_) => {}
                None => {
                    processes::signal_all(first, Signal::KILL);
                    (kill_at, kills) = (Instant::now() + KILL_INTERVAL, kills + 1);
                }
            }
        }
        exit
    }

    fn could_not_start(&self, command: &Command, error: &io::Error) -> Report {
        // The program's name is part of the private command, so it goes to the log only.
        self.spool.append(
            format!("stoker: cannot run `{}`: {error}\n", processes::program(command)).as_bytes(),
        );
        let (reason, exit_code, hint) = match (error.kind(), command) {
            (io::ErrorKind::NotFound, Command::Shell(_)) => (
                Reason::CommandNotFound,
                Some(127),
                "; the image has no /bin/sh, so give `command` as a list",
            ),
            (io::ErrorKind::NotFound, _) => (
                Reason::CommandNotFound,
                Some(127),
                "; its first word must be one program on PATH, which the log names",
            ),
            (io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory, _) => {
                (Reason::WorkerFailed, None, "")
            }
            _ => (Reason::CommandNotFound, Some(126), ""),
        };
        Report {
            exit_code,
            ..reason.because(format!("the command could not be started: {error}{hint}")).into()
        }
    }

    /// Sends the rest of the log and then the report, so that a finished job's log is whole.
    fn deliver(&mut self, mut report: Report) -> io::Result<()> {
        self.spool.close();
        let mut deadline = Instant::now() + DELIVERY_PATIENCE;
        while self.shipped.is_none() && !self.unwanted {
            if self.signalled {
                deadline = deadline.min(Instant::now() + PARTING_PATIENCE);
            }
            if self.next(deadline).is_none() {
                break;
            }
        }
        if self.shipped != Some(true) {
            report.cause.message += "; the end of its log could not be stored";
        }
        self.persist(deadline, PARTING_PATIENCE, |client| client.finish(&report)).map(drop)
    }
}

fn cause_of(exit: Exit) -> Cause {
    match exit {
        Exit::Code(0) => Reason::Completed.because("exited with code 0"),
        Exit::Code(code) => Reason::ExitCode.because(format!("exited with code {code}")),
        Exit::Signal(SIGKILL) => Reason::ExitCode.because(
            "was killed by signal 9 (SIGKILL), which most often means that it ran out of `memory`",
        ),
        Exit::Signal(number) => {
            let name = signal_hook::low_level::signal_name(number)
                .map(|name| format!(" ({name})"))
                .unwrap_or_default();
            Reason::ExitCode.because(format!("was killed by signal {number}{name}"))
        }
    }
}
