//! Lets visitors look inside the job, for `stoker exec`, `cp` and `stack`.
//!
//! For the first two, the worker starts a helper, which is this program again with the job's own
//! variables and rights. It only passes lines between that helper's socket and the dispatcher. When
//! either fails it shuts the socket, and the helper then kills all that it has started.

mod helper;
pub(crate) mod stack;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use stoker_common::inspect::{Exec, HEARTBEAT, Opening, Output, Task};

pub(crate) use helper::serve;

use crate::client::Client;
use crate::mask::Mask;
use crate::sandbox::Sandbox;
use crate::{context, lock, processes};
use helper::Replies;

/// What the helper is started with.
pub(crate) const VERB: &str = "visit";
/// It is this very program, even if its file has been replaced.
pub(crate) const PROGRAM: &str = "/proc/self/exe";
/// The most output that one call carries, and how long more of it is waited for.
const CHUNK: (usize, Duration) = (512 * 1024, Duration::from_millis(5));
const RETRY: Duration = Duration::from_millis(200);

/// How the job's commands are run.
#[derive(Clone)]
pub(crate) struct Place {
    pub(crate) folder: Option<PathBuf>,
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) sandbox: Option<Arc<Sandbox>>,
    pub(crate) mask: Mask,
}

#[derive(Clone)]
pub(crate) struct Inspector {
    client: Client,
    /// Visitors wait until the first command starts.
    place: Arc<Mutex<Option<Place>>>,
}

impl Inspector {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, place: Arc::default() }
    }

    pub(crate) fn show(&self, place: Place) {
        *lock(&self.place) = Some(place);
    }

    /// Takes the next visitor, and the one after that if it comes soon.
    pub(crate) fn listen(&self) {
        if lock(&self.place).is_some() {
            let own = self.clone();
            // A job that has used up its threads must not lose its lease to a panic.
            let _ = thread::Builder::new().spawn(move || own.receive());
        }
    }

    fn receive(&self) -> Option<()> {
        let mut input = BufReader::new(self.client.session().ok()?);
        let first = input.by_ref().lines().map_while(Result::ok).find(|line| !line.is_empty())?;
        let (Opening { id, task }, place) =
            (serde_json::from_str(&first).ok()?, lock(&self.place).clone()?);
        self.listen();

        let (socket, other) = UnixStream::pair().ok()?;
        let mut writer = socket.try_clone().ok()?;
        // The dispatcher takes the end of `input` for the end of the session, so it is given back.
        let _input = thread::spawn(move || {
            if writeln!(writer, "{first}").is_ok() && io::copy(&mut input, &mut writer).is_ok() {
                let _ = writer.shutdown(Shutdown::Both);
            }
            input
        });
        thread::spawn(move || {
            let replies = Replies::new(other.try_clone()?);
            let started = match task {
                Task::Stack => {
                    let stacks = place.mask.hide(stack::describe());
                    return replies
                        .stream(Output::Stdout)
                        .write_all(stacks.as_bytes())
                        .and(replies.exit(0));
                }
                Task::Exec(Exec { terminal: Some(_), .. }) => run_helper(&place, other, true),
                _ => run_helper(&place, other, false),
            };
            started.or_else(|error| replies.fail(stoker_common::exit::INFRASTRUCTURE, error))
        });
        self.relay(&id, &socket);
        socket.shutdown(Shutdown::Both).ok()
    }

    /// Returns when the output has ended, or is no longer taken.
    fn relay(&self, id: &str, socket: &UnixStream) {
        let (mut chunk, mut is_open, mut is_between_lines) = (Vec::new(), true, true);
        loop {
            if chunk.is_empty() && is_between_lines {
                chunk.push(b'\n');
            }
            loop {
                match self.client.session_output(id, &chunk) {
                    Ok(true) => break,
                    Ok(false) => thread::sleep(RETRY),
                    Err(_) => return,
                }
            }
            if !is_open {
                return;
            }
            is_between_lines = chunk.ends_with(b"\n");
            chunk.clear();
            is_open = gather(socket, &mut chunk);
        }
    }
}

/// Reads what comes within a heartbeat, and what follows it at once. Returns whether more may come.
fn gather(mut socket: &UnixStream, chunk: &mut Vec<u8>) -> bool {
    let (mut buffer, mut deadline) = ([0; 64 * 1024], Instant::now() + HEARTBEAT);
    while chunk.len() < CHUNK.0
        && socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now()))).is_ok()
    {
        match socket.read(&mut buffer) {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Ok(0) | Err(_) => return false,
            Ok(count) => {
                chunk.extend(&buffer[..count]);
                deadline = deadline.min(Instant::now() + CHUNK.1);
            }
        }
    }
    true
}

/// The helper's standard input is the socket. Its output and its errors are the two ends of a
/// terminal, which it has no right to open itself.
fn run_helper(place: &Place, socket: UnixStream, has_terminal: bool) -> io::Result<()> {
    let [output, errors] = match has_terminal {
        true => open_terminal().map_err(context("cannot make a terminal"))?.map(Stdio::from),
        false => [Stdio::null(), Stdio::null()],
    };
    let before_verb: Vec<OsString> = env::args_os().take_while(|it| it != "run").collect();
    let start = |variables: &_| {
        let mut helper = processes::command(PROGRAM, variables, place.folder.as_deref());
        helper.arg0(&before_verb[0]).args(&before_verb[1..]).arg(VERB);
        processes::spawn_apart(helper.stdin(OwnedFd::from(socket)).stdout(output).stderr(errors))
    };
    let helper = match &place.sandbox {
        Some(sandbox) => sandbox.inside(&place.variables, start),
        None => start(&place.variables),
    };
    helper.map(processes::wait_apart).map_err(context("cannot start a process in the job's folder"))
}

/// The end that programs have, and then the other.
fn open_terminal() -> io::Result<[OwnedFd; 2]> {
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC)?;
    pty::grantpt(&master).and_then(|()| pty::unlockpt(&master))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    Ok([rustix::fs::open(pty::ptsname(&master, Vec::new())?, flags, Mode::empty())?, master])
}
